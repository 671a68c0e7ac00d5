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
	"goccl/core/internal/gpu/device"
	"goccl/core/internal/gpu/kernels"
	"goccl/core/internal/gpu/poll"
	"goccl/core/internal/reduce"
)

// network is the path through the hosts. The Comm's mu guards it.
type network struct {
	channel      HostChannel
	callQueue    cuda.Ptr
	sendQueues   []*sendQueue // replaced, never changed
	senderWakeup chan struct{}
	sending      sync.Mutex // held, outside mu, while a send queue is read
	transit      [2]transit // out and in
	kernelID     uint64     // for the monitor
	received
}

// transit is a chunk that is on the host channel, if its id is not zero.
type transit struct {
	id    uint64
	rank  int
	bytes uint64
}

// sendQueue holds chunks that kernels have put. Each context of a device communicator has one, and the calls on streams share one.
type sendQueue struct {
	*kernels.Queue
	device *DeviceComm
}

const queueBytes = int(unsafe.Sizeof(kernels.Queue{}))

func queueAt(memory device.Pinned, index int) *kernels.Queue {
	return (*kernels.Queue)(unsafe.Pointer(&memory.Memory[index*queueBytes]))
}

func (o *sendQueue) hasChunk() bool {
	n := o.Taken.Load()
	return o.Chunks[n%kernels.QueueDepth].Ready.Load() == n+1
}

// envelope goes before each payload. host.Protocol covers its format.
type envelope struct {
	offset, bytes  uint64
	value          uint64 // the signal's new count if a call sent it; what to add if a user's kernel did
	window, device uint32
	signal         int64
}

// connect is called by every rank, and does nothing the second time.
func (c *Comm) connect(ctx context.Context) error {
	if c.channel != nil {
		return nil
	}
	var memory device.Pinned
	var delivered cuda.Event
	problem := c.GPU.Do(false, func(g cuda.Context) (err error) {
		if memory, err = pin(g, device.NoFile, 2*queueBytes); err == nil {
			c.keep(memory.Free)
			delivered, err = c.newEvent(g)
		}
		return err
	})
	if _, err := allGather(ctx, c, false, problem); err != nil {
		return err
	}
	channel, err := c.Connect(ctx)
	if err != nil {
		return err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.stopped {
		channel.Close()
		return c.whyStopped()
	}
	c.channel, c.callQueue, c.sendQueues, c.receiveQueue = channel, memory.Addr, []*sendQueue{{Queue: queueAt(memory, 0)}}, queueAt(memory, 1)
	c.own.status.Inbox.Store(uint64(onGPU(memory, c.receiveQueue)))
	c.work(c.sendAll)
	c.work(c.receiveAll)
	fault.Go(c.GPU.Fail, func() { c.deliverAll(delivered) }) // Close must not wait for a driver call.
	return nil
}

// work starts a goroutine that Close waits for. It needs mu, and a communicator that has not stopped.
func (c *Comm) work(f func() error) {
	c.workers.Add(1)
	fault.Go(c.GPU.Fail, func() {
		defer c.workers.Done()
		if err := f(); err != nil && c.life.Err() == nil {
			c.GPU.Fail(err)
		}
	})
}

func notify(wakeup chan struct{}) {
	select {
	case wakeup <- struct{}{}:
	default:
	}
}

// wakeSender says that a kernel may soon fill a send queue.
func (c *Comm) wakeSender() {
	notify(c.senderWakeup)
	c.GPU.Watch()
}

// sendAll polls, since a GPU can wake no thread, and sleeps while no kernel could put.
func (c *Comm) sendAll() error {
	const longest = time.Millisecond
	for c.life.Err() == nil {
		var err error
		expected := true
		stopped := poll.Until(c.life, longest, func() (moved bool) {
			moved, expected, err = c.sendSome()
			return moved || !expected || err != nil
		})
		if stopped != nil || err != nil {
			return err
		}
		if !expected {
			select {
			case <-c.senderWakeup:
			case <-c.life.Done():
			}
		}
	}
	return nil
}

// sendSome takes a chunk from each send queue that has one.
func (c *Comm) sendSome() (moved, expected bool, err error) {
	c.sending.Lock()
	defer c.sending.Unlock()
	c.mu.Lock()
	sendQueues := c.sendQueues
	expected = len(sendQueues) > 1 || !c.stopped && slices.ContainsFunc(c.live, func(o *op) bool { return o.relayed && !o.finished() })
	c.mu.Unlock()
	for _, o := range sendQueues {
		if o.hasChunk() && err == nil {
			moved, err = true, c.send(o)
		}
	}
	return moved, expected, err
}

func (c *Comm) send(o *sendQueue) error {
	place := o.Taken.Load() % kernels.QueueDepth
	label := o.Chunks[place].Label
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
		if err := c.channel.Send(rank, bytesOf(&e), o.Payloads[place][:e.bytes]); err != nil {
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
	default: // The last chunk of a call has its number.
		c.own.counters[rank].sent.Store(label.Offset)
	}
	return nil
}

// inTransit shows the monitor that a rank is needed.
func (c *Comm) inTransit(direction, rank int, bytes uint64) (done func()) {
	set := func(id uint64) {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.ids += id
		c.transit[direction] = transit{id * c.ids, rank, bytes}
	}
	set(1)
	c.GPU.Watch()
	return func() { set(0) }
}

// waitingChunks needs mu.
func (c *Comm) waitingChunks(out []call.Waiting) []call.Waiting {
	add := func(kind call.Kind, t transit, peers []int) {
		out = append(out, call.Waiting{ID: call.OneSidedIDs | t.id, Timeout: c.Timeout, Peers: peers, Record: call.Record{Rank: c.Rank,
			Signature: call.Signature{Kind: kind, Count: int64(t.bytes), Type: reduce.Uint8, Root: int32(t.rank), CUDA: true}}})
	}
	if t := c.transit[0]; t.id != 0 {
		add(call.Put, t, c.appendAwaited(nil, t.rank))
	} else if slices.ContainsFunc(c.sendQueues, (*sendQueue).hasChunk) {
		c.ids++
		add(call.Put, transit{id: c.ids, rank: c.Rank}, nil)
	}
	if t := c.transit[1]; t.id != 0 {
		add(call.WaitSignal, transit{t.id, t.rank, 1}, c.appendAwaited(nil, t.rank))
	}
	return out
}

// flush waits until some send queues are empty.
func (c *Comm) flush(sendQueues []*sendQueue) {
	_ = poll.Until(c.life, slowest, func() bool {
		c.mu.Lock()
		defer c.mu.Unlock()
		return c.stopped || !slices.ContainsFunc(sendQueues, (*sendQueue).hasChunk)
	})
}
