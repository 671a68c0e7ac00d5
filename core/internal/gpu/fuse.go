package gpu

import (
	"context"
	"slices"

	"goccl/core/internal/cuda"
	"goccl/core/internal/fault"
	"goccl/core/internal/gpu/device"
)

// tie is a stream whose calls have been moved to the stream of their communicator's first call.
type tie struct {
	first    groupCall
	from, to cuda.Stream
}

// enqueueFused enqueues a blocking group, with each communicator's calls as one operation on all of their streams, as in NCCL. That
// operation follows the earlier work on each stream, and precedes the later work. It changes the calls' streams.
func enqueueFused(ctx context.Context, calls []groupCall) error {
	ties := tieStreams(calls)
	for _, t := range ties {
		if err := t.order(t.from, t.to); err != nil {
			return err
		}
	}
	if _, err := enqueue(ctx, calls, true); err != nil {
		return err
	}
	for _, t := range ties {
		if err := t.order(t.to, t.from); err != nil {
			return err
		}
	}
	return nil
}

// tieStreams moves each call to the stream of its communicator's first.
func tieStreams(calls []groupCall) (ties []tie) {
	if !slices.ContainsFunc(calls, func(c groupCall) bool { return c.request.Stream != calls[0].request.Stream }) {
		return nil
	}
	for _, c := range calls {
		first := calls[slices.IndexFunc(calls, func(other groupCall) bool { return other.executors == c.executors })]
		if t := (tie{first, cuda.Stream(c.request.Stream), cuda.Stream(first.request.Stream)}); t.from != t.to {
			c.request.Stream = first.request.Stream
			if !slices.Contains(ties, t) {
				ties = append(ties, t)
			}
		}
	}
	return ties
}

// order has later work on one stream follow the work that is on another.
func (t tie) order(before, after cuda.Stream) error {
	c := t.first.executors
	if err := c.AddUser(); err != nil {
		return err
	}
	defer c.RemoveUser()
	d, err := c.Bind(&t.first.request.Call)
	if err != nil {
		return err
	}
	var s device.Session
	defer s.Leave()
	if err := s.Enter(d); err != nil {
		return err
	}
	var captures [2]cuda.Capture
	for i, stream := range []cuda.Stream{before, after} {
		if captures[i], err = d.Capturing(stream); err != nil {
			return err
		}
	}
	if captures[0].ID != captures[1].ID {
		return fault.New(fault.InvalidUsage, "a communicator's streams in one group must all be captured in one graph, or none")
	}
	event, err := d.NewEvent()
	if err != nil {
		return err
	}
	defer d.DestroyEvent(event) //nolint:errcheck // it fails only if the context is lost
	if err := d.Record(before, event, false); err != nil {
		return err
	}
	return d.Await(after, event, false)
}
