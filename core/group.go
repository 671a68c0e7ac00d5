package core

import (
	"context"

	"goccl/core/internal/gpu/shared"
	"goccl/core/internal/host"
)

// Group is calls that advance together, so that a rank can both send and receive, or one goroutine can stand for
// several ranks. Do and Start empty it for another use. The zero value is an empty group.
type Group struct {
	hostComms, gpuComms []*Comm // of each call
	hostTasks           []*host.Task
	gpuRequests         []shared.Request
	sided               []sidedCall
	tasks               []*host.Task // hold the calls; those beyond the length are kept for reuse
	traced              bool
}

// Add checks a call and adds it. The group keeps a copy, and is unchanged on an error.
func (g *Group) Add(c *Comm, call *Call) error {
	n := len(g.tasks)
	if n == cap(g.tasks) {
		g.tasks = append(g.tasks, nil)
	}
	g.tasks = g.tasks[:n+1]
	if g.tasks[n] == nil {
		g.tasks[n] = new(host.Task)
	}
	task := g.tasks[n]
	if err := c.prepare(call, task); err != nil {
		g.tasks = g.tasks[:n]
		return err
	}
	g.traced = g.traced || c.tracer != nil
	if task.CUDA && task.Kind >= Put {
		g.sided = append(g.sided, sidedCall{comm: c, call: &task.Call})
	} else if task.CUDA {
		g.gpuComms = append(g.gpuComms, c)
		g.gpuRequests = append(g.gpuRequests, shared.Request{Comm: c.gpu.Load(), Call: &task.Call})
	} else {
		g.hostComms, g.hostTasks = append(g.hostComms, c), append(g.hostTasks, task)
	}
	return nil
}

// Reset drops the group's calls without running them.
func (g *Group) Reset() {
	*g = Group{g.hostComms[:0], g.gpuComms[:0], g.hostTasks[:0], g.gpuRequests[:0], g.sided[:0], g.tasks[:0], false}
}

// Do runs the calls as [Comm.Do] runs one, and returns the first error. If a communicator's calls name several streams,
// they run as one operation on all of them.
func (g *Group) Do(ctx context.Context) error {
	defer g.Reset()
	err := g.enqueue(func() error { return runOnGPU(ctx, g.gpuComms, g.gpuRequests) })
	for i := 0; i < len(g.sided) && err == nil; i++ {
		err = g.sided[i].join(ctx, g.sided[i].call.Stream)
	}
	if err != nil {
		g.holdStreams(nil)
	} else if len(g.hostTasks) > 0 {
		return runOnHost(ctx, g.hostComms, g.hostTasks)
	}
	for _, task := range g.hostTasks { // they will not run
		task.Course.End(err)
		task.Course = nil
	}
	return err
}

// Start begins the calls as [Comm.Start] begins one.
func (g *Group) Start() (*Work, error) {
	w := &Work{calls: *g}
	*g = Group{}
	if err := w.calls.enqueue(func() (err error) {
		watchAll(w.calls.gpuComms)
		w.ticket, err = shared.Enqueue(context.Background(), w.calls.gpuRequests)
		return enqueued(w.calls.gpuComms, err)
	}); err != nil {
		w.calls.holdStreams(nil)
		return nil, err
	}
	host.Start(w.calls.hostTasks)
	return w, nil
}

// enqueue begins the calls' events, and calls onGPU if any is on CUDA memory.
func (g *Group) enqueue(onGPU func() error) (err error) {
	if g.traced {
		enqueued := g.beginSpans()
		defer func() { enqueued(err) }()
	}
	if len(g.sided) > 0 {
		return g.startOnGPU(onGPU)
	} else if len(g.gpuRequests) == 0 {
		return nil
	}
	return onGPU()
}

func runOnHost(ctx context.Context, comms []*Comm, tasks []*host.Task) error {
	if err := host.Run(ctx, tasks); err != nil {
		for i, c := range comms {
			if !tasks[i].Done() {
				c.interrupt(err)
			}
		}
	}
	return hostResult(comms, tasks)
}

func hostResult(comms []*Comm, tasks []*host.Task) error {
	for i, task := range tasks {
		if err := task.Err(); err != nil {
			return comms[i].result(err)
		}
	}
	return nil
}
