package host

import (
	"unsafe"

	"goccl/core/internal/call"
	"goccl/core/internal/fault"
	"goccl/core/internal/plan"
	"goccl/core/internal/reduce"
	"goccl/transport"
)

// runner is the state of the collective that is running. A communicator runs one at a time.
type runner struct {
	task    *Task          // nil between collectives
	tiled   call.Signature // the signature for which the fields below were worked out
	shape   plan.Shape
	number  int32 // shape.Number()
	program *program
	header  header // what every frame of this collective carries

	size, wideSize int  // bytes in an element, and in an accumulator
	tileLen        int  // elements in a tile
	pieceLen       int  // elements in the longest block or piece
	tiles          int  // tiles in that block
	bypassCache    bool // the output is too large for the caches

	lanes    []lane // those in use
	running  int    // how many lanes have tiles left
	allLanes [plan.Lanes]lane

	slots []transport.Slot // for each of a step's sends
	job   reduce.Job

	fastSteps []fastStep        // empty if this signature cannot take the fast path
	locations []location        // backs the slices in fastSteps
	frames    []transport.Frame // one for each receive of a fast step
}

// lane runs the schedule on one tile at a time: with n lanes, lane i takes tiles i, i+n, and so on. It has its own frames,
// credit and scratch memory, so while one lane waits for the network the others keep it busy.
type lane struct {
	index, tile, step int
	checked           int // sources of the step that have arrived and agree
	scratch           []byte
}

// bypassCacheBytes is the size from which a call's output would not stay in a rank's share of the caches.
const bypassCacheBytes = 8 << 20

// pieceAlignment, in elements, keeps pieces on the cache lines of their buffer.
const pieceAlignment = 64

// begin makes t the running collective. A signature that repeats the last one reuses its schedule and tiling.
func (c *Comm) begin(t *Task) {
	c.task = t
	call.PackInputs(t.Views)
	if t.Signature != c.tiled || t.Count == call.Uneven {
		c.planCollective(t)
	}
	c.header.seq, c.job.Scale = uint32(c.completed+1), t.Scale
	c.running = min(c.tiles, len(c.lanes))
	for i := range c.lanes {
		l := &c.lanes[i]
		l.index = i
		l.tile = i
		l.step = 0
		l.checked = 0
	}
	if t.Progress != nil {
		t.Progress.Begin(c.completed+1, c.shape.String(), c.running)
	}
}

// planCollective chooses the schedule, and works out everything else that depends only on the call's signature.
func (c *Comm) planCollective(t *Task) {
	c.tiled = t.Signature
	c.size, c.wideSize = t.Type.Size(), reduce.Accumulator(t.Type).Size()
	count := int(t.Count)
	if shape := c.planner.Choose(&t.Signature); shape != c.shape {
		c.shape, c.program, c.number = shape, c.programFor(shape), shape.Number()
	}
	c.header = header{count: t.Count, root: t.Root, kind: t.Kind, typ: t.Type, op: t.Op}
	// Without a root, the field carries the schedule's number. That exposes ranks which chose different schedules because only
	// some of them have even blocks.
	if !call.Rooted(t.Kind) {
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
	c.bypassCache = t.Bytes(c.Size) >= bypassCacheBytes
	c.prepareFastPath(t)
}

// tilesIn is never zero: an empty block still sends its signature.
func (c *Comm) tilesIn(count int) int {
	if count <= c.tileLen {
		return 1
	}
	return (count + c.tileLen - 1) / c.tileLen
}

// advanceCollective takes each lane as far as it can go in its tile, the oldest tile first. It completes the collective once
// all lanes are done and every frame has left this process.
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
	for _, ch := range c.program.remotePeers {
		if !ch.port.hasLeft(ch.lastSent) {
			c.lacksRoom = true
			return moved
		}
	}
	for i := range c.lanes {
		if l := &c.lanes[i]; l.scratch != nil {
			c.engine.scratches = append(c.engine.scratches, l.scratch)
			l.scratch = nil
		}
	}
	c.completed++
	if c.task.since != 0 {
		c.recordLead()
	}
	c.history[c.completed%historySize] = c.task.Signature
	c.task = nil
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
			moved = c.engine.drainLink(p) || moved
		}
	}
	return moved
}

