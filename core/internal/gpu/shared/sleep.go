package shared

// Nothing can wake a host when the GPU writes a flag, so hosts poll. But a long wait is nearly always for another rank's host to
// make its call, and that host can wake this one through the control block's doorbell.

import (
	"time"

	"goccl/core/internal/gpu/poll"
)

// sleepAfter is how long a host polls before it sleeps on the doorbell.
const sleepAfter = time.Millisecond

// wake rings the doorbell, unless the control block is gone.
func (c *Comm) wake() {
	c.Mu.Lock()
	defer c.Mu.Unlock()
	if !c.freed {
		c.Header.Doorbell.Ring()
	}
}

// unmatched reports whether only another rank's call, or a failure, can move a call on. It needs either lock.
func (o *op) unmatched() bool {
	return o.inline == 0 && o.graph == nil && o.entry.leader.Load() == 0 && !o.comm.Aborted()
}

func (r ref) unmatched() bool {
	r.op.comm.Mu.Lock()
	defer r.op.comm.Mu.Unlock()
	return !r.op.comm.freed && r.current() != nil && r.op.unmatched()
}

// waitOn is backoff.Wait, for a loop that has nothing to do while idle is true. Whatever makes it false must ring c's doorbell.
func waitOn(backoff *poll.Backoff, c *Comm, idle func() bool) error {
	if backoff.Spent() < sleepAfter || !idle() {
		return backoff.Wait()
	}
	if err := c.AddUser(); err != nil {
		return backoff.Wait()
	}
	defer c.RemoveUser()
	err := c.Header.Doorbell.SleepWhile(backoff.Context(), c.engine().limits.LongestSleep, idle, c.wake)
	if !idle() {
		backoff.Reset()
	}
	return err
}

// idleOn returns the communicator of the pending calls if they have only one, and all of them are unmatched. It needs the
// device's lock.
func (d *engine) idleOn() (c *Comm) {
	for _, o := range d.pending {
		if !o.pending {
			continue
		}
		if c != nil && c != o.comm || !o.unmatched() {
			return nil
		}
		c = o.comm
	}
	return c
}

// idlesOn reports whether the pending calls, of which there are some, wait only for c's doorbell. If they do, the end of any session
// that changes this rings the doorbell. It is called outside a session.
func (d *engine) idlesOn(c *Comm) (idle bool) {
	d.Locked(func() {
		idle = d.idleOn() == c && d.BackgroundCalls == 0
		if idle {
			d.sleepsOn = c
		}
	})
	return idle
}
