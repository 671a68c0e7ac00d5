package cuda

/*
#include <stdlib.h>
#include "shim.h"
*/
import "C"

import (
	"runtime"
	"sync/atomic"
	"unsafe"

	"goccl/core/internal/fault"
)

// context is a Context of NVIDIA's driver.
type context struct {
	device     C.int
	handle     C.Object
	properties Properties
	peers      []C.int // the GPUs to which it has enabled access, and whose contexts it therefore retains

	// These belong to the goroutine between Enter and Leave.
	mode, background C.int
	ops              []C.MemOp
	imported         map[Ptr]uint64 // the sizes of the imports that are virtual memory
}

func (c *context) Properties() Properties { return c.properties }

func (c *context) Enter(background bool) error {
	runtime.LockOSThread()
	c.background = C.int(bit(background))
	entered := C.gocclEnter(c.handle, c.background)
	if entered.result != 0 {
		runtime.UnlockOSThread()
	}
	c.mode = entered.mode
	return check("cuCtxPushCurrent", entered.result)
}

func (c *context) Leave() {
	C.gocclLeave(c.mode, c.background)
	runtime.UnlockOSThread()
}

func (c *context) Close() {
	c.unexportAll()
	for _, device := range append(c.peers, c.device) {
		C.gocclDevicePrimaryCtxRelease(device)
	}
}

func (c *context) Load(image Image, names []string) (Module, []Function, error) {
	return image.load(c.properties.SM, func(code string) (Module, []Function, error) { return loadModule(code, names) })
}

// load tries the machine code, and then the PTX. Any error is a reason to go on, since drivers refuse a cubin with many
// different codes. One that has nothing to do with the cubin comes again from the PTX.
func (i Image) load(sm int, try func(code string) (Module, []Function, error)) (Module, []Function, error) {
	cubin := i.Cubin(sm)
	if cubin != nil {
		module, functions, err := try(string(cubin))
		if err == nil {
			return module, functions, nil
		}
	}
	return try(i.PTX)
}

// loadModule takes PTX or a cubin. The driver tells them apart.
func loadModule(code string, names []string) (Module, []Function, error) {
	image := C.CString(code) // copies a cubin's zero bytes too
	defer C.free(unsafe.Pointer(image))
	var module C.Object
	if err := check("cuModuleLoadData", C.gocclModuleLoadData(&module, image)); err != nil {
		return 0, nil, err
	}
	functions := make([]Function, len(names))
	for i, name := range names {
		var function C.Object
		text := C.CString(name)
		result := C.gocclModuleGetFunction(&function, module, text)
		C.free(unsafe.Pointer(text))
		if result != 0 {
			C.gocclModuleUnload(module)
			return 0, nil, check("cuModuleGetFunction", result)
		}
		functions[i] = Function(function)
	}
	return Module(module), functions, nil
}

func (c *context) Unload(m Module) error {
	return check("cuModuleUnload", C.gocclModuleUnload(C.Object(m)))
}

func (c *context) Launch(s Stream, f Function, grid Grid, argument []byte) error {
	return check("cuLaunchKernel", C.gocclLaunch(C.Object(s), C.Object(f), C.uint(grid.X), C.uint(grid.Y),
		C.uint(grid.Threads), unsafe.Pointer(&argument[0])))
}

func (c *context) LaunchAlone(s Stream, f Function, grid Grid, argument []byte) error {
	return check("cuLaunchKernel", C.gocclLaunchIn(c.handle, C.Object(s), C.Object(f), C.uint(grid.X), C.uint(grid.Y),
		C.uint(grid.Threads), unsafe.Pointer(&argument[0])))
}

const write32, wait64 = 2, 4

func (c *context) AwaitCount(s Stream, word Ptr, count uint64) error {
	c.ops[0] = C.MemOp{operation: wait64, address: C.uint64_t(word), value: C.uint64_t(count)}
	return check("cuStreamBatchMemOp", C.gocclStreamBatchMemOp(C.Object(s), 1, &c.ops[0], 0))
}

func (c *context) Flags(s Stream, ops []FlagOp) error {
	if len(ops) == 0 {
		return nil
	}
	for i, op := range ops {
		c.ops[i] = C.MemOp{operation: write32, address: C.uint64_t(op.Addr), value: C.uint64_t(op.Value)}
		if op.Wait {
			c.ops[i].operation = wait64
		}
	}
	return check("cuStreamBatchMemOp", C.gocclStreamBatchMemOp(C.Object(s), C.uint(len(ops)), &c.ops[0], 0))
}

func (c *context) Copy(s Stream, to, from Ptr, bytes int) error {
	return check("cuMemcpyAsync", C.gocclMemcpyAsync(C.uint64_t(to), C.uint64_t(from), C.size_t(bytes), C.Object(s)))
}

func (c *context) Zero(s Stream, at Ptr, bytes int) error {
	return check("cuMemsetD8Async", C.gocclMemsetD8Async(C.uint64_t(at), 0, C.size_t(bytes), C.Object(s)))
}

