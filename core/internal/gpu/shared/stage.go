package shared

import (
	"goccl/core/internal/cuda"
	"goccl/core/internal/fault"
	"goccl/core/internal/gpu/kernels"
)

// Staging moves memory that the leader cannot map through the leader's pool, in rounds. Leader and stagers take turns,
// on their hosts as on the GPU, so that each enqueues waits only for steps that are enqueued already:
//
//	leader, step 0:    wait for every ready flag                        served = 1
//	stager, step k:    wait for served > k; drain round k-1, fill k     filled = k+1
//	leader, step k+1:  wait for filled > k; compute round k             served = k+2
//	leader, last step: wait for the last drains                         done

// pool serves one call at a time. Eager calls take turns on the side stream, and captured ones through the events.
type pool struct {
	addr   cuda.Ptr
	bytes  int
	holder *op

	replayed cuda.Event // follows the last use in any graph that has been launched
	captured cuda.Event // follows the last use in capture
	capture  uint64
}

func (d *device) poolOf(o *op) *pool {
	if o.capture != nil {
		return &d.graphPool
	}
	return &d.pool
}

// allocate settles for less if memory is short: a caching allocator may hold nearly all.
func (p *pool) allocate(d *device, bytes int) (err error) {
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

func (p *pool) free(d *device) {
	if p.addr != 0 {
		_ = d.Free(p.addr)
	}
	for _, event := range []cuda.Event{p.replayed, p.captured} {
		if event != 0 {
			_ = d.DestroyEvent(event)
		}
	}
}

func (d *device) freePools() {
	d.pool.free(d)
	d.graphPool.free(d)
	if d.bounce.addr != 0 {
		_ = d.Free(d.bounce.addr)
	}
	d.pool, d.graphPool, d.bounce = pool{}, pool{}, bounceBuffer{}
}

// stagers has a bit for each member with memory in the plan that this process cannot reach, or may not keep mapped.
func (c *Comm) stagers(p *plan) (ranks uint64) {
	for i := range p.places {
		ranks |= c.outOfReach(p.places[i].block) & (1 << p.places[i].rank())
	}
	for _, n := range p.members {
		if len(p.jobs) > 0 {
			ranks |= c.outOfReach(c.board.entry(n).scale) & (1 << n.rank())
		}
	}
	return ranks
}

func (d *device) stagingStream(o *op) cuda.Stream {
	if o.capture != nil {
		return o.stream
	}
	return d.side
}

// beginStaging is the leader's step 0.
func (d *device) beginStaging(o *op, members []name, stagers uint64) (bool, error) {
	c, p, stream := o.comm, d.poolOf(o), d.stagingStream(o)
	if p.holder != nil {
		return false, nil
	}
	bytes := d.sizes.pool
	if o.capture != nil {
		bytes = d.sizes.graphPool
	}
	err := p.allocate(d, bytes)
	if err != nil {
		return false, err
	}
	if o.entry.pool, err = c.describeOwn(d, p.addr); err != nil {
		return false, err
	}
	o.entry.pool.count = p.bytes
	p.holder = o
	o.entry.stagers.Store(stagers)
	if err := c.begin(d, o.capture, stream); err != nil {
		return false, err
	}
	if o.capture != nil {
		event, external := p.replayed, p.capture != o.capture.id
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
func (d *device) grant(o *op, members []name, stream cuda.Stream) error {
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
		c.board.entry(n).granted.Store(o.steps)
	}
	return nil
}

func (o *op) stagersOf(members []name) func(func(name) bool) {
	return func(yield func(name) bool) {
		for _, n := range members {
			if o.entry.stagers.Load()>>n.rank()&1 != 0 && !yield(n) {
				return
			}
		}
	}
}

// serve is a later step of the leader.
func (d *device) serve(o *op) (bool, error) {
	c, p, stream := o.comm, d.poolOf(o), d.stagingStream(o)
	members, stagers := c.board.members(o.name, o.entry.Kind), o.entry.stagers.Load()
	for n := range o.stagersOf(members) {
		if c.board.entry(n).steps.Load() < o.steps {
			return false, nil
		}
	}
	if err := d.plan.build(&c.board, members); err != nil {
		return false, err
	}
	if ok, err := d.reachAll(o, stream, stagers); !ok {
		return false, err
	}
	if err := c.begin(d, o.capture, stream); err != nil {
		return false, err
	}
	last := o.fill.job == len(d.plan.jobs)
	for n := range o.stagersOf(members) {
		d.wait(c.flags(n)+filledAt, o.steps)
		if last {
			d.write(c.flags(n)+filledAt, 0)
			d.write(c.flags(n)+servedAt, 0)
		}
	}
	if err := d.flush(stream); err != nil {
		return false, err
	}
	if !last {
		if err := d.compute(o, stream, roundIn(p.addr, p.bytes, stagers, o.steps-1)); err != nil {
			return false, err
		}
		return true, d.grant(o, members, stream)
	}
	if o.capture != nil {
		if err := d.Record(stream, p.replayed, true); err != nil {
			return false, err
		}
		if err := d.Record(stream, p.captured, false); err != nil {
			return false, err
		}
		p.capture = o.capture.id
	}
	return true, d.finish(o, members, stream)
}

// stage is a step of a member whose memory the leader may be unable to reach.
func (d *device) stage(o *op) (bool, error) {
	c, stream := o.comm, d.stagingStream(o)
	if o.launched() { // It could reach it after all.
		d.settle(o)
		return true, nil
	}
	if o.entry.granted.Load() == o.steps {
		return false, nil
	}
	leader := name(o.entry.leader.Load())
	shared, stagers := c.board.entry(leader).pool, c.board.entry(leader).stagers.Load()
	pool, err := c.reach(d, leader.rank(), shared, o.capture)
	if err != nil {
		return false, o.unreachable(leader.rank(), err)
	}
	if err := d.plan.build(&c.board, c.board.members(leader, o.entry.Kind)); err != nil {
		return false, err
	}
	if err := c.begin(d, o.capture, stream); err != nil {
		return false, err
	}
	d.wait(c.flags(o.name)+servedAt, o.steps+1)
	if err := d.flush(stream); err != nil {
		return false, err
	}
	if err := d.openGate(o, stream); err != nil {
		return false, err
	}
	last := o.fill.job == len(d.plan.jobs)
	d.batch.start(d, c, stream)
	if scale := o.entry.scale; o.steps > 0 {
		d.copyRound(o, &o.drain, roundIn(pool, shared.count, stagers, o.steps-1), false)
	} else if !scale.staysMapped() {
		d.batch.add(kernels.Copy, uint64(d.plan.size), 1, scale.addr, stagedScale(pool, o.name.rank()))
	}
	d.copyRound(o, &o.fill, roundIn(pool, shared.count, stagers, o.steps), true)
	if err := d.batch.flush(); err != nil {
		return false, err
	}
	o.steps++
	d.signal.Reset()
	d.signal.Add(c.flags(o.name)+filledAt, o.steps)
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
func (d *device) copyRound(o *op, at *cursor, r round, fill bool) {
	for piece := range d.plan.pieces(at, r) {
		i := 0
		for place, region := range piece.places {
			own, isSource := place.addr+cuda.Ptr(piece.offset), i < piece.sources
			i++
			switch {
			case region == 0 || place.member != o.name || isSource != fill:
			case fill:
				d.batch.add(kernels.Copy, piece.length, 1, own, region)
			default:
				d.batch.add(kernels.Copy, piece.length, 1, region, own)
			}
		}
	}
}
