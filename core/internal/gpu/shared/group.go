package shared

import (
	"context"
	"slices"
	"sync"

	"goccl/core/internal/call"
	"goccl/core/internal/cuda"
	"goccl/core/internal/fault"
	"goccl/core/internal/gpu/kernels"
	"goccl/core/internal/trace"
	"goccl/internal/clock"
)

// Request is one call of a group.
type Request struct {
	Comm *Comm
	Call *call.Call
	Span *trace.Span // or nil
}

// Enqueue starts a group of calls, each after the earlier work on its stream. If it fails with InvalidArgument or
// InvalidUsage, it has started none.
func Enqueue(ctx context.Context, requests []Request) (Ticket, error) {
	g := groups.Get().(*group)
	defer g.end()
	if err := g.start(ctx, requests); err != nil {
		return Ticket{}, g.abandon(err)
	}
	var t Ticket
	for i := range g.items {
		switch it := &g.items[i]; {
		case it.transfer != nil:
			t.relayed = append(t.relayed, it.transfer)
		case it.flight.launched:
			t.flights = append(t.flights, it.flight)
		case t.first.op == nil:
			t.first = it.ref
		default:
			t.rest = append(t.rest, it.ref)
		}
	}
	return t, nil
}

// Run starts a group of calls, and has later work on each call's stream follow that call.
func Run(ctx context.Context, requests []Request) error {
	g := groups.Get().(*group)
	defer g.end()
	g.blocking = true
	if err := g.start(ctx, requests); err != nil {
		return g.abandon(err)
	}
	for i := range g.items {
		if err := g.join(ctx, &g.items[i]); err != nil {
			return g.abandon(err)
		}
	}
	return nil
}

func (g *group) join(ctx context.Context, it *item) error {
	t := it.transfer
	if it.flight.launched {
		return nil
	} else if t == nil {
		return it.ref.join(ctx, &g.session, cuda.Stream(it.Stream))
	} else if t.enqueued {
		return nil
	}
	g.leave()
	err := t.wait(ctx)
	if err != nil && t.busy.Load() {
		return interrupted(err)
	}
	return err
}

// group is the state of one Enqueue or Run.
type group struct {
	session
	items   []item
	blocks  []block // of the items' lists
	stalled []*Comm
	extents []extent

	blocking bool // it is joined at once
}

var groups = sync.Pool{New: func() any { return new(group) }}

// item is a call whose memory has been looked at.
type item struct {
	call.Call
	buffers
	comm    *Comm
	span    *trace.Span
	lists   []block // as on the board
	staged  bool    // another process could not use some block where it is
	number  uint64  // among the communicator's CUDA calls
	capture cuda.Capture
	ref     ref // zero until posted

	blocking, independent bool // as its group is

	transfer *transfer // in its place, if the call is relayed
	flight   flight    // or if it is a collective over peer memory
}

// start posts every call before it launches any, so that all signals precede all waits.
func (g *group) start(ctx context.Context, requests []Request) error {
	for _, r := range requests {
		if err := r.Comm.enter(); err != nil {
			return err
		}
		g.items = append(g.items, item{Call: *r.Call, comm: r.Comm, span: r.Span, number: r.Comm.holds.Number(), blocking: g.blocking})
	}
	if err := chooseWays(ctx, requests); err != nil {
		return err
	}
	for i := range g.items {
		if err := g.prepare(&g.items[i]); err != nil {
			return err
		}
	}
	independent := g.independent()
	for i := range g.items {
		g.items[i].independent = independent
	}
	if err := g.startRelayed(); err != nil {
		return err
	}
	if err := g.inOrder(ctx, (*item).unposted, (*Comm).post); err != nil {
		return err
	}
	for i := range g.items {
		it := &g.items[i]
		d := it.comm.device.Load()
		if err := g.enter(d); err != nil {
			return err
		}
		if o := it.ref.current(); o != nil && o.pending {
			if _, err := d.step(o, o.stream); err != nil {
				return err
			}
		}
	}
	if err := g.inOrder(ctx, (*item).unlaunched, (*Comm).fly); err != nil {
		return err
	}
	if g.device != nil {
		g.device.advance(true)
	}
	return nil
}

