package shared

// A call on memory that other processes may not keep mapped goes through its rank's bounce buffer, which they do keep mapped.
// The rank's stream copies the input in before it raises the ready flag, and copies the output out ("delivers" it) after the done
// flag. The leader sees only the bounce buffer. Both copies run in the rank's own time slice on the GPU, so they add no switch
// between processes, and no host waits for another.
//
// bouncebuffer.go has the buffers. A call that fits none is mapped for its duration (transient.go), or staged in rounds (stage.go).

import (
	"cmp"
	"slices"

	"goccl/core/internal/call"
	"goccl/core/internal/cuda"
	"goccl/core/internal/gpu/device"
	"goccl/core/internal/gpu/kernels"
	"goccl/internal/align"
)

// blockUse is how a call uses one of its blocks.
type blockUse struct {
	bytes  int
	output bool
}

// eachBlock visits each block of a call that this rank reads or writes, inputs first. They lie in the given buffers and lists,
// which are the call's own or their copies in the control block.
func eachBlock(it *device.Call, in *device.Buffers, lists []device.Block, visit func(*device.Block, blockUse)) {
	size, isRoot := it.Comm.Size, int(it.Root) == it.Comm.Rank
	one := func(b *device.Block, count int, output bool) {
		if b.Count > 0 {
			visit(b, blockUse{count * b.Count * it.Type.Size(), output})
		}
	}
	side := func(first *device.Block, isList, splits, output bool, listAt int) {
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
		side(&in.In, in.ListsIn, call.SplitsInput(it.Kind), false, 0)
	}
	one(&in.Scale, 1, false)
	if call.HasOutput(it.Kind, isRoot) {
		side(&in.Out, in.ListsOut, call.SplitsOutput(it.Kind), true, size)
	}
}

// extent is memory that one call of a group uses.
type extent struct {
	start, end cuda.Ptr
	call       int // its index in the group
}

// independent reports whether no two of a group's collectives share memory. A group's outputs are delivered only after all of its
// inputs are copied in, so with a bounce buffer one call would not see what an earlier one wrote.
func (g *group) independent() bool {
	calls := g.whole.Calls
	if len(calls) == 1 {
		return true
	}
	g.extents = g.extents[:0]
	for i := range calls {
		it := &calls[i]
		if call.PointToPoint(it.Kind) {
			continue
		}
		eachBlock(it, &it.Buffers, it.Lists, func(b *device.Block, use blockUse) {
			g.extents = append(g.extents, extent{b.Addr, b.Addr + cuda.Ptr(use.bytes), i})
		})
	}
	slices.SortFunc(g.extents, func(a, b extent) int { return cmp.Compare(a.start, b.start) })
	var farthest extent
	for _, e := range g.extents {
		if e.start < farthest.end && e.call != farthest.call {
			return false
		}
		if e.end > farthest.end {
			farthest = e
		}
	}
	return true
}

// mayBounce reports whether a call needs the bounce buffer, and its copies can keep the order of collectives.
func (c *Comm) mayBounce(o *op, it *item) bool {
	if !it.PeerCannotMap || o.inline != 0 {
		return false
	}
	if call.PointToPoint(it.Kind) {
		return true
	}
	m, _, _ := c.control.rendezvous(o.entry.Seq)
	if m.arrived.Load()|1<<c.Rank == c.Everyone { // It will lead, and so reach its own memory.
		return false
	}
	// The copy of the input must follow all earlier collectives, and only a join may wait for one of those.
	started := o.order.started.current()
	return it.Group.Blocking && it.independent && (started == nil || started.joined || started.graph == nil && started.ended())
}

