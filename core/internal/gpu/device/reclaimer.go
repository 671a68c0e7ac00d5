package device

import (
	"slices"
	"time"

	"goccl/core/internal/fault"
	"goccl/internal/clock"
)

const (
	// SweepEvery is the reclaimer's usual interval.
	SweepEvery = 100 * time.Millisecond

	// No sweep can free anything while a stream waits. After relaxAfter such sweeps, the interval is that many times longer.
	relaxAfter = 4

	// orphanLimit is how long a replay may wait for peers after its communicator is destroyed, when no monitor is left.
	orphanLimit = 2 * time.Second
)

// reclaimer is the state of the goroutine that frees what a device's communicators no longer use.
type reclaimer struct {
	requests chan chan struct{} // asks for a sweep; the goroutine closes the inner channel when that is done
	stopped  chan struct{}      // the goroutine closes this

	calls      uint64 // made before the last sweep
	vainSweeps int    // sweeps in a row that found streams waiting, and no new call
}

// runReclaimer sweeps until the device's last communicator is freed.
func (d *Device) runReclaimer(p *Process) {
	r := &d.reclaimer
	defer close(r.stopped)
	timer := time.NewTimer(SweepEvery)
	defer timer.Stop()
	for {
		var request chan struct{}
		select {
		case <-timer.C:
		case request = <-r.requests:
		}
		freed, checks, err := d.sweep(request == nil)
		last := err != nil
		if !last && freed > 0 {
			last = p.release(d, freed)
		}
		if request != nil {
			close(request)
		}
		if last {
			return
		}
		if request == nil {
			interval := SweepEvery
			if r.vainSweeps >= relaxAfter {
				interval *= relaxAfter
			}
			timer.Reset(max(interval, time.Duration(checks)*time.Millisecond)) // Each check costs about a microsecond.
		}
	}
}

// SweepNow asks the reclaimer for a sweep, and reports whether it made one in good time. It is called outside a Session.
func (d *Device) SweepNow() bool {
	done, timeout := make(chan struct{}), time.After(500*time.Millisecond)
	select {
	case d.reclaimer.requests <- done:
	case <-d.reclaimer.stopped:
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

// sweep returns how many communicators it freed, and how many exports there are to check. It fails when the process exits.
func (d *Device) sweep(checkExports bool) (freed, checks int, err error) {
	s := Session{Background: true}
	defer s.Leave()
	if err := s.Enter(d); err != nil {
		return 0, 0, err
	}
	garbage, waits, calls := false, false, uint64(0)
	for _, c := range d.comms {
		c.dropGraphs(d)
		c.abortOrphanedReplays()
		for _, client := range c.Clients() {
			client.Poll()
		}
		if checkExports {
			c.retractFreed(d)
		}
		waits = !c.drained(d) || waits
		c.Mu.Lock()
		calls += c.lastID
		c.Mu.Unlock()
		checks += len(c.exports.index)
		for _, client := range c.Clients() {
			garbage = client.HasGarbage() || garbage
		}
		garbage = c.imports.sweep(c) > 0 || c.finished() || garbage
	}
	r := &d.reclaimer
	r.vainSweeps++
	if !waits || calls != r.calls {
		r.vainSweeps, r.calls = 0, calls
	}
	d.Engine.Advance(false)
	if garbage {
		d.ifQuiescent(func() { freed = d.collect() })
	}
	return freed, checks, nil
}

// collect frees the garbage, while the GPU is quiescent. It returns how many communicators it freed.
func (d *Device) collect() int {
	before := len(d.comms)
	d.comms = slices.DeleteFunc(d.comms, func(c *Comm) bool {
		c.imports.closeStale(d)
		finished := c.finished()
		for _, client := range c.Clients() {
			client.Collect(d.Context, finished)
		}
		if finished {
			c.free(d)
		}
		return finished
	})
	if len(d.comms) == 0 {
		d.Engine.FreeBuffers()
	}
	return before - len(d.comms)
}

// ifQuiescent runs what frees memory, unless that could wait for another rank. Freeing also waits for every GPU of the process that
// has peer access, so those must be quiescent too, and stay so.
func (d *Device) ifQuiescent(free func()) {
	if !d.quiescent(func(c *Comm) bool { return c.drained(d) }) {
		return
	}
	for _, other := range d.Others() {
		locked := other.mu.TryLock()
		if !locked {
			return
		}
		defer other.mu.Unlock()
		if !other.quiescent((*Comm).Idle) { // as its own reclaimer last saw
			return
		}
	}
	free()
}

// quiescent reports whether none of goccl's work is on the GPU, so that a wait for the whole GPU depends on no other rank.
func (d *Device) quiescent(drained func(*Comm) bool) bool {
	busy := func(c *Comm) bool { return c.anyClient(Client.Busy) || c.Holds.Holding() || !drained(c) }
	return len(d.marks) == 0 && !d.spinning() && !slices.ContainsFunc(d.comms, busy)
}

// drained reports whether all of the communicator's eager work has run. It also notices a lost context, as after a
// fault in any kernel of the process, which would leave flags down for ever.
func (c *Comm) drained(d *Device) bool {
	const kept = 16 // markers
	if c.idle {
		return true
	}
	all := true
	for stream, marker := range c.markers {
		reached, err := d.Reached(marker)
		switch {
		case err != nil && !c.Aborted():
			c.Fail(fault.Wrap(fault.CUDA, err, "the GPU has failed"))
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

// abortOrphanedReplays traps a graph that is replayed after its communicator was destroyed, if its peers do not come.
func (c *Comm) abortOrphanedReplays() {
	c.Mu.Lock()
	stuck := c.closed && c.anyClient(Client.Stuck)
	c.Mu.Unlock()
	switch {
	case !stuck:
		c.stuckSince = clock.Time{}
	case c.stuckSince.IsZero():
		c.stuckSince = clock.Now()
	case clock.Since(c.stuckSince) > orphanLimit && !c.Aborted():
		c.Holds.TrapReplays()
		c.orphaned.Store(true)
		c.AbortAll()
	}
}

// finished reports whether a communicator can be freed: nothing uses it, and it is not in the middle of an abort.
func (c *Comm) finished() bool {
	c.Mu.Lock()
	defer c.Mu.Unlock()
	return c.Unused() && c.Aborted() == c.AbortFinished() && !c.anyClient(Client.InUse)
}

// free ignores errors: they mean that the context is lost, and with it what was to be freed.
func (c *Comm) free(d *Device) {
	c.Mu.Lock()
	c.freed = true
	c.Mu.Unlock()

	for allocation := range c.exports.index {
		c.retract(allocation)
	}
	for _, mapped := range c.imports.open {
		_ = mapped.Close(d.Context)
	}
	for _, marker := range c.markers {
		_ = d.DestroyEvent(marker)
	}
	for _, e := range slices.Backward(slices.Collect(c.Executors)) {
		e.Close() // This waits for its kernels, the last of which may still be leaving its hold.
	}
	c.freeHolds(d)
	c.pins.Free(d.Context)
	c.Unmap()
}
