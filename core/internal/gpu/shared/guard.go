package shared

// This file enqueues what keeps a stream from running on a failed call's output. Package hold decides how that ends.

import (
	"cmp"
	"time"

	"goccl/core/internal/call"
	"goccl/core/internal/cuda"
	"goccl/core/internal/fault"
	"goccl/core/internal/gpu/hold"
	"goccl/core/internal/gpu/kernels"
	"goccl/internal/clock"
)

// Holds answers the streams of this rank's failed calls. Release them with ReleaseStreams, which minds graphs too.
func (c *Comm) Holds() *hold.Controller { return c.holds }

func (c *Comm) attachHolds(d *device) error {
	if c.holds.Attached() {
		return nil
	}
	page, err := c.pins.add(d, pageSize)
	if err != nil {
		return err
	}
	c.holds.Attach(page.memory, page.addr)
	return nil
}

// holdOn is what the call's last kernel on a stream does if the call fails. The side stream is never held: other communicators
// use it, and the program's streams follow it only through a join, which has its own guard.
func (o *op) holdOn(d *device, stream cuda.Stream) kernels.Hold {
	if stream == d.side {
		return kernels.Hold{}
	}
	return o.comm.holds.Argument(o.number, o.capture != nil)
}

// guard follows a stream's wait for a flag. It holds the stream if a failure ended that wait before the flag reached the value.
func (d *device) guard(stream cuda.Stream, hold kernels.Hold, flag cuda.Ptr, value uint32) error {
	d.guarding = kernels.Guard{Hold: hold, Flag: flag, Value: value}
	return d.Launch(stream, d.functions[kernels.GuardStream], oneThread, kernels.Bytes(&d.guarding))
}

// HoldStream holds a stream for a call that returned the communicator's failure, in case the program ignores that. It reports no
// error: if the stream cannot take a kernel, it cannot take the program's work either.
func (c *Comm) HoldStream(failed *call.Call, stream uintptr) {
	if c.device.Load() == nil && c.holds.Released() || c.enter() != nil {
		return
	}
	defer c.leave()
	d, err := c.bind(failed)
	if err != nil || d.foreign(cuda.Stream(stream)) {
		return
	}
	var s session
	defer s.leave()
	if s.enter(d) == nil {
		_ = c.enqueueHold(d, cuda.Stream(stream))
	}
}

func (c *Comm) enqueueHold(d *device, stream cuda.Stream) error {
	capturing, err := d.Capturing(stream)
	if err != nil || capturing.ID == 0 && c.holds.Released() {
		return err
	}
	if err := c.attachHolds(d); err != nil {
		return err
	}
	graph, err := c.captureOf(d, capturing)
	if err != nil {
		return err
	}
	if err := c.begin(d, graph, stream); err != nil {
		return err
	}
	if err := d.guard(stream, c.holds.Argument(c.holds.Number(), graph != nil), 0, 0); err != nil {
		return err
	}
	return graph.end(d, stream)
}

// ReleaseStreams lets the streams of a failed communicator go on. That covers the replays that have been launched, but any later
// one traps. It does nothing unless the communicator has failed.
func (c *Comm) ReleaseStreams() {
	if !c.holds.Release() {
		return
	}
	c.mu.Lock()
	hasGraphs := c.graphs > 0
	c.mu.Unlock()
	if !hasGraphs || c.enter() != nil {
		c.holds.TrapReplays()
		return
	}
	done := make(chan struct{})
	fault.Go(c.params.Fail, func() {
		defer close(done)
		defer c.leave()
		if c.trapLaterReplays() != nil {
			c.holds.TrapReplays()
		}
	})
	// The driver can block for as long as another communicator holds a stream, and the caller may be about to release that one.
	patience := clock.NewTimer(time.Second)
	defer patience.Stop()
	select {
	case <-done:
	case <-patience.C:
		c.holds.TrapReplays()
	}
}

// trapLaterReplays arms the trap between the replays that have been launched and any later ones. No library call marks a replay,
// so this goes through events, whose state a graph takes at its launch: the write follows each graph's last replay, and every graph
// begins by waiting for the event that follows the write.
func (c *Comm) trapLaterReplays() (err error) {
	d := c.device.Load()
	var s session
	defer s.leave()
	if err := s.enter(d); err != nil {
		return err
	}
	if c.releaseStream, err = d.NewStream(); err != nil {
		return err
	}
	d.mark(c, c.releaseStream)
	for _, graph := range c.captures {
		err = cmp.Or(err, d.Await(c.releaseStream, graph.replayed, false))
	}
	return cmp.Or(err, d.Flags(c.releaseStream, []cuda.FlagOp{c.holds.TrapReplaysOp()}), d.Record(c.releaseStream, c.afterRelease, false))
}

// disposeHolds follows the communicator's last kernel.
func (c *Comm) disposeHolds(d *device) {
	c.holds.Detach()
	if c.afterRelease != 0 {
		_ = d.DestroyEvent(c.afterRelease)
	}
	if c.releaseStream != 0 {
		_ = d.DestroyStream(c.releaseStream)
	}
}
