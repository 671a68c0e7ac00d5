package main

// #include "bridge.h"
import "C"

import (
	"context"
	"encoding/binary"
	"math"
	"unsafe"

	"goccl/core"
)

func store(out unsafe.Pointer, data []byte) { copy(unsafe.Slice((*byte)(out), len(data)), data) }

//export goMemAlloc
func goMemAlloc(out *unsafe.Pointer, bytes C.size_t) (status C.Status) {
	defer guard(&status)
	reserveStack(false)
	if out == nil {
		return report(badArgument("the pointer for the memory is NULL"))
	}
	addr, err := core.AllocCUDA(int(min(bytes, math.MaxInt)))
	*(*uintptr)(unsafe.Pointer(out)) = uintptr(addr)
	return report(err)
}

//export goMemFree
func goMemFree(addr unsafe.Pointer) (status C.Status) {
	defer guard(&status)
	reserveStack(false)
	return report(core.FreeCUDA(addr))
}

//export goCommTeam
func goCommTeam(handle C.gocclComm, rank, size *C.int) (status C.Status) {
	defer guard(&status)
	reserveStack(false)
	_, live, err := liveComm(handle)
	if err != nil {
		return report(err)
	}
	teamRank, teamSize := live.Team()
	if rank != nil {
		*rank = C.int(teamRank)
	}
	if size != nil {
		*size = C.int(teamSize)
	}
	return 0
}

