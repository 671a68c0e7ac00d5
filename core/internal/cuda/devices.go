package cuda

// #include "shim.h"
import "C"

import (
	"cmp"
	"fmt"
	"unsafe"
)

// Device is a GPU, or a MIG instance, that this process can see.
type Device struct {
	UUID         [16]byte
	Model, BusID string
	SM           int    // compute capability, times ten
	Peers        []bool // by ordinal: whether it can reach that one's memory
}

// Name is the UUID as NVML writes it.
func (d *Device) Name() string {
	u := d.UUID[:]
	return fmt.Sprintf("GPU-%x-%x-%x-%x-%x", u[:4], u[4:6], u[6:8], u[8:10], u[10:])
}

// Version is the newest CUDA that the driver serves, such as 12040. It is 0 without a driver.
func Version() int {
	var version C.int
	if resolve() == nil {
		C.gocclDriverGetVersion(&version)
	}
	return int(version)
}

func (driver) Count() int {
	var count C.int
	C.gocclDeviceGetCount(&count)
	return int(count)
}

// Devices initialises the driver, and lists its devices by ordinal. It makes no context.
func Devices() ([]Device, error) {
	if err := initialize(); err != nil {
		return nil, err
	}
	handles := make([]C.int, driver{}.Count())
	for ordinal := range handles {
		if err := check("cuDeviceGet", C.gocclDeviceGet(&handles[ordinal], C.int(ordinal))); err != nil {
			return nil, err
		}
	}
	devices := make([]Device, len(handles))
	for i, handle := range handles {
		const computeMajor, computeMinor, room = 75, 76, 256
		var (
			uuid         [16]byte
			model, busID [room]C.char
			major, minor C.int
		)
		if err := check("describing a GPU", cmp.Or(
			C.gocclDeviceGetUuid(unsafe.Pointer(&uuid), handle), C.gocclDeviceGetName(&model[0], room, handle),
			C.gocclDeviceGetPCIBusId(&busID[0], room, handle), C.gocclDeviceGetAttribute(&major, computeMajor, handle),
			C.gocclDeviceGetAttribute(&minor, computeMinor, handle))); err != nil {
			return nil, err
		}
		devices[i] = Device{UUID: uuid, Model: C.GoString(&model[0]), BusID: C.GoString(&busID[0]), SM: int(10*major + minor)}
		for _, other := range handles {
			var can C.int
			C.gocclDeviceCanAccessPeer(&can, handle, other)
			devices[i].Peers = append(devices[i].Peers, can != 0)
		}
	}
	return devices, nil
}

// Started reports whether anyone in this process has initialised the driver. It does not do so itself: that would deny
// CUDA to the process's forked children.
func Started() bool { return Loaded() && resolve() == nil && driver{}.Count() > 0 }

// Current returns the ordinal of the calling thread's GPU, if it has one. Like Started, it initialises nothing.
func Current() (ordinal int, ok bool) {
	var device C.int
	ok = Started() && C.gocclCtxGetDevice(&device) == 0
	return int(device), ok
}
