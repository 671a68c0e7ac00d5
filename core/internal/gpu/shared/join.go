package shared

import (
	"context"

	"golang.org/x/sys/unix"

	"goccl/core/internal/cuda"
	"goccl/core/internal/gpu/device"
	"goccl/core/internal/gpu/poll"
)

// outcome reports whether the call needs its buffers no longer: it has finished, or failed, or was only captured.
func (r ref) outcome() (over bool, err error) {
	c := r.op.comm
	c.Mu.Lock()
	defer c.Mu.Unlock()
	switch o := r.current(); {
	case o == nil || !c.freed && o.graph == nil && o.finished():
		return true, nil
	case c.freed || o.graph != nil || c.AbortFinished():
		return true, c.Err()
	default:
		return false, nil
	}
}

// wait sleeps until the call is over and returns its error, or returns the context's.
func (r ref) wait(ctx context.Context) error {
	for backoff := poll.New(ctx); ; {
		if over, err := r.outcome(); over {
			return err
		}
		if r.op.handedOver.Load() { // The background goroutine polls for it, and one poller is enough.
			backoff.Reset()
			if err := r.op.comm.engine().settling.Await(ctx, &r.op.handedOver); err != nil {
				return err
			}
		} else if err := waitOn(&backoff, r.op.comm, r.unmatched); err != nil {
			return err
		}
	}
}

// joinAlone is join in a session of its own.
func (r ref) joinAlone(stream cuda.Stream) error {
	c := r.op.comm
	if c.Device().Foreign(stream) {
		return r.wait(context.Background())
	}
	if err := c.AddUser(); err != nil { // It is destroyed, so the call is over or is being aborted.
		return r.wait(context.Background())
	}
	defer c.RemoveUser()
	var s device.Session
	defer s.Leave()
	return r.join(context.Background(), &s, stream)
}

// join enqueues the wait for a call as soon as that wait can hold up nothing that this process has yet to enqueue.
func (r ref) join(ctx context.Context, s *device.Session, stream cuda.Stream) error {
	c := r.op.comm
	d := c.engine()
	for backoff := poll.New(ctx); ; {
		if err := s.Enter(d.Device); err != nil {
			return err
		}
		joined, err := d.tryJoin(r, stream)
		if joined || err != nil {
			return err
		}
		moved := d.Advance(true) || d.advanceOthers(s)
		if moved {
			backoff.Reset()
			continue
		}
		s.Leave()
		for { // Until something changes, stay off the lock that the other ranks of this process need.
			if err := waitOn(&backoff, c, func() bool { return r.unmatched() && d.idlesOn(c) }); err != nil {
				return poll.Interrupted(err)
			}
			if d.HasPending() || r.mayJoin() {
				break
			}
		}
	}
}

// mayJoin is false while the call waits only for another rank of this process to launch it.
func (r ref) mayJoin() bool {
	c := r.op.comm
	c.Mu.Lock()
	defer c.Mu.Unlock()
	return r.current() == nil || c.AbortFinished() || r.op.launched() || r.op.graph != nil || !r.op.hasLocalMember()
}

// hasLocalMember reports whether the call has another rank in this process. A message from a rank to itself counts as such.
func (o *op) hasLocalMember() bool {
	others := o.needs() &^ (1 << o.slot.rank())
	return others&o.comm.LocalRanks != 0 || others == 0
}

// tryJoin has a stream follow a call, and reports whether it does so now. It enqueues nothing that the deadlock rule forbids.
func (d *engine) tryJoin(r ref, stream cuda.Stream) (bool, error) {
	o := r.current()
	if o == nil {
		return true, nil
	}
	c, graph := o.comm, o.graph
	if earlier := o.earlierReceive(stream); earlier != nil {
		joined, err := d.tryJoin(earlier.ref(), stream)
		if !joined || err != nil {
			return joined, err
		}
	}
	if graph == nil {
		if over, err := r.outcome(); over || o.precedes(stream) {
			return true, err
		}
	}
	if c.Aborted() {
		return c.AbortFinished(), c.errIfAbortFinished()
	}
	if graph != nil && (o.orphan || !graph.Captures(d.Device, stream) && !graph.Open(d.Device)) {
		if o.pending {
			c.Fail(errUnjoined)
			return true, errUnjoined
		}
		return true, nil // Only replays run it.
	}
	if o.inline != 0 && stream.Same(o.stream) || graph != nil && o.precedes(stream) {
		return true, nil
	}
	joining := graph
	if graph == nil { // An eager call may be joined into a capture, whose graph then needs the control block.
		var err error
		if joining, err = c.GraphOn(stream); err != nil {
			return false, err
		}
	}
	switch launched := o.launched(); {
	case o.inline != 0:
	case o.undelivered && joining != graph: // The delivery must run, and here it would only be captured.
		return false, nil
	case graph == nil && o.done(): // Only its delivery is left, which holds up nothing.
	case graph != nil && (o.pending && !o.undelivered || !launched && d.Owes(true)):
		graph.Thread = unix.Gettid()
		return false, nil
	case graph == nil && (d.Owes(false) || !launched && o.hasLocalMember()):
		return false, nil // Not yet: the wait could hold up work that this process must still enqueue.
	case !launched && o.entry.joinedAt.Load() == 0:
		c.Mu.Lock()
		o.entry.joinedAt.Store(c.LastID() + 1)
		c.Mu.Unlock()
		d.joins = append(d.joins, r)
	}
	if o.undelivered {
		return true, d.deliver(o, stream)
	}
	return true, d.enqueueJoin(o, stream, joining)
}

func (c *Comm) errIfAbortFinished() error {
	if c.AbortFinished() {
		return c.Err()
	}
	return nil
}

// enqueueJoin has a stream wait for the call's last flag. The graph is the one that the stream is being captured into, or nil.
func (d *engine) enqueueJoin(o *op, stream cuda.Stream, graph *device.Graph) error {
	c := o.comm
	if err := c.Begin(graph, stream); err != nil {
		return err
	}
	flag := c.flags(o.slot) + o.lastFlag()
	if o.inline != 0 {
		flag = c.flags(o.slot) + readyAt
	}
	d.AddWait(flag, o.value)
	if err := d.Flush(stream); err != nil {
		return err
	}
	if err := d.Guard(stream, c.Holds.Argument(o.number, graph != nil), flag, o.value); err != nil {
		return err
	}
	if graph == o.graph {
		o.markJoined(stream)
	}
	return graph.End(d.Device, stream)
}