// goWindowPointer takes a rank of the team or, if inWorld is set, of the communicator. It gives NULL for one of another team.
//
//export goWindowPointer
func goWindowPointer(handle C.gocclWindow, rank, inWorld C.int, offset C.size_t, out *unsafe.Pointer) (status C.Status) {
	defer guard(&status)
	reserveStack(false)
	w, err := windowOf(0, handle)
	if err != nil {
		return report(err)
	} else if out == nil {
		return report(badArgument("the pointer for the address is NULL"))
	}
	*(*uintptr)(unsafe.Pointer(out)) = 0
	member := int(rank)
	if inWorld != 0 {
		live, err := w.owner.usable()
		if err != nil {
			return report(err)
		} else if member < 0 || member >= live.Size() {
			return report(badArgument("peer %d is not a rank from 0 to %d", member, live.Size()-1))
		}
		own, size := live.Team()
		if member -= live.Rank() - own; member < 0 || member >= size {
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
	} else if out == nil {
		return report(badArgument("the pointer for the window is NULL"))
	}
	argument, err := w.KernelArgument()
	store(unsafe.Pointer(out), argument)
	return report(err)
}

//export goDeviceCommCreate
func goDeviceCommCreate(out *C.gocclDeviceComm, handle C.gocclComm, in *C.gocclDeviceRequirements, interrupt *C.gocclInterrupt) (status C.Status) {
	defer guard(&status)
	reserveStack(false)
	c, live, err := liveComm(handle)
	if err != nil {
		return report(err)
	} else if out == nil || in == nil {
		return report(badArgument("the pointer for the device communicator, or to its requirements, is NULL"))
	} else if in.layout != C.GOCCL_DEVICE_LAYOUT {
		return report(badArgument("the requirements' layout is %d, and this library's GOCCL_DEVICE_LAYOUT is %d; "+
			"set it, and compile the kernels with this release's goccl_device.h", in.layout, C.GOCCL_DEVICE_LAYOUT))
	}
	r := core.DeviceRequirements{Barriers: int(in.barriers), Exchanges: int(in.exchanges), Slots: int(in.slots),
		Contexts: int(in.contexts), Signals: int(in.signals), Counters: int(in.counters)}
	if r.GPU, err = core.CurrentGPU(); err != nil {
		return report(err)
	}
	return report(interruptibly(interrupt, func(ctx context.Context) error {
		device, err := live.NewDeviceComm(ctx, r)
		if err == nil {
			store(unsafe.Pointer(out), device.KernelArgument())
			c.deviceComms.Store(uint64(out.tickets_), device)
		}
		return err
	}))
}

// goDeviceCommDestroy finds it by an address that it holds.
//
//export goDeviceCommDestroy
func goDeviceCommDestroy(handle C.gocclComm, key C.uint64_t) (status C.Status) {
	defer guard(&status)
	reserveStack(false)
	c, err := comms.get(uint64(handle))
	if comms.destroyed(uint64(handle)) { // which has freed it; torch asks as the process exits
		return 0
	} else if err != nil {
		return report(err)
	}
	device, found := c.deviceComms.LoadAndDelete(uint64(key))
	if !found {
		return report(badArgument("the device communicator is not one of this communicator's, or has been destroyed"))
	}
	device.(*core.DeviceComm).Destroy()
	return 0
}

var (
	errMultimem = refuse(core.ErrInvalidUsage, "the device communicator asks for multimem, which goccl does not have")
	errGIN      = refuse(core.ErrInvalidUsage, "the device communicator asks for NVIDIA's GIN, which goccl does not have; "+
		"goccl_device.h has puts from kernels")
)

// layOutResources gives each its place after the barriers. As in NCCL, barriers between teams need no GIN if there is one team.
func layOutResources(in *C.NcclRequirements, teamSize, size int) (bytes, barriers int, err error) {
	const most = math.MaxUint32 * C.ncclResourceUnit
	switch barriers = int(max(in.barriers, in.lsaBarriers)); {
	case min(in.barriers, in.lsaBarriers, in.ginBarriers) < 0:
		return 0, 0, badArgument("the requirements have a negative number of barriers")
	case bool(in.multimem):
		return 0, 0, errMultimem
	case bool(in.forceGin) || in.ginSignals > 0 || in.ginCounters > 0 || teamSize < size && max(in.barriers, in.ginBarriers) > 0:
		return 0, 0, errGIN
	}
	for team := in.teams; team != nil; team = team.next {
		if team.multimem {
			return 0, 0, errMultimem
		}
	}
	bytes = int(C.ncclBarrierBytes(C.size_t(barriers), C.size_t(teamSize)))
	for r := in.resources; r != nil; r = r.next {
		alignment := max(int(r.alignment), C.ncclResourceUnit)
		if r.ginSignals > 0 || r.ginCounters > 0 {
			return 0, 0, errGIN
		} else if r.bytes > most || r.alignment > 1<<20 || alignment&(alignment-1) != 0 || bytes > most {
			return 0, 0, badArgument("a resource of %d bytes, aligned to %d, is too large or not aligned to a power of two", r.bytes, r.alignment)
		}
		if bytes = (bytes + alignment - 1) / alignment * alignment; r.place != nil {
			*r.place = C.uint32_t(bytes / C.ncclResourceUnit)
		}
		bytes += int(r.bytes)
	}
	return bytes, barriers, nil
}

//export goNcclDevCommCreate
func goNcclDevCommCreate(open *C.NcclGroup, handle C.gocclComm, in *C.NcclRequirements, out unsafe.Pointer) (status C.Status) {
	defer guard(&status)
	reserveStack(false)
	_, live, err := liveComm(handle)
	if err != nil {
		return report(err)
	}
	_, teamSize := live.Team()
	bytes, barriers, err := layOutResources(in, teamSize, live.Size())
	if err != nil {
		return report(err)
	}
	return report(inTurn(open, handle, func(c *comm) error {
		device, err := live.NewDeviceComm(context.Background(), core.DeviceRequirements{NCCLBytes: bytes, GPU: c.nccl.device})
		if err == nil {
			argument := device.NCCLArgument(barriers)
			store(out, argument)
			c.deviceComms.Store(binary.NativeEndian.Uint64(argument[C.ncclResourceWindowAt:]), device)
		}
		return err
	}))
}
