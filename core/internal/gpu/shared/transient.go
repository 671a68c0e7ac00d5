package shared

// A leader may map unregistered memory for the duration of one call. It closes the mappings before it raises the done flags, so
// by the time that an owner can free the memory, no other process holds it.
//
// Closing a mapping waits for all of the process's GPU work, and the leader's host waits meanwhile. So it does this only when
// nothing that goccl has enqueued can be waiting for another rank. If that does not come about soon, the call is staged in rounds.

import (
	"cmp"
	"context"
	"slices"
	"time"

	"goccl/core/internal/cuda"
	"goccl/core/internal/gpu/device"
	"goccl/core/internal/gpu/poll"
	"goccl/internal/clock"
)

const (
	// transientWithin is how long a leader waits for the members' streams to reach the call, and for its own other calls to end.
	transientWithin = 20 * time.Millisecond

	// While the streams reach each call within keepUpWithin, the leader maps the memory first, during their turns on the GPU.
	keepUpWithin = 2 * time.Millisecond
)

// mayMapTransiently reports whether the plan's memory can be mapped, and goccl knows of all that could make this process wait.
func (d *engine) mayMapTransiently(o *op, members []slotID) bool {
	c := o.comm
	unmappable := func(b device.Block, n slotID) bool { return b.Export == device.Private && c.NearRanks>>n.rank()&1 == 0 }
	return o.graph == nil && d.KnowsAllWaits() &&
		!slices.ContainsFunc(d.plan.places, func(p place) bool { return unmappable(p.Block, p.member) }) &&
		!slices.ContainsFunc(members, func(n slotID) bool { return unmappable(c.control.entry(n).Scale, n) })
}

// stagingIsFaster reports whether the call uses a small part of an allocation that is slow to map. On an H200, mapping an allocation
// whose size is not a multiple of the large page takes 8 µs for each MiB of it. Staging takes 23 µs for each MiB of the call, and
// about 0.5 ms at least.
func (c *Comm) stagingIsFaster(p *plan) bool {
	const stagingPerMapping, leastStaging = 3, 64 << 20
	limit := uint64(leastStaging)
	for _, j := range p.jobs {
		limit += stagingPerMapping * j.bytes
	}
	return slices.ContainsFunc(p.places, func(at place) bool {
		if !at.Unregistered || c.IsLocal(at.rank()) {
			return false
		}
		bytes := c.AllocationBytes(at.rank(), at.Block)
		return bytes%cuda.Granule != 0 && bytes > limit
	})
}

// nothingWaits reports whether the call has its turn, and nothing that goccl has enqueued can be waiting for another rank.
func (d *engine) nothingWaits(o *op) bool {
	previous := o.previous.current()
	return (previous == nil || previous.done()) && !d.MayWait()
}

func (b *controlBlock) allReady(members []slotID) bool {
	return !slices.ContainsFunc(members, func(n slotID) bool { return !b.ready(n) })
}

// awaitReady reports whether the members' streams reach the call within keepUpWithin, and notes that for the next call.
func (o *op) awaitReady(members []slotID) bool {
	c := o.comm
	for backoff := poll.New(context.Background()); ; _ = backoff.Wait() { // Its context never ends.
		ready := c.control.allReady(members)
		c.streamsKeepUp = clock.Since(o.dueSince) < keepUpWithin
		if ready || !c.streamsKeepUp {
			return ready
		}
	}
}

// launchTransient runs a call on mappings that last only until it is done, and returns once it is. It does nothing if the
// members' streams are late.
func (d *engine) launchTransient(o *op, members []slotID) (moved bool, err error) {
	c := o.comm
	moved, err = d.runToEnd(o, members)
	if err := cmp.Or(err, c.CloseTransient()); err != nil || !moved {
		return false, err
	}
	d.settle(o)
	if c.control.failed().Load() != 0 { // The kernel may have been refused.
		return true, nil
	}
	// The leader's own flag is the last: once that is up, it may reuse the list of members.
	for _, n := range members {
		if n != o.slot {
			c.control.cell(n).done.value.Store(c.control.entry(n).value)
		}
	}
	o.cell.done.value.Store(o.value)
	return true, nil
}

// runToEnd launches the call's kernels on the side stream, and waits for them. They raise no flag.
func (d *engine) runToEnd(o *op, members []slotID) (launched bool, err error) {
	c := o.comm
	reached, err := d.reachAll(o, d.Side, 0)
	if !reached {
		return false, err
	}
	ready := o.awaitReady(members)
	if !ready {
		return false, nil
	}
	d.Mark(c.Comm, d.Side)
	d.signal.Reset()
	err = cmp.Or(d.awaitMembers(o, members, d.Side), d.compute(o, d.Side, round{}), d.stamp(c, members, endedAt, d.Side),
		d.raiseFlags(o, d.Side))
	if err == nil { // The members may now enqueue their waits, and more work behind those.
		for _, n := range members {
			e := c.control.entry(n)
			e.launched.Store(e.value)
		}
	}
	return true, cmp.Or(err, d.SynchronizeStream(d.Side))
}
