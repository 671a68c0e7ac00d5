package host

// This file runs one step of a schedule on one tile.

import (
	"unsafe"

	"goccl/core/internal/call"
	"goccl/core/internal/fault"
	"goccl/core/internal/plan"
	"goccl/core/internal/quantize"
	"goccl/core/internal/reduce"
)

// perform runs one step on the lane's tile. If a source has not arrived or a destination has no room, it moves no data and
// returns false. It then holds no reserved slot, so a sweep can still free the links.
func (r *runner) perform(l *lane, s *step) bool {
	total := r.block(s.Like).Count
	n := min(total-l.tile*r.tileLen, r.tileLen)
	if n <= 0 && l.tile > 0 {
		return true
	}
	if r.task.Count == call.Uneven {
		r.header.count = int64(total)
	}
	bytes := r.frameBytes(n, s.Action == plan.Accumulate)
	if len(s.receives) > 0 && !r.awaitSources(l, s, n) {
		return false
	}
	if len(s.sends) > 0 && !r.findRoom(l, s, bytes) {
		return false
	}
	var copied unsafe.Pointer // remote links take a copy's data from where it is
	switch {
	case n == 0:
	case r.task.Bits != 0:
		copied = r.quantizeTile(l, s, n)
	case s.Action == plan.Copy:
		copied = r.copyTile(l, s, bytes)
	default:
		r.reduceTile(l, s, n)
	}
	if r.comm.engine.gotReferences && !r.returnSources(l, s) {
		return false
	}
	for i := range s.sends {
		to, bytes := s.sends[i].channel, bytes
		if s.sends[i].by == byAnswer {
			bytes = 0
		} else if s.sends[i].by == byReference {
			to.tileReferences.slots = append(to.tileReferences.slots, r.comm.slots[i])
		}
		if to == r.comm.servers {
			r.submitTile(l, s, r.comm.slots[i], n, bytes)
			continue
		}
		if to.port.remote != nil && copied != nil && copied != r.comm.slots[i].Addr {
			to.sendFrom(&r.header, r.comm.slots[i], copied, bytes)
		} else {
			to.send(&r.header, r.comm.slots[i], bytes)
		}
		to.lanes[l.number].spent += int32(r.program.weight.cost(bytes))
		to.tilesSent++
	}
	for i := range s.receives {
		from := s.receives[i].channel
		from.consume(l.number, r.program.weight, from.lanes[l.number].tiles.pop())
	}
	return true
}

// frameBytes is the size of n elements or accumulators on their way.
func (r *runner) frameBytes(n int, accumulators bool) int {
	switch {
	case r.task.Bits != 0:
		return quantize.Bytes(n, int(r.task.Bits))
	case accumulators:
		return n * r.wideSize
	default:
		return n * r.size
	}
}

// awaitSources reports whether every tile that the step receives has arrived, with the expected header and length. A tile that
// differs means that the ranks disagree.
func (r *runner) awaitSources(l *lane, s *step, n int) bool {
	if s.flushes {
		r.comm.engine.flush()
	}
	for ; l.checked < len(s.receives); l.checked++ {
		from := &s.receives[l.checked]
		r.header.channel = from.id
		want := r.frameBytes(n, from.partial)
		switch a := from.nextTile(l.number); {
		case a == nil:
			return false
		case a.Header != r.header.wire():
			r.handleWrongTile(from.channel, a.header())
			return false
		case a.Len != want && (a.Len != 0 || !s.mayBeAnswer):
			r.comm.fail(fault.New(fault.Internal, "rank %d sent %d bytes for %v, where rank %d expects %d",
				from.rank, a.Len, r.task.Signature, r.comm.Rank, want))
			return false
		}
	}
	return true
}

// findRoom fills r.comm.slots for all of the step's sends, or for none.
func (r *runner) findRoom(l *lane, s *step, bytes int) bool {
	for i := range s.sends {
		if !s.sends[i].hasCredit(l.number, r.program.weight.cost(bytes)) || r.comm.ended {
			return false
		}
	}
	for i := range s.sends {
		if r.reserve(l, s, i, bytes) {
			continue
		}
		r.comm.lacksRoom = true
		for j, earlier := range s.sends[:i] {
			if earlier.by != byReusedSlot {
				earlier.port.link.Release(r.comm.slots[j])
			}
		}
		if full := s.sends[i].port; full.remote == nil { // The peer's own tiles may hold the slots that both directions share.
			r.comm.engine.drainLink(full)
		}
		return false
	}
	for i := range s.sends {
		if to := &s.sends[i]; to.by == byReusedSlot {
			r.comm.slots[i] = to.lanes[l.number].tiles.first().takeSlot()
		}
	}
	return true
}

