package shared

import (
	"goccl/core/internal/call"
	"goccl/core/internal/gpu/device"
)

// Waiting appends this rank's unfinished calls. It makes no driver call.
func (c *Comm) Waiting(out []call.Waiting) []call.Waiting {
	before := len(out)
	add := func(o *op, unfinished func(*op) bool) {
		if !unfinished(o) {
			return
		}
		peers := o.peers() &^ (1 << c.Rank)
		if !unfinished(o) { // The other ranks' entries may have been reused meanwhile.
			return
		}
		if o.graph == nil && o.done() { // Only its own stream has yet to deliver the output.
			peers = 0
		}
		if o.graph != nil {
			replayed := o.cell.replayed.Swap(0) != 0
			if replayed {
				o.watchID = c.NextID()
			}
		}
		out = append(out, call.Waiting{Record: o.entry.Record, ID: call.SharedGPUIDs | o.watchID, Timeout: o.timeout,
			Peers: device.RanksIn(peers), Queued: !c.control.ready(o.slot),
			Alone: o.posted && o.inline == 0 && o.entry.leader.Load() == 0})
	}
	for _, o := range c.live {
		add(o, (*op).unfinished)
	}
	for _, o := range c.captured {
		add(o, func(o *op) bool { return !o.orphan && (!o.done() || !o.launched()) })
	}
	if len(out) > before {
		c.noticeAbort()
	}
	return out
}

// peers has a bit for each rank that the call still needs.
func (o *op) peers() uint64 {
	b, e := &o.comm.control, o.entry
	var missing uint64
	switch {
	case o.inline != 0:
	case !call.PointToPoint(e.Kind):
		m, _, _ := b.rendezvous(e.Seq)
		missing = o.needs() &^ m.arrived.Load()
	case o.posted:
		missing = o.needs()
	}
	leader := slotID(e.leader.Load()) // It is set before the rendezvous is cleared.
	if leader == 0 || o.inline != 0 && leader != o.slot {
		return missing
	}
	peers := 1<<leader.rank() | b.entry(leader).stagers.Load() | o.unmappable
	for _, n := range b.members(leader, e.Kind) {
		if !b.ready(n) {
			peers |= 1 << n.rank()
		}
	}
	return peers & o.needs()
}

// Unreceived returns a send from rank with the tag that is posted and has met no receive. It makes no driver call, and may be used
// before Start.
func (c *Comm) Unreceived(rank int, tag int32) (call.Record, bool) {
	c.Mu.Lock()
	defer c.Mu.Unlock()
	if !c.usable || c.Destroyed() {
		return call.Record{}, false
	}
	p := c.control.pair(rank, c.Rank)
	locked := p.locked.CompareAndSwap(0, 1)
	if !locked { // A message is being posted, so this pair is not stuck.
		return call.Record{}, false
	}
	defer p.locked.Store(0)
	for n := p.head; n != 0; n = c.control.entry(n).next {
		if e := c.control.entry(n); e.Kind == call.Send && e.Tag == tag {
			return e.Record, true
		}
	}
	return call.Record{}, false
}