func (c *context) Alloc(bytes int) (Ptr, error) {
	var at C.uint64_t
	err := check("cuMemAlloc", C.gocclMemAlloc(&at, C.size_t(bytes)))
	return Ptr(at), err
}

func (c *context) Free(at Ptr) error {
	if size, ours := forgetVirtual(at); ours {
		return c.release(at, size)
	}
	return check("cuMemFree", C.gocclMemFree(C.uint64_t(at)))
}

func (c *context) Export(base Ptr) (h Handle, _ error) {
	if id, _ := findVirtual(base); id != 0 {
		return c.exportVirtual(base)
	}
	err := check("cuIpcGetMemHandle", C.gocclIpcGetMemHandle((*C.IpcHandle)(unsafe.Pointer(&h)), C.uint64_t(base)))
	return h, err
}

func (c *context) Import(h *Handle) (Ptr, error) {
	const lazyPeerAccess = 1
	if virtualHandleOf(h).mark == virtualMark {
		return c.importVirtual(h)
	}
	var at C.uint64_t
	err := check("cuIpcOpenMemHandle", C.gocclIpcOpenMemHandle(&at, *(*C.IpcHandle)(unsafe.Pointer(h)), lazyPeerAccess))
	return Ptr(at), err
}

func (c *context) Unimport(at Ptr) error {
	if size, ok := c.imported[at]; ok {
		delete(c.imported, at)
		return c.release(at, size)
	}
	return check("cuIpcCloseMemHandle", C.gocclIpcCloseMemHandle(C.uint64_t(at)))
}

func (c *context) Pin(memory []byte) (Ptr, error) {
	const deviceMap = 2
	host := unsafe.Pointer(&memory[0])
	if err := check("cuMemHostRegister", C.gocclMemHostRegister(host, C.size_t(len(memory)), deviceMap)); err != nil {
		return 0, err
	}
	var at C.uint64_t
	err := check("cuMemHostGetDevicePointer", C.gocclMemHostGetDevicePointer(&at, host, 0))
	if err != nil {
		C.gocclMemHostUnregister(host)
	}
	return Ptr(at), err
}

func (c *context) Unpin(memory []byte) error {
	return check("cuMemHostUnregister", C.gocclMemHostUnregister(unsafe.Pointer(&memory[0])))
}

func (c *context) NewStream() (Stream, error) {
	const nonBlocking = 1
	var s C.Object
	err := check("cuStreamCreate", C.gocclStreamCreate(&s, nonBlocking))
	return Stream(s), err
}

func (c *context) DestroyStream(s Stream) error {
	return check("cuStreamDestroy", C.gocclStreamDestroy(C.Object(s)))
}

func (c *context) SynchronizeStream(s Stream) error {
	return check("cuStreamSynchronize", C.gocclStreamSynchronize(C.Object(s)))
}

func (c *context) NewEvent() (Event, error) {
	const disableTiming = 2
	var e C.Object
	err := check("cuEventCreate", C.gocclEventCreate(&e, disableTiming))
	return Event(e), err
}

func (c *context) DestroyEvent(e Event) error {
	return check("cuEventDestroy", C.gocclEventDestroy(C.Object(e)))
}

func (c *context) Record(s Stream, e Event, external bool) error {
	return check("cuEventRecord", C.gocclEventRecordWithFlags(C.Object(e), C.Object(s), bit(external)))
}

func (c *context) Await(s Stream, e Event, external bool) error {
	return check("cuStreamWaitEvent", C.gocclStreamWaitEvent(C.Object(s), C.Object(e), bit(external)))
}

func (c *context) Reached(e Event) (bool, error) {
	result := C.gocclEventQuery(C.Object(e))
	if result == errNotReady {
		return false, nil
	}
	return result == 0, check("cuEventQuery", result)
}

func (c *context) Capturing(s Stream) (Capture, error) {
	const none, active = 0, 1
	switch info := C.gocclCapturing(C.Object(s)); {
	case info.result != 0 || info.status == none:
		return Capture{}, check("cuStreamGetCaptureInfo", info.result)
	case info.status == active:
		return Capture{ID: uint64(info.id) + 1, Graph: Graph(info.graph)}, nil // never zero
	default:
		return Capture{}, fault.New(fault.CUDA, "an earlier error has invalidated the stream's graph capture")
	}
}

func (c *context) Watch(g Graph) (func() bool, error) {
	var gone *C.int
	if err := check("cuGraphRetainUserObject", C.gocclWatch(C.Object(g), &gone)); err != nil {
		return nil, err
	}
	return func() bool {
		if gone != nil && atomic.LoadInt32((*int32)(unsafe.Pointer(gone))) != 0 {
			C.free(unsafe.Pointer(gone))
			gone = nil
		}
		return gone != nil
	}, nil
}

func bit(set bool) C.uint {
	if set {
		return 1
	}
	return 0
}
