package main

// #include "bridge.h"
import "C"

import (
	"context"
	"math"
	"sync"
	"sync/atomic"
	"unsafe"

	"goccl/core"
)

type window struct {
	*core.Window
	owner  *comm
	addr   unsafe.Pointer
	handle uint64
	onHost bool
}

// byDescriptor has the windows whose handle for NCCL is an address on the GPU, which kernels read.
var byDescriptor sync.Map

func findWindow(handle C.gocclWindow) (*window, error) {
	if handle>>tagShift == 0 {
		if w, found := byDescriptor.Load(uintptr(handle)); found {
			return w.(*window), nil
		}
	}
	return windows.get(uint64(handle))
}

func removeWindow(handle uint64) (*window, error) {
	w, err := windows.remove(handle)
	if err == nil {
		byDescriptor.CompareAndDelete(w.NCCLHandle(), w)
		w.owner.windows.Delete(handle)
		if w.onHost {
			w.owner.nccl.hostWindows.Add(-1)
		}
	}
	return w, err
}

func (c *comm) registerWindow(ctx context.Context, memory core.Buffer, addr unsafe.Pointer, cuda, forNCCL bool, out *C.gocclWindow) error {
	live, err := c.usable()
	if err != nil {
		return err
	}
	w := &window{owner: c, addr: addr, onHost: !cuda}
	if w.Window, err = live.RegisterWindow(ctx, memory); err != nil {
		return err
	}
	handle, err := windows.add(w)
	if err != nil {
		w.Deregister()
		return err
	}
	w.handle = handle
	if cuda {
		c.nccl.hasCUDAWindow.Store(true)
	} else {
		c.nccl.hostWindows.Add(1)
	}
	c.windows.Store(handle, nil)
	if forNCCL && w.NCCLHandle() != 0 {
		byDescriptor.Store(w.NCCLHandle(), w)
		handle = uint64(w.NCCLHandle())
	}
	atomic.StoreUint64((*uint64)(unsafe.Pointer(out)), handle)
	return nil
}

// windowOf finds a window, and checks that it belongs to owner, unless owner is 0.
func windowOf(owner C.gocclComm, handle C.gocclWindow) (*window, error) {
	w, err := findWindow(handle)
	if err != nil || owner == 0 {
		return w, err
	}
	c, err := comms.get(uint64(owner))
	if err == nil && c != w.owner {
		err = badArgument("the window is not one of this communicator's")
	}
	return w, err
}

// setPutTarget sets the window and offset of a put. It leaves any other call as it is.
func setPutTarget(out *core.Call, handle C.gocclWindow, offset int) error {
	if out.Kind != core.Put && out.Kind != core.PutSignal {
		return nil
	}
	w, err := findWindow(handle)
	if err == nil {
		out.Window, out.Offset = w.Window, offset
	}
	return err
}

//export goWindowRegister
func goWindowRegister(out *C.gocclWindow, handle C.gocclComm, in *C.gocclBuffer, interrupt *C.gocclInterrupt) (status C.Status) {
	defer guard(&status)
	reserveStack(false)
	c, err := comms.get(uint64(handle))
	if err != nil {
		return report(err)
	}
	if out == nil || in == nil {
		return report(badArgument("the pointer for the window, or its buffer, is NULL"))
	}
	var memory core.Buffer
	var kinds detector
	if err := kinds.buffer(&memory, "the window", in, int(in.count), c.size); err != nil {
		return report(err)
	}
	return report(interruptibly(interrupt, func(ctx context.Context) error {
		return c.registerWindow(ctx, memory, in.data, kinds.onGPU(in), false, out)
	}))
}

//export goNcclWindowRegister
func goNcclWindowRegister(open *C.NcclGroup, handle C.gocclComm, addr unsafe.Pointer, size C.size_t, out *C.gocclWindow) (status C.Status) {
	defer guard(&status)
	reserveStack(false)
	cuda := new(detector).isCUDA(addr)
	return report(runOrDefer(open, handle, func(c *comm) error {
		return c.registerWindow(context.Background(), memoryAt(addr, int(size), core.Uint8, cuda), addr, cuda, true, out)
	}))
}

//export goWindowDeregister
func goWindowDeregister(owner C.gocclComm, handle C.gocclWindow) (status C.Status) {
	defer guard(&status)
	reserveStack(false)
	w, err := windowOf(owner, handle)
	if err == nil {
		_, err = removeWindow(w.handle)
	}
	if err == nil {
		w.Deregister()
	}
	return report(err)
}

//export goWindowAddress
func goWindowAddress(owner C.gocclComm, handle C.gocclWindow, out *unsafe.Pointer) (status C.Status) {
	defer guard(&status)
	reserveStack(false)
	w, err := windowOf(owner, handle)
	if err == nil {
		*out = w.addr
	}
	return report(err)
}

// goWindowPointer gives the address of a byte in another rank's part of a window. rank is a rank of the team or, if
// inWorld is set, of the communicator. For a rank of another team the address is NULL.
//
//export goWindowPointer
func goWindowPointer(handle C.gocclWindow, rank, inWorld C.int, offset C.size_t, out *unsafe.Pointer) (status C.Status) {
	defer guard(&status)
	reserveStack(false)
	w, err := windowOf(0, handle)
	if err != nil {
		return report(err)
	}
	if out == nil {
		return report(badArgument("the pointer for the address is NULL"))
	}
	*(*uintptr)(unsafe.Pointer(out)) = 0
	member := int(rank)
	if inWorld != 0 {
		live, err := w.owner.usable()
		if err != nil {
			return report(err)
		}
		if member < 0 || member >= live.Size() {
			return report(badArgument("peer %d is not a rank from 0 to %d", member, live.Size()-1))
		}
		own, size := live.Team()
		member -= live.Rank() - own
		if member < 0 || member >= size {
			return 0
		}
	}
	addr, err := w.Pointer(member, int(min(offset, math.MaxInt)))
	*(*uintptr)(unsafe.Pointer(out)) = uintptr(addr)
	return report(err)
}

//export goWindowOnDevice
func goWindowOnDevice(handle C.gocclWindow, out *C.gocclDeviceWindow) (status C.Status) {
	defer guard(&status)
	reserveStack(false)
	w, err := windowOf(0, handle)
	if err != nil {
		return report(err)
	}
	if out == nil {
		return report(badArgument("the pointer for the window is NULL"))
	}
	argument, err := w.KernelArgument()
	copyToC(unsafe.Pointer(out), argument)
	return report(err)
}
