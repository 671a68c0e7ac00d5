package host

// The fast path. A small blocking call in shared memory usually meets no obstacle, and the engine's queues would cost it more
// than its data does. So it first runs straight through, and enters the engine only at a step that must wait.

import (
	"context"
	"slices"
	"unsafe"

	"goccl/core/internal/call"
	"goccl/core/internal/fault"
	"goccl/core/internal/plan"
	"goccl/core/internal/reduce"
	"goccl/internal/cpu"
	"goccl/transport"
)

// fastPathBytes is the largest frame that the fast path sends.
const fastPathBytes = 8 << 10

// fastStep is a schedule's step, with its sizes and offsets worked out for one signature.
type fastStep struct {
	*step
	count, bytes, cost int
	from, to           []location // for the step's reads and writes
}

// location is a place in a call's input or output, or in scratch memory.
type location struct {
	place  plan.Place
	offset int
}

// prepareFastPath fills r.fastSteps for the task's signature. It leaves that empty if the signature cannot take the fast path.
func (r *runner) prepareFastPath(t *Task) {
	p := r.program
	r.fastSteps, r.locations = r.fastSteps[:0], r.locations[:0]
	pieceBytes := r.pieceLen * r.size
	switch {
	case r.tiles > 1, pieceBytes > fastPathBytes: // too large
		return
	case r.comm.laneCount > 1: // some rank is on another host
		return
	case t.Count == call.Uneven, t.Bits != 0, p.Wide && r.wideSize != r.size: // the size of a frame does not follow from the count
		return
	case p.reusesSlot && pieceBytes > transport.InlineSize: // only the engine sends in the slot that it has received
		return
	}
	locate := func(operands []plan.Operand, chosen []int) []location {
		first := len(r.locations)
		for _, i := range chosen {
			o, length := operands[i], pieceBytes
			if o.Place == plan.Scratch {
				length = p.tileBytes
			}
			r.locations = append(r.locations, location{o.Place, o.Index * length})
		}
		return r.locations[first:]
	}
	for i := range p.steps {
		s := &p.steps[i]
		n := int(t.Count)
		if p.Pieces > 0 {
			n = max(min(r.pieceLen, n-s.Like.Index*r.pieceLen), 0)
		}
		r.fastSteps = append(r.fastSteps, fastStep{
			step: s, count: n, bytes: n * r.size, cost: p.weight.cost(n * r.size),
			from: locate(s.From, s.reads), to: locate(s.To, s.writes),
		})
	}
}

// Run runs one task that is bound to c, and returns when it is done or with ctx's error. It allocates nothing on the fast
// path.
func (c *Comm) Run(ctx context.Context, t *Task) error {
	if t.fitsFastPath() && c.runFast(t) {
		return nil
	}
	return c.engine.drive(ctx, []*Task{t})
}

// fitsFastPath reports whether the task is small and plain enough to try the fast path.
func (t *Task) fitsFastPath() bool {
	return t.small() && t.In.List == nil && t.Out.List == nil && t.Views == nil && t.Progress == nil && t.Root != call.AnyRank
}

// runMessagesFast tries the fast path for a group that has only small messages, and reports whether all are done. Sends come
// first, since the peers' receives may wait for them.
func runMessagesFast(tasks []*Task) (done bool) {
	for _, t := range tasks {
		if !call.PointToPoint(t.Kind) || !t.fitsFastPath() || t.comm.engine != tasks[0].comm.engine {
			return false
		}
	}
	for _, delivers := range [...]bool{true, false} {
		for _, t := range tasks {
			if call.Delivers(t.Kind) == delivers && !t.comm.runFast(t) {
				return false
			}
		}
	}
	return true
}

// runFast tries the fast path, and reports whether the task is done. If it is not, it may have been submitted, and the caller
// must drive the engine. The fast path runs only while the engine has no other call, so it overtakes none.
func (c *Comm) runFast(t *Task) (done bool) {
	e := c.engine
	e.lock()
	defer func() {
		if value := recover(); value != nil {
			c.fail(fault.Panicked(value))
			e.failAllAfterPanic(value)
			t.err = c.Failure.Err()
			t.done = 1
			t.submitted = true
			done = true
		}
		e.mu.Unlock()
	}()
	switch {
	case e.busy() || c.ended:
		return false
	case !call.PointToPoint(t.Kind):
		return c.runCollectiveFast(t)
	case c.channels[t.Root].port.remote != nil:
		return false
	case call.Delivers(t.Kind):
		return c.channels[t.Root].sendFast(t)
	default:
		return c.channels[t.Root].receiveFast(t)
	}
}

// finishFast does the bookkeeping of submit and finish, for a task that never entered the queues.
func (c *Comm) finishFast(t *Task) *call.Record {
	c.lastID++
	t.err, t.done, t.submitted = nil, 1, true
	return c.journal.Add(&t.Call, c.Rank, c.Size)
}

// sendFast sends a message or a put in one frame, if the link has room.
func (ch *channel) sendFast(t *Task) (sent bool) {
	t.moved = 0
	if t.Kind != call.Send {
		sent = ch.sendPut(t)
	} else {
		sent = ch.maySendEagerly(t) && ch.sendEagerly(t)
	}
	if sent {
		ch.comm.finishFast(t)
	}
	return sent
}

// receiveFast spins until a message or a signal has arrived, and then submits the task, which usually finishes at once.
func (ch *channel) receiveFast(t *Task) bool {
	c, e := ch.comm, ch.comm.engine
	for polls := 0; polls < e.fastPathPolls(); polls++ {
		if t.Kind == call.Recv && ch.unexpected.len() > 0 || t.Kind != call.Recv && !ch.signals.empty() {
			break
		}
		if !e.poll(ch.port) {
			cpu.Pause()
		}
	}
	c.submit(t)
	// The engine was idle before this task, so it is idle again.
	if t.Done() && len(c.busy) == 0 {
		c.listed, e.active = false, e.active[:0]
	}
	return t.Done()
}

