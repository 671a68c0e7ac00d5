package core

import (
	"context"

	"goccl/core/internal/exec"
)

// Group is calls that advance together, so that a rank can both send and receive, or one goroutine can stand for several ranks. Do and
// Start empty it for another use. The zero value is an empty group.
type Group struct {
	calls  []*groupCall // those beyond the length are kept for reuse
	traced bool         // some call's communicator has a tracer
}

type groupCall struct {
	exec.Request
	comm      *Comm
	spanEnded bool
}

// Add checks a call and adds it. The group keeps a copy, and is unchanged on an error.
func (g *Group) Add(c *Comm, call *Call) error {
	n := len(g.calls)
	if n == cap(g.calls) {
		g.calls = append(g.calls, nil)[:n]
	}
	extended := g.calls[:n+1]
	if extended[n] == nil {
		extended[n] = new(groupCall)
	}
	added := extended[n]
	if err := c.prepare(call, &added.Call); err != nil {
		return err
	}
	added.comm, added.Span, added.spanEnded = c, nil, false
	g.calls, g.traced = extended, g.traced || c.tracer != nil
	return nil
}

// Reset drops the group's calls without running them.
func (g *Group) Reset() { *g = Group{calls: g.calls[:0]} }

// Do runs the calls as [Comm.Do] runs one, and returns the first error. If a communicator's calls name several streams, they run as one
// operation on all of them.
func (g *Group) Do(ctx context.Context) error {
	defer g.Reset()
	started, err := g.launch(ctx, true)
	if err != nil || started.onHost == nil {
		return err
	}
	return started.onHost.Finish(ctx)
}

// Start begins the calls as [Comm.Start] begins one.
func (g *Group) Start() (*Work, error) {
	started, err := g.launch(context.Background(), false)
	calls := g.calls
	*g = Group{} // the executors now use the calls, so they cannot be kept for reuse
	if err != nil {
		return nil, err
	}
	return &Work{calls: calls, ops: started}, nil
}

// ops stands for a group's calls on each kind of memory. One is nil if there are none.
type ops struct{ onHost, onGPU exec.Op }

// launch posts every call to its executor, and then starts them. Those on CUDA memory go first, and if the group blocks they are also
// finished here: that only enqueues work, while a call on host memory would keep the thread.
func (g *Group) launch(ctx context.Context, blocking bool) (started ops, err error) {
	if g.traced {
		g.beginSpans()
		defer func() { g.endSpans(err, false) }()
	}
	for _, c := range g.calls {
		op := &started.onHost
		if c.CUDA {
			op = &started.onGPU
		}
		c.Blocking = blocking
		if *op, err = c.comm.executor(c.CUDA).Post(&c.Request, *op); err != nil {
			return ops{}, err
		}
	}
	if started.onGPU != nil {
		err = started.onGPU.Launch(ctx)
		g.endSpans(err, true)
		if err == nil && blocking {
			err = started.onGPU.Finish(ctx)
		}
	}
	if err == nil && started.onHost != nil {
		err = started.onHost.Launch(ctx)
	}
	return started, err
}
