package rma

import (
	"sync/atomic"
	"time"

	"goccl/core/internal/cuda"
	"goccl/core/internal/fault"
	"goccl/core/internal/gpu/kernels"
	"goccl/core/internal/gpu/poll"
)

// Beyond this many chunks in the backlog, senders are held back, unless the GPU has taken none for this long: its work may be
// waiting for them.
const backlogChunks, stuckAfter = 128, 100 * time.Millisecond

// received is the chunks that have reached this rank's host. The Comm's mu guards it.
type received struct {
	receiveQueue *kernels.Queue
	published    uint64
	backlog      []chunk // for which the receive queue has no room
	movedAt      time.Time
	arrivals     chan struct{}
}

type chunk struct {
	to      cuda.Ptr
	payload []byte
}

func (c *Comm) receiveAll() error {
	for e := new(envelope); ; {
		rank, err := c.channel.ReceiveEnvelope(bytesOf(e))
		if err == nil && e.bytes > 0 {
			err = c.receive(rank, e)
		}
		if err == nil && e.signal != kernels.None {
			err = c.signal(rank, e)
		}
		if err != nil {
			return err
		}
	}
}

func (c *Comm) hasRoom() bool { return c.published-c.receiveQueue.Taken.Load() < kernels.QueueDepth }

func (c *Comm) receive(rank int, e *envelope) error {
	if e.bytes > kernels.ChunkBytes {
		return fault.New(fault.Internal, "rank %d sent a chunk of %d bytes", rank, e.bytes)
	}
	var payload []byte // in the receive queue, if it has room
	if err := poll.Until(c.life, time.Millisecond, func() bool {
		c.mu.Lock()
		defer c.mu.Unlock()
		if len(c.backlog) == 0 && c.hasRoom() {
			payload = c.receiveQueue.Payloads[c.published%kernels.QueueDepth][:e.bytes]
		}
		return len(c.backlog) < backlogChunks || time.Since(c.movedAt) > stuckAfter
	}); err != nil {
		return err
	}
	direct := payload != nil
	if !direct {
		payload = make([]byte, e.bytes)
	}
	done := c.inTransit(1, rank, e.bytes)
	if err := c.channel.ReceivePayload(rank, payload); err != nil {
		return err
	}
	done()

	c.mu.Lock()
	defer c.mu.Unlock()
	w := c.windows[e.window]
	switch {
	case c.stopped:
		return c.whyStopped()
	case w == nil || w.closed:
		return errLatePut(rank, e.window, c.Rank)
	case e.offset > w.bytes || e.bytes > w.bytes-e.offset:
		return fault.New(fault.Mismatch, "rank %d put %d bytes at offset %d of window %d, which has %d bytes on rank %d",
			rank, e.bytes, e.offset, e.window, w.bytes, c.Rank)
	}
	p := chunk{w.addr + cuda.Ptr(e.offset), payload}
	w.chunks = c.own.status.Accepted.Add(1)
	if direct {
		c.publishChunk(p)
	} else {
		c.backlog = append(c.backlog, p)
		if len(c.backlog) == 1 {
			c.movedAt = time.Now()
			c.work(c.clearBacklog)
		}
	}
	notify(c.arrivals)
	return nil
}

// publishChunk needs mu, and the payload in its place.
func (c *Comm) publishChunk(p chunk) {
	place := &c.receiveQueue.Chunks[c.published%kernels.QueueDepth]
	place.Label = kernels.Label{Offset: uint64(p.to), Bytes: uint64(len(p.payload))}
	c.published++
	place.Ready.Store(c.published)
}

func (c *Comm) clearBacklog() (err error) {
	for left := 1; left > 0 && err == nil; {
		err = poll.Until(c.life, time.Millisecond, func() bool {
			c.mu.Lock()
			defer c.mu.Unlock()
			if !c.hasRoom() {
				return false
			}
			copy(c.receiveQueue.Payloads[c.published%kernels.QueueDepth][:], c.backlog[0].payload)
			c.publishChunk(c.backlog[0])
			c.backlog[0], c.backlog, c.movedAt = chunk{}, c.backlog[1:], time.Now()
			left = len(c.backlog)
			return true
		})
	}
	return err
}

// awaitChunks returns when the chunks for a closed window have been delivered, or have been cancelled. A wait that is still on its
// stream would succeed without them.
func (w *Window) awaitChunks() {
	c := w.comm
	_ = poll.Until(c.life, slowest, func() bool {
		c.mu.Lock()
		defer c.mu.Unlock()
		return c.stopped || w.chunks == 0 || c.receiveQueue.Taken.Load() >= w.chunks
	})
}

// cancelChunks empties the chunks that have not been delivered. It needs mu.
func (c *Comm) cancelChunks() {
	for i := 0; c.receiveQueue != nil && i < kernels.QueueDepth; i++ {
		atomic.StoreUint64(&c.receiveQueue.Chunks[i].Bytes, 0)
	}
	for i := range c.backlog {
		c.backlog[i].payload = nil
	}
}

func (c *Comm) signal(rank int, e *envelope) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	switch d := c.devices[e.device]; {
	case c.stopped, d == nil && e.device != 0: // Nobody can wait for it.
	case d == nil && uint64(e.signal) < Tags:
		c.own.counters[rank].signals[e.signal].arrived.Store(e.value)
	case d != nil && uint64(e.signal) < uint64(len(d.signals)):
		d.signals[e.signal].Add(e.value)
	default:
		return fault.New(fault.Internal, "rank %d sent signal %d, which does not exist", rank, e.signal)
	}
	return nil
}

// deliver launches the kernel that copies the receive queue's chunks into their windows.
func (c *Comm) deliver(g cuda.Context, s cuda.Stream, hold kernels.Hold) error {
	argument := kernels.Delivery{Status: onGPU(c.own.Pinned, &c.own.status), Drain: c.table + drainAt, Hold: hold}
	return g.Launch(s, c.functions[kernels.DeliverChunks], cuda.Grid{X: 1, Y: 1, Threads: kernels.Threads}, kernels.Bytes(&argument))
}

// deliverAll empties the receive queue when no waiter does, which keeps the backlog short. No stream depends on it.
func (c *Comm) deliverAll(delivered cuda.Event) {
	const waitersTurn = 200 * time.Microsecond
	for {
		select {
		case <-c.arrivals:
		case <-c.life.Done():
			return
		}
		time.Sleep(waitersTurn)
		needed := false
		err := c.GPU.Do(true, func(g cuda.Context) error {
			needed = c.receiveQueue.Taken.Load() < c.own.status.Accepted.Load()
			if !needed {
				return nil
			}
			c.mark(c.side)
			return c.deliver(g, c.side, kernels.Hold{})
		})
		if err == nil && needed {
			err = c.finish(c.life, true, delivered)
		}
		if err != nil && c.life.Err() == nil {
			c.GPU.Fail(err)
		}
	}
}
