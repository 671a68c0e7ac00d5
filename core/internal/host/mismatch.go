package host

import "goccl/core/internal/call"

// historySize is more than the frames that a link holds, so two ranks that only send to each other still remember the
// calls when it fills.
const historySize = 128

// recall returns one of this rank's recent or unfinished collectives.
func (c *Comm) recall(seq uint64) (call.Record, bool) {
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

// disagree handles a frame that is not the one that the running collective expects. One from a later call means that
// its sender had nothing for this call; only the sender can say why, so the call waits for the watchdog to ask.
func (c *Comm) disagree(ch *channel, h *header) {
	switch seq := c.widen(h.seq); {
	case seq == c.completed+1:
		ours := c.header.signature(c)
		ours.Tag = c.tiled.Tag
		c.fail(call.Mismatch(call.Record{Signature: ours, Rank: c.Rank, Seq: seq}, call.Record{Signature: h.signature(c), Rank: ch.rank, Seq: seq}))
	case seq <= c.completed:
		c.auditChannel(ch)
	}
}

// auditChannel compares waiting tiles with the calls that this rank made, which may never have looked at them.
func (c *Comm) auditChannel(ch *channel) {
	var stray *call.Record
	for a := range ch.waitingTiles {
		h := a.header()
		theirs := call.Record{Signature: h.signature(c), Rank: ch.rank, Seq: c.widen(h.seq)}
		otherSchedule := c.task != nil && h.seq == c.header.seq && h.root != c.header.root
		if ours, ok := c.recall(theirs.Seq); ok && (!call.Agree(ours, theirs) || otherSchedule) {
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
	for lane := range ch.tiles {
		for _, a := range ch.tiles[lane].all() {
			if !yield(a) {
				return
			}
		}
	}
}
