package sched

// This file tells the monitor of the collectives, and stops them. Nothing here makes a driver call.

import (
	"fmt"
	"slices"

	"goccl/core/internal/call"
	"goccl/core/internal/exec"
	"goccl/core/internal/fault"
	"goccl/core/internal/gpu/device"
	"goccl/core/internal/gpu/kernels"
	"goccl/core/internal/gpu/poll"
	"goccl/internal/clock"
)

// oldest returns the first eager call that has been launched and has not ended. It needs mu.
func (c *Comm) oldest() (_ posted, found bool) {
	if len(c.inFlight) == 0 || c.connections.Lost() {
		return posted{}, false
	}
	ended := c.status.Ended.Load()
	if i := slices.IndexFunc(c.inFlight, func(l launched) bool { return l.Seq > ended && l.Seq != c.refused }); i >= 0 {
		return c.inFlight[i].posted, true
	}
	return posted{}, false
}

// longWait is zero unless the present kernel has said that it has waited long. Then the high half counts the kernels run so far,
// replays included, and the low half is the call's sequence number. It needs mu.
func (c *Comm) longWait() uint64 {
	if c.status == nil || c.connections.Lost() || c.pacing && c.Aborted() { // That call never gets its last round.
		return 0
	}
	if w := c.status.Waiting.Load(); uint32(w>>32) == c.status.EndedRuns.Load()+1 {
		return w
	}
	return 0
}

// outcome reports whether an eager call needs its buffers no longer, and whether it did its work. Once a kernel has quit, later
// ones count as ended, though they may be queued behind its hold.
func (c *Comm) outcome(seq uint64) (ended, well bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	ended = c.connections.Lost() || c.closed || c.status.Quit.Load() != 0 || c.status.Ended.Load() >= seq || seq > c.launched && c.Aborted()
	return ended, c.status.Finished.Load() >= seq
}

func (c *Comm) Spinning() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	_, unfinished := c.oldest()
	return unfinished || c.longWait() != 0 || c.pacing && !c.Aborted()
}

// Stuck reports whether a kernel has been in one long wait since it was last asked.
func (c *Comm) Stuck() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	before := c.stuckIn
	c.stuckIn = c.longWait()
	return before != 0 && before == c.stuckIn
}

// Waiting appends the calls that hold up the rest.
func (c *Comm) Waiting(out []call.Waiting) []call.Waiting {
	unsettled := c.connections.Unsettled()
	c.mu.Lock()
	defer c.mu.Unlock()
	wait := c.longWait()
	add := func(p posted, id uint64) *call.Waiting {
		out = append(out, call.Waiting{Record: p.Record, ID: id, Timeout: p.timeout, Queued: wait == 0 || uint32(wait) != uint32(p.Seq)})
		w := &out[len(out)-1]
		if !w.Queued {
			w.Peers = c.awaited(uint32(wait >> 32))
			if run, _ := c.status.WaitsFor(c.Size); run == uint32(wait>>32) { // The reducing servers in turn wait for other ranks.
				w.Leaving, w.AtServer = c.connections.Proxy.Servers.Waits()
				w.Reduced = true
				w.Peers = append(w.Peers, w.Leaving...)
			}
		}
		return w
	}
	if l, found := c.captured[uint32(wait)]; found && wait != 0 {
		add(l.posted, call.PeerReplayIDs|wait>>32)
	}
	if p, found := c.oldest(); found {
		add(p, call.PeerIDs|p.Seq)
	}
	if p, found := c.recordOf(c.launched + 1); found && p.Seq != c.lastEager {
		if w := add(p, call.PeerIDs|p.Seq); !c.pacing {
			w.Peers, w.Queued = unsettled, len(unsettled) == 0
		}
	}
	return out
}

// awaited lists the ranks that a run has waited for. If one has sent a tile of another call, only that one matters. It needs mu.
func (c *Comm) awaited(run uint32) (ranks []int) {
	if rank, _, found := c.stray(); found {
		return []int{rank}
	}
	for rank := range c.Size {
		if waiter, question := c.status.WaitsFor(rank); waiter == run && c.connections.Needs(rank, true, question) {
			ranks = append(ranks, rank)
		}
	}
	return ranks
}

// stray returns a rank whose tile does not belong to the call that has met it, and the low bits of its own call's number. It needs mu.
func (c *Comm) stray() (rank int, seq uint32, found bool) {
	word := c.status.Stray.Load()
	return int(word>>32) - 1, uint32(word), word != 0
}

