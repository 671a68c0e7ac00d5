package sched

import (
	"slices"
	"time"

	"goccl/core/internal/call"
	"goccl/core/internal/fault"
	"goccl/core/internal/gpu/kernels"
	"goccl/core/internal/gpu/poll"
	"goccl/internal/clock"
)

// unfinished counts the eager calls that have not ended. It needs mu.
func (c *endpoint) unfinished() int {
	for ended := c.status.Ended.Load(); c.oldest < c.issued && (c.lost || c.launches[c.oldest%inFlight].Seq <= ended); {
		c.oldest++
	}
	return c.issued - c.oldest
}

// longWait is zero unless the present kernel has said that it has waited long. Then the high half counts the kernels run so far,
// replays included, and the low half is the call's sequence number. It needs mu.
func (c *endpoint) longWait() uint64 {
	if w := c.status.Waiting.Load(); uint32(w>>32) == c.status.EndedRuns.Load()+1 && !c.lost {
		return w
	}
	return 0
}

// Outcome reports whether an eager call needs its buffers no longer, and whether it did its work. Once a kernel has quit, later
// ones count as ended, though they may be queued behind its hold. It needs no context.
func (c *endpoint) Outcome(seq uint64) (ended, well bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.lost || c.status.Quit.Load() != 0 || c.status.Ended.Load() >= seq, c.status.Finished.Load() >= seq
}

// Busy reports whether a kernel may be waiting for another rank.
func (c *endpoint) Busy() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.busySide || c.unfinished() > 0 || c.longWait() != 0
}

// Waiting appends the calls that hold up the rest, or finds ranks that replay different graphs. It needs no context, but
// must not overlap Close.
func (c *endpoint) Waiting(out []call.Waiting) ([]call.Waiting, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	add := func(f launchRecord, id uint64, needs func(*rankState) bool) {
		w := call.Waiting{Record: f.Record, ID: id, Timeout: f.timeout, Queued: c.longWait() == 0}
		for rank, s := range c.ranks {
			if rank != c.Rank && needs(s) {
				w.Peers = append(w.Peers, rank)
			}
		}
		out = append(out, w)
	}
	wait := c.longWait()
	if f, ok := c.captured[uint32(wait)]; ok && wait != 0 {
		run := uint32(wait >> 32)
		for rank, s := range c.ranks {
			if theirs := s.pinned.status.Waiting.Load(); uint32(theirs>>32) == run && theirs != wait {
				return out, fault.New(fault.Mismatch, "ranks disagree in a graph's replay\n  rank %d: %v\n  rank %d: call %d\n"+
					"This communicator has failed. Replay graphs in the same order on every rank.", c.Rank, f.Record, rank, uint32(theirs))
			}
		}
		add(f, call.PeerReplayIDs|uint64(run), func(s *rankState) bool { return int32(s.pinned.status.FinishedRuns.Load()-run) < 0 })
	}
	if c.unfinished() > 0 {
		f := c.launches[c.oldest%inFlight]
		add(f, call.PeerIDs|f.Seq, func(s *rankState) bool { return s.pinned.status.Finished.Load() < f.Seq })
	} else if late := func(s *rankState) bool { return s.posted.Load() < c.latest.Seq }; slices.ContainsFunc(c.ranks, late) {
		add(c.latest, call.PeerIDs|c.latest.Seq, late) // A call that only sent has yet to be compared.
	}
	return out, nil
}

// Stop ends every wait of this rank's kernels, now and later. One that has offered its buffers first waits until no peer's
// kernel can touch them: for grace after that peer has gone, and for limit at most. It needs no context, and does not block.
func (c *endpoint) Stop(gone func(rank int) bool, grace, limit time.Duration) {
	// Besides the stop bit, the kernel reads a bit for each rank that it need not wait for.
	tell := func(bits uint32) (open bool) {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.status.Stop.Or(bits)
		return !c.closed
	}
	tell(kernels.StopBit)
	fault.Go(func(error) {}, func() {
		defer tell(^uint32(0))
		var exited uint32 // as of the last poll, which was grace ago
		start := clock.Now()
		poll.Every(grace, func() bool {
			if clock.Since(start) >= limit {
				return true
			}
			open := tell(exited)
			for rank := 0; open && rank < c.size; rank++ {
				if gone(rank) {
					exited |= 1 << rank
				}
			}
			return !open
		})
	})
}

// Stuck reports whether a kernel has been in one long wait since it was last asked.
func (c *endpoint) Stuck() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	before := c.stuckIn
	c.stuckIn = c.longWait()
	return before != 0 && before == c.stuckIn
}

// Poll is called now and then. It is told whether a graph has any of the calls, and whether more calls or replays can come. It
// fails, once, if the context is lost, as after a fault in any kernel of the process.
func (c *endpoint) Poll(graphs, more bool) (err error) {
	switch {
	case c.busySide && c.status.Stop.Load() != 0: // nobody waits for the self-test any more
		_, err = c.sideFinished()
	case c.sideDone != 0 && !c.lost && c.Busy():
		_, err = c.GPU.Reached(c.sideDone) // for its error
	}
	c.mu.Lock()
	c.lost = c.lost || err != nil
	if !graphs {
		clear(c.captured)
	}
	c.mu.Unlock()
	if !more && !c.Busy() {
		c.own.retired.Store(true)
	}
	return err
}
