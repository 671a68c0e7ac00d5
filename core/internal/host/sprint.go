package host

// A small blocking call in shared memory usually meets no obstacle, and the engine's queues would cost it more than
// its data does. So it first runs straight through, and enters the engine only at a step that must wait.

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

// sprintBytes is the most in a frame.
const sprintBytes = 8 << 10

// stride is one step of a sprint: a schedule's step with its sizes and offsets worked out for one signature.
type stride struct {
	*step
	count, bytes, cost int
	from, to           []spot // for the step's reads and writes
}

// spot is a place in a call's input or output, or in scratch memory.
type spot struct {
	place  plan.Place
	offset int
}

// layStrides leaves none if the signature cannot sprint.
func (c *Comm) layStrides(t *Task) {
	p := c.program
	c.strides, c.spots = c.strides[:0], c.spots[:0]
	if c.tiles > 1 || len(c.lanes) > 1 || c.CUDA || t.Count == call.Uneven ||
		c.pieceLen*c.size > sprintBytes || p.Wide && c.wideSize != c.size || p.answers && c.pieceLen*c.size > transport.InlineSize {
		return
	}
	mark := func(operands []plan.Operand, chosen []int) []spot {
		first := len(c.spots)
		for _, i := range chosen {
			o, length := operands[i], c.pieceLen*c.size
			if o.Place == plan.Scratch {
				length = p.tileBytes
			}
			c.spots = append(c.spots, spot{o.Place, o.Index * length})
		}
		return c.spots[first:]
	}
	for i := range p.steps {
		s := &p.steps[i]
		n := int(t.Count)
		if p.Pieces > 0 {
			n = max(min(c.pieceLen, n-s.Like.Index*c.pieceLen), 0)
		}
		c.strides = append(c.strides, stride{s, n, n * c.size, p.weight.cost(n * c.size), mark(s.From, s.reads), mark(s.To, s.writes)})
	}
}

// Run is [Run] for one of its own tasks.
func (c *Comm) Run(ctx context.Context, t *Task) error {
	if t.canSprint() && c.sprint(t) {
		return nil
	}
	return c.engine.drive(ctx, []*Task{t})
}

func (t *Task) canSprint() bool {
	return t.small() && t.In.List == nil && t.Out.List == nil && t.Views == nil && t.Course == nil && t.Root != call.AnyRank
}

// sprintMessages takes a group as far as it goes at once, if it has only small messages. Sends come first, since the peers'
// receives may wait for them.
func sprintMessages(tasks []*Task) (done bool) {
	for _, t := range tasks {
		if !call.PointToPoint(t.Kind) || !t.canSprint() || t.comm.engine != tasks[0].comm.engine {
			return false
		}
	}
	for _, delivers := range [...]bool{true, false} {
		for _, t := range tasks {
			if call.Delivers(t.Kind) == delivers && !t.comm.sprint(t) {
				return false
			}
		}
	}
	return true
}

// sprint reports whether the task is done. If not, it may have been submitted, and its caller must drive.
func (c *Comm) sprint(t *Task) (done bool) {
	e := c.engine
	e.lock()
	defer func() {
		if value := recover(); value != nil {
			c.fail(fault.Panicked(value))
			e.collapse(value)
			t.err, t.done, t.submitted, done = c.Failure.Err(), 1, true, true
		}
		e.mu.Unlock()
	}()
	switch {
	case e.busy() || c.ended:
		return false
	case !call.PointToPoint(t.Kind):
		return c.sprintCollective(t)
	case c.channels[t.Root].port.remote != nil:
		return false
	case call.Delivers(t.Kind):
		return c.channels[t.Root].sprintOut(t)
	default:
		return c.channels[t.Root].sprintIn(t)
	}
}

// sprinted does the bookkeeping of submit and finish, for a task that never entered the queues.
func (c *Comm) sprinted(t *Task) *call.Record {
	c.lastID++
	t.err, t.done, t.submitted = nil, 1, true
	return c.journal.Add(&t.Call, c.Rank, c.Size)
}

func (ch *channel) sprintOut(t *Task) (sent bool) {
	t.moved = 0
	if t.Kind != call.Send {
		sent = ch.sendPut(t)
	} else {
		sent = ch.mayGoAtOnce(t) && ch.sendEagerly(t)
	}
	if sent {
		ch.comm.sprinted(t)
	}
	return sent
}

