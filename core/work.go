package core

import (
	"cmp"
	"context"

	"goccl/core/internal/exec"
)

// Work is calls that have been started. It may be dropped: they go on. Its methods are safe for concurrent use.
type Work struct {
	calls []*groupCall
	ops
}

// Done reports whether every call has finished, well or not.
func (w *Work) Done() bool {
	return (w.onHost == nil || w.onHost.Done()) && (w.onGPU == nil || w.onGPU.Done())
}

// Wait blocks until every call has finished, on a GPU too, and returns the first error. If ctx ends first it returns ctx's error, and
// the calls go on.
func (w *Work) Wait(ctx context.Context) error {
	var hostErr, gpuErr error
	if w.onHost != nil {
		hostErr = w.onHost.Wait(ctx)
		if !w.onHost.Done() {
			return hostErr
		}
	}
	if w.onGPU != nil {
		gpuErr = w.onGPU.Wait(ctx)
	}
	return cmp.Or(gpuErr, hostErr)
}

// Join makes a stream wait for the calls on CUDA memory; docs/reference/cuda.md says when it can block. Until then, work that is
// enqueued after them does not follow them, even on their own stream.
func (w *Work) Join(stream uintptr) error {
	if w.onGPU == nil {
		return nil
	}
	return w.onGPU.Join(stream)
}

// Source is the sender of the first Recv, once that is complete; otherwise AnyRank.
func (w *Work) Source() int {
	for _, c := range w.calls {
		switch {
		case c.Kind != Recv:
		case !c.CUDA:
			return w.onHost.(exec.Receiver).Source()
		case w.onGPU.Done():
			return int(c.Root)
		default:
			return AnyRank
		}
	}
	return AnyRank
}
