package host

import (
	"slices"
	"time"

	"goccl/core/internal/call"
	"goccl/core/internal/exec"
)

// enterPassively locks the engine for a caller that is not on the data path and waits for no task. The caller defers leave.
func (c *Comm) enterPassively() driver {
	c.engine.lock()
	return driver{Engine: c.engine, locked: true, passive: true}
}

// receiveAll takes in all that has arrived. It does nothing for a communicator that has ended, whose engine may be closed.
func (d *driver) receiveAll(c *Comm) {
	if !c.ended && d.sweep() {
		d.passive = false
	}
}

// Waiting takes in all that has arrived, fails the communicator if that shows a disagreement, and appends the calls
// that are being worked on.
func (c *Comm) Waiting(out []call.Waiting) []call.Waiting {
	d := c.enterPassively()
	defer d.leave()
	d.receiveAll(c)
	if c.ended {
		return out
	}
	excused := false
	for rank := range c.channels {
		c.auditChannel(&c.channels[rank])
		excused = excused || c.channels[rank].isExcused()
	}
	if excused && c.unfinished > 0 && !c.ended && c.advance() { // No frame has told the engine of that.
		c.markChanged()
		d.passive = false
	}
	add := func(t *Task, peers []int) *call.Waiting {
		out = append(out, call.Waiting{Record: call.Record{Signature: t.Signature, Rank: c.Rank},
			ID: t.id, Timeout: t.Timeout, Peers: peers, Blocks: c.CUDA})
		waiting := &out[len(out)-1]
		t.addWaiters(waiting)
		return waiting
	}
	if t := c.collectives.first(); t != nil {
		if c.task == nil {
			c.begin(t, c.completed+1)
		}
		peers, leaving := c.awaitedRanks()
		waiting := add(t, peers)
		waiting.Seq, waiting.Leaving = c.completed+1, leaving
		if last := len(peers) - 1; last >= 0 && peers[last] == c.Size { // The servers in turn wait for other ranks.
			others, atServer := c.reducer.Waits()
			waiting.Peers, waiting.Leaving, waiting.AtServer = append(peers[:last], others...), append(leaving, others...), atServer
			waiting.Reduced = true
		}
		for _, later := range c.collectives.all()[1:] { // whoever waits for a later collective waits for this one
			later.addWaiters(waiting)
		}
	}
	for t := range c.wildcard.all {
		add(t, nil)
	}
	for _, ch := range c.busy {
		peers := []int{ch.rank}
		for stage := range ch.stages {
			for _, t := range ch.stages[stage].all() {
				if stage != flushing || ch.port.remote != nil || !ch.isFlushed(t) { // Its peer may have read it all, and gone.
					add(t, peers).Granted = stage == filling
				}
			}
		}
		for stage := range ch.unmatched {
			for t := range ch.unmatched[stage].all {
				add(t, peers)
			}
		}
	}
	return out
}

// addWaiters records in waiting the threads that wait for t. A thread that left within the last second still counts, because
// some callers wait in short slices.
func (t *Task) addWaiters(waiting *call.Waiting) {
	if t.waiters == 0 && (t.leftAt == 0 || uptime()-t.leftAt > time.Second) {
		return
	}
	waiting.Blocks = true
	for _, id := range t.threads {
		if id != 0 && !slices.Contains(waiting.Threads, id) {
			waiting.Threads = append(waiting.Threads, id)
		}
	}
}

// Unreceived returns a message from rank with the tag that has arrived, or been offered, and that no receive has asked for.
func (c *Comm) Unreceived(rank int, tag int32) (call.Record, bool) {
	d := c.enterPassively()
	defer d.leave()
	d.receiveAll(c)
	a := c.channels[rank].unexpected.find(uint32(tag))
	if a == nil {
		return call.Record{}, false
	}
	return call.Record{Signature: a.header().signature(c), Rank: rank}, true
}

