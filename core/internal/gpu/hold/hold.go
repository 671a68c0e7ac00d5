package hold

import (
	"context"
	"math"
	"sync"
	"sync/atomic"
	"time"
	"unsafe"

	"go.uber.org/zap"

	"goccl/core/internal/cuda"
	"goccl/core/internal/fault"
	"goccl/core/internal/gpu/kernels"
	"goccl/core/internal/gpu/poll"
	"goccl/internal/clock"
)

// states is the pinned memory. Calls in graphs have a state of their own, because a release must not cover later replays.
type states struct{ eager, replays kernels.HoldState }

func (s *states) both() [2]*kernels.HoldState { return [2]*kernels.HoldState{&s.eager, &s.replays} }

const everyCall = math.MaxUint64

// Controller answers the kernels of one rank of a communicator. Its methods are safe for concurrent use, and never block.
type Controller struct {
	log   *zap.Logger
	calls atomic.Uint64
	addr  atomic.Uint64 // of the states, on the GPU

	mu        sync.Mutex
	pinned    *states       // nil before Attach and after Detach
	gpu       GPU           // set by Attach, before any goroutine reads it
	limit     time.Duration // on a hold
	trapBelow uint64        // the calls that the program wants trapped if they fail
	cause     error         // nil until the communicator fails
	released  bool
	expired   bool // a stream was held for the limit
}

// New returns a controller that traps once a stream has been held for limit.
func New(limit time.Duration, log *zap.Logger) *Controller {
	return &Controller{limit: limit, log: log}
}

// Limit is how long a stream is held before it traps.
func (c *Controller) Limit() time.Duration {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.limit
}

// SetLimit changes that time.
func (c *Controller) SetLimit(limit time.Duration) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.limit = limit
}

// Attach gives the controller zeroed pinned memory, and its address on the GPU. It must precede any kernel that can hold.
func (c *Controller) Attach(memory []byte, addr cuda.Ptr, gpu GPU) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.gpu = gpu
	c.pinned = (*states)(unsafe.Pointer(&memory[0]))
	c.addr.Store(uint64(addr))
	if c.cause == nil {
		return
	}
	c.arm()
	if c.released { // No graph can have been launched yet, so every replay comes after the release.
		c.pinned.eager.Released.Store(1)
		c.pinned.replays.TrapBelow.Store(everyCall)
	}
	fault.Go(c.logPanic, c.watch)
}

// Attached reports whether Attach has been called.
func (c *Controller) Attached() bool { return c.addr.Load() != 0 }

// Detach takes the pinned memory back, once no kernel can use it.
func (c *Controller) Detach() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.pinned = nil
}

// Number counts a call, and returns how many came before it.
func (c *Controller) Number() uint64 { return c.calls.Add(1) - 1 }

// Calls is the number of calls so far.
func (c *Controller) Calls() uint64 { return c.calls.Load() }

// Argument is what the last kernel of a call needs in order to hold its stream.
func (c *Controller) Argument(call uint64, captured bool) kernels.Hold {
	state := cuda.Ptr(c.addr.Load())
	if captured {
		state += cuda.Ptr(unsafe.Offsetof(states{}.replays))
	}
	return kernels.Hold{State: state, Call: call}
}

// TrapFirst has the first so many calls trap as soon as they fail, even if the streams are released afterwards. It returns false
// if it comes too late, because they have been released already.
func (c *Controller) TrapFirst(calls uint64) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.released {
		return false
	}
	c.trapBelow = max(c.trapBelow, min(calls, c.Calls()))
	if c.cause != nil {
		c.arm()
	}
	return true
}

// CancelTraps undoes TrapFirst, unless the communicator has failed. A program does this before it fails the calls itself.
func (c *Controller) CancelTraps() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.cause == nil {
		c.trapBelow = 0
	}
}

// Fail tells the controller of the communicator's failure. Until then no kernel traps, so the cause is always known first.
func (c *Controller) Fail(cause error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.cause != nil {
		return
	}
	c.cause = cause
	if c.pinned != nil {
		c.arm()
		fault.Go(c.logPanic, c.watch)
	}
}

