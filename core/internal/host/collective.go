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
	number  int32 // the shape's
	program *program
	header  header

	size, wideSize int // bytes in an element, and in an accumulator
	inSize         int // either of those
	tileLen        int // elements
	pieceLen       int
	tiles          int
	vast           bool

	lanes    []lane // those in use
	running  int    // how many have tiles left
	allLanes [plan.Lanes]lane

	slots []transport.Slot // for each of a step's sends
	job   reduce.Job

	strides []stride
	spots   []spot            // theirs
	frames  []transport.Frame // for each of a stride's receives
}

// lane runs the schedule on every so many tiles, and has its own frames, credit and scratch memory. While one waits for
// the network, the others keep that busy.
type lane struct {
	index, tile, step int
	checked           int // sources of the step that have arrived and agree
	scratch           []byte
}

// vastBytes is the size from which a call's output would not stay in a rank's share of the caches.
const vastBytes = 8 << 20

// pieceAlignment, in elements, keeps pieces on the cache lines of their buffer.
const pieceAlignment = 64

func (c *Comm) begin(t *Task) {
	c.task = t
	call.PackInputs(t.Views)
	if t.Signature != c.tiled || t.Count == call.Uneven || c.CUDA {
		c.cutIntoTiles(t)
	}
	c.header.seq, c.job.Scale = uint32(c.completed+1), t.Scale
	c.running = min(c.tiles, len(c.lanes))
	for i := range c.lanes {
		l := &c.lanes[i]
		l.index, l.tile, l.step, l.checked = i, i, 0, 0
	}
	if t.Course != nil {
		t.Course.Begin(c.completed+1, c.shape.String(), c.running)
	}
}

// cutIntoTiles works out all that depends only on the call's signature.
func (c *Comm) cutIntoTiles(t *Task) {
	c.tiled = t.Signature
	c.size, c.wideSize = t.Type.Size(), reduce.Accumulator(t.Type).Size()
	part := t.Signature
	if t.Meets {
		part = call.Signature{Kind: call.Barrier}
	} else if t.Count != call.Uneven {
		part.Count = int64(t.length())
	}
	count := int(part.Count)
	if shape := c.planner.ChooseFor(t.Team, &part); shape != c.shape {
		c.shape, c.program, c.number = shape, c.programFor(shape), shape.Number()
	}
	c.inSize = c.size
	if c.shape.Summed {
		c.inSize = c.wideSize
	}
	c.header = header{count: t.Count, root: t.Root, kind: t.Kind, typ: t.Type, op: t.Op}
	if !call.Rooted(t.Kind) { // ranks that differ on whether blocks are even may have chosen differently
		c.header.root = c.number
	}
	c.job.Type, c.job.Op, c.job.Ranks = t.Type, t.Op, c.Size

	widest := c.size
	if c.program.Wide {
		widest = c.wideSize
	}
	c.tileLen = c.program.tileBytes >> sizeClass(widest)
	if len(c.lanes) > 1 { // so that a frame and its headers fill two of the kernel's 64 KiB segments, not three
		c.tileLen -= c.tileLen / 128
	}
	longest := count
	if pieces := c.program.Pieces; pieces > 1 {
		longest = ((count+pieces-1)/pieces + pieceAlignment - 1) &^ (pieceAlignment - 1)
	} else if count == call.Uneven {
		longest = max(t.In.Longest(), t.Out.Longest())
	}
	c.pieceLen, c.tiles = longest, c.tilesIn(longest)
	c.vast = !c.CUDA && t.Bytes(c.Size) >= vastBytes
	c.layStrides(t)
}

// tilesIn is never zero: an empty block still sends its signature.
func (c *Comm) tilesIn(count int) int {
	if count <= c.tileLen {
		return 1
	}
	return (count + c.tileLen - 1) / c.tileLen
}

