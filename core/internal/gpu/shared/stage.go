package shared

import (
	"iter"

	"goccl/core/internal/cuda"
	"goccl/core/internal/fault"
	"goccl/core/internal/gpu/kernels"
)

// Staging moves memory that the leader cannot map through the leader's pool, in rounds. A member with such memory is a stager.
// Leader and stagers take turns, on their hosts as on the GPU, so that each enqueues waits only for steps that are enqueued already:
//
//	leader, step 0:    wait for every ready flag                        served = 1
//	stager, step k:    wait for served > k; drain round k-1, fill k     filled = k+1
//	leader, step k+1:  wait for filled > k; compute round k             served = k+2
//	leader, last step: wait for the last drains                         done

// pool is a device's staging pool. It serves one call at a time. Eager calls take turns on the side stream, and captured ones
// through the events.
type pool struct {
	addr   cuda.Ptr
	bytes  int
	holder *op

	replayed cuda.Event // follows the last use in any graph that has been launched
	captured cuda.Event // follows the last use in capture
	graphID  uint64     // of that capture
}

func (d *engine) poolOf(o *op) *pool {
	if o.graph != nil {
		return &d.graphPool
	}
	return &d.pool
}

// allocate settles for less if memory is short: a caching allocator may hold nearly all.
func (p *pool) allocate(d *engine, bytes int) (err error) {
	const least = 2 << 20
	for p.addr == 0 {
		p.addr, err = d.Alloc(bytes)
		if err != nil && bytes <= least {
			return fault.Wrap(fault.CUDA, err, "no GPU memory is left to stage a call in")
		}
		p.bytes, bytes = bytes, bytes/2
	}
	for _, event := range []*cuda.Event{&p.replayed, &p.captured} {
		if *event == 0 {
			if *event, err = d.NewEvent(); err != nil {
				return err
			}
		}
	}
	return nil
}

func (p *pool) free(d *engine) {
	if p.addr != 0 {
		_ = d.Free(p.addr)
	}
	for _, event := range []cuda.Event{p.replayed, p.captured} {
		if event != 0 {
			_ = d.DestroyEvent(event)
		}
	}
}

// FreeBuffers frees the pools and the bounce buffers.
func (d *engine) FreeBuffers() {
	d.pool.free(d)
	d.graphPool.free(d)
	d.pool, d.graphPool = pool{}, pool{}
	d.freeBounceBuffers()
}

// stagers has a bit for each member with memory in the plan that this process cannot reach, or may not keep mapped.
func (c *Comm) stagers(p *plan) (ranks uint64) {
	for i := range p.places {
		ranks |= c.OutOfReach(p.places[i].Block) & (1 << p.places[i].rank())
	}
	for _, n := range p.members {
		if len(p.jobs) > 0 {
			ranks |= c.OutOfReach(c.control.entry(n).Scale) & (1 << n.rank())
		}
	}
	return ranks
}

func (d *engine) stagingStream(o *op) cuda.Stream {
	if o.graph != nil {
		return o.stream
	}
	return d.Side
}

// beginStaging is the leader's step 0.
func (d *engine) beginStaging(o *op, members []slotID, stagers uint64) (bool, error) {
	c, p, stream := o.comm, d.poolOf(o), d.stagingStream(o)
	if p.holder != nil {
		return false, nil
	}
	bytes := d.limits.Pool
	if o.graph != nil {
		bytes = d.limits.GraphPool
	}
	err := p.allocate(d, bytes)
	if err != nil {
		return false, err
	}
	if o.entry.pool, err = c.DescribeOwn(p.addr); err != nil {
		return false, err
	}
	o.entry.pool.Count = p.bytes
	p.holder = o
	o.entry.stagers.Store(stagers)
	if err := c.Begin(o.graph, stream); err != nil {
		return false, err
	}
	if o.graph != nil {
		event, external := p.replayed, p.graphID != o.graph.ID
		if !external {
			event = p.captured
		}
		if err := d.Await(stream, event, external); err != nil {
			return false, err
		}
	}
	if err := d.awaitMembers(o, members, stream); err != nil {
		return false, err
	}
	return true, d.grant(o, members, stream)
}

// grant ends a step of the leader, and lets the stagers take their next.
func (d *engine) grant(o *op, members []slotID, stream cuda.Stream) error {
	c := o.comm
	o.steps++
	d.signal.Reset()
	for n := range o.stagersOf(members) {
		d.signal.Add(c.flags(n)+servedAt, o.steps)
	}
	if err := d.raiseFlags(o, stream); err != nil {
		return err
	}
	for n := range o.stagersOf(members) {
		c.control.entry(n).granted.Store(o.steps)
	}
	return nil
}

