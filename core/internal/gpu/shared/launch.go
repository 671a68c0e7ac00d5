package shared

import (
	"cmp"
	"slices"

	"goccl/core/internal/call"
	"goccl/core/internal/cuda"
	"goccl/core/internal/fault"
	"goccl/core/internal/gpu/device"
	"goccl/core/internal/gpu/kernels"
	"goccl/core/internal/reduce"
	"goccl/internal/clock"
)

// launch is a leader's first step, and its only one unless some member stages. It reports whether it enqueued anything.
func (d *engine) launch(o *op, stream cuda.Stream) (bool, error) {
	c := o.comm
	members := c.control.members(o.slot, o.entry.Kind)
	due := o.due(members)
	if o.checked && !due {
		return false, nil
	}
	for _, n := range members {
		if err := c.agree(o.slot, n); err != nil {
			return false, err
		}
		if err := c.pinCell(d, n); err != nil {
			return false, err
		}
	}
	if err := d.plan.build(&c.control, members); err != nil {
		return false, err
	}
	o.checked = true
	if !due {
		return false, nil
	}
	if stagers := c.stagers(&d.plan); stagers != 0 {
		return d.launchOutOfReach(o, members, stagers)
	}
	reached, err := d.reachAll(o, stream, 0)
	if !reached {
		return false, err
	}
	if err := c.Begin(o.graph, stream); err != nil {
		return false, err
	}
	if err := d.awaitMembers(o, members, stream); err != nil {
		return false, err
	}
	if d.plan.fitsSingleBlock() {
		return true, d.launchSingleBlock(o, members, stream)
	}
	if len(d.plan.jobs) > 0 {
		if err := d.compute(o, stream, round{}); err != nil {
			return false, err
		}
	}
	return true, d.finish(o, members, stream)
}

// launchOutOfReach is launch for a call in which some members' memory cannot stay mapped.
func (d *engine) launchOutOfReach(o *op, members []slotID, stagers uint64) (bool, error) {
	if !d.mayMapTransiently(o, members) || o.comm.stagingIsFaster(&d.plan) {
		return d.beginStaging(o, members, stagers)
	}
	if o.dueSince.IsZero() {
		o.dueSince = clock.Now()
	}
	if c := o.comm; d.nothingWaits(o) && (c.streamsKeepUp || c.control.allReady(members)) {
		return d.launchTransient(o, members)
	}
	if clock.Since(o.dueSince) < transientWithin {
		return false, nil
	}
	return d.beginStaging(o, members, stagers)
}

// singleBlockBytes is the size up to which one kernel opens the gate, does the work and raises the flags, rather than three. That kernel
// is one block, since each block would have to read host memory, and those reads take turns.
const singleBlockBytes = 16 << 10

func (p *plan) fitsSingleBlock() bool {
	return len(p.jobs) == 1 && p.jobs[0].bytes <= singleBlockBytes && len(p.members) <= kernels.SingleBlockRanks &&
		!slices.ContainsFunc(p.members, func(n slotID) bool { return p.control.entry(n).traced })
}

func (d *engine) launchSingleBlock(o *op, members []slotID, stream cuda.Stream) error {
	return d.finishWith(o, members, stream, func() error {
		d.Batch.Work.SingleBlock = d.signalFor(o).SingleBlock()
		return cmp.Or(d.runJobs(o, round{}), o.graph.End(d.Device, stream))
	})
}

// due reports whether a leader may enqueue its waits for the members without breaking the deadlock rule.
func (o *op) due(members []slotID) bool {
	if p := o.previous.current(); p != nil && !p.launched() {
		return false
	}
	for _, n := range members {
		if !o.comm.control.unobstructed(n) {
			return false
		}
	}
	return true
}

// reachAll finds the addresses in this process of the plan's places, and starts a batch that has PreMulSum's factors. If it cannot
// yet, it returns false and no error.
func (d *engine) reachAll(o *op, stream cuda.Stream, stagers uint64) (ok bool, err error) {
	c, p, w := o.comm, &d.plan, &d.Batch.Work
	for i := range p.places {
		if at := &p.places[i]; !at.staged(stagers) {
			if at.local, err = c.reach(at.rank(), at.Block, o.graph); err != nil {
				return false, o.unreachable(at.rank(), err)
			}
		}
	}
	d.Batch.Start(stream, c.gate)
	if !call.Reduces(o.entry.Kind) || o.entry.Op != reduce.PreMulSum || len(p.jobs) == 0 {
		return true, nil
	}
	d.Batch.Room -= len(p.members)
	for rank, n := range p.members {
		e := c.control.entry(n)
		factor := e.factor
		if scale := (place{Block: e.Scale, member: n}); scale.Count > 0 {
			scale.local = stagedScale(d.poolOf(o).addr, rank)
			if !scale.staged(stagers) {
				if scale.local, err = c.reach(rank, scale.Block, o.graph); err != nil {
					return false, o.unreachable(rank, err)
				}
			}
			factor = uint64(scale.local)
			w.FactorIsAddress |= 1 << rank
		}
		w.Table[d.Batch.Room+rank] = factor
	}
	return true, nil
}

