package sched

import (
	"cmp"
	"unsafe"

	"go.uber.org/zap"

	"goccl/core/internal/call"
	"goccl/core/internal/cuda"
	"goccl/core/internal/gpu/device"
	"goccl/core/internal/gpu/kernels"
	"goccl/core/internal/gpu/message"
	"goccl/core/internal/gpu/proxy"
	"goccl/core/internal/gpu/rounds"
	"goccl/core/internal/plan"
	"goccl/core/internal/trace"
	"goccl/internal/align"
)

// Offsets in a kernels.Status.
const (
	endedAt    = unsafe.Offsetof(kernels.Status{}.Ended)
	finishedAt = unsafe.Offsetof(kernels.Status{}.Finished)
	wakeAt     = unsafe.Offsetof(kernels.Status{}.Wake)
)

func (c *Comm) statusWord(offset uintptr) cuda.Ptr {
	return c.connections.StatusAddr + cuda.Ptr(offset)
}

// awaitEnd has later work on a stream follow an eager call, whether or not that ends well.
func (c *Comm) awaitEnd(d *device.Device, seq uint64, stream cuda.Stream) error {
	if c.status.Ended.Load() >= seq {
		return nil
	}
	return d.AwaitCount(stream, c.statusWord(endedAt), seq)
}

// begin fills in the argument, and orders the call after all earlier calls and replays: they share the connections.
//
// It waits for eager calls by their count, which costs nothing while they keep to one stream. Replays come at times that no host knows,
// so while there are graphs an event follows every launch.
func (o *op) begin(made *device.Call) (err error) {
	c, d, captured := o.comm, made.Group.Device, o.graph != nil
	if err := cmp.Or(o.fill(made), c.BeginIfCaptured(o.graph, o.stream)); err != nil {
		return err
	}
	if c.arguments.Table, err = message.TableFor(d, o.graph); err != nil {
		return err
	}
	if made.Span != nil && !captured {
		if o.stamps, err = c.StampMemory(c.terms.most * int(unsafe.Sizeof(kernels.ChannelStamp{}))); err != nil {
			return err
		}
		c.arguments.Stamps = o.stamps.Addr
	}
	first := captured && !o.graph.Spins
	if captured {
		o.graph.Spins = true
	}
	if first || !captured && len(c.captured) > 0 {
		err = d.Await(o.stream, c.tail, captured)
	}
	if first || !captured && !o.stream.Same(c.last) {
		err = cmp.Or(err, c.awaitEnd(d, c.lastEager, o.stream))
	}
	if made.Span != nil {
		o.trace(made.Span)
	}
	return err
}

// waiting is how this rank's calls wait. A stream may wait only if the peers have agreed to ring this rank's bell.
func (c *Comm) waiting() rounds.Waiting {
	waiting := c.connections.Waiting()
	if waiting == rounds.InStream && !c.terms.sleeps[c.Rank] {
		return rounds.InKernel
	}
	return waiting
}

// launch enqueues the kernel, unless the host must wait for it.
func (o *op) launch(made *device.Call) error {
	c, d := o.comm, made.Group.Device
	if o.rounds.Running(c.paced) {
		return nil
	}
	started, mayWait := message.Started(d, o.graph)
	waiting := c.waiting()
	if o.graph == nil && (!mayWait || waiting == rounds.OnHost) {
		if over, err := o.pace(made.Group); !over {
			return err
		}
		waiting, started = rounds.InKernel, nil
	}
	a := &c.arguments
	a.Messages, a.MessageCount = 0, uint32(len(started))
	if len(started) > 0 {
		pinned, err := device.CopyToPinned(c.Comm, started)
		if err != nil {
			return err
		}
		o.pinned, a.Messages = append(o.pinned, pinned), pinned.Addr
	}
	count := 1
	if waiting == rounds.InStream {
		count = o.roundCount()
	}
	return o.enqueue(made, count)
}

// pace reports whether the call's work is done. Its rounds are short, so they leave the started messages to others.
func (o *op) pace(g *device.Group) (over bool, err error) {
	c, d := o.comm, g.Device
	c.arguments.Messages, c.arguments.MessageCount = 0, 0
	c.setPacing()
	rounds.WakerOf(d).Add(c.paced)
	c.connections.KeepPolling()
	over, err = o.rounds.Pace(c.paced, func(round kernels.Round) error {
		d.Mark(c.Comm, o.stream)
		return o.run(d, round)
	})
	g.Moved = g.Moved || o.rounds.Woken()
	return over, err
}

// roundCount allows a round for each time that a channel may have to wait for a peer.
func (o *op) roundCount() int {
	p, a := o.decision.program, &o.comm.arguments
	waits := max(p.Hops+p.LocalHops, 1) * min(len(p.keys)/2+1, 3)
	return min(2+align.Units(int(a.Tiles), p.lanes<<p.paired)*waits<<p.paired, rounds.Most)
}

