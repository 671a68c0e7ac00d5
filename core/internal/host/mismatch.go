package host

import "goccl/core/internal/call"

// historySize is how many completed collectives a rank remembers, to explain a mismatch. It is more than the frames that a
// link holds, so two ranks that only send to each other still remember the calls when the link fills.
const historySize = 128

// recordOf returns one of this rank's recent or unfinished collectives.
func (c *Comm) recordOf(seq uint64) (call.Record, bool) {
	record := call.Record{Signature: c.history[seq%historySize], Rank: c.Rank, Seq: seq}
	if seq <= c.completed {
		return record, seq > 0 && c.completed-seq < historySize
	}
	if place := seq - c.completed - 1; place < uint64(c.collectives.len()) {
		record.Signature = c.collectives.all()[place].Signature
		return record, true
	}
	return record, false
}

// widen recovers a whole sequence number from a frame's low bits.
func (c *Comm) widen(low uint32) uint64 {
	return c.completed + uint64(int32(low-uint32(c.completed)))
}

// handleWrongTile handles a frame that is not the one that the running collective expects. A frame of the same call or an
// earlier one is a mismatch. A frame of a later call means that its sender had nothing for this call. Only the sender can say
// why, so the call waits until the monitor asks it.
func (r *runner) handleWrongTile(ch *channel, h *header) {
	c := r.comm
	switch seq := c.widen(h.seq); {
	case seq == r.seq:
		ours := r.header.signature(c)
		c.fail(call.Mismatch(call.Record{Signature: ours, Rank: c.Rank, Seq: seq}, call.Record{Signature: h.signature(c), Rank: ch.rank, Seq: seq}))
	case seq <= c.completed:
		c.auditChannel(ch)
	}
}

// auditChannel compares the tiles that wait on a channel with this rank's calls, and fails the communicator if they disagree.
// A call that expects nothing from that rank would never look at them.
func (c *Comm) auditChannel(ch *channel) {
	var stray *call.Record
	for a := range ch.waitingTiles {
		h := a.header()
		theirs := call.Record{Signature: h.signature(c), Rank: ch.rank, Seq: c.widen(h.seq)}
		otherSchedule := c.task != nil && h.seq == c.header.seq && h.root != c.header.root
		if ours, ok := c.recordOf(theirs.Seq); ok && (!call.Agree(ours, theirs) || otherSchedule) {
			c.fail(call.Mismatch(ours, theirs))
			return
		}
		if stray == nil && theirs.Seq <= c.completed {
			stray = &theirs
		}
	}
	if stray != nil {
		c.fail(call.Unmatched(*stray, c.Rank, "finished that call without its data"))
	}
}

func (ch *channel) waitingTiles(yield func(*arrival) bool) {
	for lane := range ch.lanes {
		for _, a := range ch.lanes[lane].tiles.all() {
			if !yield(a) {
				return
			}
		}
	}
}
