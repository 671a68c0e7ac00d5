package poll

import (
	"context"
	"sync"
	"sync/atomic"
	"time"
)

// Event wakes goroutines of this process that would otherwise poll. The zero value is ready.
type Event struct {
	mu   sync.Mutex
	next chan struct{} // nil while nobody waits
}

// Signal wakes the goroutines that are in Await. The caller clears their busy flag first.
func (e *Event) Signal() {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.next != nil {
		close(e.next)
		e.next = nil
	}
}

// Await sleeps, if busy is still set, until the next signal or for a while. It returns the context's error.
func (e *Event) Await(ctx context.Context, busy *atomic.Bool) error {
	const askWithin = 500 * time.Millisecond // some contexts tell of their end only through Err
	e.mu.Lock()
	if e.next == nil {
		e.next = make(chan struct{})
	}
	next := e.next
	e.mu.Unlock()
	limit, err := withinDeadline(ctx, askWithin)
	if err != nil || !busy.Load() {
		return err
	}
	select {
	case <-next:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	case <-time.After(limit):
		return ctx.Err()
	}
}