// reserve chooses how the step's send i goes, and reports whether its link has room for that.
func (r *runner) reserve(l *lane, s *step, i, bytes int) (ok bool) {
	to, slot := &s.sends[i], &r.comm.slots[i]
	if r.refers {
		*slot, ok = r.refer(l, s, to.channel, bytes)
		if ok {
			to.by = byReference
			return true
		}
	}
	switch {
	case to.canReuseSlot(l, bytes):
		to.by = byReusedSlot
		return true
	case to.answersInPlace(l):
		to.by, bytes = byAnswer, 0
	default:
		to.by = byNewSlot
	}
	*slot, ok = to.port.link.Reserve(bytes)
	return ok
}

// canReuseSlot reports whether the tile for this peer can be sent in the slot that has just come from it.
func (to *peerOperand) canReuseSlot(l *lane, bytes int) bool {
	a := to.lanes[l.number].tiles.first()
	return to.reusesSlot && a.inSlot && a.Len == bytes
}

// copyTile runs a Copy step and returns the source. It leaves the slots of remote links unfilled, because those send straight
// from the source. A source that is a reference is returned before anything is sent, so then it fills them all, and returns nil.
func (r *runner) copyTile(l *lane, s *step, bytes int) (from unsafe.Pointer) {
	move, write := reduce.Copy, reduce.Copy
	if t := r.task; t.Kind == call.AllReduce && t.In.First.Addr == t.Out.First.Addr {
		// In place, this core has just read each piece and each reused slot, so both are in its cache.
		move, write = reduce.CopyToCached, reduce.CopyToCached
	} else if r.bypassCache {
		write = reduce.CopyToMemory
	}
	borrowed := false
	if len(s.receives) == 0 {
		from = r.local(l, s.From[0])
	} else if a := s.receives[0].lanes[l.number].tiles.first(); a.Len == 0 {
		from = r.local(l, s.answer)
	} else {
		from, borrowed = a.Payload(), a.isReference
	}
	for i := range s.sends {
		if to := r.comm.slots[i].Addr; to != from && (s.sends[i].port.remote == nil || borrowed) && s.sends[i].by != byReference {
			if call.Rooted(r.task.Kind) && s.sends[i].port.direct != nil {
				s.sends[i].oneWay.write(to, from, bytes)
			} else {
				move(to, from, bytes)
			}
		}
	}
	for _, i := range s.writes {
		if to := r.local(l, s.To[i]); to != from && s.To[i].Place == plan.Scratch {
			move(to, from, bytes)
		} else if to != from {
			write(to, from, bytes)
		}
	}
	if borrowed {
		return nil
	}
	return from
}

// reduceTile runs a reducing step. It reads the sources where they arrived, and writes straight into the outgoing slots.
func (r *runner) reduceTile(l *lane, s *step, n int) {
	job := &r.job
	job.Count, job.Final = n, s.Action == plan.Finish
	job.Sources, job.Destinations = s.sources, s.destinations
	for i := range s.receives {
		from := &s.receives[i]
		job.Sources[from.index].Addr = uintptr(from.lanes[l.number].tiles.first().Payload())
	}
	for _, i := range s.reads {
		job.Sources[i].Addr = uintptr(r.local(l, s.From[i]))
	}
	for i := range s.sends {
		to, addr := &s.sends[i], r.comm.slots[i].Addr
		if to.by == byAnswer {
			addr = to.port.direct.BeginAnswer(to.lanes[l.number].tiles.first().Slot)
			if addr == nil {
				return // returnSources will find that the reference has been recalled
			}
		}
		job.Destinations[to.index] = uintptr(addr)
	}
	for _, i := range s.writes {
		job.Destinations[i] = uintptr(r.local(l, s.To[i]))
	}
	job.Run()
}
