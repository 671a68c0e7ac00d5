package shared

// A call on memory that other processes may not keep mapped goes through its rank's bounce buffer, which they do keep mapped.
// The rank's stream copies the input in before it raises the ready flag, and copies the output out ("delivers" it) after the done
// flag. The leader sees only the bounce buffer. Both copies fall in turns on the GPU that the rank's own work needs anyway, and no
// host waits for another.
//
// A call that does not fit is mapped for its duration (transient.go), or staged in rounds (stage.go).

import (
	"cmp"
	"slices"

	"goccl/core/internal/call"
	"goccl/core/internal/cuda"
	"goccl/core/internal/gpu/kernels"
	"goccl/internal/align"
)

// bounceBuffer is a device's. Eager calls share its first part. Graphs share the rest, and keep their regions while they live.
type bounceBuffer struct {
	addr    cuda.Ptr
	regions []region // in the order of their addresses
}

// region is a part of the bounce buffer, and the latest call to use it.
type region struct {
	start, end int
	call       ref
}

// vacant reports whether nothing will touch the region again.
func (r region) vacant() bool {
	o := r.call.current()
	switch {
	case o == nil:
		return true
	case o.capture != nil:
		return o.orphan
	default: // A failed call's copies may still be queued.
		return o.ended() || o.comm.released.Load() && o.comm.idle
	}
}

// precedes reports whether all use of the region comes before a new call's first copy.
func (r region) precedes(next *op) bool {
	o := r.call.op
	if next.capture != nil { // A communicator's nodes in a graph form one chain.
		return o.capture == next.capture && o.isSettled
	}
	return o.precedes(next.stream)
}

// take finds the lowest free offset from first up to end. A stream's calls reuse one region, without waiting on the host.
func (b *bounceBuffer) take(o *op, bytes, first, end int) (offset int, ok bool) {
	b.regions = slices.DeleteFunc(b.regions, region.vacant)
	offset = first
	for _, r := range b.regions {
		if r.end > offset && r.start < offset+bytes && r.start < end && !r.precedes(o) {
			offset = r.end
		}
	}
	if offset+bytes > end {
		return 0, false
	}
	// The new call ends after those whose regions it reuses, so it can stand for them.
	taken := region{offset, offset + bytes, o.ref()}
	b.regions = slices.DeleteFunc(b.regions, func(r region) bool {
		overlaps := r.end > offset && r.start < offset+bytes
		if overlaps {
			taken.start, taken.end = min(taken.start, r.start), max(taken.end, r.end)
		}
		return overlaps
	})
	position, _ := slices.BinarySearchFunc(b.regions, taken.start, func(r region, start int) int { return cmp.Compare(r.start, start) })
	b.regions = slices.Insert(b.regions, position, taken)
	return offset, true
}

// forget drops the regions of a communicator that is being freed.
func (b *bounceBuffer) forget(c *Comm) {
	b.regions = slices.DeleteFunc(b.regions, func(r region) bool { return r.call.op.comm == c })
}

// blockUse is how a call uses one of its blocks.
type blockUse struct {
	bytes  int
	output bool
}

// eachBlock visits each block of a call that this rank reads or writes, inputs first. They lie in the given buffers and lists,
// which are the item's own or their copies on the board.
func (it *item) eachBlock(in *buffers, lists []block, visit func(*block, blockUse)) {
	size, isRoot := it.comm.params.Size, int(it.Root) == it.comm.params.Rank
	one := func(b *block, count int, output bool) {
		if b.count > 0 {
			visit(b, blockUse{count * b.count * it.Type.Size(), output})
		}
	}
	side := func(first *block, isList, splits, output bool, listAt int) {
		switch {
		case isList:
			for i := range size {
				one(&lists[listAt+i], 1, output)
			}
		case splits:
			one(first, size, output)
		default:
			one(first, 1, output)
		}
	}
	if call.HasInput(it.Kind, isRoot) {
		side(&in.in, in.listsIn, call.SplitsInput(it.Kind), false, 0)
	}
	one(&in.scale, 1, false)
	if call.HasOutput(it.Kind, isRoot) {
		side(&in.out, in.listsOut, call.SplitsOutput(it.Kind), true, size)
	}
}

// extent is memory that one call of a group uses.
type extent struct {
	start, end cuda.Ptr
	item       int
}

// independent reports whether no two of a group's collectives share memory. A group's outputs are delivered only after all of its
// inputs are copied in, so with a bounce buffer one call would not see what an earlier one wrote.
func (g *group) independent() bool {
	if len(g.items) == 1 {
		return true
	}
	g.extents = g.extents[:0]
	for i := range g.items {
		it := &g.items[i]
		if call.PointToPoint(it.Kind) {
			continue
		}
		it.eachBlock(&it.buffers, it.lists, func(b *block, use blockUse) {
			g.extents = append(g.extents, extent{b.addr, b.addr + cuda.Ptr(use.bytes), i})
		})
	}
	slices.SortFunc(g.extents, func(a, b extent) int { return cmp.Compare(a.start, b.start) })
	var farthest extent
	for _, e := range g.extents {
		if e.start < farthest.end && e.item != farthest.item {
			return false
		} else if e.end > farthest.end {
			farthest = e
		}
	}
	return true
}

// mayBounce reports whether a call needs the bounce buffer, and its copies can keep the order of collectives.
func (c *Comm) mayBounce(o *op, it *item) bool {
	if !it.staged || o.mailbox != 0 {
		return false
	} else if call.PointToPoint(it.Kind) {
		return true
	}
	m, _, _ := c.board.meeting(o.entry.Seq)
	if m.arrived.Load()|1<<c.params.Rank == c.everyone { // It will lead, and so reach its own memory.
		return false
	}
	// The copy of the input must follow all earlier collectives, and only a join may wait for one of those.
	started := o.order().started.current()
	return it.blocking && it.independent && (started == nil || started.isSettled || started.capture == nil && started.ended())
}

