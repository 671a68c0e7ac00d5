package gpu

import (
	"context"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"goccl/core/internal/call"
	"goccl/core/internal/cuda"
	"goccl/core/internal/exec"
	"goccl/core/internal/gpu/rma"
	"goccl/core/internal/gpu/shared"
	"goccl/core/internal/host"
	"goccl/internal/clock"
)

var (
	_ exec.Executor  = (*Comm)(nil)
	_ exec.Inspector = (*Comm)(nil)
)

// Members is what a Comm needs to know of its communicator's ranks.
type Members interface {
	exec.Owner

	// AllGather gives every rank a short note from each, over the control plane. If it fails, so does the communicator.
	AllGather(ctx context.Context, purpose string, note []byte) ([][]byte, error)

	// Exited reports whether a rank's process has ended without leaving the communicator.
	Exited(rank int) bool

	// DepartedAt is when this rank learned that another had gone, or zero. orderly says that it destroyed a healthy communicator.
	DepartedAt(rank int) (at clock.Time, orderly bool)
}

// Registry is the allocations that a program has registered with a communicator. It passes to the one that resumes it.
type Registry = shared.Registry

// Params is what a Comm needs from its communicator before the ranks have met.
type Params struct {
	Rank, Size  int
	Log         *zap.Logger
	Members     Members
	Registry    *Registry
	Timeout     time.Duration // for waits that are not calls
	HoldTimeout time.Duration // how long a failed call holds its stream before it traps

	// Watch asks the monitor to poll Waiting. It never blocks.
	Watch func()

	// NewHostComm makes a channel for data that goes through host memory. It calls stalled when one of its calls may wait for long.
	NewHostComm func(stalled func()) *host.Comm
}

// Comm is one rank's calls on CUDA memory. Only PeerInfo, Abort, ReleaseStreams, Close and the methods of exec.Inspector may be
// used before Connect has succeeded.
type Comm struct {
	params  Params
	process *Process

	relay       *host.Comm  // runs the parts of calls that go through host memory
	relays      atomic.Bool // there may be some
	rmaWasLast  atomic.Bool // the latest call was one-sided
	connectedTo atomic.Pointer[executors]
}

// executors exist once the ranks have connected.
type executors struct {
	shared *shared.Comm
	rma    *rma.Comm
}

// NewComm makes no driver call: the first call on CUDA memory binds a GPU.
func (p *Process) NewComm(params Params) *Comm {
	return &Comm{params: params, process: p, relay: params.NewHostComm(params.Watch)}
}

func (c *Comm) shared() *shared.Comm { return c.connectedTo.Load().shared }

// RMA has the communicator's windows and device communicators.
func (c *Comm) RMA() *rma.Comm { return c.connectedTo.Load().rma }

// Register lets other processes keep the allocation that holds addr mapped, until deregister is called.
func (c *Comm) Register(addr cuda.Ptr) (deregister func(), err error) {
	return c.shared().Register(addr)
}

// Check fails the communicator if a kernel has seen a failure before the host has heard of it.
func (c *Comm) Check() {
	if e := c.connectedTo.Load(); e != nil {
		e.shared.Check()
		e.rma.Check()
	}
}

// Abort wakes everything that waits. The streams of failed calls stay held.
func (c *Comm) Abort() {
	c.relay.Abort()
	if e := c.connectedTo.Load(); e != nil {
		e.rma.Abort()
		e.shared.Abort(c.params.Members.Exited)
	}
}

// Close releases the streams. What the GPU or a graph may still use is freed in the background.
func (c *Comm) Close() {
	c.relay.Close()
	if e := c.connectedTo.Load(); e != nil {
		e.rma.Close()
		e.shared.Close()
	}
}

// Freed reports whether a closed Comm holds nothing any more.
func (c *Comm) Freed() bool { return c.shared().Freed() }

// Allocated is the bytes that goccl has allocated on the communicator's GPU.
func (c *Comm) Allocated() int { return c.shared().Allocated() + c.RMA().Allocated() }

// Captured reports whether a CUDA graph has one of its calls.
func (c *Comm) Captured() bool { return c.shared().Captured() }

// ReplaysQueued reports whether a graph has been launched whose calls have yet to end.
func (c *Comm) ReplaysQueued() bool { return c.shared().ReplaysQueued() }

// ReleaseStreams lets the streams of a failed communicator go on.
func (c *Comm) ReleaseStreams() {
	if e := c.connectedTo.Load(); e != nil {
		e.shared.ReleaseStreams()
	}
}

// SetHoldTimeout replaces Params.HoldTimeout.
func (c *Comm) SetHoldTimeout(limit time.Duration) { c.shared().Holds().SetLimit(limit) }

// Calls counts the calls so far, for TrapFirst.
func (c *Comm) Calls() uint64 { return c.shared().Holds().Calls() }

// TrapFirst has the first so many calls trap as soon as they fail. It is false if the streams have been released already.
func (c *Comm) TrapFirst(calls uint64) bool { return c.shared().Holds().TrapFirst(calls) }

// CancelTraps undoes TrapFirst.
func (c *Comm) CancelTraps() { c.shared().Holds().CancelTraps() }

// HoldStream follows a call that returned an error. If that is the communicator's failure, the stream is held as if the call had
// failed on the GPU, so that a program which ignores the error does not go on either.
func (c *Comm) HoldStream(failed *call.Call, stream uintptr) {
	if c.params.Members.Failure() != nil {
		c.shared().HoldStream(failed, stream)
	}
}