// advanceLane runs steps until one must wait or the tile ends.
func (c *Comm) advanceLane(l *lane) (moved bool) {
	c.header.frame = frameTile + frameKind(l.index)
	for steps := c.program.steps; l.step < len(steps); l.step++ {
		var done bool
		if c.task.Progress == nil {
			done = c.perform(l, &steps[l.step])
		} else {
			done = c.performTraced(l, &steps[l.step])
		}
		if !done {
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

// block returns the memory of an Input or Output operand: one of the caller's blocks, or a piece of its only block.
func (c *Comm) block(o plan.Operand) call.Block {
	side, size := &c.task.In, c.size
	if o.Place == plan.Output {
		side = &c.task.Out
	}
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
		return unsafe.Add(c.block(o).Addr, l.tile*c.tileLen*c.size)
	}
	return unsafe.Add(c.scratch(l), o.Index*c.program.tileBytes)
}

// scratch returns the lane's scratch memory, which it takes from the engine's pool at first use.
func (c *Comm) scratch(l *lane) unsafe.Pointer {
	if e := c.engine; l.scratch == nil && len(e.scratches) > 0 {
		l.scratch, e.scratches = e.scratches[len(e.scratches)-1], e.scratches[:len(e.scratches)-1]
	}
	if needed := c.program.Cells * c.program.tileBytes; len(l.scratch) < needed {
		l.scratch = make([]byte, needed)
	}
	return unsafe.Pointer(&l.scratch[0])
}

// perform runs one step on the lane's tile. If a source has not arrived or a destination has no room, it moves no data and
// returns false. It then holds no reserved slot, so a sweep can still free the links.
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
	if len(s.receives) > 0 && !c.awaitSources(l, s, n) {
		return false
	}
	if len(s.sends) > 0 && !c.findRoom(l, s, bytes) {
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

// awaitSources reports whether every tile that the step receives has arrived, with the expected header and length. A tile that
// differs means that the ranks disagree.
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
			c.handleWrongTile(from.channel, a.header())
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
		if !s.sends[i].hasCredit(l.index, c.program.weight.cost(bytes)) || c.ended {
			return false
		}
	}
	for i := range s.sends {
		to := &s.sends[i]
		if to.canReuseSlot(l, bytes) {
			continue
		}
		var ok bool
		c.slots[i], ok = to.port.link.Reserve(bytes)
		if !ok {
			c.lacksRoom = true
			for j, earlier := range s.sends[:i] {
				if !earlier.canReuseSlot(l, bytes) {
					earlier.port.link.Release(c.slots[j])
				}
			}
			return false
		}
	}
	for i := range s.sends {
		if to := &s.sends[i]; to.canReuseSlot(l, bytes) {
			c.slots[i] = to.tiles[l.index].first().takeSlot()
		}
	}
	return true
}

// canReuseSlot reports whether the tile for this peer can be sent in the slot that has just come from it.
func (to *peerOperand) canReuseSlot(l *lane, bytes int) bool {
	a := to.tiles[l.index].first()
	return to.reusesSlot && a.inSlot && a.Len == bytes
}

// copyTile runs a Copy step and returns the source. It leaves the slots of remote links unfilled, because those send straight
// from the source.
func (c *Comm) copyTile(l *lane, s *step, bytes int) (from unsafe.Pointer) {
	move, write := reduce.Copy, reduce.Copy
	if t := c.task; t.Kind == call.AllReduce && t.In.First.Addr == t.Out.First.Addr {
		// In place, this core has just read each piece and each reused slot, so both are in its cache.
		move, write = reduce.CopyToCached, reduce.CopyToCached
	} else if c.bypassCache {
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

// reduceTile runs a reducing step. It reads the sources where they arrived, and writes straight into the outgoing slots.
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
