package sched

import (
	"context"
	"unsafe"

	"goccl/core/internal/cuda"
	"goccl/core/internal/gpu/device"
	"goccl/core/internal/gpu/kernels"
	"goccl/core/internal/gpu/poll"
	"goccl/core/internal/trace"
)

// op is one collective.
type op struct {
	comm     *Comm
	seq      uint64 // zero until it is posted
	number   uint64 // among all of the communicator's CUDA calls
	launched bool
	stream   cuda.Stream
	graph    *device.Graph // nil for an eager call
}

// advance posts and launches the call, as far as the other ranks and the deadlock rule allow.
func (o *op) advance(made *device.Call) (err error) {
	c, d, captured := o.comm, made.Group.Device, made.Captured()
	if c.Aborted() {
		return c.Err()
	}
	if o.seq == 0 {
		o.seq, err = c.end.Post(&made.Call, captured)
		made.Group.Started = made.Group.Started || o.seq != 0
		if o.seq == 0 || err != nil {
			return err
		}
		c.Mu.Lock()
		c.AddToJournal(&made.Call, o.seq)
		c.RecordCallTime(o.seq)
		c.Mu.Unlock()
	}
	if c.end.Launched()+1 != o.seq {
		return nil
	}
	if here, elsewhere := d.JoinsAhead(c.Comm, captured); !here && !elsewhere {
		c.end.Clear(o.seq)
	}
	if d.Owes(captured) && !c.end.WillEnd(o.seq) {
		return nil
	}
	return o.launch(made)
}

// launch enqueues the kernel. It may leave the group's session.
func (o *op) launch(made *device.Call) (err error) {
	c, d, captured := o.comm, made.Group.Device, made.Captured()
	o.stream, o.number = cuda.Stream(made.Stream), made.Number
	r := request{Call: &made.Call, Seq: o.seq, Captured: captured, In: made.Buffers.In, Out: made.Buffers.Out,
		Hold: c.Holds.Argument(made.Number, captured)}
	if captured {
		if o.graph, err = c.GraphOf(made.Capture); err != nil {
			return err
		}
		if err := c.Begin(o.graph, o.stream); err != nil {
			return err
		}
		r.First, o.graph.Spins = !o.graph.Spins, true
	}
	var stamps device.Pinned
	if made.Span != nil && !captured {
		if stamps, err = c.StampMemory(c.end.Channels() * int(unsafe.Sizeof(kernels.ChannelStamp{}))); err != nil {
			return err
		}
		r.Stamps = stamps.Addr
	}
	unfinished, err := c.end.Launch(&r)
	if err == nil && made.Span != nil {
		c.trace(*o, made.Span, stamps)
	}
	if unfinished {
		made.Group.Leave()
		err = c.end.Finish()
	}
	if err != nil {
		return err
	}
	o.launched = true
	return o.graph.End(d, o.stream)
}

// trace gives the completion tracker the kernel that has just been launched.
func (c *Comm) trace(o op, span *trace.Span, memory device.Pinned) {
	chosen := c.end.Choice()
	choice := trace.Choice{Seq: o.seq, Algorithm: chosen.Algorithm, Protocol: chosen.Protocol.String(), Channels: chosen.Channels}
	if o.graph != nil {
		span.Capture(choice)
		return
	}
	stamps := unsafe.Slice((*kernels.ChannelStamp)(unsafe.Pointer(&memory.Memory[0])), chosen.Channels)
	times := make([]kernels.Times, len(stamps))
	c.Track(span, true, func() device.Observation {
		seen := device.Observation{Choice: choice, Stamps: times, StampedBy: c.Rank}
		seen.Over, seen.Err = o.outcome()
		mode := stamps[0].Mode.Load()
		seen.Begun = mode != 0
		if mode == kernels.InPlace {
			seen.Algorithm, seen.Protocol = "in place", trace.Simple
		}
		for i := range stamps {
			times[i] = stamps[i].Read()
		}
		if seen.Over {
			c.ReuseStampMemory(memory)
		}
		return seen
	})
}

// outcome reports whether a launched call needs its buffers no longer: it has finished, or failed, or was only captured.
func (o *op) outcome() (over bool, err error) {
	if o.graph != nil {
		return true, o.comm.Err()
	}
	over, well := o.comm.end.Outcome(o.seq)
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
	graph, err := c.GraphOn(stream) // If the stream is being captured, its graph will need the control block.
	if err != nil {
		return err
	}
	if over, well := c.end.Outcome(o.seq); over && well {
		return nil
	}
	if err := c.Begin(graph, stream); err != nil {
		return err
	}
	if err := c.end.Join(o.seq, stream); err != nil {
		return err
	}
	// A failed kernel says that it has ended before it holds its own stream, so this stream needs a guard of its own.
	if err := d.Guard(stream, c.Holds.Argument(o.number, graph != nil), c.end.FinishedAt(), uint32(o.seq)); err != nil {
		return err
	}
	return graph.End(d, stream)
}
