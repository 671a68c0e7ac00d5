package host

import (
	"unsafe"

	"goccl/core/internal/call"
	"goccl/core/internal/fault"
	"goccl/core/internal/plan"
	"goccl/core/internal/reduce"
	"goccl/transport"
)

// runner is the state of the collective that is running.
type runner struct {
	task    *Task          // nil between collectives
	tiled   call.Signature // the rest is worked out for this
	shape   plan.Shape
	program *program
	header  header

	size, wideSize int // bytes in an element, and in an accumulator
	tileLen        int // elements
	pieceLen       int
	tile, tiles    int
	step           int
	checked        int // sources of the step that have arrived and agree

	scratch []byte
	slots   []transport.Slot // for each of the step's sends
	job     reduce.Job
}

// pieceAlignment, in elements, keeps pieces on the cache lines of their buffer.
const pieceAlignment = 64

func (c *Comm) begin(t *Task) {
	c.task, c.tile, c.step, c.checked = t, 0, 0, 0
	if t.Signature != c.tiled || t.Count == call.Uneven {
		c.cutIntoTiles(t)
	}
	c.header.seq, c.job.Scale = uint32(c.completed+1), t.Scale
}

// cutIntoTiles works out all that depends only on the call's signature.
func (c *Comm) cutIntoTiles(t *Task) {
	c.tiled = t.Signature
	c.size, c.wideSize = t.Type.Size(), reduce.Accumulator(t.Type).Size()
	count := int(t.Count)
	shape := plan.Shape{
		Algorithm: plan.Choose(t.Kind, c.Size, count*c.size, c.Ring), Root: t.Root, Prescaled: t.Op == reduce.PreMulSum,
	}
	if shape != c.shape {
		c.shape, c.program = shape, c.programFor(shape)
	}
	c.header = header{count: t.Count, root: t.Root, frame: frameTile, kind: t.Kind, typ: t.Type, op: t.Op}
	c.job.Type, c.job.Op, c.job.Ranks = t.Type, t.Op, c.Size

	widest := c.size
	if c.program.Wide {
		widest = c.wideSize
	}
	c.tileLen = c.tileBytes >> sizeClass(widest)
	longest := count
	if pieces := c.program.Pieces; pieces > 1 {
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

// advanceCollective runs steps until one must wait or the tile ends.
func (c *Comm) advanceCollective() (moved bool) {
	if c.task == nil {
		c.begin(c.collectives.first())
	}
	for steps := c.program.steps; c.step < len(steps); c.step++ {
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
	if c.program.Pieces == 0 {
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
func (c *Comm) perform(s *step) bool {
	total := c.block(s.Like).Count
	n := min(total-c.tile*c.tileLen, c.tileLen)
	if n <= 0 && c.tile > 0 {
		return true
	}
	if c.task.Count == call.Uneven {
		c.header.count = int64(total)
	}
	bytes := n * c.size
	if s.Action == plan.Accumulate {
		bytes = n * c.wideSize
	}
	if len(s.receives) > 0 && !c.awaitSources(s, n) || len(s.sends) > 0 && !c.findRoom(s, bytes) {
		return false
	}
	switch {
	case n == 0:
	case s.Action == plan.Copy:
		c.copyTile(s, bytes)
	default:
		c.reduceTile(s, n)
	}
	for i := range s.sends {
		to := s.sends[i].channel
		to.send(&c.header, c.slots[i], bytes)
		to.credit[collectiveAccount] -= bytes + frameCost
	}
	for i := range s.receives {
		from := s.receives[i].channel
		from.consume(collectiveAccount, from.tiles.pop())
	}
	return true
}

func (c *Comm) awaitSources(s *step, n int) bool {
	for ; c.checked < len(s.receives); c.checked++ {
		from := &s.receives[c.checked]
		c.header.channel = from.id
		want := n * c.size
		if from.partial {
			want = n * c.wideSize
		}
		switch a := from.nextTile(); {
		case a == nil:
			return false
		case a.Header != c.header.wire():
			c.disagree(from.channel, a.header())
			return false
		case a.Len != want:
			c.fail(fault.New(fault.Internal, "rank %d sent %d bytes for %v, where rank %d expects %d",
				from.rank, a.Len, c.task.Signature, c.Rank, want))
			return false
		}
	}
	return true
}

// findRoom fills c.slots for all of the step's sends, or for none.
func (c *Comm) findRoom(s *step, bytes int) bool {
	if len(c.slots) < len(s.sends) {
		c.slots = make([]transport.Slot, len(s.sends))
	}
	for i := range s.sends {
		if !s.sends[i].affords(collectiveAccount, bytes) || c.ended {
			return false
		}
	}
	for i := range s.sends {
		to := &s.sends[i]
		if to.answerable(bytes) {
			continue
		}
		var ok bool
		if c.slots[i], ok = to.port.link.Reserve(bytes); !ok {
			for j, earlier := range s.sends[:i] {
				if !earlier.answerable(bytes) {
					earlier.port.link.Release(c.slots[j])
				}
			}
			return false
		}
	}
	for i := range s.sends {
		if to := &s.sends[i]; to.answerable(bytes) {
			c.slots[i] = to.tiles.first().takeSlot()
		}
	}
	return true
}

// answerable reports whether the tile for this destination can go in the slot that came from it.
func (to *remote) answerable(bytes int) bool {
	return to.answers && to.tiles.first().inSlot && to.tiles.first().Len == bytes
}

func (c *Comm) copyTile(s *step, bytes int) {
	move := reduce.Copy
	if t := c.task; t.Kind == call.AllReduce && t.In.First.Addr == t.Out.First.Addr {
		move = reduce.CopyToCached // slots come back as answers, and each piece has just been read
	}
	var from unsafe.Pointer
	if len(s.receives) > 0 {
		from = s.receives[0].tiles.first().Payload()
	} else {
		from = c.local(s.From[0])
	}
	for i := range s.sends {
		if to := c.slots[i].Addr; to != from {
			move(to, from, bytes)
		}
	}
	for _, i := range s.writes {
		if to := c.local(s.To[i]); to != from {
			move(to, from, bytes)
		}
	}
}

func (c *Comm) reduceTile(s *step, n int) {
	job := &c.job
	job.Count, job.Final = n, s.Action == plan.Finish
	if cap(job.Sources) < len(s.From) || cap(job.Destinations) < len(s.To) {
		job.Sources, job.Destinations = make([]reduce.Source, c.Size+1), make([]uintptr, c.Size+1)
	}
	job.Sources, job.Destinations = job.Sources[:len(s.From)], job.Destinations[:len(s.To)]
	for i := range s.receives {
		from := &s.receives[i]
		job.Sources[from.index] = reduce.Source{Addr: uintptr(from.tiles.first().Payload()), Partial: from.partial}
	}
	for _, i := range s.reads {
		job.Sources[i] = reduce.Source{Addr: uintptr(c.local(s.From[i])), Partial: s.From[i].Partial}
	}
	for i := range s.sends {
		job.Destinations[s.sends[i].index] = uintptr(c.slots[i].Addr)
	}
	for _, i := range s.writes {
		job.Destinations[i] = uintptr(c.local(s.To[i]))
	}
	job.Run()
}
