package host

import (
	"slices"
	"unsafe"

	"goccl/core/internal/call"
	"goccl/core/internal/plan"
	"goccl/core/internal/quantize"
	"goccl/core/internal/reduce"
)

// runner is the state of a collective that is running. A communicator runs one at a time, but on a long link; see overlap.go.
type runner struct {
	comm    *Comm
	seq     uint64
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

	refers        bool   // it may send references
	input, output extent // set only then

	lanes     []lane   // those that have tiles
	running   int      // how many have tiles left
	firstLane int      // the number of lanes[0]
	lastSent  []uint64 // once no lane runs, the channel's lastSent for each of the program's remote peers

	job       reduce.Job
	quantizer *quantizer // nil until a call needs it

	fastSteps []fastStep // empty if this signature cannot take the fast path
	locations []location // backs the slices in fastSteps
}

// lane runs the schedule on one tile at a time: with n lanes, lane i takes tiles i, i+n, and so on. It has its own frames,
// credit and scratch memory, so while one lane waits for the network the others keep it busy.
type lane struct {
	index, tile, step int
	number            int // by which its frames and its credit go
	checked           int // sources of the step that have arrived and agree
	scratch           []byte
}

// pieceAlignment, in elements, keeps pieces on the cache lines of their buffer.
const pieceAlignment = 64

// begin makes t the running collective. A signature that repeats the last one reuses its schedule and tiling.
func (r *runner) begin(t *Task, seq uint64) {
	c := r.comm
	r.task, r.seq = t, seq
	call.PackInputs(t.Views)
	if t.Signature != r.tiled || t.Count == call.Uneven {
		r.planCollective(t)
	}
	r.header.seq, r.job.Scale = uint32(seq), t.Scale
	r.refers = r.mayRefer()
	if r.refers {
		r.input, r.output = c.extents(t)
	}
	r.running, r.lastSent = min(r.tiles, r.program.lanes), r.lastSent[:0]
	r.lanes = slices.Grow(r.lanes[:0], r.running)[:r.running]
	if c.long {
		r.firstLane = int(seq % uint64(c.laneCount))
	}
	for i := range r.lanes {
		l := &r.lanes[i]
		l.index = i
		l.tile = i
		l.step = 0
		l.checked = 0
		l.number = r.firstLane + i
		if l.number >= c.laneCount {
			l.number -= c.laneCount
		}
	}
	if t.Progress != nil {
		t.Progress.Begin(seq, r.shape.String(), r.running)
	}
}

// planCollective chooses the schedule, and works out everything else that depends only on the call's signature.
func (r *runner) planCollective(t *Task) {
	r.tiled = t.Signature
	r.size, r.wideSize = t.Type.Size(), reduce.Accumulator(t.Type).Size()
	count := int(t.Count)
	if shape := r.comm.planner.Choose(&t.Signature); shape != r.shape {
		r.shape, r.program, r.number = shape, r.comm.programFor(shape), shape.Number()
	}
	r.header = header{count: t.Count, root: t.Root, kind: t.Kind, typ: t.Type, op: t.Op | reduce.Op(t.Bits<<bitsShift)}
	// Without a root, the field carries the schedule's number. That exposes ranks which chose different schedules because only
	// some of them have even blocks.
	if !call.Rooted(t.Kind) {
		r.header.root = r.number
	}
	r.job.Type, r.job.Op, r.job.Ranks = t.Type, t.Op, r.comm.Size

	widest := r.size
	if r.program.Wide {
		widest = r.wideSize
	}
	r.tileLen = r.program.tileBytes >> sizeClass(widest)
	if r.comm.laneCount > 1 { // so that a frame and its headers fill two of the kernel's 64 KiB segments, not three
		r.tileLen -= r.tileLen / 128
	}
	longest, alignment := count, pieceAlignment
	if t.Bits != 0 {
		r.prepareQuantizing(t)
		alignment = quantize.BlockLen
	}
	if pieces := r.program.Pieces; pieces > 1 {
		longest = ((count+pieces-1)/pieces + alignment - 1) &^ (alignment - 1)
	} else if count == call.Uneven {
		longest = max(t.In.Longest(), t.Out.Longest())
	}
	r.pieceLen, r.tiles = longest, r.tilesIn(longest)
	r.bypassCache = t.Bytes(r.comm.Size) >= reduce.BypassBytes
	r.prepareFastPath(t)
}

// tilesIn is never zero: an empty block still sends its signature.
func (r *runner) tilesIn(count int) int {
	if count <= r.tileLen {
		return 1
	}
	return (count + r.tileLen - 1) / r.tileLen
}

