package device

import (
	"slices"
	"time"

	"goccl/core/internal/cuda"
	"goccl/core/internal/fault"
	"goccl/core/internal/gpu/poll"
)

// Session is a goroutine's hold on one device at a time: its lock and its context. The zero value holds none.
type Session struct {
	Device     *Device // the one that is held, or nil
	Background bool    // the goroutine is goccl's own, and so is refused once the process has begun to exit
	Moved      bool    // a call that waits on the host has made progress, so its caller should poll often again
}

var errClosed error = fault.New(fault.Internal, "the GPU was used after its last communicator was freed")

// Enter takes a device, after leaving any other.
func (s *Session) Enter(d *Device) error {
	if s.Device == d {
		return nil
	}
	s.Leave()
	d.lock()
	err := errClosed // Only the goroutine that advances pending calls can outlive the device.
	if !d.closed {
		err = d.Enter(s.Background)
	}
	if err != nil {
		d.mu.Unlock()
		return err
	}
	s.Device = d
	return nil
}

// Leave gives the device back, if one is held.
func (s *Session) Leave() {
	d := s.Device
	if d == nil {
		return
	}
	s.Device = nil
	defer d.mu.Unlock()
	defer d.Leave()
	d.recordMarks()
	d.hasPending.Store(d.Engine.Pending() || d.BackgroundCalls > 0)
	d.Engine.EndSession()
}

// Do calls f in a Session of its own.
func (d *Device) Do(background bool, f func() error) error {
	s := Session{Background: background}
	defer s.Leave()
	if err := s.Enter(d); err != nil {
		return err
	}
	return f()
}

// Locked calls f with the device's lock, but not its context. It is called outside a Session.
func (d *Device) Locked(f func()) {
	d.mu.Lock()
	defer d.mu.Unlock()
	f()
}

// lock takes d.mu. Ranks that are threads on one GPU take it at every call, each for far less time than a sleep, so they spin first.
func (d *Device) lock() {
	if d.Contended.Load() {
		for start := time.Now(); time.Since(start) < poll.YieldFor; {
			for range 64 {
				if d.mu.TryLock() {
					return
				}
			}
		}
	}
	d.mu.Lock()
}

// mark is a stream that has got eager work in the present Session. Eager work is work that is not being captured in a graph.
type mark struct {
	comm   *Comm
	stream cuda.Stream
}

// Mark notes that a stream has got eager work, which may use the communicator's memory until it has run. The Session records a
// marker event behind that work as it ends, and the reclaimer waits for the marker.
func (d *Device) Mark(c *Comm, s cuda.Stream) {
	c.idle = false
	if m := (mark{c, s}); !slices.Contains(d.marks, m) {
		d.marks = append(d.marks, m)
	}
}

func (d *Device) recordMarks() {
	for _, m := range d.marks {
		if err := m.comm.recordMarker(d, m.stream); err != nil {
			m.comm.Fail(err)
		}
	}
	clear(d.marks)
	d.marks = d.marks[:0]
}

func (c *Comm) recordMarker(d *Device, s cuda.Stream) (err error) {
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

// Idle reports whether the reclaimer has seen all of the communicator's eager work run. It needs the device's lock.
func (c *Comm) Idle() bool { return c.idle }
