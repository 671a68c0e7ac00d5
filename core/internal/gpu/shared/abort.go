package shared

import (
	"cmp"
	"context"
	"slices"
	"time"

	"goccl/core/internal/fault"
	"goccl/core/internal/gpu/kernels"
	"goccl/internal/clock"
)

// exitGrace is how long a process's kernels may outlive the news of its exit.
const exitGrace = 100 * time.Millisecond

// Abort ends the waits of this rank's streams, for good, once no kernel of any rank can touch its buffers. The streams of failed
// calls are then held (guard.go). It does not block. The communicator's error must be set. Gone tells whether a rank's process
// has exited.
func (c *Comm) Abort(gone func(rank int) bool) {
	c.holds.Fail(cmp.Or(c.params.Err(), errDestroyed))
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.unused() || c.aborted.Swap(true) {
		return
	}
	if c.params.Board != nil {
		c.board.header().bell.ring()
	}
	c.relay.release()
	if c.peers != nil {
		c.peers.Stop(gone, exitGrace, kernels.Longest)
	}
	if len(c.captured) == 0 && !slices.ContainsFunc(c.live, (*op).unfinished) { // Peers may be finishing its last call.
		c.released.Store(true)
		return
	}
	c.board.failed().CompareAndSwap(0, uint32(c.params.Rank+1))
	for n := range c.board.slots(c.params.Rank) {
		c.board.cell(n).stopped.Store(1)
	}
	fault.Go(c.params.Fail, func() {
		defer c.release()
		c.awaitKernels(gone)
	})
}

// awaitKernels returns when the kernels that began before the board's failed word was set have ended. Later ones do
// nothing.
func (c *Comm) awaitKernels(gone func(rank int) bool) {
	limit := clock.Now().Add(kernels.Longest) // for a host that stopped between launches
	for rank := range c.params.Size {
		deadline := limit
		for n := range c.board.slots(rank) {
			pause := newPause(context.Background())
			for c.board.cell(n).active.Load() != 0 && clock.Now().Before(deadline) {
				if deadline == limit && gone(rank) {
					deadline = clock.Now().Add(exitGrace)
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
				cell.delivered.released.Store(1)
			}
		}
	}
	c.released.Store(true)
}

// noticeAbort fails the communicator if another rank has aborted on the board and no word of it has come.
func (c *Comm) noticeAbort() {
	switch rank := c.board.failed().Load(); {
	case rank == 0:
	case c.noticed.IsZero():
		c.noticed = clock.Now()
	case clock.Since(c.noticed) > fault.VerdictDelay:
		fault.Go(c.params.Fail, func() { c.params.Fail(abortedBy(rank)) })
	}
}

// Check fails the communicator if another rank's abort has stopped one of this rank's calls. The kernels see that
// before the news comes.
func (c *Comm) Check() {
	if !c.chosen.Load() || c.relay != nil {
		return
	}
	var aborter uint32
	c.mu.Lock()
	if !c.freed && c.board.failed().Load() != 0 &&
		(slices.ContainsFunc(c.live, func(o *op) bool { return o.unfinished() && !o.done() }) || c.replaying()) {
		aborter = c.board.failed().Load()
	}
	c.mu.Unlock()
	for start := clock.Now(); aborter != 0 && c.params.Err() == nil; time.Sleep(time.Millisecond) {
		if clock.Since(start) > fault.VerdictDelay {
			c.params.Fail(abortedBy(aborter))
		}
	}
}

func abortedBy(failed uint32) error {
	return fault.New(fault.Aborted, "rank %d aborted the communicator", failed-1)
}
