package rma

import (
	"sync/atomic"
	"time"

	"goccl/core/internal/cuda"
	"goccl/core/internal/fault"
	"goccl/core/internal/gpu/kernels"
	"goccl/core/internal/gpu/shared"
)

// Beyond this many parcels in the backlog, senders are held back, unless the GPU has taken none for this long: its work may be
// waiting for them.
const backlogParcels, stuckAfter = 128, 100 * time.Millisecond

// landing is the parcels that have arrived. The Comm's mu guards it.
type landing struct {
	inbox     *kernels.Queue
	published uint64
	backlog   []parcel // for which the inbox has no room
	movedAt   time.Time
	arrivals  chan struct{}
}

type parcel struct {
	to      cuda.Ptr
	payload []byte
}

func (c *Comm) receiveAll() error {
	for e := new(envelope); ; {
		rank, err := c.wire.ReceiveEnvelope(bytesOf(e))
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

func (c *Comm) hasRoom() bool { return c.published-c.inbox.Taken.Load() < kernels.QueueDepth }

func (c *Comm) receive(rank int, e *envelope) error {
	if e.bytes > kernels.ParcelBytes {
		return fault.New(fault.Internal, "rank %d sent a parcel of %d bytes", rank, e.bytes)
	}
	var payload []byte // in the inbox, if it has room
	if err := shared.Poll(c.life, time.Millisecond, func() bool {
		c.mu.Lock()
		defer c.mu.Unlock()
		if len(c.backlog) == 0 && c.hasRoom() {
			payload = c.inbox.Payloads[c.published%kernels.QueueDepth][:e.bytes]
		}
		return len(c.backlog) < backlogParcels || time.Since(c.movedAt) > stuckAfter
	}); err != nil {
		return err
	}
	direct := payload != nil
	if !direct {
		payload = make([]byte, e.bytes)
	}
	done := c.inTransit(1, rank, e.bytes)
	if err := c.wire.ReceivePayload(rank, payload); err != nil {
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
	p := parcel{w.addr + cuda.Ptr(e.offset), payload}
	w.parcels = c.own.status.Accepted.Add(1)
	if direct {
		c.publishParcel(p)
	} else if c.backlog = append(c.backlog, p); len(c.backlog) == 1 {
		c.movedAt = time.Now()
		c.work(c.clearBacklog)
	}
	ring(c.arrivals)
	return nil
}

// publishParcel needs mu, and the payload in its place.
func (c *Comm) publishParcel(p parcel) {
	place := &c.inbox.Parcels[c.published%kernels.QueueDepth]
	place.Label = kernels.Label{Offset: uint64(p.to), Bytes: uint64(len(p.payload))}
	c.published++
	place.Ready.Store(c.published)
}

func (c *Comm) clearBacklog() (err error) {
	for left := 1; left > 0 && err == nil; {
		err = shared.Poll(c.life, time.Millisecond, func() bool {
			c.mu.Lock()
			defer c.mu.Unlock()
			if !c.hasRoom() {
				return false
			}
			copy(c.inbox.Payloads[c.published%kernels.QueueDepth][:], c.backlog[0].payload)
			c.publishParcel(c.backlog[0])
			c.backlog[0], c.backlog, c.movedAt = parcel{}, c.backlog[1:], time.Now()
			left = len(c.backlog)
			return true
		})
	}
	return err
}

// awaitParcels returns when those of a closed window have landed, or have been cancelled. A wait that is still on its stream
// would succeed without them.
func (w *Window) awaitParcels() {
	c := w.comm
	_ = shared.Poll(c.life, slowest, func() bool {
		c.mu.Lock()
		defer c.mu.Unlock()
		return c.stopped || w.parcels == 0 || c.inbox.Taken.Load() >= w.parcels
	})
}

// cancelParcels empties those that have not landed. It needs mu.
func (c *Comm) cancelParcels() {
	for i := 0; c.inbox != nil && i < kernels.QueueDepth; i++ {
		atomic.StoreUint64(&c.inbox.Parcels[i].Bytes, 0)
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
		c.own.ledgers[rank].signals[e.signal].arrived.Store(e.value)
	case d != nil && uint64(e.signal) < uint64(len(d.signals)):
		d.signals[e.signal].Add(e.value)
	default:
		return fault.New(fault.Internal, "rank %d sent signal %d, which does not exist", rank, e.signal)
	}
	return nil
}

func (c *Comm) land(g cuda.Context, s cuda.Stream, hold kernels.Hold) error {
	argument := kernels.Land{Status: onGPU(c.own.pinned, &c.own.status), Drain: c.table + drainAt, Hold: hold}
	return g.Launch(s, c.functions[kernels.LandParcels], cuda.Grid{X: 1, Y: 1, Threads: kernels.Threads}, kernels.Bytes(&argument))
}

// landAll empties the inbox when no waiter does, which keeps the backlog short. No stream depends on it.
func (c *Comm) landAll(landed cuda.Event) {
	const waitersTurn = 200 * time.Microsecond
	for {
		select {
		case <-c.arrivals:
		case <-c.life.Done():
			return
		}
		time.Sleep(waitersTurn)
		needed := false
		err := c.lease.Do(true, func(g cuda.Context) error {
			needed = c.inbox.Taken.Load() < c.own.status.Accepted.Load()
			if !needed {
				return nil
			}
			c.lease.Mark(c.side)
			return c.land(g, c.side, kernels.Hold{})
		})
		if err == nil && needed {
			err = c.finish(c.life, true, landed)
		}
		if err != nil && c.life.Err() == nil {
			c.Fail(err)
		}
	}
}
