package host

// When a tile lies in memory from package sharedmem, a rank of the same host gets a reference to it, and no copy. In an all-reduce the
// reference also says where the result belongs, and the rank that reduces the tile writes it there. Each sender decides for each tile,
// so the ranks need not agree on whose memory is shared, and the schedules are the usual ones.
//
// A call is complete only once its references have been returned. A call that fails recalls them instead. A receiver finds that out
// when it returns one, and then takes no more from that rank, just as if the frame had never come.

import (
	"slices"
	"unsafe"

	"goccl/core/internal/call"
	"goccl/core/internal/plan"
	"goccl/internal/sharedmem"
	"goccl/transport"
)

// leastReferred is the smallest block or message that goes by reference. For less, waiting for its return costs more than the copy.
// An all-reduce waits for its results anyway.
const leastReferred = 256 << 10

// references are those that a channel has sent, and that have not been returned. They are in the order of sending.
type references struct {
	slots    []transport.Slot
	returned uint64 // how many came before them
}

// sent counts all that have ever been sent.
func (q *references) sent() uint64 { return q.returned + uint64(len(q.slots)) }

// collect drops the oldest while they have been returned, and reports how many are left.
func (q *references) collect(link transport.Direct) (left int) {
	n := 0
	for n < len(q.slots) && link.Returned(q.slots[n]) {
		n++
	}
	q.slots, q.returned = slices.Delete(q.slots, 0, n), q.returned+uint64(n)
	return len(q.slots)
}

func (q *references) recall(link transport.Direct) {
	for _, s := range q.slots {
		link.Recall(s)
	}
	q.slots = nil
}

// referenceState is a channel's part in this.
type referenceState struct {
	tileReferences, bodyReferences references
	tileRecalled, bodyRecalled     bool // the peer has taken back such a frame, so its call has failed
}

// recallReferences must come before the tasks are finished, since their owners may then change the buffers.
func (c *Comm) recallReferences() {
	for ch := range c.allChannels {
		if ch.port != nil {
			ch.tileReferences.recall(ch.port.direct)
			ch.bodyReferences.recall(ch.port.direct)
		}
	}
}

// endReading gives a frame that is a reference back to its sender. It reports false if what was read from it must not be used.
func (a *arrival) endReading() (intact bool) {
	if !a.isReference {
		return true
	}
	a.isReference = false
	return a.port.direct.Return(a.Slot)
}

// returnSources ends a step's reading. If a source has been recalled it gives up the step's slots and reports false. The step then
// waits for that rank, until the monitor says what has become of it.
func (r *runner) returnSources(l *lane, s *step) bool {
	intact := true
	for i := range s.receives {
		if from := s.receives[i].channel; !from.lanes[l.number].tiles.first().endReading() {
			from.tileRecalled, intact = true, false
		}
	}
	if !intact {
		l.checked = 0
		for i := range s.sends {
			s.sends[i].port.link.Release(r.comm.slots[i])
		}
	}
	return intact
}

// findReferable works out which of a program's steps can send references, and which can answer them.
func (p *program) findReferable(shape plan.Shape) {
	reads, writes := map[plan.Operand]int{}, map[plan.Operand]int{}
	receivers := map[[2]plan.Operand]*step{} // by the peer, and the output that it fills
	for i := range p.steps {
		s := &p.steps[i]
		for _, j := range s.reads {
			reads[s.From[j]]++
		}
		for _, j := range s.writes {
			writes[s.To[j]]++
			if s.Action == plan.Copy && len(s.receives) > 0 {
				receivers[[2]plan.Operand{s.From[0], s.To[j]}] = s
			}
		}
	}
	for i := range p.steps {
		s := &p.steps[i]
		for j, to := range s.sends { // Where partial results are rounded, a step that finishes may not be the last.
			s.sends[j].getsResult = s.Action == plan.Finish && !shape.Rounded && slices.Contains(s.From, s.To[to.index])
		}
		if s.Action != plan.Copy || len(s.sends) == 0 {
			continue
		}
		s.referent = s.From[0]
		if len(s.receives) > 0 && len(s.writes) > 0 { // it passes on what it has just stored
			s.referent = s.To[s.writes[0]]
		}
		switch s.referent.Place {
		case plan.Output:
			s.referable = writes[s.referent] == 1
		case plan.Input:
			s.referable = true
			s.onlyReader = reads[s.referent] == 1 && len(s.To) == 1
			result := plan.Operand{Place: plan.Output, Index: s.referent.Index}
			if s.onlyReader && p.Pieces > 0 && writes[result] == 1 {
				s.answeredIn = receivers[[2]plan.Operand{s.To[0], result}]
			}
			if s.answeredIn != nil {
				s.answeredIn.mayBeAnswer, s.answeredIn.answer = true, result
			}
		default:
		}
	}
}