// bounce moves a call's entry to the bounce buffer if there is room, and lists the copies in o.
func (c *Comm) bounce(d *engine, o *op, it *item) {
	// The leader reads an element from every rank before it writes it to any, so these calls need only one region.
	inPlace := it.Kind == call.AllReduce || it.Kind == call.Reduce || it.Kind == call.Broadcast
	reusesInput := func(use blockUse) bool {
		return inPlace && use.output && call.HasInput(it.Kind, int(it.Root) == c.Rank)
	}
	bytes := 0
	eachBlock(it.Call, &it.Buffers, it.Lists, func(_ *device.Block, use blockUse) {
		if !reusesInput(use) {
			bytes += align.Up(use.bytes, regionAlignment)
		}
	})
	region, ok := c.takeBounceRegion(d, o, bytes)
	if !ok {
		return
	}
	next := region.Addr
	eachBlock(it.Call, &o.entry.Buffers, c.control.lists(o.slot), func(b *device.Block, use blockUse) {
		at := region.Addr
		if !reusesInput(use) {
			at, next = next, next+cuda.Ptr(align.Up(use.bytes, regionAlignment))
		}
		if !use.output {
			o.copiesIn = append(o.copiesIn, byteCopy{b.Addr, at, use.bytes})
		} else if it.Kind != call.Broadcast || !reusesInput(use) || b.Addr != it.Buffers.In.Addr { // else it is a root in place
			o.copiesOut = append(o.copiesOut, byteCopy{at, b.Addr, use.bytes})
		}
		*b = device.Block{Addr: at, Count: b.Count, Allocation: region.Allocation, Export: region.Export}
	})
	c.Mu.Lock()
	defer c.Mu.Unlock()
	o.bounced, o.delivers, o.undelivered = true, len(o.copiesOut) > 0, len(o.copiesOut) > 0
}

// unbounce gives a call its own buffers back, because it has turned out to lead.
func (c *Comm) unbounce(o *op, it *item) {
	o.entry.Buffers = it.Buffers
	copy(c.control.lists(o.slot), it.Lists)
	c.Mu.Lock()
	defer c.Mu.Unlock()
	o.delivers, o.undelivered = false, false
}

// byteCopy is a copy within the GPU's memory.
type byteCopy struct {
	from, to cuda.Ptr
	bytes    int
}

// fitSingleBlock reports whether one block can make the copies, and so raise a flag after them.
func fitSingleBlock(copies []byteCopy) bool {
	return len(copies) == 1 && copies[0].bytes <= singleBlockBytes
}

// launchCopies runs copies on the batch that has been started.
func (d *engine) launchCopies(copies []byteCopy) error {
	for _, c := range copies {
		d.Batch.Add(kernels.Copy, uint64(c.bytes), 1, c.from, c.to)
	}
	return d.Batch.Flush()
}

// deliver has a stream wait for a call, copy its output out of the bounce buffer, and raise the delivered flag.
//
// The copy is behind a gate, as a leader's kernel is, so that nothing is written once a failure has been reported. But this gate
// closes only on this rank's own failure: a peer that aborts after the call is done must not undo it.
func (d *engine) deliver(o *op, stream cuda.Stream) error {
	c, flags := o.comm, o.comm.flags(o.slot)
	if err := c.Begin(o.graph, stream); err != nil {
		return err
	}
	d.AddWait(flags+doneAt, o.value)
	if err := d.Flush(stream); err != nil {
		return err
	}
	d.signal.Reset()
	d.signal.Active, d.signal.Failed, d.signal.Hold = flags+activeAt, flags+stoppedAt, o.holdOn(d, stream)
	d.signal.Add(flags+deliveredAt, o.value)
	gate := c.gate.Second()
	d.gate = kernels.Gate{Active: d.signal.Active, Failed: d.signal.Failed, Decision: gate.Decision, Refusal: gate.Refusal}
	d.Batch.Start(stream, gate)

	var err error
	if fitSingleBlock(o.copiesOut) {
		d.Batch.Work.SingleBlock = d.signal.SingleBlock()
		err = d.launchCopies(o.copiesOut)
	} else {
		err = cmp.Or(
			d.LaunchOne(stream, kernels.OpenGate, kernels.Bytes(&d.gate)),
			d.launchCopies(o.copiesOut),
			d.LaunchOne(stream, kernels.RaiseFlags, kernels.Bytes(&d.signal)))
	}
	if err != nil {
		return err
	}
	o.undelivered = false
	o.markJoined(stream)
	d.settle(o)
	return o.graph.End(d.Device, stream)
}

// deliverUnjoined is the one step of a started call that has an output to deliver. A join that comes first takes it over.
func (d *engine) deliverUnjoined(o *op) (moved bool, err error) {
	if !o.launched() {
		return false, nil
	}
	return true, d.deliver(o, d.stagingStream(o))
}
