package shared

import (
	"slices"
	"time"

	"goccl/core/internal/cuda"
	"goccl/core/internal/fault"
)

// lock takes d.mu. Ranks that are threads on one GPU take it at every call, each for far less time than a sleep.
func (d *device) lock() {
	if d.crowded.Load() {
		for start := time.Now(); time.Since(start) < yieldFor; {
			for range 64 {
				if d.mu.TryLock() {
					return
				}
			}
		}
	}
	d.mu.Lock()
}

// session is a goroutine's hold on one device at a time: its lock and its context.
type session struct {
	device     *device
	background bool
}

var errClosed error = fault.New(fault.Internal, "the GPU was used after its last communicator was freed")

func (s *session) enter(d *device) error {
	if s.device == d {
		return nil
	}
	s.leave()
	d.lock()
	err := errClosed // Only the goroutine that advances pending calls can outlive the device.
	if !d.closed {
		err = d.Enter(s.background)
	}
	if err != nil {
		d.mu.Unlock()
		return err
	}
	s.device = d
	return nil
}

func (s *session) leave() {
	d := s.device
	if d == nil {
		return
	}
	s.device = nil
	defer d.mu.Unlock()
	defer d.Leave()
	d.recordMarks()
	d.hasPending.Store(len(d.pending) > 0 || d.relaying > 0)
	for _, o := range d.pending {
		o.handedOver.Store(o.pending && o.capture == nil)
	}
	if c := d.dozesOn; c != nil && (d.idleOn() != c || d.relaying > 0) {
		d.dozesOn = nil
		c.wake()
	}
	if !d.advancing && d.hasEagerSteps() {
		d.advancing = true
		fault.Go(d.failAll, d.advanceInBackground)
	}
}

// mark is a stream that got eager work since the device was entered.
type mark struct {
	comm   *Comm
	stream cuda.Stream
}

// mark notes that a stream got eager work, which may use the communicator's board and mappings until it has run.
func (d *device) mark(c *Comm, s cuda.Stream) {
	c.idle = false
	if m := (mark{c, s}); !slices.Contains(d.marks, m) {
		d.marks = append(d.marks, m)
	}
}

func (d *device) recordMarks() {
	for _, m := range d.marks {
		if err := m.comm.record(d, m.stream); err != nil {
			m.comm.params.Fail(err)
		}
	}
	clear(d.marks)
	d.marks = d.marks[:0]
}

func (c *Comm) record(d *device, s cuda.Stream) (err error) {
	marker, ok := c.markers[s]
	if !ok {
		if marker, err = d.NewEvent(); err != nil {
			return err
		}
		c.markers[s] = marker
	}
	c.idle = false
	return d.Record(s, marker, false)
}

// wait and write collect stream memory operations, which flush enqueues.
func (d *device) wait(flag cuda.Ptr, value uint32) {
	d.ops = append(d.ops, cuda.FlagOp{Addr: flag, Value: value, Wait: true})
}

func (d *device) write(flag cuda.Ptr, value uint32) {
	d.ops = append(d.ops, cuda.FlagOp{Addr: flag, Value: value})
}

func (d *device) flush(s cuda.Stream) error {
	ops := d.ops
	d.ops = d.ops[:0]
	return d.Flags(s, ops)
}
