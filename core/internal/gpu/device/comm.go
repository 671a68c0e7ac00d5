package device

import (
	"context"
	"math"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/pkg/errors"
	"go.uber.org/zap"

	"goccl/core/internal/call"
	"goccl/core/internal/cuda"
	"goccl/core/internal/exec"
	"goccl/core/internal/fault"
	"goccl/core/internal/gpu/hold"
	"goccl/core/internal/gpu/poll"
	"goccl/internal/clock"
)

// Params is what a Comm needs from its communicator.
type Params struct {
	Rank, Size int
	Log        *zap.Logger
	Owner      exec.Owner
	Watch      func()              // asks the monitor to poll the unfinished calls
	Local      func(rank int) bool // whether a rank is in this process
	Exited     func(rank int) bool // whether a rank's process has ended

	Directory
	Unmap       func() // called once nothing can touch the control block
	ViewsDiffer bool   // the ranks may not all see the same GPUs

	HoldLimit   time.Duration // how long a failed call holds its stream before it traps
	Registry    *Registry
	RegisterAll bool // all memory counts as registered
}

// Comm is one rank of a communicator on its GPU: the state that all of its executors share.
type Comm struct {
	Params
	Holds        *hold.Controller // answers the streams of failed calls; release them with ReleaseStreams, which minds graphs too
	HasLocalPeer bool             // another rank is in this process

	// These have a bit for each rank, and are zero without a control block.
	Everyone   uint64
	LocalRanks uint64 // those in this process
	NearRanks  uint64 // those of them that can reach all of its memory: the ones on its GPU

	// OffersBuffers is set if the ranks' kernels may tell each other of buffers to work on in place.
	OffersBuffers atomic.Bool

	process  *Process
	tracker  tracker
	clients  atomic.Pointer[[]Client] // replaced under Mu, never changed
	orphaned atomic.Bool              // it was aborted after it had been destroyed

	binding sync.Mutex
	device  atomic.Pointer[Device] // nil until the first call

	// Mu guards the next fields, and the executors' lists of calls. It nests inside the device's lock.
	Mu             sync.Mutex
	users          int // goroutines that are making or joining a call
	graphCount     int
	lastID         uint64
	journal        call.Journal
	lastLead       uint64 // the last collective whose lead is in the journal
	closed         bool
	freed          bool // the control block is unmapped
	abortProlonged bool // an executor will call FinishAbort

	aborted, abortFinished atomic.Bool // written under Mu

	// The device's lock guards the rest.
	markers    map[cuda.Stream]cuda.Event // each follows all eager work of this communicator on its stream
	idle       bool                       // every marker has been seen reached
	graphs     map[uint64]*Graph          // by the id of their capture
	pins       Pins                       // freed last of all
	sparePins  map[int][]Pinned           // by size
	exports    exports
	imports    imports
	stuckSince clock.Time // since when a replay has been waiting, after Destroy

	afterRelease  cuda.Event  // every graph begins by waiting for it; see trapLaterReplays
	releaseStream cuda.Stream // on which it is recorded
}

// NewComm makes no driver call and touches no page of the control block: the first call binds a GPU.
func (pr *Process) NewComm(p Params) *Comm {
	c := &Comm{Params: p, process: pr, Holds: hold.New(p.HoldLimit, p.Log)}
	if c.HasControlBlock() {
		c.Everyone = math.MaxUint64 >> (64 - p.Size)
	}
	for rank := range p.Size {
		local := rank == p.Rank || p.Local(rank)
		c.HasLocalPeer = c.HasLocalPeer || local && rank != p.Rank
		if local && c.HasControlBlock() {
			c.LocalRanks |= 1 << rank
		}
	}
	c.NearRanks = c.LocalRanks
	return c
}

// Fail sets the communicator's error unless it has one, and aborts it.
func (c *Comm) Fail(err error) { c.Owner.Fail(err) }

// Err is the communicator's first failure, or nil.
func (c *Comm) Err() error { return c.Owner.Failure() }

// Enqueued takes the result of enqueueing calls, and reports whether that has failed the communicator. Only a bad argument or a
// wrong use is refused before anything is enqueued. After any other error, part of a group may be on its streams.
func (c *Comm) Enqueued(err error) (failed bool) {
	switch {
	case err == nil:
		c.Watch()
		return false
	case errors.Is(err, fault.InvalidArgument) || errors.Is(err, fault.InvalidUsage):
		return false
	case errors.Is(err, context.Canceled) || errors.Is(err, context.DeadlineExceeded):
		c.Owner.Interrupt(err)
	default:
		c.Fail(err)
	}
	return true
}

// Device is the communicator's GPU, or nil before Bind.
func (c *Comm) Device() *Device { return c.device.Load() }