// unreachable keeps a call pending for a moment after a rank's memory could not be mapped. Most likely that rank has
// exited, and the monitor is about to say so.
func (o *op) unreachable(rank int, err error) error {
	if o.giveUp.IsZero() {
		o.giveUp = clock.Now().Add(fault.CauseDelay)
		o.comm.Mu.Lock()
		o.unmappable = 1 << rank
		o.comm.Mu.Unlock()
	}
	if clock.Now().Before(o.giveUp) {
		return nil
	}
	return fault.Wrap(fault.CUDA, err, "cannot map the CUDA memory of rank %d", rank)
}

// awaitMembers enqueues the waits that start a call.
func (d *engine) awaitMembers(o *op, members []slotID, stream cuda.Stream) error {
	c := o.comm
	eager := o.graph == nil
	if p := o.previous.current(); p != nil && !o.follows && (!eager || !p.done()) {
		d.AddWait(c.flags(p.slot)+doneAt, p.value)
	}
	for _, n := range members {
		if known := n == o.slot && stream.Same(o.stream) || eager && c.control.ready(n); !known {
			d.AddWait(c.flags(n)+readyAt, c.control.entry(n).value)
		}
	}
	for _, n := range members {
		if !eager {
			d.AddWrite(c.flags(n)+readyAt, c.control.entry(n).value-1)
		}
	}
	if err := d.Flush(stream); err != nil {
		return err
	}
	return d.stamp(c, members, beganAt, stream)
}

// compute runs the next round of the plan on the batch that reachAll started.
func (d *engine) compute(o *op, stream cuda.Stream, r round) error {
	if err := d.openGate(o, stream); err != nil {
		return err
	}
	return d.runJobs(o, r)
}

func (d *engine) runJobs(o *op, r round) error {
	b := &d.Batch
	kernelOf := [...]kernels.Kernel{copies: kernels.Copy, swaps: kernels.Swap}
	for piece := range d.plan.pieces(&o.fill, r) {
		d.addrs = d.addrs[:0]
		for place, pooled := range piece.places {
			if pooled == 0 {
				pooled = place.local + cuda.Ptr(piece.offset)
			}
			d.addrs = append(d.addrs, pooled)
		}
		if piece.action == reduces {
			b.Add(b.Work.Reduction(o.entry.Type, o.entry.Op), piece.length, piece.sources, d.addrs...)
		} else {
			b.Add(kernelOf[piece.action], piece.length, piece.sources, d.addrs...)
		}
	}
	return b.Flush()
}

// finish raises every member's done flag, the leader's last.
func (d *engine) finish(o *op, members []slotID, stream cuda.Stream) error {
	if err := d.stamp(o.comm, members, endedAt, stream); err != nil {
		return err
	}
	return d.finishWith(o, members, stream, func() error { return d.raiseFlags(o, stream) })
}

// finishWith puts the done flags in d.signal, calls launch to enqueue the kernel that raises them, and tells the members.
func (d *engine) finishWith(o *op, members []slotID, stream cuda.Stream, launch func() error) error {
	c := o.comm
	// Once the flags are up, members reuse their entries. So copy what is needed of them first.
	var order [device.MaxRanks]slotID
	d.signal.Reset()
	d.signal.Hold = o.holdOn(d, stream)
	add := func(n slotID) {
		order[d.signal.Count] = n
		d.signal.Add(c.flags(n)+doneAt, c.control.entry(n).value)
	}
	for _, n := range members {
		if n != o.slot {
			add(n)
		}
	}
	add(o.slot)
	if err := launch(); err != nil {
		return err
	}
	for i, value := range d.signal.Values[:d.signal.Count] {
		c.control.entry(order[i]).launched.CompareAndSwap(value-1, value)
	}
	o.markJoined(stream)
	d.settle(o)
	return nil
}

// openGate marks the call's kernels as active, and has the kernels of its batch do nothing if any rank has aborted.
func (d *engine) openGate(o *op, stream cuda.Stream) error {
	c := o.comm
	d.gate = kernels.Gate{Active: c.flags(o.slot) + activeAt, Failed: c.flags(0) + failedAt, Decision: c.gate.Decision,
		Refusal: c.gate.Refusal}
	return d.LaunchOne(stream, kernels.OpenGate, kernels.Bytes(&d.gate))
}

// raiseFlags ends a step, with the flags in d.signal.
func (d *engine) raiseFlags(o *op, stream cuda.Stream) error {
	if err := d.LaunchOne(stream, kernels.RaiseFlags, kernels.Bytes(d.signalFor(o))); err != nil {
		return err
	}
	return o.graph.End(d.Device, stream)
}

func (d *engine) signalFor(o *op) *kernels.Signal {
	d.signal.Active, d.signal.Failed = o.comm.flags(o.slot)+activeAt, o.comm.flags(0)+failedAt
	return &d.signal
}
