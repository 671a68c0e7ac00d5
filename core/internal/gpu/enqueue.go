package gpu

import (
	"cmp"
	"context"

	"goccl/core/internal/exec"
	"goccl/core/internal/gpu/device"
	"goccl/core/internal/gpu/kernels"
	"goccl/internal/clock"
)

// groupCall is a call, with the executors of its communicator.
type groupCall struct {
	executors *executors
	request   *exec.Request
}

// ops stands for a group's calls. It has an Op for each of the candidates that has some of them.
type ops [len(candidates)]exec.Op

// enqueue starts a group of calls, none of them one-sided, each after the earlier work on its stream. If it fails with
// InvalidArgument or InvalidUsage, it has started none.
//
// If the group is blocking, later work on each call's stream follows that call, and the result is empty.
func enqueue(ctx context.Context, calls []groupCall, blocking bool) (ops, error) {
	g := device.NewGroup(blocking)
	defer g.End()
	posted, err := post(ctx, g, calls)
	if err != nil {
		return ops{}, err
	}
	if err := posted.launch(ctx, g); err != nil {
		posted.abandon(g, err)
		return ops{}, err
	}
	if blocking {
		return ops{}, nil
	}
	return posted, nil
}

// post gives every call to its executor, which checks it and starts nothing.
func post(ctx context.Context, g *device.Group, calls []groupCall) (posted ops, err error) {
	for _, c := range calls {
		if err := g.Add(c.executors.Comm, c.request); err != nil {
			return posted, err
		}
	}
	if err := chooseExecutors(ctx, calls); err != nil {
		return posted, err
	}
	for i, c := range calls {
		made := &g.Calls[i]
		if err := made.Prepare(); err != nil {
			return posted, err
		}
		index := c.executors.choiceFor(made.Kind).Load() - 1
		if posted[index], err = c.executors.all[index].Post(&made.Request, posted[index]); err != nil {
			return posted, err
		}
	}
	return posted, nil
}

// all yields the Ops in the order in which they are launched.
func (o *ops) all(yield func(exec.Op) bool) {
	for _, op := range o {
		if op != nil && !yield(op) {
			return
		}
	}
}

// launch starts every call before it joins any, since a join makes a stream wait.
func (o *ops) launch(ctx context.Context, g *device.Group) error {
	for op := range o.all {
		if err := op.Launch(ctx); err != nil {
			return err
		}
	}
	if d := g.Device; d != nil { // The group's calls may have let earlier ones go on.
		d.Engine.Advance(true)
	}
	if !g.Blocking {
		return nil
	}
	for op := range o.all {
		if err := op.Finish(ctx); err != nil {
			return err
		}
	}
	return nil
}

// abandon follows an error in launch. If some call has started, it fails the group's communicators, and waits until no other rank
// can touch the calls' buffers.
func (o *ops) abandon(g *device.Group, err error) {
	g.Leave()
	if !g.Started {
		return
	}
	for i := range g.Calls {
		g.Calls[i].Comm.Fail(err)
	}
	ctx, cancel := clock.WithTimeout(context.Background(), 2*kernels.Longest)
	defer cancel()
	_ = o.Wait(ctx) // The caller gets the first error.
}

// Join has later work on a stream follow the calls.
func (o *ops) Join(stream uintptr) error {
	for op := range o.all {
		if err := op.Join(stream); err != nil {
			return err
		}
	}
	return nil
}

// Done reports whether the calls need their buffers no longer: they have finished, or failed, or were only captured.
func (o *ops) Done() bool {
	for op := range o.all {
		if !op.Done() {
			return false
		}
	}
	return true
}

// Wait sleeps until the calls are Done and returns their first error, or returns the context's.
func (o *ops) Wait(ctx context.Context) (err error) {
	for op := range o.all {
		err = cmp.Or(err, op.Wait(ctx))
	}
	return err
}
