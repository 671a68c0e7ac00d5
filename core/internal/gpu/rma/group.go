package rma

import (
	"context"

	"goccl/core/internal/cuda"
	"goccl/core/internal/exec"
	"goccl/core/internal/gpu/device"
	"goccl/core/internal/trace"
)

var _ exec.Op = (*group)(nil)

// group is the one-sided calls of a group, from any communicators. An error fails only the communicator of the call that had it.
type group struct {
	items []item
	first [1]item // backs items, since most groups have one call
}

type item struct {
	comm    *Comm
	request *exec.Request // until it is launched
	op      *op           // nil until it is launched
}

// Post checks the call.
func (c *Comm) Post(r *exec.Request, earlier exec.Op) (exec.Op, error) {
	if err := c.check(&r.Call); err != nil {
		return earlier, c.enqueued(err)
	}
	g, ok := earlier.(*group)
	if !ok {
		g = new(group)
		g.items = g.first[:0]
	}
	g.items = append(g.items, item{comm: c, request: r})
	return g, nil
}

// enqueued reports the result of enqueueing to the communicator, and returns the error for the user.
func (c *Comm) enqueued(err error) error {
	failed := c.GPU.Enqueued(err)
	if failed {
		return c.GPU.Owner.Result(err)
	}
	return err
}

func (g *group) Launch(context.Context) (err error) {
	for i := range g.items {
		it := &g.items[i]
		it.op, err = it.comm.start(&it.request.Call)
		if err := it.comm.enqueued(err); err != nil {
			return err
		}
		if span := it.request.Span; span != nil {
			it.comm.GPU.Track(span, false, it.op.observe)
		}
	}
	return nil
}

func (o *op) observe() device.Observation {
	over, err := o.outcome()
	return device.Observation{Choice: trace.Choice{Protocol: trace.Simple, Channels: 1}, Begun: true, Over: over, Err: err}
}

// Finish joins each call on its own stream.
func (g *group) Finish(ctx context.Context) error {
	for _, it := range g.items {
		if err := it.comm.enqueued(it.op.join(ctx, it.op.stream)); err != nil {
			return err
		}
	}
	return nil
}

func (g *group) Join(stream uintptr) error {
	for _, it := range g.items {
		if err := it.comm.enqueued(it.op.join(context.Background(), cuda.Stream(stream))); err != nil {
			return err
		}
	}
	return nil
}

func (g *group) Done() bool {
	for _, it := range g.items {
		if over, _ := it.op.outcome(); !over {
			return false
		}
	}
	return true
}

func (g *group) Wait(ctx context.Context) error {
	for _, it := range g.items {
		if err := it.op.wait(ctx); err != nil {
			return it.comm.GPU.Owner.Result(err)
		}
	}
	return nil
}
