package fabric

// A frame has left only once the peer's provider has acknowledged it. If that acknowledgement is lost and the peer then closes
// its endpoint, nobody is there to repeat it. So an endpoint says goodbye on each link first, with how many frames it has got.

import (
	"cmp"
	"slices"
	"time"

	"goccl/internal/clock"
	"goccl/transport"
)

// goodbyeLimit is how long either end waits for a goodbye to arrive. A peer that was killed costs that much, so it must be
// well under the second in which such a peer is named.
const goodbyeLimit = 500 * time.Millisecond

// sayGoodbye returns once each peer has the goodbye, has sent its own, or has not answered in time.
func (n *Network) sayGoodbye() {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.progressSafely() // the adapter may have acknowledged frames that are not yet in an inbox
	var links []*link
	for _, l := range n.links {
		if t := cmp.Or(l.issued, l.held); t != (token{}) && !l.parted {
			slot := transport.NewHeapSlot(0)
			*prefixOf(slot) = prefix{token: t, kind: frameGoodbye, number: l.arrived()}
			l.controlQueue = append(l.controlQueue, slot)
			l.pump()
			links = append(links, l)
		}
	}
	for start := clock.Now(); len(links) > 0 && n.broken == nil && clock.Since(start) < goodbyeLimit; {
		n.mu.Unlock()
		time.Sleep(200 * time.Microsecond)
		n.mu.Lock()
		n.progressSafely()
		links = slices.DeleteFunc(links, func(l *link) bool { return l.parted || l.failure != nil })
	}
}

// arrived counts the data frames that have come without a gap.
func (l *link) arrived() uint32 {
	count := l.received
	for l.inbox[count].Addr != nil {
		count++
	}
	return count
}

// goodbyeArrived takes in how many frames the peer has got.
func (l *link) goodbyeArrived(count uint32) {
	l.parted, l.delivered, l.receivedAt = true, count, clock.Now()
}

// awaitsGoodbye reports whether a goodbye may yet show that the frames which the provider still has were delivered.
func (l *link) awaitsGoodbye() bool {
	return len(l.unfinished) > 0 && !l.parted && clock.Since(l.movedAt) < goodbyeLimit
}
