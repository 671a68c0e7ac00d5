package sched

import (
	"slices"
	"time"

	"goccl/core/internal/call"
	"goccl/core/internal/fault"
	"goccl/core/internal/gpu/kernels"
	"goccl/internal/clock"
)

// unfinished counts the eager calls that have not ended. It needs mu.
func (c *Comm) unfinished() int {
	for ended := c.status.Ended.Load(); c.oldest < c.issued && (c.lost || c.flights[c.oldest%inFlight].Seq <= ended); {
		c.oldest++
	}
	return c.issued - c.oldest
}

// longWait returns the run that has had a long wait and not ended, above its sequence number, or else zero. It needs mu.
func (c *Comm) longWait() uint64 {
	if w := c.status.Waiting.Load(); uint32(w>>32) == c.status.EndedRuns.Load()+1 && !c.lost {
		return w
	}
	return 0
}

// Outcome reports whether an eager call needs its buffers no longer, and whether it did its work. Once a kernel has quit, later
// ones count as ended, though they may be queued behind its hold. It needs no context.
func (c *Comm) Outcome(seq uint64) (ended, well bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.lost || c.status.Quit.Load() != 0 || c.status.Ended.Load() >= seq, c.status.Finished.Load() >= seq
}

// Busy reports whether a kernel may be waiting for another rank.
func (c *Comm) Busy() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.busySide || c.unfinished() > 0 || c.longWait() != 0
}

// Waiting appends the calls that hold up the rest, or finds ranks that replay different graphs. It needs no context, but
// must not overlap Close.
func (c *Comm) Waiting(out []call.Waiting) ([]call.Waiting, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	add := func(f flight, id uint64, needs func(*seat) bool) {
		w := call.Waiting{Record: f.Record, ID: id, Timeout: f.timeout, Queued: c.longWait() == 0}
		for rank, s := range c.seats {
			if rank != c.Rank && needs(s) {
				w.Peers = append(w.Peers, rank)
			}
		}
		out = append(out, w)
	}
	wait := c.longWait()
	if f, ok := c.captured[uint32(wait)]; ok && wait != 0 {
		run := uint32(wait >> 32)
		for rank, s := range c.seats {
			if theirs := s.pinned.status.Waiting.Load(); uint32(theirs>>32) == run && theirs != wait {
				return out, fault.New(fault.Mismatch, "ranks disagree in a graph's replay\n  rank %d: %v\n  rank %d: call %d\n"+
					"This communicator has failed. Replay graphs in the same order on every rank.", c.Rank, f.Record, rank, uint32(theirs))
			}
		}
		add(f, call.PeerReplayIDs|uint64(run), func(s *seat) bool { return int32(s.pinned.status.FinishedRuns.Load()-run) < 0 })
	}
	if c.unfinished() > 0 {
		f := c.flights[c.oldest%inFlight]
		add(f, call.PeerIDs|f.Seq, func(s *seat) bool { return s.pinned.status.Finished.Load() < f.Seq })
	} else if late := func(s *seat) bool { return s.posted.Load() < c.latest.Seq }; slices.ContainsFunc(c.seats, late) {
		add(c.latest, call.PeerIDs|c.latest.Seq, late) // A call that only sent has yet to be compared.
	}
	return out, nil
}

// Stop ends every wait of this rank's kernels, now and later. One that has offered its buffers first waits until no peer's
// kernel can touch them: for grace after that peer has gone, and for limit at most. It needs no context, and does not block.
func (c *Comm) Stop(gone func(rank int) bool, grace, limit time.Duration) {
	order := func(bits uint32) (open bool) {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.status.Stop.Or(bits)
		return !c.closed
	}
	order(kernels.StopBit)
	fault.Go(func(error) {}, func() {
		defer order(^uint32(0))
		var left uint32
		for start := clock.Now(); clock.Since(start) < limit && order(left); time.Sleep(grace) {
			for rank := range c.size {
				if gone(rank) {
					left |= 1 << rank
				}
			}
		}
	})
}

// Stuck reports whether a kernel has been in one long wait since it was last asked.
func (c *Comm) Stuck() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	before := c.stuckIn
	c.stuckIn = c.longWait()
	return before != 0 && before == c.stuckIn
}

// Tend is called now and then. It is told whether a graph has any of the calls, and whether more calls or replays can come. It fails,
// once, if the context is lost, as after a fault in any kernel of the process.
func (c *Comm) Tend(graphs, more bool) (err error) {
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
