package shared

import (
	"slices"
	"time"

	"goccl/core/internal/fault"
	"goccl/internal/clock"
)

const (
	sweepEvery = 100 * time.Millisecond
	// relaxAfter is the sweeps after which a stream that only waits gets them that much less often: none can free anything.
	relaxAfter = 4
	// orphanLimit is how long a replay may wait for peers after its communicator is closed, when no watchdog is left.
	orphanLimit = 2 * time.Second
)

// janitor gives back what is no longer used. Most of the driver's ways to do so wait for the whole GPU, so they cannot
// be left to the calls that make the garbage.
func (d *device) janitor(p *process) {
	defer close(d.stopped)
	timer := time.NewTimer(sweepEvery)
	defer timer.Stop()
	for {
		var asker chan struct{}
		select {
		case <-timer.C:
		case asker = <-d.sweeps:
		}
		freed, checks, err := d.sweep(asker == nil)
		last := err != nil || freed > 0 && p.release(d, freed)
		if asker != nil {
			close(asker)
		}
		if last {
			return
		}
		if interval := sweepEvery; asker == nil { // Each check costs about a microsecond.
			if d.vainSweeps >= relaxAfter {
				interval *= relaxAfter
			}
			timer.Reset(max(interval, time.Duration(checks)*time.Millisecond))
		}
	}
}

// sweepNow reports whether the janitor made a sweep in good time.
func (d *device) sweepNow() bool {
	done, timeout := make(chan struct{}), time.After(500*time.Millisecond)
	select {
	case d.sweeps <- done:
	case <-d.stopped:
		return false
	case <-timeout:
		return false
	}
	select {
	case <-done:
		return true
	case <-timeout:
		return false
	}
}

// sweep returns how many communicators it freed, and how many things it checked. It fails when the process exits.
func (d *device) sweep(checkExports bool) (freed, checks int, err error) {
	s := session{background: true}
	defer s.leave()
	if err := s.enter(d); err != nil {
		return 0, 0, err
	}
	garbage, waits, calls := false, false, uint64(0)
	for _, c := range d.comms {
		c.dropGraphs(d)
		c.watchOrphans()
		c.tendPeers()
		if checkExports {
			c.exports.retractFreed(c, d)
		}
		waits = !c.drained(d) || waits
		c.mu.Lock()
		calls += c.ids
		c.mu.Unlock()
		checks += len(c.exports.index)
		garbage = c.tendYard() || garbage
		garbage = c.imports.sweep(c) > 0 || c.finished() || c.tenant != nil && c.tenant.HasGarbage() || garbage
	}
	d.vainSweeps++
	if !waits || calls != d.sweptCalls {
		d.vainSweeps, d.sweptCalls = 0, calls
	}
	d.advance(false)
	if garbage {
		d.ifCalm(func() { freed = d.collect() })
	}
	return freed, checks, nil
}

// collect returns how many communicators it freed.
func (d *device) collect() int {
	before := len(d.comms)
	d.comms = slices.DeleteFunc(d.comms, func(c *Comm) bool {
		if c.tendYard() {
			c.relay.yard.dispose(d)
		}
		c.imports.closeStale(d)
		finished := c.finished()
		if c.tenant != nil {
			c.tenant.Collect(d.Context, finished)
		}
		if !finished {
			return false
		}
		c.dispose(d)
		return true
	})
	if len(d.comms) == 0 {
		d.freePools()
	}
	return before - len(d.comms)
}

// calm reports whether none of our work is on the GPU, so that a wait for the whole GPU depends on no other rank.
func (d *device) calm() bool { return d.calmWith(func(c *Comm) bool { return c.drained(d) }) }

func (d *device) calmWith(drained func(*Comm) bool) bool {
	busy := func(c *Comm) bool {
		return c.replaying() || c.holds.Holding() || !drained(c) || c.tenant != nil && c.tenant.Busy()
	}
	return len(d.marks) == 0 && !d.flying() && !slices.ContainsFunc(d.comms, busy)
}

// drained reports whether all of the communicator's eager work has run. It also notices a lost context, as after a
// fault in any kernel of the process, which would leave flags down for ever.
func (c *Comm) drained(d *device) bool {
	const kept = 16
	if c.idle {
		return true
	}
	all := true
	for stream, marker := range c.markers {
		reached, err := d.Reached(marker)
		switch {
		case err != nil && !c.aborted.Load():
			c.params.Fail(fault.Wrap(fault.CUDA, err, "the GPU has failed"))
		case err != nil:
		case !reached:
			all = false
		case len(c.markers) > kept:
			_ = d.DestroyEvent(marker)
			delete(c.markers, stream)
		}
	}
	c.idle = all
	return all
}

// watchOrphans traps a graph that is replayed after its communicator was closed, if its peers do not come.
func (c *Comm) watchOrphans() {
	c.mu.Lock()
	stuck := c.closed && c.replaying() &&
		!slices.ContainsFunc(c.captured, func(o *op) bool { return o.cell.replayed.Swap(0) != 0 }) ||
		c.closed && c.peers != nil && c.peers.Stuck()
	c.mu.Unlock()
	switch {
	case !stuck:
		c.stuck = clock.Time{}
	case c.stuck.IsZero():
		c.stuck = clock.Now()
	case clock.Since(c.stuck) > orphanLimit && !c.aborted.Load():
		c.holds.TrapReplays()
		c.Abort(func(int) bool { return false })
	}
}

// unused reports whether a communicator is closed, and no thread or graph uses it. It needs c.mu.
func (c *Comm) unused() bool { return c.closed && c.users == 0 && c.graphs == 0 }

// finished reports whether a communicator is unused, and not in the middle of an abort.
func (c *Comm) finished() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.unused() && c.aborted.Load() == c.released.Load() && (c.peers == nil || c.peers.Deserted()) &&
		(c.relay == nil || c.relay.yard.deserted())
}

// dispose frees a finished communicator, while the GPU is calm. An error means that the context, and so all, is gone.
func (c *Comm) dispose(d *device) {
	d.pending = slices.DeleteFunc(d.pending, func(o *op) bool {
		if o.comm == c {
			d.settle(o)
		}
		return o.comm == c
	})
	d.joins = slices.DeleteFunc(d.joins, func(r ref) bool { return r.op.comm == c })
	d.bounce.forget(c)
	c.mu.Lock()
	c.freed = true
	c.reap()
	c.mu.Unlock()

	for allocation := range c.exports.index {
		c.exports.retract(c, allocation)
	}
	for _, mapped := range c.imports.open {
		_ = d.Unimport(mapped.addr)
	}
	for _, marker := range c.markers {
		_ = d.DestroyEvent(marker)
	}
	for index, addr := range c.segments {
		if addr != 0 {
			_ = d.Unpin(c.board.segment(index))
		}
	}
	for rank, addr := range c.mailAddrs {
		if addr != 0 {
			_ = d.Unpin(c.board.mailboxes(rank))
		}
	}
	if c.verdict != 0 {
		_ = d.Free(c.verdict)
	}
	c.relay.dispose(d)
	if c.peers != nil {
		c.peers.Close() // This waits for its kernels, the last of which may still be leaving its hold.
	}
	c.disposeHolds(d)
	c.pins.free(d)
	c.params.Unmap()
}