func (g *group) prepare(it *item) error {
	c, d := it.comm, it.comm.device.Load()
	err := g.enter(d)
	if err != nil {
		return err
	}
	if err = c.attachHolds(d); err != nil {
		return err
	}
	if it.capture, err = d.Capturing(cuda.Stream(it.Stream)); err != nil {
		return err
	}
	if it.capture.ID != 0 && c.relay != nil {
		return fault.New(fault.InvalidUsage, "a call that goes through host memory cannot be captured in a CUDA graph")
	}
	if it.In.List != nil || it.Out.List != nil {
		used := len(g.blocks)
		g.blocks = slices.Grow(g.blocks, 2*c.params.Size)[:used+2*c.params.Size]
		it.lists = g.blocks[used:]
		clear(it.lists)
	}
	if err = c.describeCall(d, it); err != nil {
		return err
	}
	if it.capture.ID == 0 && c.imports.sweep(c) > 0 {
		d.ifCalm(func() { c.imports.closeStale(d) })
	}
	return nil
}

// inOrder tries the calls that are left until none is, and keeps each communicator's order. One that must wait, as when it is
// too far ahead of its peers, lets the others go on: they may be those peers.
func (g *group) inOrder(ctx context.Context, left func(*item) bool, try func(*Comm, *session, *item) error) error {
	for pause := newPause(ctx); ; {
		g.stalled = g.stalled[:0]
		for i := range g.items {
			it := &g.items[i]
			if !left(it) || slices.Contains(g.stalled, it.comm) {
				continue
			}
			d := it.comm.device.Load()
			if err := g.enter(d); err != nil {
				return err
			}
			if err := try(it.comm, &g.session, it); err != nil {
				return err
			}
			if !left(it) {
				pause.reset()
			} else if g.stalled = append(g.stalled, it.comm); d.advance(true) {
				pause.reset()
			}
		}
		if len(g.stalled) == 0 {
			return nil
		}
		g.leave()
		if err := pause.wait(); err != nil {
			return interrupted(err)
		}
	}
}

func (it *item) unposted() bool   { return it.ref.op == nil && it.transfer == nil && !it.onPeers() }
func (it *item) unlaunched() bool { return it.onPeers() && !it.flight.launched }

// abandon fails the group's communicators if some call was posted, and waits until no peer can touch its buffers.
func (g *group) abandon(err error) error {
	g.leave()
	if !slices.ContainsFunc(g.items, func(it item) bool { return it.ref.op != nil || it.transfer != nil || it.flight.seq != 0 }) {
		return err
	}
	for i := range g.items {
		g.items[i].comm.params.Fail(err)
	}
	ctx, cancel := clock.WithTimeout(context.Background(), 2*kernels.Longest)
	defer cancel()
	for i := range g.items {
		if r := g.items[i].ref; r.op != nil {
			_ = r.wait(ctx)
		} else if t := g.items[i].transfer; t != nil {
			_ = t.wait(ctx)
		} else if f := g.items[i].flight; f.launched {
			_ = f.wait(ctx)
		}
	}
	return err
}

func (g *group) end() {
	g.leave()
	for i := range g.items {
		g.items[i].comm.leave()
	}
	clear(g.items)
	clear(g.stalled)
	g.items, g.blocks, g.blocking = g.items[:0], g.blocks[:0], false
	groups.Put(g)
}

// interrupted classifies the end of a context.
func interrupted(err error) error {
	code := fault.Aborted
	if err == context.DeadlineExceeded { //nolint:errorlint // a context returns this very value
		code = fault.Timeout
	}
	return fault.Wrap(code, err, "a call on CUDA memory stopped waiting for its peers")
}
