package core

import (
	"context"

	"goccl/core/internal/gpu/shared"
	"goccl/core/internal/host"
)

// Work is calls that have been started. It may be dropped: they go on. Its methods are safe for concurrent use.
type Work struct {
	calls  Group
	ticket shared.Ticket // if any call is on CUDA memory
}

func (w *Work) onGPU() bool { return len(w.calls.gpuRequests) > 0 }

// Done reports whether every call has finished, well or not.
func (w *Work) Done() bool {
	for _, task := range w.calls.hostTasks {
		if !task.Done() {
			return false
		}
	}
	for _, s := range w.calls.sided {
		if !s.op.Done() {
			return false
		}
	}
	return !w.onGPU() || w.ticket.Done()
}

// Wait blocks until every call has finished, on a GPU too, and returns the first error. If ctx ends first it returns
// ctx's error, and the calls go on.
func (w *Work) Wait(ctx context.Context) error {
	if err := host.Wait(ctx, w.calls.hostTasks); err != nil {
		return err
	}
	for _, s := range w.calls.sided {
		if err := s.op.Wait(ctx); err != nil {
			return s.comm.result(err)
		}
	}
	if w.onGPU() {
		if err := w.ticket.Wait(ctx); err != nil {
			return w.gpuResult(err)
		}
	}
	return hostResult(w.calls.hostComms, w.calls.hostTasks)
}

// Join makes a stream wait for the calls on CUDA memory; docs/reference/cuda.md says when it can block.
// Until then, work that is enqueued after
// them does not follow them, even on their own stream.
func (w *Work) Join(stream uintptr) error {
	var err error
	if w.onGPU() {
		err = enqueued(w.calls.gpuComms, w.ticket.Join(stream))
	}
	for i := 0; i < len(w.calls.sided) && err == nil; i++ {
		err = w.calls.sided[i].join(context.Background(), stream)
	}
	if err != nil {
		w.calls.holdStreams(&stream)
	}
	return err
}

func (w *Work) gpuResult(err error) error {
	for _, c := range w.calls.gpuComms {
		if c.failure.Err() != nil {
			return c.Err()
		}
	}
	return err
}

// Source is the sender of the first Recv, once that is complete; otherwise AnyRank.
func (w *Work) Source() int {
	for _, task := range w.calls.tasks {
		switch {
		case task.Kind != Recv:
		case task.CUDA && w.ticket.Done():
			return int(task.Root)
		case !task.CUDA && task.Done():
			return task.Source()
		default:
			return AnyRank
		}
	}
	return AnyRank
}
