package shared

import (
	"context"
	"slices"

	"golang.org/x/sys/unix"

	"goccl/core/internal/cuda"
	"goccl/core/internal/fault"
)

// owes reports whether this process has anything to enqueue that some stream may need, for captured calls or for eager ones. A
// delivery does not count: a stream needs it only through a join, and that enqueues it.
func (d *device) owes(captured bool) bool {
	return !captured && d.relaying > 0 ||
		slices.ContainsFunc(d.pending, func(o *op) bool { return o.pending && !o.undelivered && (o.capture != nil) == captured })
}

func (d *device) hasEagerSteps() bool {
	return slices.ContainsFunc(d.pending, func(o *op) bool { return o.pending && o.capture == nil })
}

// advance takes every pending call as far as it can go, and reports whether any moved. A graph is not thread-safe, so
// only a user's thread that is capturing one adds to it.
func (d *device) advance(user bool) (moved bool) {
	for _, o := range d.pending {
		stream := d.side
		if o.capture != nil {
			stream = o.stream
			if !o.comm.released.Load() && (!user || o.capture.thread != unix.Gettid()) {
				continue
			}
		}
		if o.pending {
			stepped, err := d.step(o, stream)
			if err != nil {
				o.comm.params.Fail(err)
			}
			moved = moved || stepped
		}
	}
	d.pending = slices.DeleteFunc(d.pending, func(o *op) bool { return !o.pending })
	return moved
}

// advanceInBackground lets asynchronous calls go on while their caller computes. No stream of this process waits for
// it, as a join enqueues nothing until the steps before it are enqueued.
func (d *device) advanceInBackground() {
	s := session{background: true}
	defer s.leave()
	for pause := newPause(context.Background()); s.enter(d) == nil; {
		if d.advance(false) {
			pause.reset()
		}
		d.advancing = d.hasEagerSteps()
		if !d.advancing {
			return
		}
		c := d.idleOn()
		s.leave()
		_ = pause.waitOn(c, func() bool { return c != nil && d.idlesOn(c) })
	}
}

// step enqueues what it can of a pending call, and reports whether that was anything. A launch in one piece goes on the
// given stream.
func (d *device) step(o *op, stream cuda.Stream) (moved bool, err error) {
	c := o.comm
	switch {
	case c.released.Load(): // No sooner, or a peer's kernel could still be using the pool.
		d.settle(o)
		return true, nil
	case c.aborted.Load() || c.board.failed().Load() != 0 && !o.undelivered:
		return false, nil
	case o.capture != nil && !o.capture.open(d, o.stream):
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
func (d *device) settle(o *op) {
	if p := d.poolOf(o); p.holder == o {
		p.holder = nil
	}
	o.pending = false
	if o.handedOver.Swap(false) {
		d.settling.signal()
	}
}
