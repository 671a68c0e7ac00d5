package host

import (
	"unsafe"

	"go.uber.org/zap"

	"goccl/core/internal/call"
	"goccl/core/internal/fault"
	"goccl/core/internal/plan"
	"goccl/core/internal/reduce"
	"goccl/transport"
)

// runner is the state of the collective that is running.
type runner struct {
	task     *Task // nil between collectives
	shape    plan.Shape
	schedule *plan.Schedule
	header   header

	size, wideSize int // bytes in an element, and in an accumulator
	tileLen        int // elements
	pieceLen       int
	tile, tiles    int
	step           int
	checked        int // sources of the step that have arrived and agree

	scratch []byte
	slots   []transport.Slot // for each destination of the step
	job     reduce.Job
}

// pieceAlignment, in elements, keeps pieces on the cache lines of their buffer.
const pieceAlignment = 64

func (c *Comm) begin(t *Task) {
	c.size, c.wideSize = t.Type.Size(), reduce.Accumulator(t.Type).Size()
	count := int(t.Count)
	shape := plan.Shape{
		Algorithm: plan.Choose(t.Kind, c.Size, count*c.size, c.Ring), Root: t.Root, Prescaled: t.Op == reduce.PreMulSum,
	}
	if shape != c.shape {
		c.shape, c.schedule = shape, c.scheduleFor(shape)
	}
	c.task, c.tile, c.step, c.checked = t, 0, 0, 0
	c.header = header{seq: uint32(c.completed + 1), count: t.Count, root: t.Root,
		frame: frameTile, kind: t.Kind, typ: t.Type, op: t.Op}
	c.job.Type, c.job.Op, c.job.Ranks, c.job.Scale = t.Type, t.Op, c.Size, t.Scale

	widest := c.size
	if c.schedule.Wide {
		widest = c.wideSize
	}
	c.tileLen = c.tileBytes >> sizeClass(widest)
	longest := count
	if pieces := c.schedule.Pieces; pieces > 1 {
		longest = ((count+pieces-1)/pieces + pieceAlignment - 1) &^ (pieceAlignment - 1)
	} else if count == call.Uneven {
		longest = max(t.In.Longest(), t.Out.Longest())
	}
	c.pieceLen, c.tiles = longest, c.tilesIn(longest)
}

// tilesIn is never zero: an empty block still sends its signature.
func (c *Comm) tilesIn(count int) int {
	if count <= c.tileLen {
		return 1
	}
	return (count + c.tileLen - 1) / c.tileLen
}

func (c *Comm) scheduleFor(shape plan.Shape) *plan.Schedule {
	s := c.schedules[shape]
	if s == nil {
		s = shape.Schedule(c.Rank, c.Size)
		c.schedules[shape] = s
		c.Log.Named("TUNING").Info("new schedule", zap.Stringer("collective", shape.Algorithm.Kind),
			zap.String("algorithm", shape.Algorithm.Name), zap.Bool("fixed order", shape.Algorithm.Ordered))
	}
	return s
}

// advanceCollective runs steps until one must wait or the tile ends.
func (c *Comm) advanceCollective() (moved bool) {
	if c.task == nil {
		c.begin(c.collectives.first())
	}
	for steps := c.schedule.Steps; c.step < len(steps); c.step++ {
		if !c.perform(&steps[c.step]) {
			return moved
		}
		moved, c.checked = true, 0
	}
	c.step = 0
	if c.tile++; c.tile == c.tiles {
		c.completed++
		c.task, c.history[c.completed%historySize] = nil, c.task.Signature
		c.finish(c.collectives.pop(), nil)
	}
	return true
}

// block finds an Input or Output operand.
func (c *Comm) block(o plan.Operand) call.Block {
	side := &c.task.In
	if o.Place == plan.Output {
		side = &c.task.Out
	}
	if c.schedule.Pieces == 0 {
		return side.Block(o.Index, c.size)
	}
	start := o.Index * c.pieceLen
	if start >= side.First.Count {
		return call.Block{}
	}
	return call.Block{Addr: unsafe.Add(side.First.Addr, start*c.size), Count: min(c.pieceLen, side.First.Count-start)}
}

// local finds the current tile of an operand that is not a peer. The tile must not be empty.
func (c *Comm) local(o plan.Operand) unsafe.Pointer {
	if o.Place != plan.Scratch {
		return unsafe.Add(c.block(o).Addr, c.tile*c.tileLen*c.size)
	}
	if c.scratch == nil {
		c.scratch = make([]byte, c.tileBytes)
	}
	return unsafe.Pointer(&c.scratch[0])
}

