package host

// This file makes a Comm an exec.Executor. It turns each request into a Task for the engine.

import (
	"context"

	"goccl/core/internal/call"
	"goccl/core/internal/exec"
	"goccl/core/internal/trace"
)

var (
	_ exec.Executor  = (*Comm)(nil)
	_ exec.Inspector = (*Comm)(nil)
	_ exec.Receiver  = (*group)(nil)
)

// group is the exec.Op of calls on host memory.
type group struct {
	tasks    []*Task // those beyond the length are kept for reuse
	spans    []span
	blocking bool

	// Most groups have one call, and then need no allocation but this struct.
	first     Task
	firstList [1]*Task
}

// span is the event of a task that is traced.
type span struct {
	*trace.Span
	task *Task
}

// Post never fails.
func (c *Comm) Post(r *exec.Request, op exec.Op) (exec.Op, error) {
	g, _ := op.(*group)
	if g == nil {
		g = c.newGroup(r.Blocking)
	}
	t := g.addTask()
	t.Call = r.Call
	t.Bind(c)
	if r.Span != nil {
		g.spans = append(g.spans, span{r.Span, t})
	}
	return g, nil
}

func (c *Comm) newGroup(blocking bool) *group {
	if blocking {
		if g := c.spareGroup.Swap(nil); g != nil {
			return g
		}
	}
	g := &group{blocking: blocking}
	g.firstList[0] = &g.first
	g.tasks = g.firstList[:0]
	return g
}

func (g *group) addTask() *Task {
	n := len(g.tasks)
	if n < cap(g.tasks) {
		g.tasks = g.tasks[:n+1]
	} else {
		g.tasks = append(g.tasks, nil)
	}
	if g.tasks[n] == nil {
		g.tasks[n] = new(Task)
	}
	return g.tasks[n]
}

// Launch leaves a blocking group to Finish, which runs it on the caller's thread with no hand-over to the background.
func (g *group) Launch(context.Context) error {
	for _, s := range g.spans {
		s.task.Progress = s.Progress()
	}
	g.spans = nil
	if !g.blocking {
		Start(g.tasks)
	}
	return nil
}

// Finish runs a blocking group, and then keeps it for the communicator's next one.
func (g *group) Finish(ctx context.Context) error {
	if err := Run(ctx, g.tasks); err != nil {
		for _, t := range g.tasks {
			if !t.Done() {
				t.comm.Owner.Interrupt(err)
			}
		}
	}
	if err := g.result(); err != nil {
		return err
	}
	g.recycle()
	return nil
}

// maxSpareTasks bounds the memory that one large group can leave with a communicator.
const maxSpareTasks = 1024

// recycle keeps a finished group for the next blocking one. It must not keep other communicators or the user's buffers alive.
func (g *group) recycle() {
	if len(g.tasks) > maxSpareTasks {
		return
	}
	owner := g.first.comm
	for _, t := range g.tasks {
		t.Call, t.comm = call.Call{}, nil
	}
	g.tasks = g.tasks[:0]
	owner.spareGroup.Store(g)
}

func (g *group) Join(uintptr) error { return nil }

func (g *group) Done() bool {
	for _, t := range g.tasks {
		if !t.Done() {
			return false
		}
	}
	return true
}

func (g *group) Wait(ctx context.Context) error {
	if err := Wait(ctx, g.tasks); err != nil {
		return err
	}
	return g.result()
}

// result returns the first error of tasks that are done.
func (g *group) result() error {
	for _, t := range g.tasks {
		if t.err != nil {
			return t.comm.Owner.Result(t.err)
		}
	}
	return nil
}

func (g *group) Source() int {
	for _, t := range g.tasks {
		if t.Kind != call.Recv {
			continue
		}
		if t.Done() {
			return t.source
		}
		break
	}
	return call.AnyRank
}

// Busy is false: a call on host memory waits only after it has been posted.
func (c *Comm) Busy() bool { return false }

// UsesLinks is true of every call on host memory.
func (c *Comm) UsesLinks() bool { return true }