// arm tells the kernels which calls trap. It needs mu.
func (c *Controller) arm() {
	if c.pinned == nil {
		return
	}
	for _, state := range c.pinned.both() {
		state.TrapBelow.Store(max(state.TrapBelow.Load(), c.trapBelow))
	}
}

// Release lets the streams of a failed communicator go on, and reports whether this call did so. The caller must then see to it
// that later replays trap: at once with TrapReplays, or in stream order with TrapReplaysOp.
func (c *Controller) Release() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.cause == nil || c.released {
		return false
	}
	c.released = true
	if c.pinned != nil {
		c.pinned.eager.Released.Store(1)
		c.pinned.replays.Released.Store(1)
	}
	return true
}

// Released reports whether Release has taken effect.
func (c *Controller) Released() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.released
}

// ReleaseEager is for a communicator that is destroyed without having failed. Its graphs may still be replayed.
func (c *Controller) ReleaseEager() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.pinned != nil {
		c.pinned.eager.Released.Store(1)
	}
}

// TrapReplays has every failed call in a graph trap from now on.
func (c *Controller) TrapReplays() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.pinned != nil {
		c.pinned.replays.TrapBelow.Store(everyCall)
	}
}

// TrapReplaysOp is TrapReplays as a stream's write. It sets the high half of the word, which puts that above any call's number.
func (c *Controller) TrapReplaysOp() cuda.FlagOp {
	const highHalf = 4
	word := c.Argument(0, true).State + cuda.Ptr(unsafe.Offsetof(kernels.HoldState{}.TrapBelow))
	return cuda.FlagOp{Addr: word + highHalf, Value: math.MaxUint32}
}

// Holding reports whether a kernel is waiting for an answer. Whatever waits for the whole GPU would then wait for it too.
func (c *Controller) Holding() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.holding()
}

func (c *Controller) holding() bool {
	if c.pinned == nil {
		return false
	}
	held := false
	for _, state := range c.pinned.both() {
		if state.Trapping.Load() != 0 {
			return false
		}
		held = held || state.Holding.Load() != 0 && state.Released.Load() == 0
	}
	return held
}

// watch runs from the failure until a kernel traps or the memory is detached. Nothing can wake a host when the GPU writes to
// pinned memory, so it polls: often at first, when a trap is most likely.
func (c *Controller) watch() {
	const slowest = 100 * time.Millisecond
	var heldSince clock.Time
	var traps bool
	_ = poll.Until(context.Background(), slowest, func() (over bool) { // only its context could make it fail
		over, traps = c.check(&heldSince)
		return over
	})
	if traps {
		c.trap()
	}
}

// check reports whether the watch is over, and whether a kernel is about to trap. The limit runs from when a stream is first held, not
// from the failure: a program that learns of an old failure from a new call must still get its time to abort.
func (c *Controller) check(heldSince *clock.Time) (over, traps bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.pinned == nil {
		return true, false
	}
	if c.pinned.eager.Trapping.Load()|c.pinned.replays.Trapping.Load() != 0 {
		c.explainTrap()
		return true, true
	}
	switch {
	case !c.holding():
	case heldSince.IsZero():
		*heldSince = clock.Now()
	case clock.Since(*heldSince) >= c.limit:
		c.expired, c.trapBelow = true, everyCall
		c.arm()
	}
	return false, false
}

// explainTrap logs why the context is about to fault, since CUDA's own error says only that an address was illegal. It needs mu.
func (c *Controller) explainTrap() {
	why := "the program has enqueued work behind a failed call. To catch such a failure and keep the GPU in a torch program, " +
		"set TORCH_NCCL_BLOCKING_WAIT=1"
	if c.expired {
		why = "a failed call has held its stream for " + c.limit.String() + ", and the program has not aborted, revoked, " +
			"shrunk or destroyed the communicator"
	} else if c.pinned.replays.Trapping.Load() != 0 && c.pinned.replays.TrapBelow.Load() > c.Calls() {
		why = "a CUDA graph was replayed after its communicator had ended"
	}
	c.log.Error("faulting the CUDA context, so that no wrong result is used: " + why +
		". CUDA will call this an illegal memory access.\n  The cause: " + fault.From(c.cause).Message)
}

func (c *Controller) logPanic(err error) { c.log.Error(err.Error()) }
