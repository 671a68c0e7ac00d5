package shared

import (
	"context"
	"math/bits"

	"goccl/core/internal/call"
	"goccl/core/internal/fault"
	"goccl/core/internal/gpu/device"
	"goccl/core/internal/gpu/poll"
)

// matchCollective posts a collective. The last rank to arrive leads it.
func (c *Comm) matchCollective(o *op) error {
	m, slots, turn := c.control.rendezvous(o.entry.Seq)
	// Two ranks that disagree need not wait for a third to learn of it.
	if arrived := m.arrived.Load(); arrived != 0 {
		if err := c.agree(o.slot, slots[bits.TrailingZeros64(arrived)]); err != nil {
			return err
		}
	}
	slots[c.Rank] = o.slot
	own := uint64(1) << c.Rank
	arrived := m.arrived.Or(own) | own
	if arrived == c.Everyone {
		c.lead(o, slots...)
		m.arrived.Store(0)
		m.turn.Store(turn + 1)
	}
	return nil
}

// matchMessage posts a send or a receive. It leads if it finds its match: the oldest of the other kind with its tag.
func (c *Comm) matchMessage(o *op) error {
	b, e := &c.control, o.entry
	p := b.pair(c.Rank, int(e.Root))
	if e.Kind == call.Recv {
		p = b.pair(int(e.Root), c.Rank)
	}
	defer c.setPosted(o)
	backoff := poll.New(context.Background())
	for tries := 0; !p.locked.CompareAndSwap(0, 1); tries++ {
		if c.Aborted() {
			return c.Err()
		}
		if tries == 1000 { // The peer may have died with the lock: show the monitor that it is needed.
			c.setPosted(o)
		}
		_ = backoff.Wait()
	}
	defer p.locked.Store(0)

	link := &p.head
	for *link != 0 {
		n := *link
		other := b.entry(n)
		if other.Kind != e.Kind && other.Tag == e.Tag {
			*link = other.next
			if e.Kind == call.Send {
				c.lead(o, o.slot, n)
			} else {
				c.lead(o, n, o.slot)
			}
			return nil
		}
		link = &other.next
	}
	e.next, *link = 0, o.slot
	return nil
}

func (c *Comm) setPosted(o *op) {
	c.Mu.Lock()
	defer c.Mu.Unlock()
	o.posted = true
}

// lead makes this rank the leader of a call, and wakes the members' hosts.
func (c *Comm) lead(o *op, members ...slotID) {
	copy(c.control.members(o.slot, o.entry.Kind), members)
	for _, n := range members {
		c.control.entry(n).leader.Store(uint32(o.slot))
	}
	c.Header.Doorbell.Ring()
}

// agree compares two posts of one call. The plan compares the counts in their lists.
func (c *Comm) agree(m, n slotID) error {
	x, y := c.control.entry(m), c.control.entry(n)
	err := device.Mismatch(device.Posted{Record: &x.Record, Captured: x.captured}, device.Posted{Record: &y.Record, Captured: y.captured})
	low, high := min(x.Rank, y.Rank), max(x.Rank, y.Rank)
	if err == nil && c.Header.Ranks[low].GPU != c.Header.Ranks[high].GPU {
		return fault.New(fault.CUDA, "rank %d and rank %d are on different GPUs. "+
			"Set NCCL_P2P_DISABLE=1 to move their data through host memory.", low, high)
	}
	return err
}

// unobstructed reports whether a member's ready flag is sure to rise, whatever any host does next. The flag may be queued
// behind a join that needs a later call of this rank's, and waiting for it would then hold up that very call.
func (b *controlBlock) unobstructed(n slotID) bool {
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
