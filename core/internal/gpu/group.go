package gpu

import (
	"context"
	"sync"

	"github.com/pkg/errors"

	"goccl/core/internal/call"
	"goccl/core/internal/cuda"
	"goccl/core/internal/exec"
	"goccl/core/internal/fault"
	"goccl/core/internal/gpu/rma"
	"goccl/core/internal/gpu/shared"
)

// group is an exec.Op.
type group struct {
	comms    []*Comm // of each request
	requests []shared.Request
	oneSided []oneSidedCall
	blocking bool
	ticket   shared.Ticket
}

type oneSidedCall struct {
	comm    *Comm
	request *exec.Request
	op      *rma.Op
}

var blockingGroups = sync.Pool{New: func() any { return &group{blocking: true} }}

// Post never fails: Launch checks the calls' memory.
func (c *Comm) Post(r *exec.Request, op exec.Op) (exec.Op, error) {
	g, _ := op.(*group)
	if g == nil && r.Blocking {
		g = blockingGroups.Get().(*group)
	} else if g == nil {
		g = new(group)
	}
	oneSided := call.OneSided(r.Kind)
	if c.rmaWasLast.Load() != oneSided {
		c.rmaWasLast.Store(oneSided)
	}
	if oneSided {
		g.oneSided = append(g.oneSided, oneSidedCall{comm: c, request: r})
		return g, nil
	}
	g.comms = append(g.comms, c)
	g.requests = append(g.requests, shared.Request{Comm: c.shared(), Call: &r.Call, Span: r.Span})
	return g, nil
}

func (g *group) Launch(ctx context.Context) error {
	err := g.launch(ctx)
	if err != nil {
		g.holdStreams(nil)
	}
	return err
}

// launch starts the one-sided calls first, since puts must precede whatever waits.
func (g *group) launch(ctx context.Context) error {
	for _, s := range g.oneSided {
		if err := s.comm.RMA().Admit(&s.request.Call); err != nil {
			return enqueued(err, s.comm)
		}
	}
	for i := range g.oneSided {
		s := &g.oneSided[i]
		var err error
		s.op, err = s.comm.RMA().Start(&s.request.Call)
		if err := enqueued(err, s.comm); err != nil {
			return err
		}
		s.comm.shared().Witness(s.request.Span, s.op.Outcome)
	}
	if len(g.requests) == 0 {
		return nil
	}
	watchAll(g.comms) // enqueueing may have to wait
	var err error
	if g.blocking {
		err = shared.RunFused(ctx, g.requests)
	} else {
		g.ticket, err = shared.Enqueue(ctx, g.requests)
	}
	err = enqueued(err, g.comms...)
	if err == nil {
		return nil
	}
	for _, s := range g.oneSided { // they cannot be taken back
		s.comm.params.Members.Fail(fault.New(fault.CUDA,
			"a group's one-sided calls had begun when another of its calls failed: %s", fault.From(err).Message))
	}
	return err
}

func (g *group) Finish(ctx context.Context) error {
	for _, s := range g.oneSided {
		if err := s.join(ctx, s.request.Stream); err != nil {
			g.holdStreams(nil)
			return err
		}
	}
	clear(g.comms)
	clear(g.requests)
	g.comms, g.requests, g.oneSided = g.comms[:0], g.requests[:0], nil
	blockingGroups.Put(g)
	return nil
}

func (g *group) Join(stream uintptr) error {
	var err error
	if len(g.requests) > 0 {
		err = enqueued(g.ticket.Join(stream), g.comms...)
	}
	for i := 0; i < len(g.oneSided) && err == nil; i++ {
		err = g.oneSided[i].join(context.Background(), stream)
	}
	if err != nil {
		g.holdStreams(&stream)
	}
	return err
}

func (s oneSidedCall) join(ctx context.Context, stream uintptr) error {
	return enqueued(s.op.Join(ctx, cuda.Stream(stream)), s.comm)
}

func (g *group) Done() bool {
	for _, s := range g.oneSided {
		if !s.op.Done() {
			return false
		}
	}
	return g.ticket.Done()
}

func (g *group) Wait(ctx context.Context) error {
	for _, s := range g.oneSided {
		if err := s.op.Wait(ctx); err != nil {
			return s.comm.params.Members.Result(err)
		}
	}
	err := g.ticket.Wait(ctx)
	if err == nil {
		return nil
	}
	for _, c := range g.comms {
		if members := c.params.Members; members.Failure() != nil {
			return members.Result(err)
		}
	}
	return err
}

// holdStreams is HoldStream for each call. If joined is not nil, it replaces their own streams.
func (g *group) holdStreams(joined *uintptr) {
	hold := func(c *Comm, failed *call.Call) {
		if joined != nil {
			c.HoldStream(failed, *joined)
		} else {
			c.HoldStream(failed, failed.Stream)
		}
	}
	for i, request := range g.requests {
		hold(g.comms[i], request.Call)
	}
	for _, s := range g.oneSided {
		hold(s.comm, &s.request.Call)
	}
}

func watchAll(comms []*Comm) {
	for _, c := range comms {
		c.params.Watch()
	}
}

// enqueued deals with the result of enqueueing. After most errors part of the group may be on its streams, so they fail the
// communicators.
func enqueued(err error, comms ...*Comm) error {
	switch {
	case err == nil:
		watchAll(comms)
		return nil
	case errors.Is(err, fault.InvalidArgument) || errors.Is(err, fault.InvalidUsage):
		return err
	}
	for _, c := range comms {
		if errors.Is(err, context.Canceled) || errors.Is(err, context.DeadlineExceeded) {
			c.params.Members.Interrupt(err)
		} else {
			c.params.Members.Fail(err)
		}
	}
	return comms[0].params.Members.Result(err)
}