// awaitedRanks lists the ranks that have yet to send something for the running collective, or to be sent something. leaving
// are those of them for which frames have only to leave.
func (c *Comm) awaitedRanks() (ranks, leaving []int) {
	receives, sends := make([]int, c.Size+1), make([]int, c.Size+1)
	for i, step := range c.program.steps {
		left, tiles := 0, c.tilesIn(c.block(step.Like).Count)
		for _, l := range c.lanes {
			if i < l.step {
				l.tile += c.program.lanes
			}
			left += max(tiles-l.tile+c.program.lanes-1, 0) / c.program.lanes
		}
		for _, from := range step.receives {
			receives[from.rank] += left
		}
		for _, to := range step.sends {
			sends[to.rank] += left
		}
	}
	pending := make([]bool, c.Size+1)
	for _, ch := range c.program.remotePeers {
		pending[ch.rank] = !ch.hasLeft(ch.lastSent)
	}
	for ch := range c.allChannels {
		rank := ch.rank
		for a := range ch.waitingTiles {
			if a.header().seq == c.header.seq {
				receives[rank]--
			}
		}
		if receives[rank] > 0 || sends[rank] > 0 || ch.tileRecalled || ch.tileReferences.collect(ch.port.direct) > 0 {
			ranks = append(ranks, rank)
		} else if pending[rank] {
			ranks, leaving = append(ranks, rank), append(leaving, rank)
		}
	}
	return ranks, leaving
}

// TilesFrom takes in all that has arrived, and counts the tiles that have ever come from a rank.
func (c *Comm) TilesFrom(rank int) uint64 {
	d := c.enterPassively()
	defer d.leave()
	d.receiveAll(c)
	return c.channels[rank].tilesReceived
}

// Correspondents lists the ranks that have been given a message or a put.
func (c *Comm) Correspondents() (ranks []int) {
	c.engine.lock()
	defer c.engine.mu.Unlock()
	for rank := range c.channels {
		if ch := &c.channels[rank]; ch.sent > 0 || ch.queued() > 0 {
			ranks = append(ranks, rank)
		}
	}
	return ranks
}

// Status describes this rank to the rank asker, with the last few collectives up to number seq.
func (c *Comm) Status(asker int, seq uint64) exec.Status {
	const recent = 8
	d := c.enterPassively()
	defer d.leave()
	d.receiveAll(c)
	s := exec.Status{Idle: c.unfinished == 0 && !c.interrupted, Issued: c.issued, Completed: c.completed, Last: c.journal.Last(),
		Sent: c.channels[asker].sent, Matched: c.channels[asker].matched, Tiles: c.channels[asker].tilesSent}
	s.Queued, s.Arrived = c.channels[asker].queued(), s.Matched+uint64(c.channels[asker].unexpected.len())
	oldest := c.lastID + 1
	for _, ch := range c.busy {
		for stage := range ch.unmatched {
			for t := range ch.unmatched[stage].all {
				if t.id < oldest {
					oldest, s.Unmatched = t.id, &call.Record{Signature: t.Signature, Rank: c.Rank}
				}
			}
		}
	}
	seq = min(seq, c.issued)
	for i := seq - min(seq, recent); i < seq; i++ {
		if record, ok := c.recordOf(i + 1); ok {
			s.Recent = append(s.Recent, record)
		}
	}
	return s
}

// Compare returns the first disagreement between another rank's status and this rank's calls.
func (c *Comm) Compare(theirs *exec.Status) error {
	c.engine.lock()
	defer c.engine.mu.Unlock()
	for _, record := range theirs.Recent {
		if ours, ok := c.recordOf(record.Seq); ok && !call.Agree(ours, record) {
			return call.Mismatch(ours, record)
		}
	}
	return nil
}

// History copies the journal.
func (c *Comm) History() call.History {
	c.engine.lock()
	defer c.engine.mu.Unlock()
	return c.journal.History(c.completed)
}
