package rounds

import (
	"sync"

	"goccl/core/internal/cuda"
	"goccl/core/internal/gpu/device"
	"goccl/core/internal/gpu/kernels"
)

// EveryNeed is for Waker.Ring.
const EveryNeed = 1<<kernels.Needs - 1

// Wake is the flag that a call waits on between its rounds. Calls that run one after another may share one.
type Wake struct {
	*kernels.Wake
	Addr cuda.Ptr
	Comm *device.Comm
}

// Waker raises the flags of all of a GPU's calls. That spans communicators, since any round may move any started message. Its methods
// are safe for concurrent use, and make no driver call.
type Waker struct {
	mu       sync.Mutex
	provided map[Wake]uint8 // the needs for which a bell has rung since the flag was last raised
	rung     chan struct{}
}

// WakerOf returns a GPU's.
func WakerOf(d *device.Device) *Waker { return device.StateOf[Waker](d) }

// Add must precede the first round that uses a flag.
func (w *Waker) Add(wake Wake) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.provided == nil {
		w.provided = map[Wake]uint8{}
	}
	if _, known := w.provided[wake]; !known {
		w.provided[wake] = 0
	}
	if wake.Comm.Aborted() {
		wake.Released.Store(1)
	}
}

// Remove follows the last.
func (w *Waker) Remove(wake Wake) {
	w.mu.Lock()
	defer w.mu.Unlock()
	delete(w.provided, wake)
}

// Ring notes that some needs have been provided, which may be none, and raises the flags of the calls that have paused for them. A
// kernel says what it needs only as it pauses, which may be after the bell. So this must be called often while calls are under way.
func (w *Waker) Ring(needs uint8) {
	w.mu.Lock()
	defer w.mu.Unlock()
	for wake, provided := range w.provided {
		provided |= needs
		for need := range kernels.Needs {
			if provided>>need&1 != 0 && wake.Wants[need].Load() != 0 {
				provided = 0
				wake.Wants[kernels.Data].Store(0)
				wake.Wants[kernels.Room].Store(0)
				wake.Go.Store(1)
			}
		}
		w.provided[wake] = provided
	}
	if needs != 0 {
		select {
		case w.rung <- struct{}{}:
		default:
		}
	}
}

// Rung has a value after each Ring that provided anything.
func (w *Waker) Rung() <-chan struct{} {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.rung == nil {
		w.rung = make(chan struct{}, 1)
	}
	return w.rung
}

// Release ends every wait of a communicator's rounds, for good, and forgets its flags.
func (w *Waker) Release(c *device.Comm) {
	w.mu.Lock()
	defer w.mu.Unlock()
	for wake := range w.provided {
		if wake.Comm == c {
			wake.Released.Store(1)
			delete(w.provided, wake)
		}
	}
}
