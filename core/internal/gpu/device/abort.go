package device

import (
	"cmp"
	"time"
)

// ExitGrace is how long a process's kernels may go on after another rank has learned of its exit.
const ExitGrace = 100 * time.Millisecond

// AbortAll aborts every executor. That ends the waits of this rank's streams, for good, once no kernel of any rank can touch its
// buffers. The streams of failed calls are then held (guard.go). It does not block. The communicator's error must be set.
func (c *Comm) AbortAll() {
	c.Holds.Fail(cmp.Or(c.Err(), errDestroyed))
	c.Mu.Lock()
	defer c.Mu.Unlock()
	if c.Unused() || c.Aborted() {
		return
	}
	c.aborted.Store(true)
	for e := range c.Executors {
		e.Abort()
	}
	if !c.abortProlonged {
		c.FinishAbort()
	}
}

// ProlongAbort is for an executor's Abort that must wait for other ranks' kernels. It has to call FinishAbort afterwards.
func (c *Comm) ProlongAbort() { c.abortProlonged = true }

// FinishAbort says that the abort has ended the streams' waits. It needs Mu.
func (c *Comm) FinishAbort() { c.abortFinished.Store(true) }

// Aborted reports whether an abort has begun. It needs no lock.
func (c *Comm) Aborted() bool { return c.aborted.Load() }

// AbortFinished reports whether an abort has ended the streams' waits. It needs no lock.
func (c *Comm) AbortFinished() bool { return c.abortFinished.Load() }

// Gone reports whether a rank's process is known to have ended, so that an abort need not wait long for its kernels. A
// communicator that was destroyed before its abort no longer hears of exits.
func (c *Comm) Gone(rank int) bool { return !c.orphaned.Load() && c.Exited(rank) }
