package fabric

import (
	"bytes"
	"cmp"
	"context"
	"sync"
	"time"

	"github.com/pkg/errors"

	"goccl/internal/clock"
	"goccl/transport"
)

// probePayload is as large as a frame can be, because providers send large messages in another way than small ones, and
// a wrong MTU lets only the small ones through.
var probePayload = sync.OnceValue(func() []byte {
	payload := make([]byte, transport.SlotSize)
	for i := range payload {
		payload[i] = byte(i % 251)
	}
	return payload
})

// RoundTrip sends a frame on one of this network's links, and waits up to limit for the peer's network to send it back.
// The link's user sees neither frame. The outcome is remembered, so that many communicators pay for it once.
func (n *Network) RoundTrip(ctx context.Context, remote transport.Remote, limit time.Duration) error {
	l := remote.(*link)
	for start := clock.Now(); ctx.Err() == nil; time.Sleep(time.Millisecond) {
		done, err := l.advanceRoundTrip(clock.Since(start), limit)
		if done {
			return errors.Wrapf(err, "%v", n)
		}
	}
	return context.Cause(ctx)
}

func (l *link) advanceRoundTrip(waited, limit time.Duration) (done bool, err error) {
	defer l.lock()()
	n := l.network
	l.poll()
	if err := cmp.Or(l.lost, l.failure, n.broken); err != nil || l.echoed {
		return true, err
	}
	if waited > limit {
		n.silent[l.peer] = l.noAnswer(limit)
	}
	if err := n.silent[l.peer]; err != nil {
		return true, err
	}
	if l.held == (token{}) {
		l.requestToken()
	} else if !l.probed {
		l.probed = true
		l.queueProbe(frameProbe, l.held)
	}
	l.pumpAndWake()
	return false, nil
}

func (l *link) queueProbe(kind frameKind, t token) {
	slot := transport.NewHeapSlot(transport.SlotSize)
	*prefixOf(slot) = prefix{token: t, kind: kind, length: transport.SlotSize}
	copy(frameBytes(slot)[prefixSize:], probePayload())
	l.controlQueue = append(l.controlQueue, slot)
}

// probeArrived answers the peer's probe, or notes the echo of ours.
func (l *link) probeArrived(slot transport.Slot) {
	switch {
	case !bytes.Equal(frameBytes(slot)[prefixSize:], probePayload()):
		l.lost = errors.Wrap(transport.ErrDamaged, "a test frame changed")
	case prefixOf(slot).kind == frameEcho:
		l.echoed = true
	case len(l.controlQueue) < mostInFlight:
		l.queueProbe(frameEcho, l.issued)
		l.pump()
	}
}