// Report adds the collectives up to number seq to a status.
func (c *Comm) Report(s *exec.Status, _ int, seq uint64) {
	const recent = 8
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.status == nil {
		return
	}
	_, unfinished := c.oldest()
	s.Completed, s.Running, s.Idle = c.status.Finished.Load(), c.longWait(), s.Idle && !unfinished && c.status.Quit.Load() == 0
	seq = min(seq, c.posted)
	for i := seq - min(seq, recent); i < seq; i++ {
		if p, known := c.recordOf(i + 1); known {
			s.Recent = append(s.Recent, p.Record)
		}
	}
}

// AddLeads replaces the times at which this rank made its calls, if the ranks' clocks cannot be compared. A rank that comes early runs
// its kernel for that much longer.
func (c *Comm) AddLeads(h *call.History) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.durations.Addr == 0 || c.closed {
		return
	}
	durations := device.At[kernels.Durations](c.durations)
	h.Leads, h.Until = nil, c.status.Finished.Load()
	h.From = h.Until - min(h.Until, uint64(len(durations))/2) // The rest of the ring may be overwritten meanwhile.
	for seq := h.From + 1; seq <= h.Until; seq++ {
		if took, known := durations.Of(seq); known {
			p, _ := c.recordOf(seq)
			h.Leads = append(h.Leads, call.Lead{Seq: seq, By: took, Kind: p.Kind, Root: p.Root})
		}
	}
}

// Compare returns the first disagreement between another rank's status and this rank's collectives.
func (c *Comm) Compare(theirs *exec.Status) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, record := range theirs.Recent {
		if ours, known := c.recordOf(record.Seq); known && !call.Agree(ours.Record, record) {
			return call.Mismatch(ours.Record, record)
		}
	}
	wait, other := c.longWait(), theirs.Last.Rank
	if wait == 0 || theirs.Last.Kind == 0 {
		return nil
	}
	rank, theirSeq, strayed := c.stray()
	if theirs.Running>>32 == wait>>32 && theirs.Running != wait {
		rank, theirSeq, strayed = other, uint32(theirs.Running), true
	}
	if !strayed || rank != other {
		return nil
	}
	return c.explainStray(uint32(wait), other, theirSeq, theirs.Recent)
}

// explainStray is for ranks whose signatures agree. It needs mu.
func (c *Comm) explainStray(ownSeq uint32, other int, theirSeq uint32, theirs []call.Record) error {
	own, _ := c.recordOf(c.posted - uint64(uint32(c.posted)-ownSeq))
	_, replays := c.captured[ownSeq]
	_, theyReplay := c.captured[theirSeq]
	switch i := slices.IndexFunc(theirs, func(r call.Record) bool { return r.Seq == own.Seq }); {
	case ownSeq != theirSeq && (replays || theyReplay):
		return fault.New(fault.Mismatch, "ranks disagree in a graph's replay\n  rank %d: %v\n  rank %d: call %d\n"+
			"This communicator has failed. Replay graphs in the same order on every rank.", c.Rank, own.Record, other, theirSeq)
	case ownSeq == theirSeq && i >= 0:
		return call.Mismatch(own.Record, theirs[i])
	default:
		return call.Unmatched(own.Record, other, fmt.Sprint("sent other data, for its call ", theirSeq))
	}
}

// Abort ends every wait of this rank's kernels, now and later. One that has offered its buffers first waits until no peer's kernel can
// touch them: for a moment after that peer has gone, and for kernels.Longest at most.
func (c *Comm) Abort() {
	c.connections.Abort()
	if !c.OffersBuffers.Load() {
		return
	}
	// Besides the stop bit, the kernel reads a bit for each rank that it need not wait for.
	tell := func(bits uint32) (open bool) {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.status.Stop.Or(bits)
		return !c.closed
	}
	fault.Go(func(error) {}, func() {
		defer tell(^uint32(0))
		var exited uint32 // as of the last poll, which was a moment ago
		start := clock.Now()
		poll.Every(device.ExitGrace, func() bool {
			if clock.Since(start) >= kernels.Longest {
				return true
			}
			open := tell(exited)
			for rank := 0; open && rank < c.Size; rank++ {
				if c.Gone(rank) {
					exited |= 1 << rank
				}
			}
			return !open
		})
	})
}