// fastPathPolls is how often the fast path polls for a frame before it gives up. Spinning is wasted on a shared core.
func (e *Engine) fastPathPolls() int {
	if e.crowded {
		return 8
	}
	return 8 * spinPolls
}

// runCollectiveFast runs the collective's steps in order. At a step that must wait it submits the task, so that the engine
// goes on from that step, and returns false.
func (c *Comm) runCollectiveFast(t *Task) bool {
	if t.Signature != c.tiled {
		c.planCollective(t)
	}
	if len(c.fastSteps) == 0 {
		return false
	}
	c.job.Scale = t.Scale
	bases := [...]unsafe.Pointer{plan.Input: t.In.First.Addr, plan.Output: t.Out.First.Addr, plan.Scratch: nil}
	if c.program.Cells > 0 {
		bases[plan.Scratch] = c.scratch(&c.lanes[:1][0])
	}
	for i := range c.fastSteps {
		if !c.performFast(&c.fastSteps[i], &bases) {
			c.submit(t)
			if !c.ended {
				c.begin(t, c.completed+1)
				c.lanes[0].step = i
			}
			return false
		}
	}
	c.issued++
	c.completed++
	c.history[c.completed%historySize] = t.Signature
	c.finishFast(t).Seq = c.issued
	return true
}

// performFast runs one step as perform does, but takes its frames straight from the links. If it must wait, it returns false.
func (c *Comm) performFast(s *fastStep, bases *[plan.Scratch + 1]unsafe.Pointer) bool {
	frames, slots := c.frames[:len(s.receives)], c.slots[:len(s.sends)]
	for i := range frames {
		if !c.awaitFrame(s.receives[i].channel, &frames[i], s.bytes) {
			return c.undoFastStep(s, i, 0)
		}
	}
	for i := range slots {
		to, ok := s.sends[i].channel, false
		if int(to.lanes[0].spent)+s.cost <= creditWindow || len(frames) == 0 && to.hasCredit(0, s.cost) && !c.ended {
			slots[i], ok = to.port.link.Reserve(s.bytes)
		}
		if !ok {
			return c.undoFastStep(s, len(frames), i)
		}
	}
	at := func(p location) unsafe.Pointer { return unsafe.Add(bases[p.place], p.offset) }
	switch job := &c.job; {
	case s.count == 0:
	case s.Action == plan.Copy:
		var from unsafe.Pointer
		if len(frames) > 0 {
			from = frames[0].Payload()
		} else {
			from = at(s.from[0])
		}
		for i := range slots {
			reduce.Copy(slots[i].Addr, from, s.bytes)
		}
		for _, p := range s.to {
			if to := at(p); to != from {
				reduce.Copy(to, from, s.bytes)
			}
		}
	default:
		sources, destinations := s.sources, s.destinations
		for i := range frames {
			sources[s.receives[i].index].Addr = uintptr(frames[i].Payload())
		}
		for i, p := range s.from {
			sources[s.reads[i]].Addr = uintptr(at(p))
		}
		for i := range slots {
			destinations[s.sends[i].index] = uintptr(slots[i].Addr)
		}
		for i, p := range s.to {
			destinations[s.writes[i]] = uintptr(at(p))
		}
		job.Count = s.count
		job.Final = s.Action == plan.Finish
		job.Sources = sources
		job.Destinations = destinations
		job.Run()
	}
	for i := range slots {
		to := s.sends[i].channel
		to.port.link.Send(c.headerFor(to.remoteID), slots[i], s.bytes)
		to.lanes[0].spent += int32(s.cost)
		to.tilesSent++
	}
	for i := range frames {
		from := s.receives[i].channel
		if s.bytes > transport.InlineSize {
			from.port.link.Release(frames[i].Slot)
		}
		from.tilesReceived++
		from.addConsumed(0, s.cost)
	}
	return true
}

// headerFor returns the header of the next collective's tiles. It builds the first word whole, because a core stalls when it
// reads a word just after writing part of it.
func (c *Comm) headerFor(channel uint32) transport.Header {
	words := (*transport.Header)(unsafe.Pointer(&c.header))
	return transport.Header{uint64(channel) | (c.completed+1)<<32, words[1], words[2]}
}

// awaitFrame spins for the frame that the collective needs next, and reports whether it came. Any other frame goes to the
// engine.
func (c *Comm) awaitFrame(from *channel, f *transport.Frame, bytes int) bool {
	e, link := c.engine, from.port.link
	want := c.headerFor(from.id)
	for polls := 0; from.lanes[0].tiles.len() == 0 && polls < e.fastPathPolls() && !c.ended; polls++ {
		if !link.Receive(f) {
			cpu.Pause()
			continue
		}
		if f.Header[0] == want[0] && f.Header[1] == want[1] && f.Header[2] == want[2] && f.Len == bytes {
			return true
		}
		e.dispatchFrame(from.port, f)
	}
	return false
}

// undoFastStep undoes a step that must wait, so that the engine can run it afresh: the engine gets the frames that were
// received, and the links get back their slots. It returns false.
func (c *Comm) undoFastStep(s *fastStep, received, reserved int) bool {
	for i := range received {
		c.engine.dispatchFrame(s.receives[i].port, &c.frames[i])
	}
	for i, slot := range slices.Backward(c.slots[:reserved]) {
		s.sends[i].port.link.Release(slot)
	}
	return false
}
