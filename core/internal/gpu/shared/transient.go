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
	"goccl/internal/clock"
)

const (
	// transientWithin is how long a leader waits for the members' streams to reach the call, and for its own other calls to end.
	transientWithin = 20 * time.Millisecond

	// While the streams reach each call within keepUpWithin, the leader maps the memory first, during their turns on the GPU.
	keepUpWithin = 2 * time.Millisecond
)

// mayMapTransiently reports whether the plan's memory can be mapped, and goccl knows of all that could make this process wait. It
// cannot see replays of graphs or users' kernels, and closing a mapping waits for the process's other GPUs too.
func (d *device) mayMapTransiently(o *op, members []name) bool {
	c := o.comm
	unmappable := func(b block, n name) bool { return b.export == private && c.near>>n.rank()&1 == 0 }
	return o.capture == nil && len(d.others()) == 0 &&
		!slices.ContainsFunc(d.comms, func(other *Comm) bool { return len(other.captures) > 0 || other.tenant != nil }) &&
		!slices.ContainsFunc(d.plan.places, func(p place) bool { return unmappable(p.block, p.member) }) &&
		!slices.ContainsFunc(members, func(n name) bool { return unmappable(c.board.entry(n).scale, n) })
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
		if !at.unregistered || c.isLocal(at.rank()) {
			return false
		}
		bytes := p.board.export(at.rank(), at.export).bytes
		return bytes%cuda.Granule != 0 && bytes > limit
	})
}

// nothingWaits reports whether the call has its turn, and nothing that goccl has enqueued can be waiting for another rank.
func (d *device) nothingWaits(o *op) bool {
	previous := o.previous.current()
	return (previous == nil || previous.done()) && !d.flying() && !slices.ContainsFunc(d.comms, (*Comm).mayHoldAStream)
}

func (b *board) allReady(members []name) bool {
	return !slices.ContainsFunc(members, func(n name) bool { return !b.ready(n) })
}

// awaitReady reports whether the members' streams reach the call within keepUpWithin, and notes that for the next call.
func (o *op) awaitReady(members []name) bool {
	c := o.comm
	for pause := newPause(context.Background()); ; _ = pause.wait() { // Its context never ends.
		ready := c.board.allReady(members)
		c.streamsKeepUp = clock.Since(o.dueSince) < keepUpWithin
		if ready || !c.streamsKeepUp {
			return ready
		}
	}
}

// mayHoldAStream reports whether a stream may be waiting for one of the communicator's eager calls. It needs the device's mu.
func (c *Comm) mayHoldAStream() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.aborted.Load() {
		return !c.released.Load() || !c.holds.Released()
	}
	return c.relay != nil && len(c.relay.transfers) > 0 ||
		slices.ContainsFunc(c.live, func(o *op) bool { return (o.isSettled || o.steps > 0) && !o.ended() })
}

// launchTransient runs a call on mappings that last only until it is done, and returns once it is. It does nothing if the
// members' streams are late.
func (d *device) launchTransient(o *op, members []name) (moved bool, err error) {
	c := o.comm
	moved, err = d.runToEnd(o, members)
	if err := cmp.Or(err, c.imports.closeTransient(d)); err != nil || !moved {
		return false, err
	}
	d.settle(o)
	if c.board.failed().Load() != 0 { // The kernel may have been refused.
		return true, nil
	}
	// The leader's own flag is the last: once that is up, it may reuse the list of members.
	for _, n := range members {
		if n != o.name {
			c.board.cell(n).done.value.Store(c.board.entry(n).value)
		}
	}
	o.cell.done.value.Store(o.value)
	return true, nil
}

// runToEnd launches the call's kernels on the side stream, and waits for them. They raise no flag.
func (d *device) runToEnd(o *op, members []name) (launched bool, err error) {
	c := o.comm
	if ok, err := d.reachAll(o, d.side, 0); !ok || !o.awaitReady(members) {
		return false, err
	}
	d.mark(c, d.side)
	d.signal.Reset()
	err = cmp.Or(d.awaitMembers(o, members, d.side), d.compute(o, d.side, round{}), d.stamp(c, members, endedAt, d.side),
		d.raiseFlags(o, d.side))
	if err == nil { // The members may now enqueue their waits, and more work behind those.
		for _, n := range members {
			e := c.board.entry(n)
			e.launched.Store(e.value)
		}
	}
	return true, cmp.Or(err, d.SynchronizeStream(d.side))
}

// closeTransient closes the mappings of unregistered memory. It waits for all of the process's GPU work.
func (m *imports) closeTransient(d cuda.Context) (err error) {
	for _, key := range m.transient {
		err = cmp.Or(d.Unimport(m.open[key].addr), err)
		delete(m.open, key)
	}
	m.transient = m.transient[:0]
	return err
}
