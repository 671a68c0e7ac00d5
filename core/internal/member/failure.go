package member

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/pkg/errors"

	"goccl/core/internal/fault"
)

// firstFailure is final: every unfinished and later call returns it, on every rank.
type firstFailure struct {
	latch fault.Latch

	// idleAbort is an abort by this rank with no call pending. The other ranks are not told, since one of them may still be
	// finishing the last call.
	idleAbort atomic.Pointer[fault.Error]

	spreads  sync.Once
	spreadAt atomic.Pointer[time.Time]
	reported atomic.Bool // the user has been given it

	life context.Context
	end  context.CancelCauseFunc // ends life, with the failure as its cause
}

// Failure is the first failure, or nil. An error for the user must come from Err or Result instead.
func (v *View) Failure() error { return v.failure.latch.Err() }

// Latch lets an executor set the failure while it holds a lock. It must then have Spread called.
func (v *View) Latch() *fault.Latch { return &v.failure.latch }

// Life is a context that ends when the communicator fails or is destroyed.
func (v *View) Life() context.Context { return v.failure.life }

// UntilFailure returns a context that ends with ctx or with Life.
func (v *View) UntilFailure(ctx context.Context) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancelCause(ctx)
	stop := context.AfterFunc(v.Life(), func() { cancel(context.Cause(v.Life())) })
	return ctx, func() {
		stop()
		cancel(nil)
	}
}

// FailedWithin reports whether the communicator has failed, and no longer ago than that.
func (v *View) FailedWithin(d time.Duration) bool {
	at := v.failure.spreadAt.Load()
	return at != nil && time.Since(*at) < d
}

// Fail ends the communicator on every rank, unless it has ended already.
func (v *View) Fail(err error) {
	if v.failure.latch.Set(err) {
		v.Spread()
	}
}

// Revoke fails the communicator at this rank's own wish. The rank stays a member.
func (v *View) Revoke(cause *fault.Error) {
	cause = cause.WithFirstCause(v.FirstCauseOf(v.Rank))
	if v.hooks.Idle() {
		v.failure.idleAbort.CompareAndSwap(nil, cause)
	}
	v.failure.latch.Set(cause)
	_ = v.Err()
}

// Abort is Revoke, and then Leave.
func (v *View) Abort(cause *fault.Error) {
	v.Revoke(cause)
	v.Leave()
}

// Interrupt aborts the communicator because a call's context ended with cause.
func (v *View) Interrupt(cause error) {
	code := fault.Aborted
	if errors.Is(cause, context.DeadlineExceeded) {
		code = fault.Timeout
	}
	v.Abort(fault.Wrap(code, cause, "rank %d stopped waiting for a call, which aborted the communicator", v.Rank))
}

// AnnounceRevocation tells the other ranks of a Revoke that was kept quiet because no call was pending. It comes before this rank
// waits for them, since they would otherwise stay in their calls.
func (v *View) AnnounceRevocation() {
	if revoked := v.failure.idleAbort.Load(); revoked != nil {
		v.control().Fail(revoked)
	}
}

// Spread acts on a failure that this rank has set. It returns once the waiters have been woken, whoever woke them.
func (v *View) Spread() { v.spread(true) }

// spread logs the failure and wakes every waiter, once. If it arose here, and was not reported by another rank, it tells the other
// ranks too.
func (v *View) spread(aroseHere bool) {
	v.failure.spreads.Do(func() {
		err := fault.From(v.Failure())
		idleAbort := err == v.failure.idleAbort.Load()
		v.failure.spreadAt.Store(new(time.Now()))
		if attached := v.attached.Load(); attached != nil && aroseHere && !idleAbort {
			attached.Fail(err)
		}
		if !aroseHere || err.Code != fault.Aborted && !idleAbort {
			v.Log.Error(err.Message)
		}
		v.failure.end(err)
		v.hooks.Abort()
		if !v.Connected() {
			return
		}
		v.shareAsFirstCause(err)
		if !idleAbort {
			v.hooks.Failed()
		}
	})
}

// Result turns a call's error into the one to give the user: the first failure, if there is one. The user may exit at once, so it
// first makes sure that the other ranks know the cause. They would otherwise blame the exit.
func (v *View) Result(err error) error {
	if err == nil {
		return nil
	}
	first := v.Failure()
	if first == nil {
		return err
	}
	if !v.Reported() {
		v.Spread()
		v.flushParticipant()
		v.failure.reported.Store(true)
	}
	return first
}

// Err is the first failure as Result gives it to the user, or nil.
func (v *View) Err() error { return v.Result(v.Failure()) }

// Reported reports whether the user has been given the failure.
func (v *View) Reported() bool { return v.failure.reported.Load() }

// Close ends a communicator that this rank has left. If it had not failed, its later calls get fault.ErrDestroyed.
func (v *View) Close() {
	if v.failure.latch.Set(fault.ErrDestroyed) {
		v.failure.spreads.Do(func() { v.failure.end(fault.ErrDestroyed) })
	}
	v.spread(false)
	v.failure.reported.Store(true)
}