// Bind returns the communicator's GPU, which its first call chooses.
func (c *Comm) Bind(first *call.Call) (*Device, error) {
	return c.bindTo(func(driver cuda.Driver) (int, error) { return ordinalOf(driver, first) })
}

// ordinalOf finds the GPU of a call's memory, or else that of its stream.
func ordinalOf(driver cuda.Driver, c *call.Call) (int, error) {
	for _, b := range slices.Concat([]call.Block{c.In.First, c.Out.First}, c.In.List, c.Out.List) {
		if b.Count == 0 {
			continue
		}
		if memory, err := driver.Inspect(Address(b.Addr)); err != nil || memory.Resident {
			return memory.Device, err
		}
	}
	return driver.DeviceOf(cuda.Stream(c.Stream))
}

func (c *Comm) bindTo(locate Locator) (*Device, error) {
	if d := c.Device(); d != nil {
		return d, nil
	}
	c.binding.Lock()
	defer c.binding.Unlock()
	if d := c.Device(); d != nil {
		return d, nil
	}
	d, err := c.process.acquire(locate)
	if err != nil {
		return nil, err
	}
	if c.HasControlBlock() {
		c.Header.Ranks[c.Rank].GPU = d.UUID
		c.Header.bound.Or(1 << c.Rank)
	}
	c.markers, c.graphs = map[cuda.Stream]cuda.Event{}, map[uint64]*Graph{}
	c.exports.index, c.imports.open = map[uint64]int{}, map[importKey]*imported{}
	d.mu.Lock()
	d.comms = append(d.comms, c)
	c.device.Store(d)
	d.mu.Unlock()
	return d, nil
}

// BindClient attaches a client whose work does not come in a Group. If the communicator has no GPU yet, locate names one.
func (c *Comm) BindClient(client Client, locate Locator) error {
	if err := c.AddUser(); err != nil {
		return err
	}
	defer c.RemoveUser()
	d, err := c.bindTo(locate)
	if err != nil {
		return err
	}
	return d.Do(false, func() error {
		if err := c.attachHolds(d); err != nil {
			return err
		}
		c.Mu.Lock()
		defer c.Mu.Unlock()
		c.Attach(client)
		return nil
	})
}

// Do calls f in a Session on the GPU of a Comm that is bound. Meanwhile nothing is freed, and no other goroutine enqueues for goccl.
func (c *Comm) Do(background bool, f func(cuda.Context) error) error {
	if err := c.AddUser(); err != nil {
		return err
	}
	defer c.RemoveUser()
	d := c.Device()
	return d.Do(background, func() error { return f(d.Context) })
}

var errDestroyed error = fault.New(fault.InvalidUsage, "the communicator has been destroyed")

// AddUser keeps the communicator from being freed until RemoveUser. It fails after Destroy.
func (c *Comm) AddUser() error {
	c.Mu.Lock()
	defer c.Mu.Unlock()
	if c.closed {
		return errDestroyed
	}
	c.users++
	return nil
}

// AddUserLocked is AddUser for a goroutine that is started by a user. It needs Mu.
func (c *Comm) AddUserLocked() { c.users++ }

// RemoveUser undoes AddUser.
func (c *Comm) RemoveUser() {
	c.Mu.Lock()
	c.users--
	unmap := c.freeIfUnbound()
	c.Mu.Unlock()
	if unmap {
		c.Unmap()
	}
}

// freeIfUnbound needs Mu. A communicator that has a device is freed by that device's reclaimer instead.
func (c *Comm) freeIfUnbound() bool {
	if !c.closed || c.freed || c.users > 0 || c.Device() != nil {
		return false
	}
	c.freed = true
	return true
}

// Destroy follows AbortAll, or the end of every call, and releases the streams. What the GPU or a graph may still use is freed in
// the background.
func (c *Comm) Destroy() {
	const patience = 20 * time.Millisecond // for streams that have all but finished
	c.ReleaseStreams()
	c.Holds.ReleaseEager()
	c.tracker.close(c.Err())
	c.Mu.Lock()
	c.closed = true
	unmap := c.freeIfUnbound()
	c.Mu.Unlock()
	if unmap {
		c.Unmap()
	}
	d, start := c.Device(), time.Now()
	if d == nil {
		return
	}
	poll.Every(time.Millisecond, func() bool {
		swept := d.SweepNow()
		c.Mu.Lock()
		defer c.Mu.Unlock()
		return !swept || time.Since(start) >= patience || c.freed || c.graphCount > 0
	})
}

// Destroyed reports whether Destroy has been called. It needs Mu.
func (c *Comm) Destroyed() bool { return c.closed }

// Unused reports whether the communicator is destroyed, and no goroutine or graph uses it. It needs Mu.
func (c *Comm) Unused() bool { return c.closed && c.users == 0 && c.graphCount == 0 }

// Unmapped reports whether the control block is gone. It needs Mu.
func (c *Comm) Unmapped() bool { return c.freed }
