package gpu

import (
	"context"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"goccl/core/internal/call"
	"goccl/core/internal/cuda"
	"goccl/core/internal/exec"
	"goccl/core/internal/gpu/conn"
	"goccl/core/internal/gpu/device"
	"goccl/core/internal/gpu/proxy"
	"goccl/core/internal/gpu/rma"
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
type Registry = device.Registry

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

	// NewHostComm makes a channel over the links. It calls stalled when one of its calls may wait for long.
	NewHostComm func(stalled func()) *host.Comm
}

// Comm is one rank's calls on CUDA memory. Only PeerInfo, DeliverNote, Abort, ReleaseStreams, Close and the methods of exec.Inspector may be
// used before Connect has succeeded.
type Comm struct {
	params  Params
	process *Process

	host            *host.Comm // carries the proxy's frames, and what the ranks exchange at their first collective
	proxy           *proxy.Proxy
	inbox           conn.Inbox
	executors       atomic.Pointer[executors] // nil until the ranks have connected
	lastWasOneSided atomic.Bool
}

// NewComm makes no driver call: the first call on CUDA memory binds a GPU.
func (p *Process) NewComm(params Params) *Comm {
	c := &Comm{params: params, process: p, host: params.NewHostComm(params.Watch)}
	c.proxy = proxy.New(c.host, func(err error) { go params.Members.Fail(err) })
	return c
}

// DeliverNote takes a note from a rank of this host, and takes over its memory. It does not block.
func (c *Comm) DeliverNote(note, memory []byte) { c.inbox.Deliver(note, memory) }

func (c *Comm) device() *device.Comm { return c.executors.Load().Comm }

// RMA has the communicator's windows and device communicators.
func (c *Comm) RMA() *rma.Comm { return c.executors.Load().oneSided }

// Register lets other processes keep the allocation that holds addr mapped, until deregister is called.
func (c *Comm) Register(addr cuda.Ptr) (deregister func(), err error) {
	return c.device().Register(addr)
}

// Check fails the communicator if a kernel has seen a failure before the host has heard of it.
func (c *Comm) Check() {
	if e := c.executors.Load(); e != nil {
		e.check()
		e.oneSided.Check()
	}
}

// Abort wakes everything that waits. The streams of failed calls stay held.
func (c *Comm) Abort() {
	c.host.Abort()
	if e := c.executors.Load(); e != nil {
		e.oneSided.Abort()
		e.AbortAll()
	}
}

// Close releases the streams. What the GPU or a graph may still use is freed in the background.
func (c *Comm) Close() {
	c.host.Close()
	c.proxy.Close()
	c.inbox.Close()
	if e := c.executors.Load(); e != nil {
		e.oneSided.Close()
		e.Destroy()
	}
}

// Freed reports whether a closed Comm holds nothing any more.
func (c *Comm) Freed() bool { return c.device().Freed() }

// Allocated is the bytes that goccl has allocated on the communicator's GPU.
func (c *Comm) Allocated() int { return c.device().TotalAllocated() }

// Captured reports whether a CUDA graph has one of its calls.
func (c *Comm) Captured() bool { return c.device().Captured() }

// ReplaysQueued reports whether a graph has been launched whose calls have yet to end.
func (c *Comm) ReplaysQueued() bool { return c.device().ReplaysQueued() }

// ReleaseStreams lets the streams of a failed communicator go on.
func (c *Comm) ReleaseStreams() {
	if e := c.executors.Load(); e != nil {
		e.ReleaseStreams()
	}
}

// SetHoldTimeout replaces Params.HoldTimeout.
func (c *Comm) SetHoldTimeout(limit time.Duration) { c.device().Holds.SetLimit(limit) }

// Calls counts the calls so far, for TrapFirst.
func (c *Comm) Calls() uint64 { return c.device().Holds.Calls() }

// TrapFirst has the first so many calls trap as soon as they fail. It is false if the streams have been released already.
func (c *Comm) TrapFirst(calls uint64) bool { return c.device().Holds.TrapFirst(calls) }

// CancelTraps undoes TrapFirst.
func (c *Comm) CancelTraps() { c.device().Holds.CancelTraps() }

// HoldStream follows a call that returned an error. If that is the communicator's failure, the stream is held as if the call had
// failed on the GPU, so that a program which ignores the error does not go on either.
func (c *Comm) HoldStream(failed *call.Call, stream uintptr) {
	if e := c.executors.Load(); e != nil {
		e.HoldStream(failed, cuda.Stream(stream))
	}
}
