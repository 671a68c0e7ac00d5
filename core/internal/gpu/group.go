package gpu

import (
	"context"
	"slices"
	"sync"

	"goccl/core/internal/call"
	"goccl/core/internal/cuda"
	"goccl/core/internal/exec"
	"goccl/core/internal/fault"
)

var _ exec.Op = (*group)(nil)

// group is the calls on CUDA memory that a program has made together. It reports their errors to their communicators.
type group struct {
	blocking bool

	calls []groupCall
	first [1]groupCall // backs calls, since most groups have one
	ops   ops

	// One-sided calls need no choice of executor, and are not fused with the others.
	oneSided   []groupCall
	oneSidedOp exec.Op
}

var blockingGroups = sync.Pool{New: func() any { return newGroup(true) }}

func newGroup(blocking bool) *group {
	g := &group{blocking: blocking}
	g.calls = g.first[:0]
	return g
}

// Post never fails: Launch checks the calls, once it knows their executors.
func (c *Comm) Post(r *exec.Request, op exec.Op) (exec.Op, error) {
	g, _ := op.(*group)
	if g == nil && r.Blocking {
		g = blockingGroups.Get().(*group)
	} else if g == nil {
		g = newGroup(false)
	}
	oneSided := call.OneSided(r.Kind)
	if c.lastWasOneSided.Load() != oneSided {
		c.lastWasOneSided.Store(oneSided)
	}
	made := groupCall{c.executors.Load(), r}
	if oneSided {
		g.oneSided = append(g.oneSided, made)
	} else {
		g.calls = append(g.calls, made)
	}
	return g, nil
}

// Launch starts the one-sided calls first, since puts must precede whatever waits.
func (g *group) Launch(ctx context.Context) error {
	err := g.launchOneSided(ctx)
	if err == nil {
		err = g.launchOthers(ctx)
	}
	if err != nil {
		g.holdOwnStreams()
	}
	return err
}

func (g *group) launchOneSided(ctx context.Context) (err error) {
	if len(g.oneSided) == 0 {
		return nil
	}
	for _, c := range g.oneSided {
		if g.oneSidedOp, err = c.executors.oneSided.Post(c.request, g.oneSidedOp); err != nil {
			return err
		}
	}
	return g.oneSidedOp.Launch(ctx)
}

func (g *group) launchOthers(ctx context.Context) (err error) {
	if len(g.calls) == 0 {
		return nil
	}
	for _, c := range g.calls {
		c.executors.Watch() // Enqueueing may have to wait for other ranks.
	}
	switch {
	case slices.ContainsFunc(g.calls, isQuantized):
		g.ops, err = enqueueQuantized(ctx, g.calls, g.blocking)
	case g.blocking:
		err = enqueueFused(ctx, g.calls)
	default:
		g.ops, err = enqueue(ctx, g.calls, false)
	}
	if err = g.enqueued(err); err == nil {
		return nil
	}
	for _, c := range g.oneSided { // They cannot be taken back.
		c.executors.Fail(fault.New(fault.CUDA,
			"a group's one-sided calls had begun when another of its calls failed: %s", fault.From(err).Message))
	}
	return err
}

// enqueued reports the result of enqueueing g.calls to their communicators, and returns the error for the user.
func (g *group) enqueued(err error) error {
	failed := false
	for _, c := range g.calls {
		failed = c.executors.Enqueued(err)
	}
	if failed {
		return g.calls[0].executors.Owner.Result(err)
	}
	return err
}

// Finish has only the one-sided calls left to join. Launch has joined the others, while it held their GPU's lock.
func (g *group) Finish(ctx context.Context) error {
	if len(g.oneSided) > 0 {
		if err := g.oneSidedOp.Finish(ctx); err != nil {
			g.holdOwnStreams()
			return err
		}
	}
	clear(g.calls)
	*g = group{blocking: true, calls: g.calls[:0]}
	blockingGroups.Put(g)
	return nil
}

func (g *group) Join(stream uintptr) error {
	err := g.enqueued(g.ops.Join(stream))
	if err == nil && len(g.oneSided) > 0 {
		err = g.oneSidedOp.Join(stream)
	}
	if err != nil {
		for _, c := range slices.Concat(g.calls, g.oneSided) {
			c.executors.HoldStream(&c.request.Call, cuda.Stream(stream))
		}
	}
	return err
}

func (g *group) Done() bool { return (len(g.oneSided) == 0 || g.oneSidedOp.Done()) && g.ops.Done() }

func (g *group) Wait(ctx context.Context) error {
	if len(g.oneSided) > 0 {
		if err := g.oneSidedOp.Wait(ctx); err != nil {
			return err
		}
	}
	err := g.ops.Wait(ctx)
	if err == nil {
		return nil
	}
	for _, c := range g.calls {
		if c.executors.Err() != nil {
			return c.executors.Owner.Result(err)
		}
	}
	return err
}

// holdOwnStreams holds the stream of each call whose communicator has failed.
func (g *group) holdOwnStreams() {
	for _, c := range slices.Concat(g.calls, g.oneSided) {
		c.executors.HoldStream(&c.request.Call, cuda.Stream(c.request.Stream))
	}
}