func (o *op) grid() cuda.Grid {
	const forMessages = 2
	a := &o.comm.arguments
	grid := cuda.Grid{X: int(a.Blocks) + forMessages*min(int(a.MessageCount), 1), Y: 1, Threads: kernels.PeerThreads}
	if a.Table != 0 {
		grid.X++
	}
	return grid
}

func (o *op) run(d *device.Device, round kernels.Round) error {
	a := o.comm.arguments.Call
	a.Round = round
	return d.Launch(o.stream, d.PeerKernel(kernels.RunChannels), o.grid(), kernels.Bytes(a))
}

// enqueue enqueues the call's last rounds, and passes the turn on.
func (o *op) enqueue(made *device.Call, count int) (err error) {
	c, d, p := o.comm, made.Group.Device, o.decision.program
	a, alone := &c.arguments, count == 1 && !o.rounds.Begun()
	if o.decision.inPlace {
		c.mapRequested()
		if alone {
			c.offer(made)
		}
	}
	fused := alone && a.MessageCount == 0 && !p.rings && !o.decision.inPlace &&
		c.terms.fuses(&p.Load, o.decision.cut.protocol, uint64(align.Units(int(a.Tiles), p.lanes)))
	o.logChoice(&made.Signature, fused)
	c.record(o, count)
	if count > 1 || p.needsProxy {
		c.connections.KeepPolling()
	}
	kernel, argument := kernels.RunChannels, kernels.Bytes(a.Call)
	a.Round = kernels.Round{}
	if fused {
		kernel, argument = kernels.RunOneShot, kernels.Bytes(a.fuse())
	}
	switch {
	case alone && len(c.captured) == 0: // The launch is most of a small call's time on the host, so other threads may use the device.
		made.Group.Leave()
		return c.passTurn(o, d.LaunchAlone(o.stream, d.PeerKernel(kernel), o.grid(), argument))
	case alone:
		err = d.Launch(o.stream, d.PeerKernel(kernel), o.grid(), argument)
	default:
		wake := rounds.Wake{Wake: &c.status.Wake, Addr: c.statusWord(wakeAt), Comm: c.Comm}
		rounds.WakerOf(d).Add(wake)
		err = o.rounds.Enqueue(d, o.stream, wake, count, func(round kernels.Round) error { return o.run(d, round) })
	}
	if err := c.passTurn(o, err); err != nil || len(c.captured) == 0 {
		return err
	}
	return cmp.Or(d.Record(o.stream, c.tail, o.graph != nil), o.graph.End(d, o.stream))
}

// protocol is that of the call's first block.
func (o *op) protocol() kernels.Protocol {
	sides := &o.comm.arguments.Sides
	if sides[plan.Input].Bytes == 0 && sides[plan.Input].List == 0 {
		return kernels.Protocol(sides[plan.Output].First.Cut % 16)
	}
	return kernels.Protocol(sides[plan.Input].First.Cut % 16)
}

// logChoice logs every launch at TRACE, and at INFO the first of each schedule and protocol.
func (o *op) logChoice(s *call.Signature, fused bool) {
	c, p, protocol := o.comm, o.decision.program, o.protocol()
	if bit := uint8(1) << protocol; p.logged&bit == 0 {
		p.logged |= bit
		c.tuning.Info("new schedule", zap.Stringer("collective", s.Kind), zap.Stringer("algorithm", p.Shape), zap.Stringer("protocol", protocol))
	}
	if entry := c.tuning.Check(zap.DebugLevel, "launch"); entry != nil {
		entry.Write(zap.Stringer("call", *s), zap.Stringer("algorithm", p.Shape), zap.Uint8("channels", c.arguments.Blocks),
			zap.Stringer("protocol", protocol), zap.Bool("offered", c.arguments.Share.OffersBuffers), zap.Bool("fused", fused),
			zap.Bool("multicast", p.multicast))
	}
}

// trace gives the completion tracker a call that is about to be launched.
func (o *op) trace(span *trace.Span) {
	c, p := o.comm, o.decision.program
	choice := trace.Choice{Seq: o.seq, Algorithm: p.Shape.String(), Protocol: o.protocol().String(), Channels: int(c.arguments.Blocks)}
	if o.graph != nil {
		span.Capture(choice)
		return
	}
	var frames *proxy.Trace
	if p.needsProxy {
		frames = c.connections.Proxy.Trace(proxy.Call{Seq: uint32(o.seq)}, 0)
	}
	memory, ended := o.stamps, op{comm: c, seq: o.seq}
	stamps := unsafe.Slice(device.At[kernels.ChannelStamp](memory), choice.Channels)
	times := make([]kernels.Times, len(stamps))
	c.Track(span, true, func() device.Observation {
		seen := device.Observation{Choice: choice, Stamps: times, StampedBy: c.Rank, Proxied: frames != nil}
		seen.Over, seen.Err = ended.outcome()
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
			seen.Frames = c.connections.Proxy.EndTrace(frames)
		}
		return seen
	})
}
