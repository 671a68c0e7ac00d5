package rma

import (
	"context"
	"math/rand/v2"
	"slices"
	"time"

	"goccl/core/internal/call"
	"goccl/core/internal/cuda"
	"goccl/core/internal/fault"
	"goccl/core/internal/gpu/kernels"
	"goccl/core/internal/gpu/poll"
)

// calls is the one-sided calls of a Comm. It is guarded by the Comm's mu.
type calls struct {
	peers     map[int]*peer
	live      []*op
	last      call.Record
	reapAt    int
	ids       uint64
	unmatched int64 // the weights of the signals sent, less those waited for
}

// peer is the state of the calls between this rank and one other.
type peer struct {
	awaited map[int32]uint64 // by tag; guarded by mu

	// The device's lock guards the rest.
	signalled map[int32]uint64
	puts      uint64
	tail      cuda.Event // follows the last put, which the next must follow
	stream    cuda.Stream
	relayed   bool // a put has gone through the hosts, so signals must too
}

// op is a call that has been started.
type op struct {
	comm    *Comm
	record  call.Record
	timeout time.Duration
	stream  cuda.Stream
	id      uint64
	number  uint64 // of a put among those to its peer; for a wait, the count that ends it
	relayed bool   // it goes through the hosts
	hold    kernels.Hold

	// The Comm's mu guards these.
	arrived bool
	chunks  uint64 // that had reached the host when the signal was seen
	done    bool
}

func (o *op) waits() bool { return o.record.Kind == call.WaitSignal }

var errCaptured = fault.New(fault.InvalidUsage, "a one-sided call cannot be captured in a CUDA graph")

func refuseCapture(g cuda.Context, s cuda.Stream) error {
	capture, err := g.Capturing(s)
	if err == nil && capture.ID != 0 {
		return errCaptured
	}
	return err
}

// check validates a call, and enqueues nothing.
func (c *Comm) check(in *call.Call) error {
	c.mu.Lock()
	ready := c.ready
	c.mu.Unlock()
	if !ready {
		return fault.New(fault.InvalidUsage, "%v: a signal on a CUDA stream needs a window of CUDA memory to have been registered", in.Kind)
	}
	if in.Tag >= Tags {
		return fault.New(fault.InvalidArgument, "%v: on a CUDA stream, tag %d is not from 0 to %d", in.Kind, in.Tag, Tags-1)
	}
	if c.GPU.Device().Foreign(cuda.Stream(in.Stream)) {
		return fault.New(fault.InvalidArgument, "%v: the stream is not on the communicator's GPU", in.Kind)
	}
	if bytes := putBytes(in); bytes > 0 {
		if _, err := c.GPU.Device().Inspect("the send buffer", cuda.Ptr(uintptr(in.In.First.Addr)), bytes, false); err != nil {
			return err
		}
	}
	return c.GPU.Do(false, func(g cuda.Context) error { return refuseCapture(g, cuda.Stream(in.Stream)) })
}

func putBytes(in *call.Call) int { return in.In.First.Count * in.Type.Size() }

// start enqueues a put or a signal that has been checked. A wait only claims its signals, and is enqueued by join.
func (c *Comm) start(in *call.Call) (o *op, err error) {
	o = &op{comm: c, record: call.Record{Signature: in.Signature, Rank: c.Rank}, timeout: in.Timeout, stream: cuda.Stream(in.Stream)}
	if o.waits() {
		holds := c.GPU.Holds
		o.hold = holds.Argument(holds.Number(), false)
		c.mu.Lock()
		defer c.mu.Unlock()
		p := c.peerOf(int(in.Root))
		p.awaited[in.Tag] += uint64(in.Count)
		o.number, c.unmatched = p.awaited[in.Tag], c.unmatched-in.Count*weight(int(in.Root), c.Rank, in.Tag)
		return o, c.list(o)
	}
	return o, c.GPU.Do(false, func(g cuda.Context) error { return c.put(g, in, o) })
}

