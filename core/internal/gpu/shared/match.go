package shared

import (
	"context"
	"math/bits"

	"goccl/core/internal/call"
	"goccl/core/internal/fault"
)

// meet posts a collective. The last rank to arrive leads it.
func (c *Comm) meet(o *op) error {
	m, names, turn := c.board.meeting(o.entry.Seq)
	// Two ranks that disagree need not wait for a third to learn of it.
	if arrived := m.arrived.Load(); arrived != 0 {
		if err := c.board.agree(o.name, names[bits.TrailingZeros64(arrived)]); err != nil {
			return err
		}
	}
	names[c.params.Rank] = o.name
	if own := uint64(1) << c.params.Rank; m.arrived.Or(own)|own == c.everyone {
		c.lead(o, names...)
		m.arrived.Store(0)
		m.turn.Store(turn + 1)
	}
	return nil
}

// pairUp posts a send or a receive. It leads if it finds its match: the oldest of the other kind with its tag.
func (c *Comm) pairUp(o *op) error {
	b, e := &c.board, o.entry
	p := b.pair(c.params.Rank, int(e.Root))
	if e.Kind == call.Recv {
		p = b.pair(int(e.Root), c.params.Rank)
	}
	defer c.setPosted(o)
	pause := newPause(context.Background())
	for tries := 0; !p.locked.CompareAndSwap(0, 1); tries++ {
		if c.aborted.Load() {
			return c.params.Err()
		}
		if tries == 1000 { // The peer may have died with the lock: show the watchdog that it is needed.
			c.setPosted(o)
		}
		_ = pause.wait()
	}
	defer p.locked.Store(0)

	link := &p.head
	for *link != 0 {
		n := *link
		other := b.entry(n)
		if other.Kind != e.Kind && other.Tag == e.Tag {
			*link = other.next
			if e.Kind == call.Send {
				c.lead(o, o.name, n)
			} else {
				c.lead(o, n, o.name)
			}
			return nil
		}
		link = &other.next
	}
	e.next, *link = 0, o.name
	return nil
}

func (c *Comm) setPosted(o *op) {
	c.mu.Lock()
	defer c.mu.Unlock()
	o.posted = true
}

func (c *Comm) lead(o *op, members ...name) {
	copy(c.board.members(o.name, o.entry.Kind), members)
	for _, n := range members {
		c.board.entry(n).leader.Store(uint32(o.name))
	}
	c.board.header().bell.ring()
}

// agree compares two posts of one call.
func (b *board) agree(m, n name) error {
	x, y := b.entry(m), b.entry(n)
	ours := x.Signature
	if ours.Kind == call.Gather || ours.Kind == call.Scatter {
		ours.Count = call.Uneven // Only the root knows whether counts may differ. The plan compares each with its.
	}
	ranks := &b.header().ranks
	low, high := min(x.Rank, y.Rank), max(x.Rank, y.Rank)
	switch {
	case call.Difference(ours, y.Signature) != "":
		return call.Mismatch(x.Record, y.Record)
	case ranks[low].gpu != ranks[high].gpu && b.header().way.Load() != byPeers:
		return fault.New(fault.CUDA, "rank %d and rank %d are on different GPUs. "+
			"Set NCCL_P2P_DISABLE=1 to move their data through host memory.", low, high)
	case x.captured && !y.captured:
		return call.CaptureMismatch(x.Record, y.Record)
	case y.captured && !x.captured:
		return call.CaptureMismatch(y.Record, x.Record)
	default:
		return nil
	}
}

// unobstructed reports whether a member's ready flag is sure to rise, whatever any host does next. If it is behind a
// join that needs a later call of ours, then waiting for it would hold up that very call.
func (b *board) unobstructed(n name) bool {
	e := b.entry(n)
	switch {
	case !e.behind && !e.behindOther || b.ready(n):
		return true
	case e.behindOther:
		return false
	}
	for other := range b.slots(n.rank()) {
		earlier := b.entry(other)
		joinedAt := earlier.joinedAt.Load()
		if joinedAt != 0 && joinedAt <= e.id && earlier.captured == e.captured && !b.launched(other) {
			return false
		}
	}
	return true
}
