package core

import (
	"context"

	"github.com/pkg/errors"

	"goccl/core/internal/fault"
	"goccl/core/internal/gpu/shared"
	"goccl/core/internal/host"
)

// Do runs a call. On return, one on host memory is complete, and one on CUDA memory is enqueued on its stream. If ctx
// ends first the communicator is aborted, since the call cannot be taken back from the other ranks. That does not release
// its streams: see [Comm.ReleaseStreams].
func (c *Comm) Do(ctx context.Context, call *Call) error {
	if c.tracer != nil || call.Kind >= Put && call.Send.cuda {
		var g Group
		if err := g.Add(c, call); err != nil {
			return err
		}
		return g.Do(ctx)
	}
	task := c.spare.Swap(nil)
	if task == nil {
		task = new(host.Task)
	}
	err := c.prepare(call, task)
	if err == nil {
		if task.CUDA {
			err = runOnGPU(ctx, []*Comm{c}, []shared.Request{{Comm: c.gpu.Load(), Call: &task.Call}})
			if err != nil {
				c.holdStream(&task.Call, task.Stream)
			}
		} else {
			if err := c.host.Run(ctx, task); err != nil && !task.Done() {
				c.interrupt(err)
			}
			err = c.result(task.Err())
		}
	}
	c.spare.Store(task)
	return err
}

// Start begins a call, which advances in the background. Its buffers belong to goccl until the work is complete.
func (c *Comm) Start(call *Call) (*Work, error) {
	var g Group
	if err := g.Add(c, call); err != nil {
		return nil, err
	}
	return g.Start()
}

func (c *Comm) prepare(call *Call, task *host.Task) error {
	if err := c.translate(call, &task.Call); err != nil {
		return err
	}
	err := c.admits()
	if err == nil && c.departures.any.Load() {
		err = c.checkRecipients(&task.Signature)
	}
	if err != nil {
		c.holdStream(&task.Call, task.Stream)
		return err
	}
	task.Bind(c.host)
	if task.CUDA && c.sidedLast.Load() != (task.Kind >= Put) {
		c.sidedLast.Store(task.Kind >= Put)
	}
	return nil
}

// interrupt aborts the communicator because a call's context ended.
func (c *Comm) interrupt(cause error) {
	code := fault.Aborted
	if errors.Is(cause, context.DeadlineExceeded) {
		code = fault.Timeout
	}
	c.abort(fault.Wrap(code, cause, "rank %d stopped waiting for a call, which aborted the communicator", c.rank))
}

func runOnGPU(ctx context.Context, comms []*Comm, requests []shared.Request) error {
	watchAll(comms) // enqueueing may have to wait
	return enqueued(comms, shared.RunFused(ctx, requests))
}

func watchAll(comms []*Comm) {
	for _, c := range comms {
		c.watchdog.arm()
	}
}

// enqueued deals with the result of enqueueing. After most errors, part of the group may be on its streams.
func enqueued(comms []*Comm, err error) error {
	switch {
	case err == nil:
		watchAll(comms)
		return nil
	case errors.Is(err, fault.InvalidArgument) || errors.Is(err, fault.InvalidUsage):
		return err
	}
	for _, c := range comms {
		if errors.Is(err, context.Canceled) || errors.Is(err, context.DeadlineExceeded) {
			c.interrupt(err)
		} else {
			c.fail(err)
		}
	}
	return comms[0].Err()
}
