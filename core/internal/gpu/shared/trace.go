package shared

// This file gives the completion tracker the times of traced calls.

import (
	"goccl/core/internal/call"
	"goccl/core/internal/cuda"
	"goccl/core/internal/gpu/device"
	"goccl/core/internal/gpu/kernels"
	"goccl/core/internal/trace"
)

// stamped is the times of a call's kernels, on their leader's GPU.
type stamped struct {
	kernels.Times
	leader int
}

func (o *op) stamped() stamped {
	return stamped{o.cell.stamp.Read(), slotID(o.entry.leader.Load()).rank()}
}

// trace gives the completion tracker a call that has just got its slot. In the trace, the call begins to run when its ready flag
// rises, and it has one channel, which shows the leader's kernels.
func (c *Comm) trace(o *op, span *trace.Span) {
	r, kept, collective := o.ref(), o.times, !call.PointToPoint(o.entry.Kind)
	choice := trace.Choice{Seq: o.entry.Seq, Protocol: trace.Simple, Channels: 1}
	if collective {
		choice.Algorithm = "shared GPU"
	}
	if o.graph != nil {
		span.Capture(choice)
		return
	}
	c.Track(span, collective, func() device.Observation {
		seen := device.Observation{Choice: choice}
		seen.Over, seen.Err = r.outcome()
		c.Mu.Lock()
		defer c.Mu.Unlock()
		seen.Begun = r.current() == nil
		if !seen.Begun && !c.freed {
			seen.Begun, *kept = c.control.ready(o.slot), o.stamped()
		}
		seen.Stamps, seen.StampedBy = []kernels.Times{kept.Times}, kept.leader
		return seen
	})
}

// stamp has the leader's stream write the time in the cells of the members that are traced.
func (d *engine) stamp(c *Comm, members []slotID, at cuda.Ptr, stream cuda.Stream) error {
	d.stamps.Count = 0
	for _, n := range members {
		if c.control.entry(n).traced {
			d.stamps.At[d.stamps.Count] = c.flags(n) + at
			d.stamps.Count++
		}
	}
	if d.stamps.Count == 0 {
		return nil
	}
	return d.LaunchOne(stream, kernels.StampTime, kernels.Bytes(&d.stamps))
}
