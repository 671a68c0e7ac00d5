package device

import (
	"slices"

	"go.uber.org/zap"

	"goccl/core/internal/call"
	"goccl/core/internal/cuda"
	"goccl/core/internal/exec"
)

// Executor is an exec.Executor among which package gpu chooses for a communicator. It runs on a Comm, which sets the terms of
// the methods of exec.Executor:
//
//   - Post gets requests for which CallOf works. It, and the Op's Launch and Finish, use the Session of the call's Group. An Op
//     sets the Group's Started as soon as a call cannot be taken back. Package gpu fails the communicators after an error.
//   - Waiting and Abort are called with Comm.Mu held. Abort is called once.
//   - Close is called by the reclaimer, in a Session, when nothing on the GPU can use the executor's memory.
//
// The last three are called only after the executor has attached itself to the Comm.
type Executor interface {
	exec.Executor
	Client

	// Fit says whether it suits a kind of call, on ranks that are placed so. It is asked only about Send and AllReduce, which stand
	// for all messages and all collectives.
	Fit(Placement, call.Kind) Fit

	// Start attaches the executor to its Comm, and takes its set-up as far as it can without waiting for another rank. It is
	// called outside a Session, until it is ready.
	Start() (ready bool, err error)

	// Describe says how it moves data, for the log.
	Describe() (how string, details []zap.Field)
}

// Placement is what is known so far of the ranks' GPUs. A rank's GPU is not known before its first call. Ranks that have no
// control block, such as those on several hosts, never learn any: for them Known stays zero.
type Placement struct {
	Ranks int // in the communicator
	Known int // ranks whose GPU is known
	GPUs  int // different GPUs among those

	OnlyOneGPU bool // every rank sees the same GPU, and no other
}

// Fit is an executor's answer to a Placement.
type Fit uint8

// The answers.
const (
	Unfit  Fit = iota
	MayFit     // it depends on the ranks whose GPUs are not yet known
	Fits
)

// Client has work or memory on a Comm's GPU. The reclaimer and the deadlock rule learn about those through it. Unless a method
// says otherwise, it is called with the device's lock. Embed IdleClient for the methods that do not apply.
type Client interface {
	// Spinning reports whether one of its kernels may be waiting for another rank. It may be called with no lock.
	Spinning() bool
	// MayHoldAStream reports whether a stream may be waiting for one of its eager calls. Comm.Mu is held too.
	MayHoldAStream() bool
	// ServesUserKernels reports whether kernels that goccl did not launch may wait for other ranks through it.
	ServesUserKernels() bool
	// Busy reports whether such a kernel, or a replay of a graph, may be waiting now.
	Busy() bool

	// DropGraphs frees what it held for graphs that are now Destroyed. Comm.Mu is held too. An error fails the communicator.
	DropGraphs() error
	// Stuck reports whether a replay has been waiting since it was last asked. Comm.Mu is held too.
	Stuck() bool
	// Poll is called in a Session at each of the reclaimer's sweeps.
	Poll()
	// HasGarbage reports whether Collect has anything to free.
	HasGarbage() bool
	// Collect frees it, in a Session, while the GPU is quiescent. Final is set when the communicator itself is being freed.
	Collect(gpu cuda.Context, final bool)
	// InUse reports whether another rank of this process still needs its memory. Comm.Mu is held too.
	InUse() bool
	// Allocated is the bytes of GPU memory that it holds.
	Allocated() int
}

// IdleClient is a Client with no work and no memory.
type IdleClient struct{}

func (IdleClient) Spinning() bool             { return false }
func (IdleClient) MayHoldAStream() bool       { return false }
func (IdleClient) ServesUserKernels() bool    { return false }
func (IdleClient) Busy() bool                 { return false }
func (IdleClient) DropGraphs() error          { return nil }
func (IdleClient) Stuck() bool                { return false }
func (IdleClient) Poll()                      {}
func (IdleClient) HasGarbage() bool           { return false }
func (IdleClient) Collect(cuda.Context, bool) {}
func (IdleClient) InUse() bool                { return false }
func (IdleClient) Allocated() int             { return 0 }

// Attach adds a client, unless it is there already. It needs Mu.
func (c *Comm) Attach(client Client) {
	if clients := c.Clients(); !slices.Contains(clients, client) {
		c.clients.Store(new(append(slices.Clone(clients), client)))
	}
}

// Clients are in the order in which they were attached. It needs no lock.
func (c *Comm) Clients() []Client {
	if clients := c.clients.Load(); clients != nil {
		return *clients
	}
	return nil
}

// Executors yields the clients that are executors.
func (c *Comm) Executors(yield func(Executor) bool) {
	for _, client := range c.Clients() {
		if e, ok := client.(Executor); ok && !yield(e) {
			return
		}
	}
}

func (c *Comm) anyClient(is func(Client) bool) bool { return slices.ContainsFunc(c.Clients(), is) }
