package core

import (
	"context"
	"time"
)

// backoff paces a poll outside the data path.
type backoff time.Duration

func newBackoff() *backoff {
	first := backoff(50 * time.Microsecond)
	return &first
}

// wait returns false if ctx has ended.
func (b *backoff) wait(ctx context.Context) bool {
	select {
	case <-ctx.Done():
		return false
	case <-time.After(time.Duration(*b)):
		*b = min(2**b, backoff(watchEvery))
		return true
	}
}
