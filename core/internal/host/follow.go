package host

// Every driver competes for the engine's lock, and every sleeping one wakes whenever a call finishes. With thousands of
// threads that each wait for a call, that would cost each call thousands of wake-ups. So beyond a few drivers, a thread
// becomes a follower: it leaves the work to the drivers, and sleeps until its own call has finished.

import (
	"context"
	"slices"
	"sync"
	"time"

	"goccl/internal/clock"
)

// maxDrivers bounds the drivers that are awake, and also those that are asleep.
const maxDrivers = 8

// follower is a thread's means to sleep until one task has finished.
type follower struct {
	woken chan struct{} // has room for one value
	timer *time.Timer
}

var spareFollowers = sync.Pool{New: func() any {
	f := &follower{woken: make(chan struct{}, 1), timer: time.NewTimer(time.Hour)}
	f.timer.Stop()
	return f
}}

func (f *follower) wake() {
	select {
	case f.woken <- struct{}{}:
	default:
	}
}

// follow returns, unlocked, when d.current has finished or with ctx's error.
func (d *driver) follow(ctx context.Context) error {
	t := d.current
	f := spareFollowers.Get().(*follower)
	t.followers = append(t.followers, f)
	t.comm.Stalled()
	d.stopYielding()
	d.waiters--
	d.wakeAnotherDriver()
	d.unlock()
	defer func() { // ctx.Err may run the user's code, which may panic
		d.lock()
		d.waiters++
		t.followers = slices.DeleteFunc(t.followers, func(other *follower) bool { return other == f })
		f.timer.Stop()
		spareFollowers.Put(f)
		d.unlock()
	}()
	return f.await(ctx, t)
}

func (f *follower) await(ctx context.Context, t *Task) error {
	for !t.Done() {
		limit := longestSleep
		if left, limited := clock.Remaining(ctx); limited {
			limit = min(limit, left)
		}
		if limit <= 0 {
			return context.DeadlineExceeded
		}
		if ctx != context.Background() { // some contexts tell of their end only through Err
			f.timer.Reset(limit)
		}
		select {
		case <-f.woken:
		case <-f.timer.C:
			if err := ctx.Err(); err != nil {
				return err
			}
		}
	}
	return nil
}
