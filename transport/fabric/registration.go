package fabric

// #include "shim.h"
import "C"

import (
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"goccl/internal/clock"
	"goccl/transport"
)

// addRegion registers more buffers, and gives them to the slab.
func (n *Network) addRegion() error {
	region, err := newRegion()
	if err != nil {
		return err
	}
	var registration *C.Object
	key := C.uint64_t(1 + len(n.registrations))
	if code := C.ofiRegister(n.endpoint, unsafe.Pointer(&region[0]), C.size_t(len(region)), key, &registration); code != 0 {
		_ = unix.Munmap(region)
		err = failure("fi_mr_reg", C.ssize_t(code))
		if code == -C.int(unix.ENOMEM) {
			return lockedLimit(err)
		}
		return err
	}
	n.registrations = append(n.registrations, registration)
	n.sends = append(n.sends, make([]sendOp, regionBuffers)...)
	n.slab.add(region)
	return nil
}

func (n *Network) registrationOf(slot transport.Slot) *C.Object {
	return n.registrations[regionOf(slot.ID)]
}

// sendBuffer returns a buffer for a frame that is about to be posted. A send to a peer that has stopped or died may never
// complete, and its buffer cannot be used again while that peer might read it. So if only such sends could free one, the
// slab grows.
func (l *link) sendBuffer(size int) (transport.Slot, bool) {
	const silentAfter = time.Second
	n := l.network
	if slot, ok := n.slab.take(size, 0); ok {
		return slot, true
	}
	now := clock.Now()
	for i, op := range n.sends {
		if op.link != nil && isLarge(-1-i) == (size > smallPayload) && now.Sub(op.link.movedAt) < silentAfter {
			return transport.Slot{}, false
		}
	}
	if l.inFlight > 0 || now.Sub(n.grownAt) < silentAfter { // this peer may be silent too, or an attempt has just failed
		return transport.Slot{}, false
	}
	n.grownAt = now
	if err := n.addRegion(); err != nil {
		l.lastErr = err
	}
	return n.slab.take(size, 0)
}
