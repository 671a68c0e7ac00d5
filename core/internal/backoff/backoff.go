package backoff

import (
	"context"
	"time"
)

const shortest, longest = 50 * time.Microsecond, 100 * time.Millisecond

// Backoff serves one poll. The zero value is ready.
type Backoff struct{ last time.Duration }

// Wait sleeps for the next pause. It returns false if ctx ends first.
func (b *Backoff) Wait(ctx context.Context) bool {
	b.last = min(max(2*b.last, shortest), longest)
	select {
	case <-ctx.Done():
		return false
	case <-time.After(b.last):
		return true
	}
}
