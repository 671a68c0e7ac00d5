package shared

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
	whole   *device.Group // until it ends
	items   []item
	first   [1]item  // backs items, since most groups have one call
	extents []extent // scratch space
}

// item is a call of a group.
type item struct {
	*device.Call // until the device.Group ends
	comm         *Comm
	ref          ref  // zero until it is posted in the control block
	independent  bool // no two of the group's collectives share memory
}

// Post checks the call's memory.
func (c *Comm) Post(r *exec.Request, op exec.Op) (exec.Op, error) {
	made := device.CallOf(r)
	if err := made.CheckMemory(); err != nil {
		return op, err
	}
	g := device.OpFor[group](made.Group, op)
	if g.items == nil {
		g.items = g.first[:0]
	}
	g.whole, g.items = made.Group, append(g.items, item{Call: made, comm: c})
	return g, nil
}

// Launch posts every call before it launches any, so that on each stream all signals precede all waits.
func (g *group) Launch(ctx context.Context) error {
	independent := g.independent()
	post := func(i int) (posted bool, err error) {
		it := &g.items[i]
		it.independent = independent
		err = it.comm.publish(it)
		return it.ref.op != nil, err
	}
	if err := g.whole.InOrder(ctx, len(g.items), func(i int) *device.Call { return g.items[i].Call }, post); err != nil {
		return err
	}
	for i := range g.items {
		it := &g.items[i]
		d := it.comm.engine()
		if err := g.whole.Enter(d.Device); err != nil {
			return err
		}
		if o := it.ref.current(); o != nil && o.pending {
			if _, err := d.step(o, o.stream); err != nil {
				return err
			}
		}
	}
	return nil
}

// Finish joins each call on its own stream.
func (g *group) Finish(ctx context.Context) error {
	for i := range g.items {
		it := &g.items[i]
		if err := it.ref.join(ctx, &g.whole.Session, cuda.Stream(it.Stream)); err != nil {
			return err
		}
	}
	return nil
}

// posted yields the calls that have a slot. After an error in Launch, some may not.
func (g *group) posted(yield func(ref) bool) {
	for i := range g.items {
		if r := g.items[i].ref; r.op != nil && !yield(r) {
			return
		}
	}
}

// Join waits on the host while this process has steps to enqueue, as for a staged call, or while one of its own ranks has yet to
// make the call.
func (g *group) Join(stream uintptr) error {
	for r := range g.posted {
		if err := r.joinAlone(cuda.Stream(stream)); err != nil {
			return err
		}
	}
	return nil
}

// Done is also true of calls that were only captured.
func (g *group) Done() bool {
	for r := range g.posted {
		if over, _ := r.outcome(); !over {
			return false
		}
	}
	return true
}

func (g *group) Wait(ctx context.Context) (err error) {
	for r := range g.posted {
		err = cmp.Or(err, r.wait(ctx))
	}
	return err
}

func (g *group) Reset() {
	clear(g.items)
	g.first, g.items = [1]item{}, g.items[:0]
}
