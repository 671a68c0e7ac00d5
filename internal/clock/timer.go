package clock

import (
	"sync"
	"time"
)

// Timer is a time.Timer that does not count the time during which the process is stopped. A pending Timer makes the process
// wake four times a second, so stop one that is no longer needed. For a pause between attempts, which may safely end early, use
// package time.
type Timer struct {
	C <-chan struct{} // receives a value when the timer expires; nil for AfterFunc

	expired chan struct{} // the sending side of C
	f       func()

	mu      sync.Mutex
	due     Time
	pending bool
	system  *time.Timer // fires no later than due; after a stop it is early, and is set again
}

// NewTimer returns a timer that sends on its channel once the process has run for d.
func NewTimer(d time.Duration) *Timer {
	expired := make(chan struct{}, 1)
	t := &Timer{C: expired, expired: expired}
	t.Reset(d)
	return t
}

// AfterFunc calls f on a goroutine of its own once the process has run for d.
func AfterFunc(d time.Duration, f func()) *Timer {
	t := &Timer{f: f}
	t.Reset(d)
	return t
}

// Reset makes the timer expire once the process has run for d from now. It reports whether the timer was pending. C receives
// nothing from an earlier setting afterwards.
func (t *Timer) Reset(d time.Duration) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	wasPending := t.stop()
	t.pending = true
	process.countTimers(1)
	t.due = Now().Add(d)
	if t.system == nil {
		t.system = time.AfterFunc(d, t.check)
	} else {
		t.system.Reset(d)
	}
	return wasPending
}

// Stop reports whether it kept the timer from expiring. C receives nothing afterwards.
func (t *Timer) Stop() bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.stop()
}

func (t *Timer) stop() bool {
	select {
	case <-t.expired:
	default:
	}
	if !t.pending {
		return false
	}
	t.pending = false
	t.system.Stop()
	process.countTimers(-1)
	return true
}

func (t *Timer) check() {
	if t.expire() && t.f != nil {
		t.f()
	}
}

// expire ends the timer if it is due, and reports whether it did.
func (t *Timer) expire() bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	if !t.pending {
		return false
	}
	left := Until(t.due)
	if left > 0 {
		t.system.Reset(left)
		return false
	}
	t.stop()
	if t.expired != nil {
		t.expired <- struct{}{}
	}
	return true
}
