package sched

import (
	"cmp"
	"context"

	"goccl/core/internal/cuda"
	"goccl/core/internal/exec"
	"goccl/core/internal/gpu/device"
)

var _ exec.Op = (*group)(nil)

// group is this executor's calls in a device.Group, from any communicators.
type group struct {
	whole *device.Group // until it ends
	items []item
	first [1]item // backs items, since most groups have one call
}

// item is a call of a group.
type item struct {
	call *device.Call // until the device.Group ends
	op
}

// Post checks the call's memory.
func (c *Comm) Post(r *exec.Request, earlier exec.Op) (exec.Op, error) {
	made := device.CallOf(r)
	if err := made.CheckMemory(); err != nil {
		return earlier, err
	}
	g := device.OpFor[group](made.Group, earlier)
	if g.items == nil {
		g.items = g.first[:0]
	}
	g.whole, g.items = made.Group, append(g.items, item{call: made, op: op{comm: c}})
	return g, nil
}

func (g *group) Launch(ctx context.Context) error {
	launch := func(i int) (launched bool, err error) {
		it := &g.items[i]
		err = it.advance(it.call)
		return it.launched, err
	}
	return g.whole.InOrder(ctx, len(g.items), func(i int) *device.Call { return g.items[i].call }, launch)
}

// Finish has nothing to enqueue, since each kernel runs on its call's own stream.
func (g *group) Finish(context.Context) error { return nil }

// launched yields the calls whose kernels are enqueued. After an error in Launch, some may not be.
func (g *group) launched(yield func(*op) bool) {
	for i := range g.items {
		if o := &g.items[i].op; o.launched && !yield(o) {
			return
		}
	}
}

func (g *group) Join(stream uintptr) error {
	for o := range g.launched {
		if err := o.join(cuda.Stream(stream)); err != nil {
			return err
		}
	}
	return nil
}

// Done is also true of calls that were only captured.
func (g *group) Done() bool {
	for o := range g.launched {
		if over, _ := o.outcome(); !over {
			return false
		}
	}
	return true
}

func (g *group) Wait(ctx context.Context) (err error) {
	for o := range g.launched {
		err = cmp.Or(err, o.wait(ctx))
	}
	return err
}

func (g *group) Reset() {
	clear(g.items)
	g.first, g.items = [1]item{}, g.items[:0]
}