// advanceCollective takes each lane as far as it can go in its tile, the oldest tile first.
func (c *Comm) advanceCollective() (moved bool) {
	if c.task == nil {
		c.begin(c.collectives.first())
	}
	if len(c.lanes) == 1 {
		moved = c.advanceLane(&c.lanes[0])
	} else {
		moved = c.advanceLanes()
	}
	if c.running > 0 || c.ended {
		return moved
	}
	for _, ch := range c.program.far {
		if !ch.port.hasLeft(ch.lastSent) {
			c.lacksRoom = true
			return moved
		}
	}
	for i := range c.lanes {
		if l := &c.lanes[i]; l.scratch != nil {
			l.scratch, c.engine.scratches = nil, append(c.engine.scratches, l.scratch)
		}
	}
	c.completed++
	if c.task.since != 0 {
		c.noteLead()
	}
	c.task, c.history[c.completed%historySize] = nil, c.task.Signature
	c.finish(c.collectives.pop(), nil)
	return true
}

func (c *Comm) advanceLanes() (moved bool) {
	oldest := 0
	for i := range c.lanes {
		if c.lanes[i].tile < c.lanes[oldest].tile {
			oldest = i
		}
	}
	for i := range c.lanes {
		if l := &c.lanes[(oldest+i)%len(c.lanes)]; l.tile < c.tiles && !c.ended {
			moved = c.advanceLane(l) || moved
		}
	}
	if !moved { // lanes that wait for the network may hold the slots that a neighbour needs
		for _, p := range c.neighbours {
			moved = c.engine.empty(p) || moved
		}
	}
	return moved
}

// advanceLane runs steps until one must wait or the tile ends.
func (c *Comm) advanceLane(l *lane) (moved bool) {
	c.header.frame = frameTile + frameKind(l.index)
	for steps := c.program.steps; l.step < len(steps); l.step++ {
		if traced := c.task.Course != nil; traced && !c.performTraced(l, &steps[l.step]) || !traced && !c.perform(l, &steps[l.step]) {
			return moved
		}
		moved, l.checked = true, 0
	}
	l.step, l.tile = 0, l.tile+len(c.lanes)
	if l.tile >= c.tiles {
		c.running--
	}
	return true
}

// side returns where an Input or Output operand lies, and the size of its elements.
func (c *Comm) side(o plan.Operand) (*call.Side, int) {
	if o.Place == plan.Output {
		return &c.task.Out, c.size
	}
	return &c.task.In, c.inSize
}

func (c *Comm) block(o plan.Operand) call.Block {
	side, size := c.side(o)
	if c.program.Pieces == 0 {
		return side.Block(o.Index, size)
	}
	start := o.Index * c.pieceLen
	if start >= side.First.Count {
		return call.Block{}
	}
	return call.Block{Addr: unsafe.Add(side.First.Addr, start*size), Count: min(c.pieceLen, side.First.Count-start)}
}

// local finds the lane's tile of an operand that is not a peer. The tile must not be empty.
func (c *Comm) local(l *lane, o plan.Operand) unsafe.Pointer {
	if o.Place != plan.Scratch {
		_, size := c.side(o)
		return unsafe.Add(c.block(o).Addr, l.tile*c.tileLen*size)
	}
	return unsafe.Add(c.scratch(l), o.Index*c.program.tileBytes)
}

func (c *Comm) scratch(l *lane) unsafe.Pointer {
	if e := c.engine; l.scratch == nil && len(e.scratches) > 0 {
		l.scratch, e.scratches = e.scratches[len(e.scratches)-1], e.scratches[:len(e.scratches)-1]
	}
	if needed := c.program.Cells * c.program.tileBytes; len(l.scratch) < needed {
		l.scratch = make([]byte, needed)
	}
	return unsafe.Pointer(&l.scratch[0])
}

