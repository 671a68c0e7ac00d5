package shared

import (
	"cmp"
	"slices"

	"goccl/core/internal/call"
	"goccl/core/internal/cuda"
	"goccl/core/internal/fault"
	"goccl/core/internal/gpu/kernels"
	"goccl/core/internal/reduce"
	"goccl/internal/clock"
)

// launch is a leader's first step, and its only one unless some member stages.
func (d *device) launch(o *op, stream cuda.Stream) (bool, error) {
	c := o.comm
	members := c.board.members(o.name, o.entry.Kind)
	due := o.due(members)
	if o.checked && !due {
		return false, nil
	}
	for _, n := range members {
		if err := c.board.agree(o.name, n); err != nil {
			return false, err
		}
		if err := c.pinCell(d, n); err != nil {
			return false, err
		}
	}
	if err := d.plan.build(&c.board, members); err != nil {
		return false, err
	}
	o.checked = true
	if !due {
		return false, nil
	}
	if stagers := c.stagers(&d.plan); stagers != 0 {
		return d.launchOutOfReach(o, members, stagers)
	}
	if ok, err := d.reachAll(o, stream, 0); !ok {
		return false, err
	}
	if err := c.begin(d, o.capture, stream); err != nil {
		return false, err
	}
	if err := d.awaitMembers(o, members, stream); err != nil {
		return false, err
	}
	if d.plan.fitsSolo() {
		return true, d.launchSolo(o, members, stream)
	} else if len(d.plan.jobs) > 0 {
		if err := d.compute(o, stream, round{}); err != nil {
			return false, err
		}
	}
	return true, d.finish(o, members, stream)
}

// launchOutOfReach is launch for a call in which some members' memory cannot stay mapped.
func (d *device) launchOutOfReach(o *op, members []name, stagers uint64) (bool, error) {
	if !d.mayMapTransiently(o, members) || o.comm.stagingIsFaster(&d.plan) {
		return d.beginStaging(o, members, stagers)
	}
	if o.dueSince.IsZero() {
		o.dueSince = clock.Now()
	}
	if c := o.comm; d.nothingWaits(o) && (c.streamsKeepUp || c.board.allReady(members)) {
		return d.launchTransient(o, members)
	} else if clock.Since(o.dueSince) < transientWithin {
		return false, nil
	}
	return d.beginStaging(o, members, stagers)
}

// soloBytes is the most in a call that takes one kernel rather than three. That kernel is one block, since each block would have to
// read host memory, and those reads take turns.
const soloBytes = 16 << 10

func (p *plan) fitsSolo() bool {
	return len(p.jobs) == 1 && p.jobs[0].bytes <= soloBytes && len(p.members) <= kernels.SoloRanks &&
		!slices.ContainsFunc(p.members, func(n name) bool { return p.board.entry(n).traced })
}

func (d *device) launchSolo(o *op, members []name, stream cuda.Stream) error {
	return d.finishWith(o, members, stream, func() error {
		d.batch.work.Solo = d.signalFor(o).Solo()
		return cmp.Or(d.runJobs(o, round{}), o.capture.end(d, stream))
	})
}

// due reports whether a leader may enqueue its waits.
func (o *op) due(members []name) bool {
	if p := o.previous.current(); p != nil && !p.launched() {
		return false
	}
	for _, n := range members {
		// In a graph, a wait must not precede a collective that the awaited flag follows.
		if !o.comm.board.unobstructed(n) || o.capture != nil && o.comm.board.entry(n).flown > o.comm.flown() {
			return false
		}
	}
	return true
}

// reachAll finds the plan's places in this process, and starts a batch that has PreMulSum's factors.
func (d *device) reachAll(o *op, stream cuda.Stream, stagers uint64) (ok bool, err error) {
	c, p, w := o.comm, &d.plan, &d.batch.work
	for i := range p.places {
		if at := &p.places[i]; !at.staged(stagers) {
			if at.local, err = c.reach(d, at.rank(), at.block, o.capture); err != nil {
				return false, o.unreachable(at.rank(), err)
			}
		}
	}
	d.batch.start(d, c, stream)
	if !call.Reduces(o.entry.Kind) || o.entry.Op != reduce.PreMulSum || len(p.jobs) == 0 {
		return true, nil
	}
	d.batch.room -= len(p.members)
	for rank, n := range p.members {
		e := c.board.entry(n)
		factor := e.factor
		if scale := (place{block: e.scale, member: n}); scale.count > 0 {
			scale.local = stagedScale(d.poolOf(o).addr, rank)
			if !scale.staged(stagers) {
				if scale.local, err = c.reach(d, rank, scale.block, o.capture); err != nil {
					return false, o.unreachable(rank, err)
				}
			}
			factor = uint64(scale.local)
			w.FactorIsAddress |= 1 << rank
		}
		w.Table[d.batch.room+rank] = factor
	}
	return true, nil
}

