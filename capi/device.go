package main

// #include "bridge.h"
import "C"

import (
	"context"
	"unsafe"

	"goccl/core"
)

func copyToC(out unsafe.Pointer, data []byte) { copy(unsafe.Slice((*byte)(out), len(data)), data) }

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

//export goDeviceCommCreate
func goDeviceCommCreate(out *C.gocclDeviceComm, handle C.gocclComm, in *C.gocclDeviceRequirements, interrupt *C.gocclInterrupt) (status C.Status) {
	defer guard(&status)
	reserveStack(false)
	c, live, err := liveComm(handle)
	if err != nil {
		return report(err)
	}
	if out == nil || in == nil {
		return report(badArgument("the pointer for the device communicator, or to its requirements, is NULL"))
	}
	if in.layout != C.GOCCL_DEVICE_LAYOUT {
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
			copyToC(unsafe.Pointer(out), device.KernelArgument())
			c.deviceComms.Store(uint64(out.tickets_), device)
		}
		return err
	}))
}

// goDeviceCommDestroy destroys a device communicator. The key is the GPU address under which deviceComms has it.
//
//export goDeviceCommDestroy
func goDeviceCommDestroy(handle C.gocclComm, key C.uint64_t) (status C.Status) {
	defer guard(&status)
	reserveStack(false)
	c, err := comms.get(uint64(handle))
	if comms.destroyed(uint64(handle)) { // That freed the device communicator too. torch gets here at exit.
		return 0
	}
	if err != nil {
		return report(err)
	}
	device, found := c.deviceComms.LoadAndDelete(uint64(key))
	if !found {
		return report(badArgument("the device communicator is not one of this communicator's, or has been destroyed"))
	}
	device.(*core.DeviceComm).Destroy()
	return 0
}