func (ch *channel) sprintIn(t *Task) bool {
	c, e := ch.comm, ch.comm.engine
	for looks := 0; looks < e.sprintLooks() && (t.Kind == call.Recv && ch.early.len() == 0 || t.Kind != call.Recv && ch.signals.empty()); looks++ {
		if !e.poll(ch.port) {
			cpu.Pause()
		}
	}
	c.submit(t)
	if t.Done() && len(c.busy) == 0 {
		c.listed, e.active = false, e.active[:0]
	}
	return t.Done()
}

func (e *Engine) sprintLooks() int {
	if e.crowded {
		return 8
	}
	return 8 * spinLooks
}

func (c *Comm) sprintCollective(t *Task) bool {
	if t.Signature != c.tiled {
		c.cutIntoTiles(t)
	}
	if len(c.strides) == 0 {
		return false
	}
	c.job.Scale = t.Scale
	bases := [...]unsafe.Pointer{plan.Input: t.In.First.Addr, plan.Output: t.Out.First.Addr, plan.Scratch: nil}
	if c.program.Cells > 0 {
		bases[plan.Scratch] = c.scratch(&c.lanes[0])
	}
	for i := range c.strides {
		if !c.stride(&c.strides[i], &bases) {
			c.submit(t)
			if !c.ended {
				c.begin(t)
				c.lanes[0].step = i
			}
			return false
		}
	}
	c.issued++
	c.completed++
	c.history[c.completed%historySize] = t.Signature
	c.sprinted(t).Seq = c.issued
	return true
}

// stride is perform, for frames that are taken straight from their links.
func (c *Comm) stride(s *stride, bases *[plan.Scratch + 1]unsafe.Pointer) bool {
	frames, slots := c.frames[:len(s.receives)], c.slots[:len(s.sends)]
	for i := range frames {
		if !c.catch(s.receives[i].channel, &frames[i], s.bytes) {
			return c.stumble(s, i, 0)
		}
	}
	for i := range slots {
		to, ok := s.sends[i].channel, false
		if int(to.spent[0])+s.cost <= window || len(frames) == 0 && to.affords(0, s.cost) && !c.ended {
			slots[i], ok = to.port.link.Reserve(s.bytes)
		}
		if !ok {
			return c.stumble(s, len(frames), i)
		}
	}
	at := func(p spot) unsafe.Pointer { return unsafe.Add(bases[p.place], p.offset) }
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
		job.Count, job.Final, job.Sources, job.Destinations = s.count, s.Action == plan.Finish, sources, destinations
		job.Run()
	}
	for i := range slots {
		to := s.sends[i].channel
		to.port.link.Send(c.headerFor(to.remote), slots[i], s.bytes)
		to.spent[0] += int32(s.cost)
		to.tilesSent++
	}
	for i := range frames {
		from := s.receives[i].channel
		if s.bytes > transport.InlineSize {
			from.port.link.Release(frames[i].Slot)
		}
		from.tilesReceived++
		from.owe(0, s.cost)
	}
	return true
}

// headerFor is that of the next collective's tiles. A core that reads a word just after writing part of it stalls.
func (c *Comm) headerFor(channel uint32) transport.Header {
	rest := (*transport.Header)(unsafe.Pointer(&c.header))
	return transport.Header{uint64(channel) | (c.completed+1)<<32, rest[1], rest[2]}
}

// catch spins for the frame that the running collective needs next. Any other goes to the engine.
func (c *Comm) catch(from *channel, f *transport.Frame, bytes int) bool {
	e, link := c.engine, from.port.link
	want := c.headerFor(from.id)
	for looks := 0; from.tiles[0].len() == 0 && looks < e.sprintLooks() && !c.ended; looks++ {
		if !link.Receive(f) {
			cpu.Pause()
		} else if f.Header[0] == want[0] && f.Header[1] == want[1] && f.Header[2] == want[2] && f.Len == bytes {
			return true
		} else {
			e.adopt(from.port, f)
		}
	}
	return false
}

// stumble undoes a stride that must wait, so that the engine can run its step afresh: the engine gets the frames that it
// has caught, and the links get back their slots. It returns false.
func (c *Comm) stumble(s *stride, caught, reserved int) bool {
	for i := range caught {
		c.engine.adopt(s.receives[i].port, &c.frames[i])
	}
	for i, slot := range slices.Backward(c.slots[:reserved]) {
		s.sends[i].port.link.Release(slot)
	}
	return false
}
