package device

// This file enqueues what keeps a stream from running on a failed call's output. Package hold decides how that ends.

import (
	"cmp"
	"encoding/hex"
	"time"

	"golang.org/x/sys/unix"

	"goccl/core/internal/call"
	"goccl/core/internal/cuda"
	"goccl/core/internal/fault"
	"goccl/core/internal/gpu/hold"
	"goccl/core/internal/gpu/kernels"
	"goccl/internal/clock"
)

func (c *Comm) attachHolds(d *Device) error {
	if c.Holds.Attached() {
		return nil
	}
	page, err := c.pins.Add(d.Context, PageSize)
	if err != nil {
		return err
	}
	c.Holds.Attach(page.Memory, page.Addr, hold.GPU{
		Name: hex.EncodeToString(d.UUID[:]), Faulted: d.faulted, ExitAfter: 30 * time.Second,
		Exit: func() { unix.Exit(1) }, // Exit handlers would wait for the GPU.
	})
	return nil
}

// faulted reports whether the driver knows of a fault in the context, or the device is closed. It cannot tell once the process is
// exiting, and then says no. It is called outside a Session.
func (d *Device) faulted() bool {
	err := d.Do(true, func() error {
		event, err := d.NewEvent()
		if err != nil {
			return err
		}
		stream, err := d.ShortStream()
		if err == nil { // The driver may answer for an unrecorded event without looking at the GPU.
			err = d.Record(stream, event, false)
		}
		_, queryErr := d.Reached(event)
		return cmp.Or(err, queryErr, d.DestroyEvent(event))
	})
	return err != nil && !cuda.Exiting()
}

// Guard follows a stream's wait for a flag. It holds the stream if a failure ended that wait before the flag reached the value.
func (d *Device) Guard(stream cuda.Stream, h kernels.Hold, flag cuda.Ptr, value uint32) error {
	d.guard = kernels.Guard{Hold: h, Flag: flag, Value: value}
	return d.LaunchOne(stream, kernels.GuardStream, kernels.Bytes(&d.guard))
}

// HoldStream follows a call that returned an error. If the communicator has failed, it holds the stream, in case the program
// ignores the error. It reports no error of its own: a stream that cannot take a kernel cannot take the program's work either.
func (c *Comm) HoldStream(failed *call.Call, stream cuda.Stream) {
	if c.Err() == nil || c.Device() == nil && c.Holds.Released() {
		return
	}
	if err := c.AddUser(); err != nil {
		return
	}
	defer c.RemoveUser()
	d, err := c.Bind(failed)
	if err != nil || d.Foreign(stream) {
		return
	}
	_ = d.Do(false, func() error { return c.enqueueHold(d, stream) })
}

func (c *Comm) enqueueHold(d *Device, stream cuda.Stream) error {
	capture, err := d.Capturing(stream)
	if err != nil || capture.ID == 0 && c.Holds.Released() {
		return err
	}
	if err := c.attachHolds(d); err != nil {
		return err
	}
	graph, err := c.GraphOf(capture)
	if err != nil {
		return err
	}
	if err := c.Begin(graph, stream); err != nil {
		return err
	}
	if err := d.Guard(stream, c.Holds.Argument(c.Holds.Number(), graph != nil), 0, 0); err != nil {
		return err
	}
	return graph.End(d, stream)
}

// ReleaseStreams lets the streams of a failed communicator go on. That covers the replays that have been launched, but any later
// one traps. It does nothing unless the communicator has failed.
func (c *Comm) ReleaseStreams() {
	released := c.Holds.Release()
	if !released {
		return
	}
	if !c.HasGraphs() {
		c.Holds.TrapReplays()
		return
	}
	if err := c.AddUser(); err != nil {
		c.Holds.TrapReplays()
		return
	}
	done := make(chan struct{})
	fault.Go(c.Fail, func() {
		defer close(done)
		defer c.RemoveUser()
		if err := c.Device().Do(false, c.trapLaterReplays); err != nil {
			c.Holds.TrapReplays()
		}
	})
	// The driver can block for as long as another communicator holds a stream, and the caller may be about to release that one.
	patience := clock.NewTimer(time.Second)
	defer patience.Stop()
	select {
	case <-done:
	case <-patience.C:
		c.Holds.TrapReplays()
	}
}

// trapLaterReplays arms the trap between the replays that have been launched and any later ones. No library call marks a replay,
// so this goes through events, whose state a graph takes at its launch: the write follows each graph's last replay, and every graph
// begins by waiting for the event that follows the write.
func (c *Comm) trapLaterReplays() (err error) {
	d := c.Device()
	if c.releaseStream, err = d.NewStream(); err != nil {
		return err
	}
	d.Mark(c, c.releaseStream)
	for _, graph := range c.graphs {
		err = cmp.Or(err, d.Await(c.releaseStream, graph.replayed, false))
	}
	return cmp.Or(err, d.Flags(c.releaseStream, []cuda.FlagOp{c.Holds.TrapReplaysOp()}), d.Record(c.releaseStream, c.afterRelease, false))
}

// freeHolds must follow the communicator's last kernel.
func (c *Comm) freeHolds(d *Device) {
	c.Holds.Detach()
	if c.afterRelease != 0 {
		_ = d.DestroyEvent(c.afterRelease)
	}
	if c.releaseStream != 0 {
		_ = d.DestroyStream(c.releaseStream)
	}
}
