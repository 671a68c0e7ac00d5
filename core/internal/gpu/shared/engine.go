package shared

import (
	"context"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"goccl/core/internal/cuda"
	"goccl/core/internal/fault"
	"goccl/core/internal/gpu/device"
	"goccl/core/internal/gpu/kernels"
	"goccl/core/internal/gpu/poll"
)

// Limits are a process's settings for this package.
type Limits struct {
	// These are the bytes of GPU memory through which a process moves what others cannot map. Replays come at times that no host
	// knows, so graphs have memory of their own.
	Bounce, GraphBounce, Pool, GraphPool int

	// LongestSleep bounds a sleep on the doorbell, for contexts that tell of their end only through Err.
	LongestSleep time.Duration
}

// DefaultLimits suit a real GPU.
func DefaultLimits() Limits {
	return Limits{Bounce: 32 << 20, GraphBounce: 8 << 20, Pool: 36 << 20, GraphPool: 12 << 20, LongestSleep: 500 * time.Millisecond}
}

// engine is what this package's communicators on one GPU share. It advances their pending calls.
type engine struct {
	*device.Device
	limits   Limits
	settling poll.Event // a call that was handed over is no longer pending

	// The device's lock guards the rest.
	pending   []*op // in the order of their calls
	joins     []ref // calls that a stream began to wait for before their launch
	sleepsOn  *Comm // whose doorbell the pending calls' pollers may be asleep on
	advancing bool  // a goroutine is advancing the pending calls
	pool      pool
	graphPool pool
	bounces   []bounceBuffer // the ordinary one, and then any large ones

	// Scratch space, so that a call allocates nothing.
	plan   plan
	addrs  []cuda.Ptr
	gate   kernels.Gate
	signal kernels.Signal
	stamps kernels.Stamps
}

// NewEngine serves as a device.Process's.
func (l Limits) NewEngine(d *device.Device) device.Engine {
	return &engine{Device: d, limits: l, bounces: []bounceBuffer{{bytes: l.Bounce + l.GraphBounce}}}
}

func (d *engine) Pending() bool { return len(d.pending) > 0 }

// OwesSteps does not count a delivery: a stream needs one only through a join, and that enqueues it.
func (d *engine) OwesSteps(captured bool) bool {
	return slices.ContainsFunc(d.pending, func(o *op) bool { return o.pending && !o.undelivered && (o.graph != nil) == captured })
}

func (d *engine) WaitingJoins(c *device.Comm, captured bool) (here, elsewhere bool) {
	over := func(r ref) bool { return r.current() == nil || r.op.comm.AbortFinished() || r.op.launched() }
	first := 0
	for first < len(d.joins) && over(d.joins[first]) {
		first++
	}
	d.joins = d.joins[:copy(d.joins, d.joins[first:])]
	for _, r := range d.joins {
		found := &elsewhere
		if r.op.comm.Comm == c {
			found = &here
		}
		*found = *found || !over(r) && (r.op.graph != nil) == captured
	}
	return here, elsewhere
}

// EndSession hands the eager calls that are still pending over to a goroutine.
func (d *engine) EndSession() {
	for _, o := range d.pending {
		o.handedOver.Store(o.pending && o.graph == nil)
	}
	if c := d.sleepsOn; c != nil && (d.idleOn() != c || d.BackgroundCalls > 0) {
		d.sleepsOn = nil
		c.wake()
	}
	if !d.advancing && d.hasEagerSteps() {
		d.advancing = true
		fault.Go(d.FailAll, d.advanceInBackground)
	}
}

func (d *engine) Allocated() (bytes int) {
	for _, b := range d.bounces {
		if b.addr != 0 {
			bytes += b.bytes
		}
	}
	for _, p := range []*pool{&d.pool, &d.graphPool} {
		if p.addr != 0 {
			bytes += p.bytes
		}
	}
	return bytes
}

func (d *engine) hasEagerSteps() bool {
	return slices.ContainsFunc(d.pending, func(o *op) bool { return o.pending && o.graph == nil })
}

// Advance adds to a graph only on the user's thread that is capturing it, since a graph is not thread-safe.
func (d *engine) Advance(user bool) (moved bool) {
	for _, o := range d.pending {
		stream := d.Side
		if o.graph != nil {
			stream = o.stream
			if !o.comm.AbortFinished() && (!user || o.graph.Thread != unix.Gettid()) {
				continue
			}
		}
		if o.pending {
			stepped, err := d.step(o, stream)
			if err != nil {
				o.comm.Fail(err)
			}
			moved = moved || stepped
		}
	}
	d.pending = slices.DeleteFunc(d.pending, func(o *op) bool { return !o.pending })
	return moved
}

// advanceOthers takes the steps that only this thread may: those of calls that it has captured on the process's other GPUs.
func (d *engine) advanceOthers(s *device.Session) (moved bool) {
	for _, other := range d.Others() {
		if !other.HasPending() {
			continue
		}
		if err := s.Enter(other); err == nil {
			moved = other.Engine.Advance(true) || moved
		}
	}
	return moved
}

// advanceInBackground lets asynchronous calls go on while their caller computes. No stream of this process waits for
// it, as a join enqueues nothing until the steps before it are enqueued.
func (d *engine) advanceInBackground() {
	s := device.Session{Background: true}
	defer s.Leave()
	for backoff := poll.New(context.Background()); ; {
		if err := s.Enter(d.Device); err != nil {
			return
		}
		moved := d.Advance(false)
		if moved {
			backoff.Reset()
		}
		d.advancing = d.hasEagerSteps()
		if !d.advancing {
			return
		}
		c := d.idleOn()
		s.Leave()
		_ = waitOn(&backoff, c, func() bool { return c != nil && d.idlesOn(c) })
	}
}

// step enqueues what it can of a pending call, and reports whether that was anything. A launch in one piece goes on the
// given stream.
func (d *engine) step(o *op, stream cuda.Stream) (moved bool, err error) {
	c := o.comm
	switch {
	case c.AbortFinished(): // Until then, a peer's kernel could still be using the pool.
		d.settle(o)
		return true, nil
	case c.Aborted() || c.control.failed().Load() != 0 && !o.undelivered:
		return false, nil
	case o.graph != nil && !o.graph.Captures(d.Device, o.stream):
		return false, errUnjoined
	case o.undelivered:
		return d.deliverUnjoined(o)
	case !o.leads():
		return d.stage(o)
	case o.steps > 0:
		return d.serve(o)
	default:
		return d.launch(o, stream)
	}
}

var errUnjoined = fault.New(fault.CUDA, "a graph capture ended before a call in it was waited for")

// settle ends a call's time as pending.
func (d *engine) settle(o *op) {
	if p := d.poolOf(o); p.holder == o {
		p.holder = nil
	}
	o.pending = false
	handedOver := o.handedOver.Swap(false)
	if handedOver {
		d.settling.Signal()
	}
}
