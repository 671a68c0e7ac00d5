package poll

import (
	"cmp"
	"context"
	"time"

	"golang.org/x/sys/unix"

	"goccl/core/internal/fault"
	"goccl/internal/clock"
)

const (
	// YieldFor is how long a wait yields before it first sleeps. It outlasts the shortest sleep, which timer slack makes over
	// 50 µs. Otherwise a rank that once overslept would keep its peer waiting long enough to sleep too, and so on in turn.
	YieldFor = 150 * time.Microsecond

	longestSleep = 100 * time.Millisecond
	askEvery     = 20 * time.Millisecond // ctx.Err may call into an interpreter
)

// Backoff paces a loop that polls. It yields at first, and then sleeps for a small part of the time spent so far, which bounds
// both the delay and the load.
type Backoff struct {
	ctx               context.Context
	start, asked      time.Time
	shortest, longest time.Duration // bounds on a sleep; a zero longest is longestSleep
}

// New returns a Backoff for a loop that ends with ctx.
func New(ctx context.Context) Backoff { return Backoff{ctx: ctx} }

// NewAtMost is New for a loop that must never sleep for more than longest.
func NewAtMost(ctx context.Context, longest time.Duration) Backoff {
	return Backoff{ctx: ctx, longest: longest}
}

// Reset makes the polls frequent again. A loop calls it when it has made progress.
func (b *Backoff) Reset() { b.start = time.Time{} }

// Spent is the time since the first Wait after New or Reset.
func (b *Backoff) Spent() time.Duration {
	if b.start.IsZero() {
		return 0
	}
	return time.Since(b.start)
}

// Context is the one that ends the loop.
func (b *Backoff) Context() context.Context { return b.ctx }

// Wait pauses until the next poll. It returns the context's error once that has ended.
func (b *Backoff) Wait() error {
	now := time.Now()
	if b.start.IsZero() {
		b.start = now
	}
	spent := now.Sub(b.start)
	sleep, err := withinDeadline(b.ctx, min(max(spent/16, b.shortest), cmp.Or(b.longest, longestSleep)))
	if err != nil {
		return err
	}
	if spent > time.Millisecond && now.Sub(b.asked) > askEvery {
		b.asked = now
		if err := b.ctx.Err(); err != nil {
			return err
		}
	}
	switch {
	case spent < YieldFor && b.shortest == 0:
		Yield()
	case sleep < 2*time.Millisecond:
		Sleep(sleep)
	default: // A system call would keep the runtime's monitor awake.
		time.Sleep(sleep)
	}
	return nil
}

// Yield offers the core to other threads.
func Yield() { _, _, _ = unix.Syscall(unix.SYS_SCHED_YIELD, 0, 0, 0) }

// Sleep is for times below a millisecond, which time.Sleep would round up.
func Sleep(length time.Duration) {
	duration := unix.NsecToTimespec(int64(length))
	_ = unix.Nanosleep(&duration, nil)
}

func (b *Backoff) until(done func() bool) error {
	for !done() {
		if err := b.Wait(); err != nil {
			return err
		}
	}
	return nil
}

// Until calls done until it is true, at first often and in the end at the longest interval. If ctx ends first, it returns an
// error from Interrupted.
func Until(ctx context.Context, longest time.Duration, done func() bool) error {
	b := NewAtMost(ctx, longest)
	if err := b.until(done); err != nil {
		return Interrupted(err)
	}
	return nil
}

// Every calls done at a fixed interval until it is true.
func Every(interval time.Duration, done func() bool) {
	b := Backoff{ctx: context.Background(), shortest: interval, longest: interval}
	_ = b.until(done) // only its context could make it fail
}

// Interrupted turns a context's error into that of the call whose wait it ended.
func Interrupted(err error) error {
	code := fault.Aborted
	if err == context.DeadlineExceeded { //nolint:errorlint // a context returns this very value
		code = fault.Timeout
	}
	return fault.Wrap(code, err, "a call on CUDA memory stopped waiting for its peers")
}

// withinDeadline shortens a sleep so that it ends by the context's deadline. It fails if that has passed.
func withinDeadline(ctx context.Context, sleep time.Duration) (time.Duration, error) {
	left, ok := clock.Remaining(ctx)
	switch {
	case !ok:
		return sleep, nil
	case left <= 0:
		return 0, context.DeadlineExceeded
	default:
		return min(sleep, left), nil
	}
}
