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

var (
	errMultimem = newError(core.ErrInvalidUsage, "the device communicator asks for multimem, which goccl does not have")
	errGIN      = newError(core.ErrInvalidUsage, "the device communicator asks for NVIDIA's GIN, which goccl does not have; "+
		"goccl_device.h has puts from kernels")
)

// layOutResources places each required resource in one buffer, after the barriers, and returns the buffer's size. As in
// NCCL, barriers between teams need no GIN if there is only one team.
func layOutResources(in *C.NcclRequirements, teamSize, size int) (bytes, barriers int, err error) {
	const most = math.MaxUint32 * C.ncclResourceUnit
	barriers = int(max(in.barriers, in.lsaBarriers))
	switch {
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
		}
		if r.bytes > most || r.alignment > 1<<20 || alignment&(alignment-1) != 0 || bytes > most {
			return 0, 0, badArgument("a resource of %d bytes, aligned to %d, is too large or not aligned to a power of two", r.bytes, r.alignment)
		}
		bytes = (bytes + alignment - 1) / alignment * alignment
		if r.place != nil {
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
	return report(runOrDefer(open, handle, func(c *comm) error {
		device, err := live.NewDeviceComm(context.Background(), core.DeviceRequirements{NCCLBytes: bytes, GPU: c.nccl.device})
		if err == nil {
			argument := device.NCCLArgument(barriers)
			copyToC(out, argument)
			c.deviceComms.Store(binary.NativeEndian.Uint64(argument[C.ncclResourceWindowAt:]), device)
		}
		return err
	}))
}
