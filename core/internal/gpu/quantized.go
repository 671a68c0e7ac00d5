package gpu

// This file enqueues quantized calls, each as the parts that package quantized describes.

import (
	"context"
	"slices"

	"goccl/core/internal/call"
	"goccl/core/internal/exec"
	"goccl/core/internal/fault"
	"goccl/core/internal/gpu/quantized"
)

func isQuantized(c groupCall) bool { return c.request.Bits != 0 }

// enqueueQuantized is enqueue for a group that has such calls. Every part but the last is joined at once. The calls take their parts in
// turns, since they may be each other's peers.
func enqueueQuantized(ctx context.Context, calls []groupCall, blocking bool) (ops, error) {
	running := make([]*quantized.Call, len(calls))
	for i, c := range calls {
		if !isQuantized(c) || slices.ContainsFunc(calls[:i], func(earlier groupCall) bool { return earlier.executors == c.executors }) {
			return ops{}, fault.New(fault.InvalidUsage, "a quantized call on CUDA memory can share its group only with those of other communicators")
		}
		var err error
		if running[i], err = c.executors.workspace.Check(c.executors.Comm, &c.request.Call); err != nil {
			return ops{}, err
		}
	}
	var last []groupCall
	for len(last) < len(calls) {
		var parts []groupCall
		for i, q := range running {
			if q == nil {
				continue
			}
			part := groupCall{calls[i].executors, &exec.Request{Blocking: true}}
			if err := q.Next(&part.request.Call); err != nil {
				return ops{}, err
			}
			if part.request.Kind != call.Barrier {
				parts = append(parts, part)
				continue
			}
			part.request.Blocking, part.request.Span = blocking, calls[i].request.Span
			last, running[i] = append(last, part), nil
		}
		if _, err := enqueue(ctx, parts, true); err != nil {
			return ops{}, err
		}
	}
	return enqueue(ctx, last, blocking)
}
