package sched

import (
	"context"

	"goccl/core/internal/cuda"
	"goccl/core/internal/gpu/device"
	"goccl/core/internal/gpu/poll"
	"goccl/core/internal/gpu/rounds"
)

// op is one collective.
type op struct {
	comm     *Comm
	seq      uint64 // zero until it is posted
	number   uint64 // among all of the communicator's CUDA calls
	stream   cuda.Stream
	graph    *device.Graph // nil for an eager call
	decision decision

	filled, launched bool
	rounds           rounds.Launcher
	pinned           []device.Pinned // that its kernel reads
	stamps           device.Pinned   // if it is traced
}

// advance posts and launches the call, as far as its connections and the deadlock rule allow. It may leave the group's session.
func (o *op) advance(made *device.Call) (err error) {
	c, d := o.comm, made.Group.Device
	if c.Aborted() {
		return c.Err()
	}
	if o.seq == 0 {
		if o.graph, err = c.GraphOf(made.Capture); err != nil {
			return err
		}
		o.seq, o.number, o.stream, o.decision = c.post(made), made.Number, cuda.Stream(made.Stream), c.decide(&made.Signature)
		made.Group.Started = true
	}
	if !o.filled {
		if !c.hasTurn(o) {
			return nil
		}
		if ready, err := c.prepare(d, o.decision.program); !ready {
			return err
		}
		if err := o.begin(made); err != nil {
			return err
		}
		o.filled = true
	}
	return o.launch(made)
}

// outcome reports whether a launched call needs its buffers no longer: it has finished, or failed, or was only captured.
func (o *op) outcome() (over bool, err error) {
	if o.graph != nil {
		return true, o.comm.Err()
	}
	over, well := o.comm.outcome(o.seq)
	if over && !well {
		err = o.comm.Err()
	}
	return over, err
}

// wait sleeps until the call is over and returns its error, or returns the context's.
func (o *op) wait(ctx context.Context) error {
	for backoff := poll.New(ctx); ; {
		if over, err := o.outcome(); over {
			return err
		}
		if err := backoff.Wait(); err != nil {
			return err
		}
	}
}

// join has later work on a stream follow the call.
func (o *op) join(stream cuda.Stream) error {
	c, d := o.comm, o.comm.Device()
	if stream.Same(o.stream) {
		return nil
	}
	if d.Foreign(stream) {
		return o.wait(context.Background())
	}
	if err := c.AddUser(); err != nil { // It is destroyed, so the call is over or is being aborted.
		return o.wait(context.Background())
	}
	defer c.RemoveUser()
	return d.Do(false, func() error {
		if o.graph != nil {
			return o.joinCaptured(d, stream)
		}
		return o.joinEager(d, stream)
	})
}

func (o *op) joinCaptured(d *device.Device, stream cuda.Stream) error {
	if !o.graph.Open(d) { // Only replays run it.
		return nil
	}
	if err := o.comm.Begin(o.graph, stream); err != nil {
		return err
	}
	return o.graph.End(d, stream)
}

func (o *op) joinEager(d *device.Device, stream cuda.Stream) error {
	c := o.comm
	graph, err := c.GraphOn(stream) // If the stream is being captured, its graph will need the pinned memory.
	if err != nil {
		return err
	}
	if over, well := c.outcome(o.seq); over && well {
		return nil
	}
	if err := c.Begin(graph, stream); err != nil {
		return err
	}
	if err := c.awaitEnd(d, o.seq, stream); err != nil {
		return err
	}
	// A failed kernel says that it has ended before it holds its own stream, so this stream needs a guard of its own.
	if err := d.Guard(stream, c.Holds.Argument(o.number, graph != nil), c.statusWord(finishedAt), uint32(o.seq)); err != nil {
		return err
	}
	return graph.End(d, stream)
}
