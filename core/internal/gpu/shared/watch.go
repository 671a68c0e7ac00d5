package shared

import (
	"goccl/core/internal/call"
)

// Waiting appends this rank's unfinished calls. It makes no driver call.
func (c *Comm) Waiting(out []call.Waiting) []call.Waiting {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.freed || c.aborted.Load() {
		return out
	}
	if c.relay != nil {
		return c.relay.waiting(out)
	} else if c.first != nil {
		return append(out, c.waitingFirst())
	}
	out = c.waitingOnPeers(out)
	before := len(out)
	add := func(o *op, unfinished func(*op) bool) {
		if !unfinished(o) {
			return
		}
		peers := o.peers() &^ (1 << c.params.Rank)
		if !unfinished(o) { // The other ranks' entries may have been reused meanwhile.
			return
		}
		if o.capture == nil && o.done() { // Only its own stream has yet to deliver the output.
			peers = 0
		}
		if o.capture != nil && o.cell.replayed.Swap(0) != 0 {
			c.ids++
			o.watchID = c.ids
		}
		out = append(out, call.Waiting{Record: o.entry.Record, ID: call.SharedGPUIDs | o.watchID, Timeout: o.timeout, Peers: ranksIn(peers),
			Queued: !c.board.ready(o.name), Alone: o.posted && o.mailbox == 0 && o.entry.leader.Load() == 0})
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
	b, e := &o.comm.board, o.entry
	var missing uint64
	switch {
	case o.mailbox != 0:
	case !call.PointToPoint(e.Kind):
		m, _, _ := b.meeting(e.Seq)
		missing = o.needs() &^ m.arrived.Load()
	case o.posted:
		missing = o.needs()
	}
	leader := name(e.leader.Load()) // It is set before the meeting is cleared.
	if leader == 0 || o.mailbox != 0 && leader != o.name {
		return missing
	}
	peers := 1<<leader.rank() | b.entry(leader).stagers.Load() | o.suspect
	for _, n := range b.members(leader, e.Kind) {
		if !b.ready(n) {
			peers |= 1 << n.rank()
		}
	}
	return peers & o.needs()
}

// Busy reports whether Waiting may grow with no further Enqueue or Run: one is in progress, or a graph exists.
func (c *Comm) Busy() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return !c.closed && !c.aborted.Load() && (c.users > 0 || c.graphs > 0)
}

// ReplaysQueued reports whether a graph has been launched whose calls have yet to end. Waiting lists those only once their stream
// has reached them.
func (c *Comm) ReplaysQueued() bool {
	c.mu.Lock()
	hasGraphs := c.graphs > 0
	c.mu.Unlock()
	d := c.device.Load()
	var s session
	defer s.leave()
	if !hasGraphs || c.aborted.Load() || s.enter(d) != nil {
		return false
	}
	for _, graph := range c.captures {
		if reached, err := d.Reached(graph.replayed); !reached && err == nil { // A lost context runs nothing more.
			return true
		}
	}
	return false
}

// Captured reports whether a CUDA graph has one of its calls.
func (c *Comm) Captured() bool {
	if d := c.device.Load(); d != nil {
		d.sweepNow() // notices graphs that have been destroyed
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.graphs > 0
}

// Freed reports whether a closed Comm holds nothing any more, nor its GPU if it was the last there.
func (c *Comm) Freed() bool {
	d := c.device.Load()
	if d == nil {
		return true
	}
	d.sweepNow()
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.freed
}

// Allocated is the bytes of its arena, and of the pools on its GPU.
func (c *Comm) Allocated() (bytes int) {
	d := c.device.Load()
	if d == nil {
		return 0
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	if c.peers != nil {
		bytes = c.peers.Allocated()
	} else if c.chosen.Load() && c.relay != nil && c.relay.yard.own != nil {
		bytes = c.arenaBytes()
	}
	if d.bounce.addr != 0 && !d.closed {
		bytes += d.sizes.bounce + d.sizes.graphBounce
	}
	for _, p := range []*pool{&d.pool, &d.graphPool} {
		if p.addr != 0 && !d.closed {
			bytes += p.bytes
		}
	}
	return bytes
}

// Last returns the last call issued, or zero, and the number of collectives on the board.
func (c *Comm) Last() (call.Record, uint64) {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.journal.Last(), c.led
}

// History copies the journal. That of relayed calls has no leads: the host path has them.
func (c *Comm) History() call.History {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.journal.History(c.led)
}