// perform runs one step on the lane's tile, or does nothing and returns false. While it waits it holds nothing that a
// sweep cannot take away.
func (c *Comm) perform(l *lane, s *step) bool {
	total := c.block(s.Like).Count
	n := min(total-l.tile*c.tileLen, c.tileLen)
	if n <= 0 && l.tile > 0 {
		return true
	}
	if c.task.Count == call.Uneven {
		c.header.count = int64(total)
	}
	bytes := n * c.size
	if s.Action == plan.Accumulate {
		bytes = n * c.wideSize
	}
	if len(s.receives) > 0 && !c.awaitSources(l, s, n) || len(s.sends) > 0 && !c.findRoom(l, s, bytes) {
		return false
	}
	var copied unsafe.Pointer // remote links take a copy's data from where it is
	switch {
	case n == 0:
	case s.Action == plan.Copy:
		copied = c.copyTile(l, s, bytes)
	default:
		c.reduceTile(l, s, n)
	}
	for i := range s.sends {
		to := s.sends[i].channel
		if to.port.remote != nil && copied != nil && copied != c.slots[i].Addr {
			to.sendFrom(&c.header, c.slots[i], copied, bytes)
		} else {
			to.send(&c.header, c.slots[i], bytes)
		}
		to.spent[l.index] += int32(c.program.weight.cost(bytes))
		to.tilesSent++
	}
	for i := range s.receives {
		from := s.receives[i].channel
		from.consume(l.index, c.program.weight, from.tiles[l.index].pop())
	}
	return true
}

func (c *Comm) awaitSources(l *lane, s *step, n int) bool {
	if s.flushes {
		c.engine.flush()
	}
	for ; l.checked < len(s.receives); l.checked++ {
		from := &s.receives[l.checked]
		c.header.channel = from.id
		want := n * c.size
		if from.partial {
			want = n * c.wideSize
		}
		switch a := from.nextTile(l.index); {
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
func (c *Comm) findRoom(l *lane, s *step, bytes int) bool {
	for i := range s.sends {
		if !s.sends[i].affords(l.index, c.program.weight.cost(bytes)) || c.ended {
			return false
		}
	}
	for i := range s.sends {
		to := &s.sends[i]
		if to.answerable(l, bytes) {
			continue
		}
		var ok bool
		c.slots[i], ok = to.port.link.Reserve(bytes)
		if !ok {
			c.lacksRoom = true
			for j, earlier := range s.sends[:i] {
				if !earlier.answerable(l, bytes) {
					earlier.port.link.Release(c.slots[j])
				}
			}
			return false
		}
	}
	for i := range s.sends {
		if to := &s.sends[i]; to.answerable(l, bytes) {
			c.slots[i] = to.tiles[l.index].first().takeSlot()
		}
	}
	return true
}

// answerable reports whether the tile for this destination can go in the slot that came from it.
func (to *remote) answerable(l *lane, bytes int) bool {
	a := to.tiles[l.index].first()
	return to.answers && a.inSlot && a.Len == bytes
}

// copyTile fills all but the remote slots, and returns the source.
func (c *Comm) copyTile(l *lane, s *step, bytes int) (from unsafe.Pointer) {
	move, write := reduce.Copy, reduce.Copy
	if t := c.task; t.Kind == call.AllReduce && t.In.First.Addr == t.Out.First.Addr {
		move, write = reduce.CopyToCached, reduce.CopyToCached // slots come back as answers, and each piece has just been read
	} else if c.vast {
		write = reduce.CopyToMemory
	}
	if len(s.receives) > 0 {
		from = s.receives[0].tiles[l.index].first().Payload()
	} else {
		from = c.local(l, s.From[0])
	}
	for i := range s.sends {
		if to := c.slots[i].Addr; to != from && s.sends[i].port.remote == nil {
			move(to, from, bytes)
		}
	}
	for _, i := range s.writes {
		if to := c.local(l, s.To[i]); to != from && s.To[i].Place == plan.Scratch {
			move(to, from, bytes)
		} else if to != from {
			write(to, from, bytes)
		}
	}
	return from
}

func (c *Comm) reduceTile(l *lane, s *step, n int) {
	job := &c.job
	job.Count, job.Final = n, s.Action == plan.Finish
	job.Sources, job.Destinations = s.sources, s.destinations
	for i := range s.receives {
		from := &s.receives[i]
		job.Sources[from.index].Addr = uintptr(from.tiles[l.index].first().Payload())
	}
	for _, i := range s.reads {
		job.Sources[i].Addr = uintptr(c.local(l, s.From[i]))
	}
	for i := range s.sends {
		job.Destinations[s.sends[i].index] = uintptr(c.slots[i].Addr)
	}
	for _, i := range s.writes {
		job.Destinations[i] = uintptr(c.local(l, s.To[i]))
	}
	job.Run()
}
