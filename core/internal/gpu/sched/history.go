package sched

import (
	"slices"
	"time"

	"goccl/core/internal/call"
	"goccl/core/internal/gpu/device"
	"goccl/core/internal/gpu/rounds"
)

// recentKept is more than a rank can have unfinished.
const recentKept = 2 * rounds.MostQueued

// history is a rank's collectives. Comm.mu guards it. The lists and lastEager are changed only with the device's lock too.
type history struct {
	posted, launched uint64 // sequence numbers; calls are launched in their order
	lastEager        uint64 // that has been launched
	pacing           bool   // the host waits for the call whose turn it is
	refused          uint64 // a call that the driver has refused to launch, and so will never end

	recent   []posted            // by sequence number, as a ring
	inFlight []launched          // the eager calls, until they are seen to have ended
	queued   int                 // their weight
	captured map[uint32]launched // by the low bits of their sequence numbers
	stuckIn  uint64              // the long wait that Stuck last saw
}

type posted struct {
	call.Record
	timeout time.Duration
}

type launched struct {
	posted
	graph  *device.Graph
	pinned []device.Pinned
	weight int
}

// post returns a new call's sequence number.
func (c *Comm) post(made *device.Call) uint64 {
	c.Mu.Lock()
	defer c.Mu.Unlock()
	c.mu.Lock()
	defer c.mu.Unlock()
	c.posted++
	entry := posted{*c.AddToJournal(&made.Call, c.posted), made.Timeout}
	c.RecordCallTime(c.posted)
	if len(c.recent) < recentKept {
		c.recent = append(c.recent, entry)
	}
	c.recent[(c.posted-1)%recentKept] = entry
	return c.posted
}

// recordOf returns a collective that is recent, or is in a graph. It needs mu.
func (h *history) recordOf(seq uint64) (_ posted, known bool) {
	if l, found := h.captured[uint32(seq)]; found && l.Seq == seq {
		return l.posted, true
	}
	if seq == 0 || seq > h.posted || seq+recentKept <= h.posted {
		return posted{}, false
	}
	return h.recent[(seq-1)%recentKept], true
}

// hasTurn reports whether a call is the next to be launched, and the GPU is not too far behind. It needs the device's lock.
func (c *Comm) hasTurn(o *op) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	ended, count := c.status.Ended.Load(), 0
	for ; count < len(c.inFlight) && c.inFlight[count].Seq <= ended; count++ {
		c.queued -= c.inFlight[count].weight
		c.returnPinned(&c.inFlight[count])
	}
	c.inFlight = slices.Delete(c.inFlight, 0, count)
	return c.launched+1 == o.seq && (o.graph != nil || c.queued < rounds.MostQueued)
}

func (c *Comm) returnPinned(l *launched) {
	for _, p := range l.pinned {
		c.ReturnPinned(p)
	}
}

func (c *Comm) setPacing() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.pacing = true
}

// record precedes a call's last rounds. It needs the device's lock.
func (c *Comm) record(o *op, roundCount int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	entry, _ := c.recordOf(o.seq)
	l := launched{entry, o.graph, o.pinned, rounds.Weight(roundCount)}
	c.pacing = false
	if o.graph == nil {
		c.inFlight, c.queued, c.lastEager, c.last = append(c.inFlight, l), c.queued+l.weight, o.seq, o.stream
		return
	}
	if c.captured == nil {
		c.captured = map[uint32]launched{}
	}
	c.captured[uint32(o.seq)] = l
}

// passTurn takes the driver's answer to those rounds.
func (c *Comm) passTurn(o *op, err error) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if err != nil {
		c.refused = o.seq
		return err
	}
	c.launched, o.launched = o.seq, true
	return nil
}

func (c *Comm) DropGraphs() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	for seq, l := range c.captured {
		if l.graph.Destroyed() {
			c.returnPinned(&l)
			delete(c.captured, seq)
		}
	}
	return nil
}