// advanceCollectives completes the oldest collective once all of its lanes are done and every frame has left this process.
func (c *Comm) advanceCollectives() (moved bool) {
	if c.task == nil {
		c.begin(c.collectives.first(), c.completed+1)
	}
	moved = c.runner.advance()
	if c.long && !c.ended {
		moved = c.advanceAhead() || moved
	}
	if c.running > 0 || c.ended {
		return moved
	}
	for i, ch := range c.program.remotePeers {
		if !ch.hasLeft(c.lastSent[i]) {
			c.lacksRoom = true
			return moved
		}
	}
	if c.refers && c.awaitsReferences() {
		c.lacksRoom = true
		return moved
	}
	if c.long { // A stray tile may lie in a lane that no call will look at for a while.
		for _, ch := range c.program.sources {
			c.auditChannel(ch)
		}
		if c.ended {
			return true
		}
	}
	c.completed++
	if c.task.since != 0 {
		c.recordLead()
	}
	c.history[c.completed%historySize] = c.task.Signature
	c.task = nil
	c.nextRunner()
	c.finish(c.collectives.pop(), nil)
	return true
}

// advance takes each lane as far as it can go in its tile, the oldest tile first.
func (r *runner) advance() (moved bool) {
	c := r.comm
	if c.laneCount == 1 {
		return r.advanceLane(&r.lanes[0])
	}
	if r.running == 0 {
		return false
	}
	oldest := 0
	for i := range r.lanes {
		if r.lanes[i].tile < r.lanes[oldest].tile {
			oldest = i
		}
	}
	for i := range r.lanes {
		if l := &r.lanes[(oldest+i)%len(r.lanes)]; l.tile < r.tiles && !c.ended && r.mayUse(l) {
			moved = r.advanceLane(l) || moved
		}
	}
	if r.running == 0 {
		for _, ch := range r.program.remotePeers {
			r.lastSent = append(r.lastSent, ch.lastSent)
		}
	}
	if !moved && r == c.runner { // lanes that wait for the network may hold the slots that a neighbour needs
		for _, p := range c.neighbours {
			moved = c.engine.drainLink(p) || moved
		}
	}
	return moved
}

// advanceLane runs steps until one must wait or the tile ends.
func (r *runner) advanceLane(l *lane) (moved bool) {
	r.header.frame = frameTile + frameKind(l.number)
	for steps := r.program.steps; l.step < len(steps); l.step++ {
		var done bool
		if r.task.Progress == nil {
			done = r.perform(l, &steps[l.step])
		} else {
			done = r.performTraced(l, &steps[l.step])
		}
		if !done {
			return moved
		}
		moved, l.checked = true, 0
	}
	l.step, l.tile = 0, l.tile+r.program.lanes
	if l.tile >= r.tiles {
		r.running--
		if e := r.comm.engine; l.scratch != nil {
			e.scratches, l.scratch = append(e.scratches, l.scratch), nil
		}
	}
	return true
}

// block returns the memory of an Input or Output operand: one of the caller's blocks, or a piece of its only block.
func (r *runner) block(o plan.Operand) call.Block {
	side, size := &r.task.In, r.size
	if o.Place == plan.Output {
		side = &r.task.Out
	}
	if r.program.Pieces == 0 {
		return side.Block(o.Index, size)
	}
	start := o.Index * r.pieceLen
	if start >= side.First.Count {
		return call.Block{}
	}
	return call.Block{Addr: unsafe.Add(side.First.Addr, start*size), Count: min(r.pieceLen, side.First.Count-start)}
}

// local finds the lane's tile of an operand that is not a peer. The tile must not be empty.
func (r *runner) local(l *lane, o plan.Operand) unsafe.Pointer {
	if o.Place != plan.Scratch {
		return unsafe.Add(r.block(o).Addr, l.tile*r.tileLen*r.size)
	}
	return unsafe.Add(r.scratch(l), o.Index*r.program.tileBytes)
}

// scratch returns the lane's scratch memory, which it takes from the engine's pool at first use.
func (r *runner) scratch(l *lane) unsafe.Pointer {
	if e := r.comm.engine; l.scratch == nil && len(e.scratches) > 0 {
		l.scratch, e.scratches = e.scratches[len(e.scratches)-1], e.scratches[:len(e.scratches)-1]
	}
	if needed := r.program.Cells * r.program.tileBytes; len(l.scratch) < needed {
		l.scratch = make([]byte, needed)
	}
	return unsafe.Pointer(&l.scratch[0])
}
