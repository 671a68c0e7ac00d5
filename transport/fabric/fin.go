package fabric

// As in TCP, an endpoint sends a FIN on each link before it closes, and waits for the peer's in return. Neither end sends anything
// after its own. That has two reasons:
//
//   - A frame has left only once the peer's provider has acknowledged it. If that acknowledgement is lost and the peer then
//     closes, nobody is there to repeat it. So a FIN says how many frames have arrived.
//   - rxm uses freed memory if a large frame arrives while it closes the connection. So the link must be quiet by then.

import (
	"cmp"
	"maps"
	"slices"
	"time"

	"goccl/internal/clock"
	"goccl/transport"
)

// finLimit is how long either end waits for a FIN. A peer that was killed costs that much, so it must be well under the
// second in which such a peer is named.
const finLimit = 500 * time.Millisecond

// largeFrame is well under the size from which rxm has the receiver read a frame from the sender.
const largeFrame = 8 << 10

// closing is how far a link's FINs have come.
type closing struct {
	begun         bool   // by either end; only the FIN is still sent
	sent, arrived bool   // this end's FIN has been posted; the peer's has arrived
	delivered     uint32 // how many data frames the peer's has acknowledged
}

// exchangeFINs returns once every link is quiet, or the time is up.
func (n *Network) exchangeFINs() {
	n.mu.Lock()
	defer n.mu.Unlock()
	links := slices.Collect(maps.Values(n.links))
	for _, l := range links {
		l.closing.begun = true
	}
	for start := clock.Now(); ; {
		n.progressSafely()
		links = slices.DeleteFunc(links, (*link).isQuiet)
		if len(links) == 0 || n.broken != nil || clock.Since(start) > finLimit && !slices.ContainsFunc(links, (*link).mayOweAnAcknowledgement) {
			return
		}
		for _, l := range links {
			l.pump()
		}
		n.mu.Unlock()
		time.Sleep(200 * time.Microsecond)
		n.mu.Lock()
	}
}

func (l *link) isQuiet() bool {
	return cmp.Or(l.issued, l.held) == token{} || l.failure != nil || l.closing.arrived && l.inFlight == 0
}

// mayOweAnAcknowledgement reports whether the peer's provider may still need this end in order to hand over a frame that has left.
func (l *link) mayOweAnAcknowledgement() bool {
	return l.confirmed != l.spent && !l.largeLeftAt.IsZero() && clock.Since(l.largeLeftAt) < transport.ArrivesWithin
}

// postFIN waits for the link's other sends, so that nothing is on its way once the FIN has arrived.
func (l *link) postFIN() {
	t := cmp.Or(l.issued, l.held)
	if l.closing.sent || l.inFlight > 0 || t == (token{}) {
		return
	}
	arrived := l.received
	for l.inbox[arrived].Addr != nil {
		arrived++
	}
	slot := transport.NewHeapSlot(0)
	*prefixOf(slot) = prefix{token: t, kind: frameFIN, number: arrived}
	l.closing.sent = l.post(slot, sendOp{link: l, kind: frameFIN})
}

// finArrived takes in how many frames the peer has got, and answers.
func (l *link) finArrived(count uint32) {
	l.closing.begun, l.closing.arrived, l.closing.delivered = true, true, count
	l.receivedAt = clock.Now()
	l.pump()
}

// awaitsFIN reports whether a FIN may yet show that the frames which the provider still has were delivered.
func (l *link) awaitsFIN() bool {
	return len(l.unfinished) > 0 && !l.closing.arrived && clock.Since(l.movedAt) < finLimit
}
