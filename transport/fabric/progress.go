package fabric

// #include "shim.h"
import "C"

import (
	"cmp"
	"time"
	"unsafe"

	"github.com/pkg/errors"
	"golang.org/x/sys/unix"

	"goccl/transport"
)

// again is how a provider asks to be given an operation later, after its queue has been read.
const again = -C.ssize_t(unix.EAGAIN)

// progressInBackground makes progress while no user is polling a link. Most providers move nothing, not even another rank's
// connection or acknowledgement, unless their queue is read.
func (n *Network) progressInBackground() {
	const checkEvery = 2 * time.Millisecond
	defer close(n.stopped)
	events := []unix.PollFd{{Fd: int32(n.wakeFile.FD), Events: unix.POLLIN}, {Fd: int32(n.endpoint.waitFd), Events: unix.POLLIN}}
	for idleSince := time.Now(); ; {
		n.mu.Lock()
		if n.closed {
			n.mu.Unlock()
			return
		}
		watching, limit := events[:1], checkEvery
		if n.watched || !n.polled {
			if n.progressSafely() {
				idleSince, n.watched = time.Now(), false
				n.doorbell.Ring()
			}
			watching, limit = events, n.longestSleep(time.Since(idleSince))
		} else {
			idleSince = time.Now()
		}
		n.polled = false
		n.mu.Unlock()
		timeout := unix.NsecToTimespec(int64(limit))
		_, _ = unix.Ppoll(watching, &timeout, nil)
		if events[0].Revents != 0 {
			_, _ = unix.Read(n.wakeFile.FD, make([]byte, 8))
			idleSince = time.Now()
		}
	}
}

func (n *Network) progressSafely() bool {
	defer func() {
		if value := recover(); value != nil {
			n.broken = errors.Errorf("internal error, please report it: %v", value)
		}
	}()
	return n.progress()
}

// longestSleep is how long the background goroutine may sleep. Unless the provider can wake it, that is a small part of the
// time that it has been idle.
func (n *Network) longestSleep(idle time.Duration) time.Duration {
	const soon, polling, waking = 50 * time.Microsecond, 20 * time.Millisecond, 200 * time.Millisecond
	switch {
	case C.ofiMayWait(n.endpoint) != 0:
		return min(idle/16, time.Millisecond)
	case n.endpoint.waitFd < 0 || len(n.stuck) > 0 || len(n.unposted) > 0:
		return min(max(idle/16, soon), polling)
	default:
		return min(max(idle, time.Millisecond), waking)
	}
}

// progress takes in the provider's completions, retries what it refused, and reports whether anything completed.
func (n *Network) progress() (moved bool) {
	for count := len(n.done); count == len(n.done) && n.broken == nil; {
		switch got := C.ofiRead(n.endpoint, &n.done[0], C.size_t(len(n.done))); {
		case got == -C.OFI_EAVAIL:
			var failed C.Failure
			if code := C.ofiReadFailure(n.endpoint, &failed); code <= 0 {
				if code < 0 && code != again {
					n.broken = failure("fi_cq_readerr", code)
				}
				return moved
			}
			n.complete(&failed.completion, failure("a transfer failed", -C.ssize_t(failed.error)))
			moved = true
		case got < 0 && got != again:
			n.broken = failure("fi_cq_read", got)
		default:
			count = max(int(got), 0)
			for i := range count {
				n.complete(&n.done[i], nil)
				moved = true
			}
		}
	}
	n.postReceives()
	stuck := n.stuck
	n.stuck = n.stuck[:0] // a link adds only itself
	for _, l := range stuck {
		l.listed = false
		l.pump()
	}
	return moved
}

// complete handles one completion, of a send or of a receive.
func (n *Network) complete(c *C.Completion, err error) {
	slot, ok := n.slab.owner(c.context)
	if !ok { // the provider's own failure, which may have cost any link a frame
		n.broken = cmp.Or(n.broken, err)
		return
	}
	if sent := n.sends[-1-slot.ID]; sent.link != nil {
		n.sends[-1-slot.ID] = sendOp{}
		n.slab.free(slot)
		sent.link.completed(sent, err)
		return
	}
	if l, data := n.handleArrival(slot, int(c.length), err); data {
		kept := slot
		if spare, ok := n.spareFor(slot); ok {
			slot = spare
		} else {
			kept = copyFrame(slot, transport.NewHeapSlot(int(prefixOf(slot).length)))
		}
		l.addToInbox(kept)
	}
	n.unposted = append(n.unposted, slot)
}

// spareFor returns a buffer to receive in, so that a large frame can stay where it is.
func (n *Network) spareFor(full transport.Slot) (transport.Slot, bool) {
	if prefixOf(full).length <= 8*smallPayload {
		return transport.Slot{}, false
	}
	return n.slab.take(transport.SlotSize, reservedBuffers)
}

func (n *Network) postReceives() {
	for last := len(n.unposted) - 1; last >= 0; last-- {
		slot := n.unposted[last]
		prefixOf(slot).token = token{} // or a receive that fails would be blamed on the buffer's last link
		code := C.ofiReceive(n.endpoint, n.registrationOf(slot), C.uintptr_t(uintptr(unsafe.Pointer(prefixOf(slot)))),
			C.size_t(largeSize), C.uintptr_t(contextOf(slot)))
		if code != 0 {
			if code != again {
				n.broken = failure("fi_recv", code)
			}
			return
		}
		n.unposted = n.unposted[:last]
	}
}

// post gives a frame, and its slot, to the provider. It reports whether that took them.
func (l *link) post(slot transport.Slot, f sendOp) bool {
	n := l.network
	if !l.inserted {
		name := make([]byte, maxName) // the provider trusts the length that the address's own format implies
		copy(name, l.name)
		var address C.uint64_t
		if code := C.ofiInsert(n.endpoint, unsafe.Pointer(&name[0]), &address); code != 0 {
			l.failure = failure("fi_av_insert", C.ssize_t(code))
			return false
		}
		l.inserted, l.address = true, uint64(address)
	}
	sending := slot
	if !registered(sending) {
		buffer, ok := l.sendBuffer(int(prefixOf(sending).length))
		if !ok {
			return false
		}
		sending = copyFrame(sending, buffer)
	}
	if n.checksums {
		sum := checksumOf(sending)
		prefixOf(sending).checksum = sum
	}
	data := frameBytes(sending)
	code := C.ofiSend(n.endpoint, n.registrationOf(sending), C.uintptr_t(uintptr(unsafe.Pointer(&data[0]))), C.size_t(len(data)),
		C.uint64_t(l.address), C.uintptr_t(contextOf(sending)))
	if code != 0 {
		if sending != slot { // a peer that is out of reach must not hold the buffers that others need
			n.slab.free(sending)
		}
		if code != again {
			l.refused(f, failure("fi_send", code))
		}
		return false
	}
	n.sends[-1-sending.ID] = f
	if sending != slot {
		n.slab.free(slot)
	}
	l.inFlight++
	return true
}
