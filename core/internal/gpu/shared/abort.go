package shared

import (
	"context"
	"slices"
	"time"

	"goccl/core/internal/fault"
	"goccl/core/internal/gpu/device"
	"goccl/core/internal/gpu/kernels"
	"goccl/core/internal/gpu/poll"
	"goccl/internal/clock"
)

// Abort ends the waits of this rank's streams once no kernel of any rank can touch its buffers.
func (c *Comm) Abort() {
	c.Header.Doorbell.Ring()
	if len(c.captured) == 0 && !slices.ContainsFunc(c.live, (*op).unfinished) {
		return // Peers may still be finishing this rank's last call, so their kernels must not be stopped.
	}
	c.control.failed().CompareAndSwap(0, uint32(c.Rank+1))
	for n := range c.control.slots(c.Rank) {
		c.control.cell(n).stopped.Store(1)
	}
	c.ProlongAbort()
	fault.Go(c.Fail, func() {
		defer c.release()
		c.awaitKernels()
	})
}

// awaitKernels returns when the kernels that began before the control block's failed word was set have ended. Later ones do
// nothing.
func (c *Comm) awaitKernels() {
	limit := clock.Now().Add(kernels.Longest) // for a host that stopped between launches
	for rank := range c.Size {
		deadline := limit
		for n := range c.control.slots(rank) {
			backoff := poll.New(context.Background())
			for c.control.cell(n).active.Load() != 0 && clock.Now().Before(deadline) {
				if deadline == limit && c.Gone(rank) {
					deadline = clock.Now().Add(device.ExitGrace)
				}
				_ = backoff.Wait()
			}
		}
	}
}

// release opens every flag that this rank's streams may wait on. It leaves other ranks' done flags alone: each must
// have its error set before its streams go on.
func (c *Comm) release() {
	c.Mu.Lock()
	defer c.Mu.Unlock()
	for rank := range c.Size {
		for n := range c.control.slots(rank) {
			cell := c.control.cell(n)
			cell.ready.released.Store(1)
			cell.filled.released.Store(1)
			if rank == c.Rank {
				cell.served.released.Store(1)
				cell.done.released.Store(1)
				cell.delivered.released.Store(1)
			}
		}
	}
	c.FinishAbort()
}

// noticeAbort fails the communicator if another rank has aborted in the control block, and the control plane has not
// reported that in good time. It needs Mu.
func (c *Comm) noticeAbort() {
	switch rank := c.control.failed().Load(); {
	case rank == 0:
	case c.noticed.IsZero():
		c.noticed = clock.Now()
	case clock.Since(c.noticed) > fault.CauseDelay:
		fault.Go(c.Fail, func() { c.Fail(abortedBy(rank)) })
	}
}

// Check fails the communicator if another rank's abort has stopped one of this rank's calls. The kernels see that
// before the control plane reports it.
func (c *Comm) Check() {
	if !c.started.Load() {
		return
	}
	var aborter uint32
	c.Mu.Lock()
	if !c.freed && c.control.failed().Load() != 0 &&
		(slices.ContainsFunc(c.live, func(o *op) bool { return o.unfinished() && !o.done() }) || c.Busy()) {
		aborter = c.control.failed().Load()
	}
	c.Mu.Unlock()
	if aborter == 0 {
		return
	}
	start := clock.Now() // The control plane's report has the cause, so it gets time to come first.
	poll.Every(time.Millisecond, func() bool { return c.Err() != nil || clock.Since(start) > fault.CauseDelay })
	if c.Err() == nil {
		c.Fail(abortedBy(aborter))
	}
}

func abortedBy(failed uint32) error {
	return fault.New(fault.Aborted, "rank %d aborted the communicator", failed-1)
}
