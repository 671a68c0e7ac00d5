package cuda

// #include "shim.h"
import "C"

import (
	"slices"
	"unsafe"

	"goccl/core/internal/fault"
)

func deviceByUUID(uuid [16]byte) (device C.int, visible bool) {
	for ordinal := range (driver{}).Count() {
		var found [16]byte
		if C.gocclDeviceGet(&device, C.int(ordinal)) == 0 && C.gocclDeviceGetUuid(unsafe.Pointer(&found), device) == 0 && found == uuid {
			return device, true
		}
	}
	return 0, false
}

func (c *context) Reach(uuid [16]byte) (Reach, error) {
	const nativeAtomics = 3
	peer, visible := deviceByUUID(uuid)
	if !visible {
		return Hidden, nil
	}
	var can, atomics C.int
	if err := check("cuDeviceCanAccessPeer", C.gocclDeviceCanAccessPeer(&can, c.device, peer)); err != nil || can == 0 {
		return NoReach, err
	}
	if C.gocclDeviceGetP2PAttribute(&atomics, nativeAtomics, c.device, peer) == 0 && atomics != 0 {
		return ByNVLink, nil
	}
	return ByBus, nil
}

func (c *context) EnablePeerAccess(uuid [16]byte) error {
	const enabledAlready = 704
	peer, visible := deviceByUUID(uuid)
	if !visible {
		return fault.New(fault.CUDA, "this process cannot see the GPU of one of its own ranks")
	}
	if slices.Contains(c.peers, peer) {
		return nil
	}
	var handle C.Object
	if err := check("cuDevicePrimaryCtxRetain", C.gocclDevicePrimaryCtxRetain(&handle, peer)); err != nil {
		return err
	}
	if result := C.gocclCtxEnablePeerAccess(handle, 0); result != 0 && result != enabledAlready {
		C.gocclDevicePrimaryCtxRelease(peer)
		return check("cuCtxEnablePeerAccess", result)
	}
	c.peers = append(c.peers, peer)
	return nil
}