// mayRefer reports whether a collective should try to send references. On a long link it does not, since a later collective may have
// begun, and would hold up this one with its own.
func (r *runner) mayRefer() bool {
	if !sharedmem.InUse() || r.task.Bits != 0 || r.comm.long {
		return false
	}
	bytes := r.pieceLen * r.size
	return bytes > fastPathBytes && (r.task.Kind == call.AllReduce || bytes*max(r.program.Pieces, 1) >= leastReferred)
}

// isUnchangedUntilRead reports whether the call leaves the block that a step sends alone, until the step's peers have read it.
func (r *runner) isUnchangedUntilRead(s *step) bool {
	switch kind := r.task.Kind; {
	case s.referent.Place == plan.Output:
		return true
	case call.Reduces(kind): // a result in place can come only after the one rank that has this input has read it
		return s.onlyReader || !r.output.meets(r.input)
	case kind == call.AllToAll:
		return r.block(s.referent).Addr != r.task.Out.Block(s.referent.Index, r.size).Addr
	default: // an input in place is only ever copied onto itself
		return true
	}
}

// refer tries to make a reference to the lane's tile of the block that the step sends.
func (r *runner) refer(l *lane, s *step, to *channel, bytes int) (transport.Slot, bool) {
	if !s.referable || to.port.direct == nil || bytes <= fastPathBytes || !r.isUnchangedUntilRead(s) {
		return transport.Slot{}, false
	}
	var answer unsafe.Pointer
	if s.answeredIn != nil {
		answer = r.local(l, s.answeredIn.answer)
		// A recall affects whole pages, which must therefore hold nothing of another call's.
		if start, end := sharedmem.Pages(answer, bytes); start < r.output.start || end > r.output.end {
			answer = nil
		}
	}
	to.tileReferences.collect(to.port.direct)
	return to.port.direct.Refer(r.local(l, s.referent), answer, bytes)
}

// answersInPlace reports whether the step writes its result for this peer straight into that peer's output. The frame is then empty.
func (to *peerOperand) answersInPlace(l *lane) bool {
	if !to.getsResult {
		return false
	}
	a := to.lanes[l.number].tiles.first()
	return a.isReference && a.port.direct.WantsAnswer(a.Slot)
}

// awaitsReferences reports whether some peer has yet to read a part of the running collective's buffers.
func (c *Comm) awaitsReferences() bool {
	for rank := range c.channels {
		if ch := &c.channels[rank]; ch.tileReferences.collect(ch.port.direct) > 0 {
			return true
		}
	}
	return false
}

// mostBodyReferences is how far a message's sender may be ahead.
const mostBodyReferences = 8

// referToBody tries to make a reference to the next n bytes of a message.
func (ch *channel) referToBody(t *Task, n int) (transport.Slot, bool) {
	if !sharedmem.InUse() || ch.port.direct == nil || n <= eagerLimit || t.bytes() < leastReferred {
		return transport.Slot{}, false
	}
	return ch.port.direct.Refer(unsafe.Add(t.In.First.Addr, t.moved), nil, n)
}
