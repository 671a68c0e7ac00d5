package clock

import (
	"sync"
	"time"
)

// Conn is the part of net.Conn that LimitIO needs.
type Conn interface{ SetDeadline(time.Time) error }

// LimitIO is conn.SetDeadline on this clock: once the process has run for d, reads and writes fail with
// os.ErrDeadlineExceeded. The caller must call lift, which removes the limit even if it has been reached. Calls of lift after the
// first do nothing.
func LimitIO(conn Conn, d time.Duration) (lift func()) {
	var (
		mu              sync.Mutex
		lifted, reached bool
	)
	// SetDeadline fails only on a closed connection, whose reads and writes fail anyway.
	timer := AfterFunc(d, func() {
		mu.Lock()
		defer mu.Unlock()
		if !lifted {
			reached = true
			_ = conn.SetDeadline(time.Unix(1, 0))
		}
	})
	return func() {
		timer.Stop()
		mu.Lock()
		defer mu.Unlock()
		if reached && !lifted {
			_ = conn.SetDeadline(time.Time{})
		}
		lifted = true
	}
}
