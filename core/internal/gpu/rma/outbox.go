package rma

import (
	"context"
	"slices"
	"sync"
	"time"
	"unsafe"

	"goccl/core/internal/call"
	"goccl/core/internal/cuda"
	"goccl/core/internal/fault"
	"goccl/core/internal/gpu/kernels"
	"goccl/core/internal/gpu/shared"
	"goccl/core/internal/reduce"
)

// network is the way through the hosts. The Comm's mu guards it.
type network struct {
	wire      Wire
	callQueue cuda.Ptr
	outboxes  []*outbox // replaced, never changed
	roused    chan struct{}
	sending   sync.Mutex // held, outside mu, while an outbox is read
	transit   [2]transit // out and in
	kernelID  uint64     // for the watchdog
	landing
}

// transit is a parcel that is on the wire, if its id is not zero.
type transit struct {
	id    uint64
	rank  int
	bytes uint64
}

// outbox is one context's queue, or that of the calls on streams.
type outbox struct {
	*kernels.Queue
	device *DeviceComm
}

const queueBytes = int(unsafe.Sizeof(kernels.Queue{}))

func queueAt(memory pinned, index int) *kernels.Queue {
	return (*kernels.Queue)(unsafe.Pointer(&memory.memory[index*queueBytes]))
}

func (o *outbox) hasParcel() bool {
	n := o.Taken.Load()
	return o.Parcels[n%kernels.QueueDepth].Ready.Load() == n+1
}

// envelope goes before each payload. host.Protocol covers its format.
type envelope struct {
	offset, bytes  uint64
	value          uint64 // a call's signal takes it, and a kernel's adds it
	window, device uint32
	signal         int64
}

// connect is called by every rank, and does nothing the second time.
func (c *Comm) connect(ctx context.Context) error {
	if c.wire != nil {
		return nil
	}
	var memory pinned
	var landed cuda.Event
	if _, err := agree(ctx, c, false, c.lease.Do(false, func(g cuda.Context) (err error) {
		if memory, err = pin(g, -1, 2*queueBytes); err == nil {
			c.keep(memory.free)
			landed, err = c.newEvent(g)
		}
		return err
	})); err != nil {
		return err
	}
	wire, err := c.Connect(ctx)
	if err != nil {
		return err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.stopped {
		wire.Close()
		return c.whyStopped()
	}
	c.wire, c.callQueue, c.outboxes, c.inbox = wire, memory.addr, []*outbox{{Queue: queueAt(memory, 0)}}, queueAt(memory, 1)
	c.own.status.Inbox.Store(uint64(onGPU(memory, c.inbox)))
	c.work(c.sendAll)
	c.work(c.receiveAll)
	fault.Go(c.Fail, func() { c.landAll(landed) }) // Close must not wait for a driver call.
	return nil
}

// work starts a goroutine that Close waits for. It needs mu, and a communicator that has not stopped.
func (c *Comm) work(f func() error) {
	c.workers.Add(1)
	fault.Go(c.Fail, func() {
		defer c.workers.Done()
		if err := f(); err != nil && c.life.Err() == nil {
			c.Fail(err)
		}
	})
}

func ring(bell chan struct{}) {
	select {
	case bell <- struct{}{}:
	default:
	}
}

// rouse says that a kernel may soon fill an outbox.
func (c *Comm) rouse() {
	ring(c.roused)
	c.Watch()
}

// sendAll polls, since a GPU can wake no thread, and sleeps while no kernel could put.
func (c *Comm) sendAll() error {
	const longest = time.Millisecond
	for c.life.Err() == nil {
		var err error
		expected := true
		if shared.Poll(c.life, longest, func() (moved bool) {
			moved, expected, err = c.sendSome()
			return moved || !expected || err != nil
		}) != nil || err != nil {
			return err
		}
		if !expected {
			select {
			case <-c.roused:
			case <-c.life.Done():
			}
		}
	}
	return nil
}

// sendSome takes a parcel from each outbox that has one.
func (c *Comm) sendSome() (moved, expected bool, err error) {
	c.sending.Lock()
	defer c.sending.Unlock()
	c.mu.Lock()
	outboxes := c.outboxes
	expected = len(outboxes) > 1 || !c.stopped && slices.ContainsFunc(c.live, func(o *Op) bool { return o.relayed && !o.finished() })
	c.mu.Unlock()
	for _, o := range outboxes {
		if o.hasParcel() && err == nil {
			moved, err = true, c.send(o)
		}
	}
	return moved, expected, err
}

func (c *Comm) send(o *outbox) error {
	place := o.Taken.Load() % kernels.QueueDepth
	label := o.Parcels[place].Label
	rank := int(int32(label.Rank))
	e := envelope{offset: label.Offset, bytes: label.Bytes, value: label.Value, window: label.Window, signal: int64(label.Signal)}
	if d := o.device; d != nil {
		e.device = d.resources.id
		switch {
		case rank < 0 || rank >= c.Size:
			return fault.New(fault.Mismatch, "a kernel of rank %d put or signalled to rank %d, of %d", c.Rank, rank, c.Size)
		case label.Signal < kernels.None || int(label.Signal) >= len(d.signals), label.Counter < kernels.None || int(label.Counter) >= len(d.counters):
			return fault.New(fault.Mismatch, "a kernel of rank %d named a signal or a counter that its device communicator lacks; it has %d and %d",
				c.Rank, d.Signals, d.Counters)
		}
	}
	if e.bytes > 0 || e.signal != kernels.None {
		done := c.inTransit(0, rank, e.bytes)
		if err := c.wire.Send(rank, bytesOf(&e), o.Payloads[place][:e.bytes]); err != nil {
			return err
		}
		done()
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	o.Taken.Add(1)
	switch {
	case label.Counter == kernels.None || c.stopped:
	case o.device != nil:
		o.device.counters[label.Counter].Add(1)
	default: // The last parcel of a call has its number.
		c.own.ledgers[rank].sent.Store(label.Offset)
	}
	return nil
}

// inTransit shows the watchdog that a rank is needed.
func (c *Comm) inTransit(way, rank int, bytes uint64) (done func()) {
	set := func(id uint64) {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.ids += id
		c.transit[way] = transit{id * c.ids, rank, bytes}
	}
	set(1)
	c.Watch()
	return func() { set(0) }
}

// waitingParcels needs mu.
func (c *Comm) waitingParcels(out []call.Waiting) []call.Waiting {
	add := func(kind call.Kind, t transit, peers []int) {
		out = append(out, call.Waiting{ID: call.OneSidedIDs | t.id, Timeout: c.Timeout, Peers: peers, Record: call.Record{Rank: c.Rank,
			Signature: call.Signature{Kind: kind, Count: int64(t.bytes), Type: reduce.Uint8, Root: int32(t.rank), CUDA: true}}})
	}
	if t := c.transit[0]; t.id != 0 {
		add(call.Put, t, c.ifSilent(nil, t.rank))
	} else if slices.ContainsFunc(c.outboxes, (*outbox).hasParcel) {
		c.ids++
		add(call.Put, transit{id: c.ids, rank: c.Rank}, nil)
	}
	if t := c.transit[1]; t.id != 0 {
		add(call.WaitSignal, transit{t.id, t.rank, 1}, c.ifSilent(nil, t.rank))
	}
	return out
}

// flush waits until some outboxes are empty.
func (c *Comm) flush(outboxes []*outbox) {
	_ = shared.Poll(c.life, slowest, func() bool {
		c.mu.Lock()
		defer c.mu.Unlock()
		return c.stopped || !slices.ContainsFunc(outboxes, (*outbox).hasParcel)
	})
}