func (o *op) stagersOf(members []slotID) iter.Seq[slotID] {
	return func(yield func(slotID) bool) {
		for _, n := range members {
			if o.entry.stagers.Load()>>n.rank()&1 != 0 && !yield(n) {
				return
			}
		}
	}
}

// serve is a later step of the leader.
func (d *engine) serve(o *op) (bool, error) {
	c, p, stream := o.comm, d.poolOf(o), d.stagingStream(o)
	members, stagers := c.control.members(o.slot, o.entry.Kind), o.entry.stagers.Load()
	for n := range o.stagersOf(members) {
		if c.control.entry(n).steps.Load() < o.steps {
			return false, nil
		}
	}
	if err := d.plan.build(&c.control, members); err != nil {
		return false, err
	}
	reached, err := d.reachAll(o, stream, stagers)
	if !reached {
		return false, err
	}
	if err := c.Begin(o.graph, stream); err != nil {
		return false, err
	}
	last := o.fill.job == len(d.plan.jobs)
	for n := range o.stagersOf(members) {
		d.AddWait(c.flags(n)+filledAt, o.steps)
		if last {
			d.AddWrite(c.flags(n)+filledAt, 0)
			d.AddWrite(c.flags(n)+servedAt, 0)
		}
	}
	if err := d.Flush(stream); err != nil {
		return false, err
	}
	if !last {
		if err := d.compute(o, stream, roundIn(p.addr, p.bytes, stagers, o.steps-1)); err != nil {
			return false, err
		}
		return true, d.grant(o, members, stream)
	}
	if o.graph != nil {
		if err := d.Record(stream, p.replayed, true); err != nil {
			return false, err
		}
		if err := d.Record(stream, p.captured, false); err != nil {
			return false, err
		}
		p.graphID = o.graph.ID
	}
	return true, d.finish(o, members, stream)
}

// stage is a step of a member whose memory the leader may be unable to reach.
func (d *engine) stage(o *op) (bool, error) {
	c, stream := o.comm, d.stagingStream(o)
	if o.launched() { // The leader could reach its memory after all.
		d.settle(o)
		return true, nil
	}
	if o.entry.granted.Load() == o.steps {
		return false, nil
	}
	leader := slotID(o.entry.leader.Load())
	leadersPool, stagers := c.control.entry(leader).pool, c.control.entry(leader).stagers.Load()
	pool, err := c.reach(leader.rank(), leadersPool, o.graph)
	if err != nil {
		return false, o.unreachable(leader.rank(), err)
	}
	if err := d.plan.build(&c.control, c.control.members(leader, o.entry.Kind)); err != nil {
		return false, err
	}
	if err := c.Begin(o.graph, stream); err != nil {
		return false, err
	}
	d.AddWait(c.flags(o.slot)+servedAt, o.steps+1)
	if err := d.Flush(stream); err != nil {
		return false, err
	}
	if err := d.openGate(o, stream); err != nil {
		return false, err
	}
	last := o.fill.job == len(d.plan.jobs)
	d.Batch.Start(stream, c.gate)
	if scale := o.entry.Scale; o.steps > 0 {
		d.copyRound(o, &o.drain, roundIn(pool, leadersPool.Count, stagers, o.steps-1), false)
		_ = d.Batch.Flush() // The next round may fill the same memory. The last Flush returns any error.
	} else if !scale.StaysMapped() {
		d.Batch.Add(kernels.Copy, uint64(d.plan.size), 1, scale.Addr, stagedScale(pool, o.slot.rank()))
	}
	d.copyRound(o, &o.fill, roundIn(pool, leadersPool.Count, stagers, o.steps), true)
	if err := d.Batch.Flush(); err != nil {
		return false, err
	}
	o.steps++
	d.signal.Reset()
	d.signal.Add(c.flags(o.slot)+filledAt, o.steps)
	if err := d.raiseFlags(o, stream); err != nil {
		return false, err
	}
	o.entry.steps.Store(o.steps)
	if last {
		d.settle(o)
	}
	return true, nil
}

// copyRound adds this rank's copies of a round to the batch: its sources into the pool, or its results out.
func (d *engine) copyRound(o *op, at *cursor, r round, fill bool) {
	for piece := range d.plan.pieces(at, r) {
		i := 0
		for place, region := range piece.places {
			own, isSource := place.Addr+cuda.Ptr(piece.offset), i < piece.sources
			i++
			switch {
			case region == 0 || place.member != o.slot || isSource != fill:
			case fill:
				d.Batch.Add(kernels.Copy, piece.length, 1, own, region)
			default:
				d.Batch.Add(kernels.Copy, piece.length, 1, region, own)
			}
		}
	}
}