// perform runs one step on the current tile, or does nothing and returns false. While it waits it holds nothing that
// a sweep cannot take away.
func (c *Comm) perform(step *plan.Step) bool {
	total := c.block(step.Like).Count
	n := min(total-c.tile*c.tileLen, c.tileLen)
	if n <= 0 && c.tile > 0 {
		return true
	}
	if c.task.Count == call.Uneven {
		c.header.count = int64(total)
	}
	bytes := n * c.size
	if step.Action == plan.Accumulate {
		bytes = n * c.wideSize
	}
	if !c.awaitSources(step, n) || !c.findRoom(step, bytes) {
		return false
	}
	switch {
	case n == 0:
	case step.Action == plan.Copy:
		c.copyTile(step, bytes)
	default:
		c.reduceTile(step, n)
	}
	for i, o := range step.To {
		if o.Place == plan.Peer {
			ch := &c.channels[o.Index]
			ch.credit[collectiveAccount] -= bytes + frameCost
			ch.send(&c.header, c.slots[i], bytes)
		}
	}
	for _, o := range step.From {
		if o.Place == plan.Peer {
			ch := &c.channels[o.Index]
			ch.consume(collectiveAccount, ch.tiles.pop())
		}
	}
	return true
}

func (c *Comm) awaitSources(step *plan.Step, n int) bool {
	for ; c.checked < len(step.From); c.checked++ {
		o := step.From[c.checked]
		if o.Place != plan.Peer {
			continue
		}
		ch := &c.channels[o.Index]
		a := ch.nextTile()
		if a == nil {
			return false
		}
		c.header.channel = ch.id
		if *a.header() != c.header {
			c.disagree(ch, a.header())
			return false
		}
		want := n * c.size
		if o.Partial {
			want = n * c.wideSize
		}
		if a.Len != want {
			c.fail(fault.New(fault.Internal, "rank %d sent %d bytes for %v, where rank %d expects %d",
				ch.rank, a.Len, c.task.Signature, c.Rank, want))
			return false
		}
	}
	return true
}

// findRoom fills c.slots for all of the step's peers, or for none.
func (c *Comm) findRoom(step *plan.Step, bytes int) bool {
	if len(c.slots) < len(step.To) {
		c.slots = make([]transport.Slot, len(step.To))
	}
	for _, o := range step.To {
		if o.Place == plan.Peer && (!c.channels[o.Index].affords(collectiveAccount, bytes) || c.ended) {
			return false
		}
	}
	for i, o := range step.To {
		if o.Place != plan.Peer || c.answerable(step, i, bytes) != nil {
			continue
		}
		var ok bool
		if c.slots[i], ok = c.channels[o.Index].port.link.Reserve(bytes); !ok {
			for j, earlier := range step.To[:i] {
				if earlier.Place == plan.Peer && c.answerable(step, j, bytes) == nil {
					c.channels[earlier.Index].port.link.Release(c.slots[j])
				}
			}
			return false
		}
	}
	for i := range step.To {
		if a := c.answerable(step, i, bytes); a != nil {
			c.slots[i] = a.takeSlot()
		}
	}
	return true
}

// answerable returns the source in whose slot destination i can be answered, or nil.
func (c *Comm) answerable(step *plan.Step, i, bytes int) *arrival {
	if o := step.To[i]; o.Place == plan.Peer && i < len(step.From) && step.From[i] == o {
		if a := c.channels[o.Index].tiles.first(); a.inSlot && a.Len == bytes {
			return a
		}
	}
	return nil
}

func (c *Comm) source(o plan.Operand) unsafe.Pointer {
	if o.Place == plan.Peer {
		return c.channels[o.Index].tiles.first().Payload()
	}
	return c.local(o)
}

func (c *Comm) destination(step *plan.Step, i int) unsafe.Pointer {
	if step.To[i].Place == plan.Peer {
		return c.slots[i].Addr
	}
	return c.local(step.To[i])
}

func (c *Comm) copyTile(step *plan.Step, bytes int) {
	from := c.source(step.From[0])
	for i := range step.To {
		if to := c.destination(step, i); to != from {
			reduce.Copy(to, from, bytes)
		}
	}
}

func (c *Comm) reduceTile(step *plan.Step, n int) {
	job := &c.job
	job.Count, job.Final = n, step.Action == plan.Finish
	job.Sources, job.Destinations = job.Sources[:0], job.Destinations[:0]
	for _, o := range step.From {
		job.Sources = append(job.Sources, reduce.Source{Addr: uintptr(c.source(o)), Partial: o.Partial})
	}
	for i := range step.To {
		job.Destinations = append(job.Destinations, uintptr(c.destination(step, i)))
	}
	job.Run()
}
