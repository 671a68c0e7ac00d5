package gpu

import (
	"context"
	"slices"
	"time"

	"goccl/core/internal/call"
	"goccl/core/internal/fault"
)

const (
	// verdictDelay is how long a symptom waits for its cause to arrive over the control plane.
	verdictDelay = 500 * time.Millisecond
	// exitGrace is how long a process's kernels may outlive the news of its exit.
	exitGrace = 100 * time.Millisecond
	// kernelLimit is longer than any of our kernels runs. It ends the wait for a host that stopped between launches.
	kernelLimit = 10 * time.Second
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
		if o.capture != nil && o.cell.replayed.Swap(0) != 0 {
			c.ids++
			o.watchID = c.ids
		}
		out = append(out, call.Waiting{Record: o.entry.Record, ID: call.BoardIDs | o.watchID, Timeout: o.timeout, Peers: ranksIn(peers),
			Alone: o.posted && o.mailbox == 0 && o.entry.leader.Load() == 0})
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

// noticeAbort fails the communicator if another rank has aborted on the board and no word of it has come.
func (c *Comm) noticeAbort() {
	switch rank := c.board.failed().Load(); {
	case rank == 0:
	case c.noticed.IsZero():
		c.noticed = time.Now()
	case time.Since(c.noticed) > verdictDelay:
		fault.Go(c.params.Fail, func() { c.params.Fail(abortedBy(rank)) })
	}
}

// Check fails the communicator if another rank's abort has stopped one of this rank's calls. A leader's stream does not
// wait for its own done flag, so it can run past such a call before the news comes.
func (c *Comm) Check() {
	if !c.chosen.Load() || c.relay != nil {
		return
	}
	var aborter uint32
	c.mu.Lock()
	if !c.freed && c.board.failed().Load() != 0 &&
		(slices.ContainsFunc(c.live, (*op).unfinished) || c.replaying()) {
		aborter = c.board.failed().Load()
	}
	c.mu.Unlock()
	for start := time.Now(); aborter != 0 && c.params.Err() == nil; time.Sleep(time.Millisecond) {
		if time.Since(start) > verdictDelay {
			c.params.Fail(abortedBy(aborter))
		}
	}
}

func abortedBy(failed uint32) error {
	return fault.New(fault.Aborted, "rank %d aborted the communicator", failed-1)
}

// Busy reports whether Waiting may grow with no further Enqueue or Run: one is in progress, or a graph exists.
func (c *Comm) Busy() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return !c.closed && !c.aborted.Load() && (c.users > 0 || c.graphs > 0)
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

// Abort releases this rank's streams, for good, once no kernel of any rank can touch its buffers. It does not block.
// The communicator's error must be set. Gone tells whether a rank's process has exited.
func (c *Comm) Abort(gone func(rank int) bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.unused() || c.aborted.Swap(true) {
		return
	}
	if c.params.Board != nil {
		c.board.header().bell.ring()
	}
	if c.relay.release(); c.peers != nil {
		c.peers.Stop(gone, exitGrace, kernelLimit)
	}
	if len(c.captured) == 0 && !slices.ContainsFunc(c.live, (*op).unfinished) { // Peers may be finishing its last call.
		c.released.Store(true)
		return
	}
	c.board.failed().CompareAndSwap(0, uint32(c.params.Rank+1))
	fault.Go(c.params.Fail, func() {
		defer c.release()
		c.awaitKernels(gone)
	})
}

// awaitKernels returns when the kernels that began before the board's failed word was set have ended. Later ones do
// nothing.
func (c *Comm) awaitKernels(gone func(rank int) bool) {
	limit := time.Now().Add(kernelLimit)
	for rank := range c.params.Size {
		deadline := limit
		for n := range c.board.slots(rank) {
			pause := newPause(context.Background())
			for c.board.cell(n).active.Load() != 0 && time.Now().Before(deadline) {
				if deadline.Equal(limit) && gone(rank) {
					deadline = time.Now().Add(exitGrace)
				}
				_ = pause.wait()
			}
		}
	}
}

// release opens every flag that this rank's streams may wait on. It leaves other ranks' done flags alone: each must
// have its error set before its streams go on.
func (c *Comm) release() {
	c.mu.Lock()
	defer c.mu.Unlock()
	for rank := range c.params.Size {
		for n := range c.board.slots(rank) {
			cell := c.board.cell(n)
			cell.ready.released.Store(1)
			cell.filled.released.Store(1)
			if rank == c.params.Rank {
				cell.served.released.Store(1)
				cell.done.released.Store(1)
			}
		}
	}
	c.released.Store(true)
}