// bounce moves a call's entry to the bounce buffer if there is room, and lists the copies in o.
func (c *Comm) bounce(d *device, o *op, it *item) {
	// The leader reads an element from every rank before it writes it to any, so these calls need only one region.
	inPlace := it.Kind == call.AllReduce || it.Kind == call.Reduce || it.Kind == call.Broadcast
	reusesInput := func(use blockUse) bool {
		return inPlace && use.output && call.HasInput(it.Kind, int(it.Root) == c.params.Rank)
	}
	bytes := 0
	it.eachBlock(&it.buffers, it.lists, func(_ *block, use blockUse) {
		if !reusesInput(use) {
			bytes += align.Up(use.bytes, regionAlignment)
		}
	})
	region, ok := c.takeBounceRegion(d, o, bytes)
	if !ok {
		return
	}
	next := region.addr
	it.eachBlock(&o.entry.buffers, c.board.lists(o.name), func(b *block, use blockUse) {
		at := region.addr
		if !reusesInput(use) {
			at, next = next, next+cuda.Ptr(align.Up(use.bytes, regionAlignment))
		}
		if !use.output {
			o.copiesIn = append(o.copiesIn, byteCopy{b.addr, at, use.bytes})
		} else if it.Kind != call.Broadcast || !reusesInput(use) || b.addr != it.in.addr { // A root in place has its result.
			o.copiesOut = append(o.copiesOut, byteCopy{at, b.addr, use.bytes})
		}
		*b = block{addr: at, count: b.count, allocation: region.allocation, export: region.export}
	})
	c.mu.Lock()
	defer c.mu.Unlock()
	o.bounced, o.delivers, o.undelivered = true, len(o.copiesOut) > 0, len(o.copiesOut) > 0
}

// takeBounceRegion fails if the buffer is full, or cannot be allocated or shared. The call can then still take another path.
func (c *Comm) takeBounceRegion(d *device, o *op, bytes int) (region block, ok bool) {
	first, end := 0, d.sizes.bounce
	if o.capture != nil {
		first, end = end, end+d.sizes.graphBounce
	}
	if bytes == 0 || bytes > end-first {
		return block{}, false
	}
	var err error
	if d.bounce.addr == 0 {
		if d.bounce.addr, err = d.Alloc(d.sizes.bounce + d.sizes.graphBounce); err != nil {
			return block{}, false
		}
	}
	if region, err = c.describeOwn(d, d.bounce.addr); err != nil {
		return block{}, false
	}
	offset, ok := d.bounce.take(o, bytes, first, end)
	region.addr += cuda.Ptr(offset)
	return region, ok
}

// unbounce gives a call its own buffers back, because it has turned out to lead.
func (c *Comm) unbounce(o *op, it *item) {
	o.entry.buffers = it.buffers
	copy(c.board.lists(o.name), it.lists)
	c.mu.Lock()
	defer c.mu.Unlock()
	o.delivers, o.undelivered = false, false
}

// byteCopy is a copy within the GPU's memory.
type byteCopy struct {
	from, to cuda.Ptr
	bytes    int
}

// fitSolo reports whether one block can make the copies, and so raise a flag after them.
func fitSolo(copies []byteCopy) bool { return len(copies) == 1 && copies[0].bytes <= soloBytes }

// launchCopies runs copies on the batch that has been started.
func (d *device) launchCopies(copies []byteCopy) error {
	for _, c := range copies {
		d.batch.add(kernels.Copy, uint64(c.bytes), 1, c.from, c.to)
	}
	return d.batch.flush()
}

// deliver has a stream wait for a call, copy its output out of the bounce buffer, and raise the delivered flag.
//
// The copy is behind a gate, as a leader's kernel is, so that nothing is written once a failure has been reported. But this gate
// closes only on this rank's own failure: a peer that aborts after the call is done must not undo it.
func (d *device) deliver(o *op, stream cuda.Stream) error {
	c, flags := o.comm, o.comm.flags(o.name)
	if err := c.begin(d, o.capture, stream); err != nil {
		return err
	}
	d.wait(flags+doneAt, o.value)
	if err := d.flush(stream); err != nil {
		return err
	}
	d.signal.Reset()
	d.signal.Active, d.signal.Failed, d.signal.Hold = flags+activeAt, flags+stoppedAt, o.holdOn(d, stream)
	d.signal.Add(flags+deliveredAt, o.value)
	d.gate = kernels.Gate{Active: d.signal.Active, Failed: d.signal.Failed, Verdict: c.verdict + deliveryVerdictAt, Refusal: c.refusal}
	d.batch.start(d, c, stream)
	d.batch.work.Verdict = d.gate.Verdict

	var err error
	if fitSolo(o.copiesOut) {
		d.batch.work.Solo = d.signal.Solo()
		err = d.launchCopies(o.copiesOut)
	} else {
		err = cmp.Or(
			d.Launch(stream, d.functions[kernels.OpenGate], oneThread, kernels.Bytes(&d.gate)),
			d.launchCopies(o.copiesOut),
			d.Launch(stream, d.functions[kernels.RaiseFlags], oneThread, kernels.Bytes(&d.signal)))
	}
	if err != nil {
		return err
	}
	o.undelivered = false
	o.settleOn(stream)
	d.settle(o)
	return o.capture.end(d, stream)
}

// deliverUnjoined is the one step of a started call that has an output to deliver. A join that comes first takes it over.
func (d *device) deliverUnjoined(o *op) (moved bool, err error) {
	if !o.launched() {
		return false, nil
	}
	return true, d.deliver(o, d.stagingStream(o))
}