// weight is a hash of a signal. Senders add it and waiters subtract it, so in a sum over all ranks a signal is cancelled only by a
// wait that would take it.
func weight(from, to int, tag int32) int64 {
	return int64(rand.NewPCG(uint64(from)<<32|uint64(to), uint64(tag)).Uint64() | 1)
}

// peerOf needs mu.
func (c *Comm) peerOf(rank int) *peer {
	if c.peers[rank] == nil {
		c.peers[rank] = &peer{awaited: map[int32]uint64{}, signalled: map[int32]uint64{}}
	}
	return c.peers[rank]
}

// list adds a call to the unfinished ones. It needs mu.
func (c *Comm) list(o *op) error {
	if c.stopped {
		return c.whyStopped()
	}
	if len(c.live) >= c.reapAt {
		c.reap()
		c.reapAt = 2*len(c.live) + 16
	}
	c.ids++
	o.id, c.live, c.last = c.ids, append(c.live, o), o.record
	return nil
}

func (c *Comm) put(g cuda.Context, in *call.Call, o *op) (err error) {
	rank, bytes := int(in.Root), putBytes(in)
	member, counters := rank-c.Team.First, &c.own.counters[rank]
	put := kernels.Put{Status: onGPU(c.own.Pinned, &c.own.status), BlocksDone: c.table + blocksDoneAt + cuda.Ptr(4*rank),
		From: cuda.Ptr(uintptr(in.In.First.Addr)), Key: present,
		Label: kernels.Label{Offset: uint64(in.Offset), Bytes: uint64(bytes), Rank: uint32(rank), Window: in.Window, Signal: kernels.None}}
	p, to, err := c.route(in, o)
	if err != nil {
		return err
	}
	put.Number = o.number
	if in.Kind != call.Put {
		p.signalled[in.Tag]++
		put.Label.Signal, put.Value = in.Tag, p.signalled[in.Tag]
	}
	kernel, blocks := kernels.PutThroughHost, min(bytes/kernels.ChunkBytes+1, kernels.QueueDepth/2)
	if o.relayed {
		put.Queue, put.Tickets = c.callQueue, c.table+ticketsAt
	} else {
		const bytesPerBlock = 32 << 10
		kernel, blocks = kernels.PutDirectly, min(bytes/bytesPerBlock+1, 4*g.Properties().Multiprocessors)
		theirs := c.pages[member]
		put.Offset += uint64(to.addr)
		if bytes > 0 {
			put.Key = uint64(in.Window)
		}
		put.Gate, put.Active = onGPU(theirs.Pinned, &theirs.gates[to.slot]), onGPU(theirs.Pinned, &theirs.active[c.Rank-c.Team.First])
		put.Finished = onGPU(c.own.Pinned, &counters.copied)
		if in.Kind != call.Put {
			put.Signal = onGPU(theirs.Pinned, &theirs.counters[c.Rank].signals[in.Tag].arrived)
		}
	}

	c.mark(o.stream)
	if p.tail == 0 {
		p.tail, err = c.newEvent(g)
	} else if !p.stream.Same(o.stream) {
		err = g.Await(o.stream, p.tail, false)
	}
	p.stream = o.stream
	if err == nil {
		err = g.Launch(o.stream, c.functions[kernel], cuda.Grid{X: blocks, Y: 1, Threads: kernels.Threads}, kernels.Bytes(&put))
	}
	if err == nil && o.relayed { // A process may exit once its stream has finished.
		c.wakeSender()
		err = g.AwaitCount(o.stream, onGPU(c.own.Pinned, &counters.sent), o.number)
	}
	if err != nil {
		return err
	}
	if in.Kind != call.Put && c.Team.has(rank) {
		c.pages[member].counters[c.Rank].signals[in.Tag].issued.Store(put.Value)
	}
	return g.Record(o.stream, p.tail, false)
}

