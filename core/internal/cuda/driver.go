package cuda

/*
#cgo CFLAGS: -Wall -Wextra -Wno-unused-parameter -fvisibility=hidden
#cgo LDFLAGS: -ldl
#include "shim.h"
*/
import "C"

import (
	"runtime"
	"sync"
	"sync/atomic"
	"unsafe"

	"goccl/core/internal/fault"
)

const (
	errInvalidContext = 201
	errNotReady       = 600
)

// check turns a CUresult into an error.
func check(function string, result C.int) error {
	if result == 0 {
		return nil
	}
	text := "unknown error"
	if s := (*C.char)(nil); C.gocclGetErrorString(result, &s) == 0 {
		text = C.GoString(s)
	}
	return fault.New(fault.CUDA, "%s failed: %s (CUDA error %d)", function, text, int(result))
}

// Exiting reports whether the process has begun to exit, after which background callers are refused.
func Exiting() bool { return C.gocclExiting() != 0 }

var resolved atomic.Bool

var resolve = sync.OnceValue(func() error {
	if problem := C.gocclDriverLoad(); problem != nil {
		return fault.New(fault.CUDA, "CUDA memory needs NVIDIA's driver for CUDA 12 or later, but %s",
			C.GoString(problem))
	}
	resolved.Store(true)
	return nil
})

var initialize = sync.OnceValue(func() error {
	if err := resolve(); err != nil {
		return err
	}
	if err := check("cuInit", C.gocclInit(0)); err != nil {
		return err
	}
	C.gocclGuardExit()
	return nil
})

// Load loads and initialises NVIDIA's driver.
func Load() (Driver, error) { return driver{}, initialize() }

// Loaded reports whether anyone in this process has loaded the driver.
func Loaded() bool { return resolved.Load() || C.gocclDriverPresent() != 0 }

// Knows reports whether this process has loaded and initialised the driver, and the driver knows addr.
func Knows(addr Ptr) bool {
	if !resolved.Load() && (C.gocclDriverPresent() == 0 || resolve() != nil) {
		return false
	}
	info := C.gocclInspect(C.uint64_t(addr))
	return info.result == 0 && info._type != 0
}

type driver struct{}

func (driver) Inspect(addr Ptr) (Memory, error) {
	const deviceMemory = 2
	info := C.gocclInspect(C.uint64_t(addr))
	resident := info._type == deviceMemory && info.managed == 0
	m := Memory{
		Known: info._type != 0, Resident: resident, Exportable: resident && info.exportable != 0,
		Device: int(int32(info.device)), Base: Ptr(info.base), Size: uint64(info.size), ID: uint64(info.id),
	}
	if resident && !m.Exportable {
		if id, size := findVirtual(m.Base); id != 0 {
			m.Exportable, m.ID, m.Size = true, id, size
		}
	}
	return m, check("cuPointerGetAttributes", info.result)
}

func (driver) DeviceOf(s Stream) (int, error) {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	var handle C.Object
	result := C.gocclStreamGetCtx(C.Object(s), &handle)
	if result == errInvalidContext {
		return 0, nil
	}
	if err := check("cuStreamGetCtx", result); err != nil {
		return 0, err
	}
	if err := check("cuCtxPushCurrent", C.gocclCtxPushCurrent(handle)); err != nil {
		return 0, err
	}
	defer C.gocclCtxPopCurrent(&handle)
	var device C.int
	err := check("cuCtxGetDevice", C.gocclCtxGetDevice(&device))
	return int(device), err
}

func (driver) Open(ordinal int) (Context, error) {
	const multiprocessorCount, computeMajor, wideMemOps, computeMinor = 16, 75, 122, 76
	c := &context{ops: make([]C.MemOp, MaxFlagOps), imported: map[Ptr]uint64{}}
	var device C.int
	if err := check("cuDeviceGet", C.gocclDeviceGet(&device, C.int(ordinal))); err != nil {
		return nil, err
	}
	var values [4]C.int
	for i, attribute := range []C.int{multiprocessorCount, computeMajor, wideMemOps, computeMinor} {
		if err := check("cuDeviceGetAttribute", C.gocclDeviceGetAttribute(&values[i], attribute, device)); err != nil {
			return nil, err
		}
	}
	if values[1] < 7 || values[2] == 0 {
		return nil, fault.New(fault.CUDA,
			"GPU %d is too old: goccl needs compute capability 7.0 and 64-bit stream memory operations", ordinal)
	}
	var uuid [16]byte
	if err := check("cuDeviceGetUuid", C.gocclDeviceGetUuid(unsafe.Pointer(&uuid), device)); err != nil {
		return nil, err
	}
	var memory C.size_t
	if err := check("cuDeviceTotalMem", C.gocclDeviceTotalMem(&memory, device)); err != nil {
		return nil, err
	}
	var busID [32]byte
	C.gocclDeviceGetPCIBusId((*C.char)(unsafe.Pointer(&busID)), C.int(len(busID)), device) // some GPUs are on no bus
	var handle C.Object
	if err := check("cuDevicePrimaryCtxRetain", C.gocclDevicePrimaryCtxRetain(&handle, device)); err != nil {
		return nil, err
	}
	c.device, c.handle = device, handle
	c.properties = Properties{UUID: uuid, Multiprocessors: int(values[0]), Memory: int(memory), SM: int(10*values[1] + values[3]), BusID: busID}
	return c, nil
}
