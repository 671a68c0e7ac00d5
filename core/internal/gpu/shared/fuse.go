package shared

import (
	"context"
	"slices"

	"goccl/core/internal/cuda"
	"goccl/core/internal/fault"
)

// tie is a stream whose calls have been moved to the stream of their communicator's first call.
type tie struct {
	Request
	from, to cuda.Stream
}

// RunFused is Run, with each communicator's calls as one operation on all of their streams, as in NCCL: it follows the
// earlier work on each, and precedes the later work. It changes the calls' streams.
func RunFused(ctx context.Context, requests []Request) error {
	ties := tieStreams(requests)
	for _, t := range ties {
		if err := t.order(t.from, t.to); err != nil {
			return err
		}
	}
	if err := Run(ctx, requests); err != nil {
		return err
	}
	for _, t := range ties {
		if err := t.order(t.to, t.from); err != nil {
			return err
		}
	}
	return nil
}

func tieStreams(requests []Request) (ties []tie) {
	if !slices.ContainsFunc(requests, func(r Request) bool { return r.Call.Stream != requests[0].Call.Stream }) {
		return nil
	}
	for _, r := range requests {
		first := requests[slices.IndexFunc(requests, func(other Request) bool { return other.Comm == r.Comm })].Call
		if t := (tie{Request{Comm: r.Comm, Call: first}, cuda.Stream(r.Call.Stream), cuda.Stream(first.Stream)}); t.from != t.to {
			r.Call.Stream = first.Stream
			if !slices.Contains(ties, t) {
				ties = append(ties, t)
			}
		}
	}
	return ties
}

// order has later work on one stream follow the work that is on another.
func (t tie) order(before, after cuda.Stream) error {
	if err := t.Comm.enter(); err != nil {
		return err
	}
	defer t.Comm.leave()
	d, err := t.Comm.bind(t.Call)
	if err != nil {
		return err
	}
	var s session
	defer s.leave()
	if err := s.enter(d); err != nil {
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