// unreachable keeps a call pending for a moment after a rank's memory could not be mapped. Most likely that rank has
// exited, and the watchdog is about to say so.
func (o *op) unreachable(rank int, err error) error {
	if o.giveUp.IsZero() {
		o.giveUp = clock.Now().Add(fault.VerdictDelay)
		o.comm.mu.Lock()
		o.suspect = 1 << rank
		o.comm.mu.Unlock()
	}
	if clock.Now().Before(o.giveUp) {
		return nil
	}
	return fault.Wrap(fault.CUDA, err, "cannot map the CUDA memory of rank %d", rank)
}

// awaitMembers enqueues the waits that start a call.
func (d *device) awaitMembers(o *op, members []name, stream cuda.Stream) error {
	c := o.comm
	eager := o.capture == nil
	if p := o.previous.current(); p != nil && !o.follows && (!eager || !p.done()) {
		d.wait(c.flags(p.name)+doneAt, p.value)
	}
	for _, n := range members {
		if known := n == o.name && stream.Same(o.stream) || eager && c.board.ready(n); !known {
			d.wait(c.flags(n)+readyAt, c.board.entry(n).value)
		}
	}
	for _, n := range members {
		if !eager {
			d.write(c.flags(n)+readyAt, c.board.entry(n).value-1)
		}
	}
	if err := d.flush(stream); err != nil {
		return err
	}
	return d.stamp(c, members, beganAt, stream)
}

// compute runs the next round of the plan on the batch that reachAll started.
func (d *device) compute(o *op, stream cuda.Stream, r round) error {
	if err := d.openGate(o, stream); err != nil {
		return err
	}
	return d.runJobs(o, r)
}

func (d *device) runJobs(o *op, r round) error {
	b := &d.batch
	kernelOf := [...]kernels.Kernel{copies: kernels.Copy, swaps: kernels.Swap}
	for piece := range d.plan.pieces(&o.fill, r) {
		b.addrs = b.addrs[:0]
		for place, pooled := range piece.places {
			if pooled == 0 {
				pooled = place.local + cuda.Ptr(piece.offset)
			}
			b.addrs = append(b.addrs, pooled)
		}
		if piece.action == reduces {
			b.add(b.work.Reduction(o.entry.Type, o.entry.Op), piece.length, piece.sources, b.addrs...)
		} else {
			b.add(kernelOf[piece.action], piece.length, piece.sources, b.addrs...)
		}
	}
	return b.flush()
}

// finish raises every member's done flag, the leader's last.
func (d *device) finish(o *op, members []name, stream cuda.Stream) error {
	if err := d.stamp(o.comm, members, endedAt, stream); err != nil {
		return err
	}
	return d.finishWith(o, members, stream, func() error { return d.raiseFlags(o, stream) })
}

// finishWith takes what launches the kernel that raises d.signal's flags.
func (d *device) finishWith(o *op, members []name, stream cuda.Stream, launch func() error) error {
	c := o.comm
	// Once the flags are up, members reuse their entries. So copy what is needed of them first.
	var order [maxRanks]name
	d.signal.Reset()
	d.signal.Hold = o.holdOn(d, stream)
	add := func(n name) {
		order[d.signal.Count] = n
		d.signal.Add(c.flags(n)+doneAt, c.board.entry(n).value)
	}
	for _, n := range members {
		if n != o.name {
			add(n)
		}
	}
	add(o.name)
	if err := launch(); err != nil {
		return err
	}
	for i, value := range d.signal.Values[:d.signal.Count] {
		c.board.entry(order[i]).launched.CompareAndSwap(value-1, value)
	}
	o.settleOn(stream)
	d.settle(o)
	return nil
}

var oneThread = cuda.Grid{X: 1, Y: 1, Threads: 1}

func (d *device) openGate(o *op, stream cuda.Stream) error {
	c := o.comm
	d.gate = kernels.Gate{Active: c.flags(o.name) + activeAt, Failed: c.flags(0) + failedAt, Verdict: c.verdict,
		Refusal: c.refusal}
	return d.Launch(stream, d.functions[kernels.OpenGate], oneThread, kernels.Bytes(&d.gate))
}

// raiseFlags ends a step, with the flags in d.signal.
func (d *device) raiseFlags(o *op, stream cuda.Stream) error {
	if err := d.Launch(stream, d.functions[kernels.RaiseFlags], oneThread, kernels.Bytes(d.signalFor(o))); err != nil {
		return err
	}
	return o.capture.end(d, stream)
}

func (d *device) signalFor(o *op) *kernels.Signal {
	d.signal.Active, d.signal.Failed = o.comm.flags(o.name)+activeAt, o.comm.flags(0)+failedAt
	return &d.signal
}
