package control

import (
	"context"
	"time"

	"github.com/pkg/errors"
)

// pollInterval is how often a waiter calls ctx.Err, which may be the only way that its Context tells of its end.
const pollInterval = 100 * time.Millisecond

var errExpired = errors.New("time is up")

// condition wakes those who wait for a change in state that the node's lock guards. The zero value is ready.
type condition struct{ next chan struct{} }

func (e *condition) signal() {
	if e.next != nil {
		close(e.next)
		e.next = nil
	}
}

// await waits until done, which it calls under the node's lock, is true. It fails with ctx.Err(), which it calls only
// on this goroutine, or with errExpired once it has spent all of *budget. A nil budget has no end. Time during which
// the process was suspended costs little, so that a suspended job can resume.
func (n *node) await(ctx context.Context, e *condition, budget *time.Duration, done func() bool) error {
	poll := time.NewTicker(pollInterval)
	defer poll.Stop()
	for last := time.Now(); ; {
		var changed chan struct{}
		n.locked(func() {
			if !done() {
				if e.next == nil {
					e.next = make(chan struct{})
				}
				changed = e.next
			}
		})
		if changed == nil {
			return nil
		}
		if budget != nil {
			if *budget <= 0 {
				return errExpired
			}
			poll.Reset(min(*budget, pollInterval))
		}
		select {
		case <-changed:
		case <-ctx.Done():
		case <-poll.C:
		}
		if err := ctx.Err(); err != nil {
			return err
		}
		if now := time.Now(); budget != nil {
			*budget -= min(now.Sub(last), 2*pollInterval)
			last = now
		}
	}
}

// awaitAtMost is await for a short time that nothing can cut shorter.
func (n *node) awaitAtMost(e *condition, limit time.Duration, done func() bool) {
	_ = n.await(context.Background(), e, &limit, done) // callers go on either way
}

// sleep reports whether d passed before ctx ended.
func sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-time.After(d):
		return true
	case <-ctx.Done():
		return false
	}
}

// notify leaves a token in a channel of capacity one.
func notify(c chan struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}
