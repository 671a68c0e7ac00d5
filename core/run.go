package core

import (
	"context"

	"github.com/pkg/errors"

	"goccl/core/internal/fault"
	"goccl/core/internal/gpu"
	"goccl/core/internal/host"
)

// Do runs a call. On return, one on host memory is complete, and one on CUDA memory is enqueued on its stream. If ctx
// ends first the communicator is aborted, since the call cannot be taken back from the other ranks.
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
			err = runOnGPU(ctx, []*Comm{c}, []gpu.Request{{Comm: c.gpu.Load(), Call: &task.Call}})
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
	if err := c.admits(); err != nil {
		return err
	}
	if task.Bind(c.host); task.CUDA && c.sidedLast.Load() != (task.Kind >= Put) {
		c.sidedLast.Store(task.Kind >= Put)
	}
	if c.departures.any.Load() {
		return c.checkRecipients(&task.Signature)
	}
	return nil
}

// Group is calls that advance together, so that a rank can both send and receive, or one goroutine can stand for
// several ranks. Do and Start empty it for another use. The zero value is an empty group.
type Group struct {
	hostComms, gpuComms []*Comm // of each call
	hostTasks           []*host.Task
	gpuRequests         []gpu.Request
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
	if g.tasks = g.tasks[:n+1]; g.tasks[n] == nil {
		g.tasks[n] = new(host.Task)
	}
	task := g.tasks[n]
	if err := c.prepare(call, task); err != nil {
		g.tasks = g.tasks[:n]
		return err
	}
	if g.traced = g.traced || c.tracer != nil; task.CUDA && task.Kind >= Put {
		g.sided = append(g.sided, sidedCall{comm: c, call: &task.Call})
	} else if task.CUDA {
		g.gpuComms = append(g.gpuComms, c)
		g.gpuRequests = append(g.gpuRequests, gpu.Request{Comm: c.gpu.Load(), Call: &task.Call})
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
	if err != nil || len(g.hostTasks) == 0 {
		return err
	}
	return runOnHost(ctx, g.hostComms, g.hostTasks)
}

// Start begins the calls as [Comm.Start] begins one.
func (g *Group) Start() (*Work, error) {
	w := &Work{calls: *g}
	*g = Group{}
	if err := w.calls.enqueue(func() (err error) {
		watchAll(w.calls.gpuComms)
		w.ticket, err = gpu.Enqueue(context.Background(), w.calls.gpuRequests)
		return enqueued(w.calls.gpuComms, err)
	}); err != nil {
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

// interrupt aborts the communicator because a call's context ended.
func (c *Comm) interrupt(cause error) {
	code := fault.Aborted
	if errors.Is(cause, context.DeadlineExceeded) {
		code = fault.Timeout
	}
	c.abort(fault.Wrap(code, cause, "rank %d stopped waiting for a call, which aborted the communicator", c.rank))
}

func runOnGPU(ctx context.Context, comms []*Comm, requests []gpu.Request) error {
	watchAll(comms) // enqueueing may have to wait
	return enqueued(comms, gpu.RunFused(ctx, requests))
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
