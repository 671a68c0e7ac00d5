package core

import (
	"context"

	"goccl/core/internal/call"
	"goccl/core/internal/host"
	"goccl/core/internal/thread"
)

// Do runs a call. On return, one on host memory is complete, and one on CUDA memory is enqueued on its stream. If ctx ends first the
// communicator is aborted, since the call cannot be taken back from the other ranks. That does not release its streams: see
// [Comm.ReleaseStreams].
func (c *Comm) Do(ctx context.Context, call *Call) error {
	if call.Send.cuda || call.Recv.cuda || c.tracer != nil {
		return c.doAsGroup(ctx, call)
	}
	// A call on host memory can take less than a microsecond, so it skips the group and goes straight to its executor.
	task := c.spareTask.Swap(nil)
	if task == nil {
		task = new(host.Task)
	}
	err := c.prepare(call, &task.Call)
	if err == nil {
		task.Bind(c.host)
		if err := c.host.Run(ctx, task); err != nil && !task.Done() {
			c.members.Interrupt(err)
		}
		if err = task.Err(); err != nil {
			err = c.members.Result(err)
		}
	}
	c.spareTask.Store(task)
	return err
}

func (c *Comm) doAsGroup(ctx context.Context, call *Call) error {
	g := c.spareGroup.Swap(nil)
	if g == nil {
		g = new(Group)
	}
	err := g.Add(c, call)
	if err == nil {
		err = g.Do(ctx)
	}
	c.spareGroup.Store(g)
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

// prepare checks a user's call, describes it in out, and returns an error if the communicator cannot take it now.
func (c *Comm) prepare(in *Call, out *call.Call) error {
	if err := c.checker.check(in, out); err != nil {
		return err
	}
	if thread.Known {
		c.monitor.NoteCaller(&out.Signature)
	}
	err := c.pause.Admit()
	if err == nil && c.members.AnyGone() {
		err = c.monitor.CheckRecipients(&out.Signature)
	}
	if err != nil && out.CUDA {
		c.gpu.HoldStream(out, out.Stream)
	}
	return err
}
