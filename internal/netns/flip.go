package netns

import (
	"math/rand/v2"
	"slices"
	"sync"

	"github.com/pkg/errors"
)

// FlipBit flips a random bit in the payload of the next TCP packet that the relay carries to the host, or the next that wanted
// picks, and closes flipped then. The checksum is made right, so the damage reaches the program, unless TCP already has
// those bytes or a full queue drops them. Each call damages one packet. wanted runs in the relay, and must be quick.
func (h *Host) FlipBit(wanted func(Segment) bool) (flipped <-chan struct{}, err error) {
	if !h.network.relayed {
		return nil, errors.New("FlipBit needs a relay: set Config.Relay")
	}
	done := make(chan struct{})
	h.flips.mu.Lock()
	defer h.flips.mu.Unlock()
	h.flips.waiting = append(h.flips.waiting, flip{wanted, done})
	return done, nil
}

type flip struct {
	wanted func(Segment) bool
	done   chan struct{}
}

// flipQueue has the flips that wait for a packet to one host. FlipBit adds them, and the relays take them.
type flipQueue struct {
	mu      sync.Mutex
	waiting []flip
}

// apply spends the first flip that wants the frame.
func (q *flipQueue) apply(f frame, chance *rand.Rand) {
	segment := segmentOf(f)
	if len(segment.Payload) == 0 {
		return
	}
	q.mu.Lock()
	defer q.mu.Unlock()
	i := slices.IndexFunc(q.waiting, func(w flip) bool { return w.wanted == nil || w.wanted(segment) })
	if i < 0 {
		return
	}
	segment.Payload[chance.IntN(len(segment.Payload))] ^= 1 << chance.IntN(8)
	header, _, _ := f.tcp()
	f.deferChecksum(header)
	close(q.waiting[i].done)
	q.waiting = slices.Delete(q.waiting, i, i+1)
}
