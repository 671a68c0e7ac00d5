package clock

import (
	"context"
	"sync"
	"time"
)

// WithTimeout is context.WithTimeout on this clock.
//
// The context's Deadline method does not tell of the timeout, since a stop moves it. That also keeps gRPC and package net from
// enforcing it on the system's clock; they still end their work when the context ends. Code that polls asks Remaining.
func WithTimeout(parent context.Context, d time.Duration) (context.Context, context.CancelFunc) {
	return WithTimeoutCause(parent, d, context.DeadlineExceeded)
}

// WithDeadline is WithTimeout up to a reading of the clock.
func WithDeadline(parent context.Context, deadline Time) (context.Context, context.CancelFunc) {
	return WithTimeout(parent, Until(deadline))
}

// WithTimeoutCause is WithTimeout, and context.Cause returns cause once the time is up.
func WithTimeoutCause(parent context.Context, d time.Duration, cause error) (context.Context, context.CancelFunc) {
	c := &timeoutContext{done: make(chan struct{}), due: Now().Add(d)}
	c.Context, c.cancel = context.WithCancelCause(parent)
	if due, limited := dueOf(parent); limited && due.Before(c.due) {
		c.due = due
	}
	expire := func() { c.end(context.DeadlineExceeded, cause) }
	cancel := func() { c.end(context.Canceled, nil) }
	if d <= 0 {
		expire()
		return c, cancel
	}
	timer := AfterFunc(d, expire)
	context.AfterFunc(c.Context, func() {
		timer.Stop()
		cancel()
	})
	return c, cancel
}

// Remaining returns how long ctx has left, by a timeout from this package or by its Deadline. The result is not positive once the
// time is up, which may be a moment before ctx.Err says so. It allocates nothing, and does not call ctx.Err.
func Remaining(ctx context.Context) (left time.Duration, limited bool) {
	if due, ok := dueOf(ctx); ok {
		left, limited = Until(due), true
	}
	if deadline, ok := ctx.Deadline(); ok {
		if until := time.Until(deadline); !limited || until < left {
			left, limited = until, true
		}
	}
	return left, limited
}

// WithoutCancel is context.WithoutCancel, and also hides the parent's timeout from Remaining.
func WithoutCancel(parent context.Context) context.Context {
	return context.WithValue(context.WithoutCancel(parent), timeoutKey{}, nil)
}

// timeoutKey is the key under which a context's Value method returns the nearest timeoutContext.
type timeoutKey struct{}

func dueOf(ctx context.Context) (Time, bool) {
	c, ok := ctx.Value(timeoutKey{}).(*timeoutContext)
	if !ok || ctx.Done() == nil { // context.WithoutCancel passes values on, but not the timeout
		return Time{}, false
	}
	return c.due, true
}

// timeoutContext wraps a context that can be canceled, which follows the parent and keeps the cause. It has a done channel and
// an error of its own, since that context and all derived from it could only ever report context.Canceled.
type timeoutContext struct {
	context.Context
	cancel context.CancelCauseFunc
	due    Time // the earliest of its own timeout and its ancestors'
	done   chan struct{}

	once sync.Once
	err  error // set by once
}

func (c *timeoutContext) end(err, cause error) {
	c.once.Do(func() {
		c.err = err
		if parents := c.Context.Err(); parents != nil {
			c.err = parents
		}
		c.cancel(cause)
		close(c.done)
	})
}

func (c *timeoutContext) Done() <-chan struct{} { return c.done }

func (c *timeoutContext) Err() error {
	if c.Context.Err() == nil {
		return nil
	}
	c.end(context.Canceled, nil) // the parent may have ended only just now
	return c.err
}

func (c *timeoutContext) Value(key any) any {
	if key == (timeoutKey{}) {
		return c
	}
	return c.Context.Value(key)
}

// AfterFunc lets package context follow this context without a goroutine for each child.
func (c *timeoutContext) AfterFunc(f func()) (stop func() bool) {
	return context.AfterFunc(c.Context, f)
}