// route decides whether a put goes through the hosts, numbers it, and lists it. A put with no data gets the zero target, whose gate
// is the one that guards the signals.
func (c *Comm) route(in *call.Call, o *op) (p *peer, to target, err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	rank := int(in.Root)
	p = c.peerOf(rank)
	switch w := c.windows[in.Window]; {
	case !c.Team.has(rank):
		o.relayed = true
	case putBytes(in) == 0:
	case w == nil:
		return nil, to, fault.New(fault.CUDA, "a window was deregistered while a put to it was being made")
	default:
		to = w.targets[rank-c.Team.First]
		o.relayed = to.addr == 0
	}
	// Chunks are in order only among themselves, and a later put must not be overwritten by an earlier one.
	p.relayed = p.relayed || o.relayed
	p.puts++
	o.relayed, o.number = p.relayed, p.puts
	if in.Kind != call.Put {
		c.unmatched += weight(c.Rank, rank, in.Tag)
	}
	return p, to, c.list(o)
}

// join has later work on a stream follow the call.
func (o *op) join(ctx context.Context, s cuda.Stream) error {
	c := o.comm
	if !o.waits() && s.Same(o.stream) {
		return nil
	}
	if c.GPU.Device().Foreign(s) {
		return o.wait(ctx)
	}
	over, err := false, error(nil)
	stopped := poll.Until(ctx, slowest, func() bool {
		over, err = o.outcome()
		return over || o.mayHoldStream()
	})
	if stopped != nil {
		return stopped
	}
	if over {
		return err
	}
	return c.GPU.Do(false, func(g cuda.Context) error {
		if err := refuseCapture(g, s); err != nil {
			return err
		}
		c.mark(s)
		if !o.waits() {
			c.mu.Lock()
			tail := c.peers[int(o.record.Root)].tail
			c.mu.Unlock()
			return g.Await(s, tail, false)
		}
		signal := &c.own.counters[o.record.Root].signals[o.record.Tag]
		if err := g.AwaitCount(s, onGPU(c.own.Pinned, &signal.arrived), o.number); err != nil {
			return err
		}
		return c.deliver(g, s, o.hold)
	})
}

// mayHoldStream reports whether a stream's wait could hold up nothing that this process has yet to enqueue. The driver may
// put all of its streams in one queue.
func (o *op) mayHoldStream() bool {
	c := o.comm
	c.mu.Lock()
	defer c.mu.Unlock()
	switch rank := int(o.record.Root); {
	case c.stopped:
		return false
	case !o.waits() || o.arrived:
		return true
	case c.GPU.Device().HasPending():
		return false
	case rank == c.Rank || c.GPU.Local(rank):
		return c.own.counters[rank].signals[o.record.Tag].issued.Load() >= o.number
	default:
		return !c.GPU.HasLocalPeer
	}
}

// finished needs mu, and a communicator that has not stopped.
func (o *op) finished() bool {
	c := o.comm
	switch counters := &c.own.counters[o.record.Root]; {
	case o.done:
	case o.waits():
		if !o.arrived && counters.signals[o.record.Tag].arrived.Load() >= o.number {
			o.arrived, o.chunks = true, c.own.status.Accepted.Load()
		}
		o.done = o.arrived && (o.chunks == 0 || c.receiveQueue.Taken.Load() >= o.chunks)
	case o.relayed:
		o.done = counters.sent.Load() >= o.number
	default:
		o.done = counters.copied.Load() >= o.number && c.own.status.Refused.Load() == 0
	}
	return o.done
}

func (c *Comm) reap() { c.live = slices.DeleteFunc(c.live, (*op).finished) }

// outcome reports whether the call has finished, and its error.
func (o *op) outcome() (over bool, err error) {
	c := o.comm
	c.mu.Lock()
	defer c.mu.Unlock()
	if o.done || !c.stopped && o.finished() {
		return true, nil
	}
	select {
	case <-c.released:
		return true, c.whyStopped()
	default:
		return false, nil
	}
}

// wait sleeps until the call is over and returns its error, or returns the context's.
func (o *op) wait(ctx context.Context) (err error) {
	stopped := poll.Until(ctx, slowest, func() (over bool) {
		over, err = o.outcome()
		return over
	})
	if stopped != nil {
		if err = ctx.Err(); err == nil { // A deadline can pass before its context says so.
			err = context.DeadlineExceeded
		}
	}
	return err
}
