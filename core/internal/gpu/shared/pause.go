package shared

import (
	"cmp"
	"context"
	"sync"
	"sync/atomic"
	"time"

	"goccl/internal/clock"
	"golang.org/x/sys/unix"
)

// pause paces a loop that polls: nothing can wake a host when the GPU writes a flag. It yields at first, then sleeps
// for a small part of the time spent so far, which bounds both the delay and the load.
type pause struct {
	ctx          context.Context
	start, asked time.Time
	longest      time.Duration // zero is longestSleep
}

const (
	// yieldFor outlasts the shortest sleep, which timer slack makes over 50 µs. Otherwise a rank that once overslept would keep
	// its peer waiting long enough to sleep too, and so on in turn.
	yieldFor = 150 * time.Microsecond

	longestSleep = 100 * time.Millisecond
	askEvery     = 20 * time.Millisecond // ctx.Err may call into an interpreter
)

func newPause(ctx context.Context) pause { return pause{ctx: ctx} }

// reset follows progress.
func (p *pause) reset() { p.start = time.Time{} }

// wait returns the context's error once it has ended.
func (p *pause) wait() error {
	now := time.Now()
	if p.start.IsZero() {
		p.start = now
	}
	spent := now.Sub(p.start)
	sleep := min(spent/16, cmp.Or(p.longest, longestSleep))
	if left, ok := clock.Remaining(p.ctx); ok {
		if left <= 0 {
			return context.DeadlineExceeded
		}
		sleep = min(sleep, left)
	}
	if spent > time.Millisecond && now.Sub(p.asked) > askEvery {
		p.asked = now
		if err := p.ctx.Err(); err != nil {
			return err
		}
	}
	switch {
	case spent < yieldFor:
		_, _, _ = unix.Syscall(unix.SYS_SCHED_YIELD, 0, 0, 0)
	case sleep < 2*time.Millisecond: // time.Sleep would round up to a millisecond.
		duration := unix.NsecToTimespec(int64(sleep))
		_ = unix.Nanosleep(&duration, nil)
	default: // A system call would keep the runtime's monitor awake.
		time.Sleep(sleep)
	}
	return nil
}

// event wakes goroutines that would otherwise poll. The zero value is ready.
type event struct {
	mu   sync.Mutex
	next chan struct{} // nil while nobody waits
}

func (e *event) signal() {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.next != nil {
		close(e.next)
		e.next = nil
	}
}

// await sleeps, if busy is still set, until the next signal or for a while. It returns the context's error.
func (e *event) await(ctx context.Context, busy *atomic.Bool) error {
	const askWithin = 500 * time.Millisecond // some contexts tell of their end only through Err
	e.mu.Lock()
	if e.next == nil {
		e.next = make(chan struct{})
	}
	next := e.next
	e.mu.Unlock()
	limit := askWithin
	if left, ok := clock.Remaining(ctx); ok {
		limit = min(limit, left)
		if limit <= 0 {
			return context.DeadlineExceeded
		}
	}
	if busy.Load() {
		select {
		case <-next:
		case <-ctx.Done():
			return ctx.Err()
		case <-time.After(limit):
			return ctx.Err()
		}
	}
	return nil
}
