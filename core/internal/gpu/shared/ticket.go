package shared

import (
	"cmp"
	"context"
	"slices"

	"golang.org/x/sys/unix"

	"goccl/core/internal/cuda"
)

// Ticket stands for an enqueued group. It may be copied, and dropped at any time. The zero value is done.
type Ticket struct {
	first ref
	rest  []ref

	relayed []*transfer
	flights []flight
}

func (t *Ticket) refs(yield func(ref) bool) {
	if t.first.op == nil || !yield(t.first) {
		return
	}
	for _, r := range t.rest {
		if !yield(r) {
			return
		}
	}
}

// Join has later work on a stream follow the group. It waits on the host while this process has steps to enqueue, as
// for a staged or relayed call, or one of its own ranks has yet to make the call.
func (t Ticket) Join(stream uintptr) error {
	for r := range t.refs {
		if err := r.joinAlone(cuda.Stream(stream)); err != nil {
			return err
		}
	}
	for _, f := range t.flights {
		if err := f.join(cuda.Stream(stream)); err != nil {
			return err
		}
	}
	return t.awaitRelayed(context.Background())
}

func (t Ticket) awaitRelayed(ctx context.Context) (err error) {
	for _, relayed := range t.relayed {
		err = cmp.Or(err, relayed.wait(ctx))
	}
	return err
}

// Done reports whether the group needs its buffers no longer: it has finished, or failed, or was only captured.
func (t Ticket) Done() bool {
	for r := range t.refs {
		if over, _ := r.outcome(); !over {
			return false
		}
	}
	for _, f := range t.flights {
		if over, _ := f.outcome(); !over {
			return false
		}
	}
	return !slices.ContainsFunc(t.relayed, func(t *transfer) bool { return t.busy.Load() })
}

// Wait sleeps until the group is Done and returns its error, or returns the context's.
func (t Ticket) Wait(ctx context.Context) (err error) {
	for r := range t.refs {
		if failure := r.wait(ctx); err == nil {
			err = failure
		}
	}
	for _, f := range t.flights {
		err = cmp.Or(err, f.wait(ctx))
	}
	return cmp.Or(err, t.awaitRelayed(ctx))
}

func (r ref) outcome() (over bool, err error) {
	c := r.op.comm
	c.mu.Lock()
	defer c.mu.Unlock()
	switch o := r.current(); {
	case o == nil || !c.freed && o.capture == nil && o.finished():
		return true, nil
	case c.freed || o.capture != nil || c.released.Load():
		return true, c.params.Err()
	default:
		return false, nil
	}
}

func (r ref) wait(ctx context.Context) error {
	for pause := newPause(ctx); ; {
		if over, err := r.outcome(); over {
			return err
		}
		if r.op.handedOver.Load() { // One poller is enough.
			pause.reset()
			if err := r.op.comm.device.Load().settling.await(ctx, &r.op.handedOver); err != nil {
				return err
			}
		} else if err := pause.waitOn(r.op.comm, r.unmatched); err != nil {
			return err
		}
	}
}

func (r ref) joinAlone(stream cuda.Stream) error {
	c := r.op.comm
	if c.device.Load().foreign(stream) || c.enter() != nil { // Close follows the end of every call, or Abort.
		return r.wait(context.Background())
	}
	defer c.leave()
	var s session
	defer s.leave()
	return r.join(context.Background(), &s, stream)
}

// join enqueues the wait for a call as soon as that wait can hold up nothing that this process has yet to enqueue.
func (r ref) join(ctx context.Context, s *session, stream cuda.Stream) error {
	c := r.op.comm
	d := c.device.Load()
	for pause := newPause(ctx); ; {
		if err := s.enter(d); err != nil {
			return err
		}
		if joined, err := d.tryJoin(r, stream); joined || err != nil {
			return err
		}
		if d.advance(true) || s.advanceOthers(d) {
			pause.reset()
			continue
		}
		s.leave()
		for { // Until there is news, stay off the lock that the other ranks of this process need.
			if err := pause.waitOn(c, func() bool { return r.unmatched() && d.idlesOn(c) }); err != nil {
				return interrupted(err)
			}
			if d.hasPending.Load() || r.hasNews() {
				break
			}
		}
	}
}

func (r ref) hasNews() bool {
	c := r.op.comm
	c.mu.Lock()
	defer c.mu.Unlock()
	return r.current() == nil || c.released.Load() || r.op.launched() || r.op.capture != nil || !r.op.hasSiblings()
}

// hasSiblings reports whether the call has another rank in this process. A message to self has its other half.
func (o *op) hasSiblings() bool {
	others := o.needs() &^ (1 << o.name.rank())
	return others&o.comm.local != 0 || others == 0
}

func (d *device) tryJoin(r ref, stream cuda.Stream) (bool, error) {
	o := r.current()
	if o == nil {
		return true, nil
	}
	c, graph := o.comm, o.capture
	if earlier := o.earlierReceive(stream); earlier != nil {
		if joined, err := d.tryJoin(earlier.ref(), stream); !joined || err != nil {
			return joined, err
		}
	}
	if graph == nil {
		if over, err := r.outcome(); over || o.precedes(stream) {
			return true, err
		}
	}
	if c.aborted.Load() {
		return c.released.Load(), c.errIfReleased()
	}
	if graph != nil && (o.orphan || !graph.open(d, stream) && !graph.open(d, graph.last)) {
		if o.pending {
			c.params.Fail(errUnjoined)
			return true, errUnjoined
		}
		return true, nil // Only replays run it.
	}
	if o.mailbox != 0 && stream.Same(o.stream) || graph != nil && o.precedes(stream) {
		return true, nil
	}
	joining := graph
	if graph == nil { // An eager call may be joined into a capture, whose graph then needs the board.
		info, err := d.Capturing(stream)
		if err != nil {
			return false, err
		}
		if joining, err = c.captureOf(d, info); err != nil {
			return false, err
		}
	}
	switch launched := o.launched(); {
	case o.mailbox != 0:
	case o.undelivered && joining != graph: // The delivery must run, and here it would only be captured.
		return false, nil
	case graph == nil && o.done(): // Only its delivery is left, which holds up nothing.
	case graph != nil && (o.pending && !o.undelivered || !launched && d.owes(true)):
		graph.thread = unix.Gettid()
		return false, nil
	case graph == nil && (d.owes(false) || !launched && o.hasSiblings()):
		return false, nil
	case !launched && o.entry.joinedAt.Load() == 0:
		c.mu.Lock()
		o.entry.joinedAt.Store(c.ids + 1)
		c.mu.Unlock()
		d.joins = append(d.joins, r)
	}
	if o.undelivered {
		return true, d.deliver(o, stream)
	}
	return true, d.enqueueJoin(o, stream, joining)
}

func (c *Comm) errIfReleased() error {
	if c.released.Load() {
		return c.params.Err()
	}
	return nil
}

// enqueueJoin takes the graph that the stream is being captured into, or nil.
func (d *device) enqueueJoin(o *op, stream cuda.Stream, graph *capture) error {
	c := o.comm
	if err := c.begin(d, graph, stream); err != nil {
		return err
	}
	flag := c.flags(o.name) + o.lastFlag()
	if o.mailbox != 0 {
		flag = c.flags(o.name) + readyAt
	}
	d.wait(flag, o.value)
	if err := d.flush(stream); err != nil {
		return err
	}
	if err := d.guard(stream, c.holds.Argument(o.number, graph != nil), flag, o.value); err != nil {
		return err
	}
	if graph == o.capture {
		o.settleOn(stream)
	}
	return graph.end(d, stream)
}
