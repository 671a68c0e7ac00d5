package shared

import (
	"math"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"time"
	"unsafe"

	"go.uber.org/zap"

	"goccl/core/internal/call"
	"goccl/core/internal/cuda"
	"goccl/core/internal/fault"
	"goccl/core/internal/gpu/hold"
	"goccl/core/internal/gpu/sched"
	"goccl/internal/clock"
)

// Knows reports whether the CUDA driver is loaded in this process and knows addr. It never loads the driver.
func Knows(addr unsafe.Pointer) bool { return cuda.Knows(cuda.Ptr(uintptr(addr))) }

// Possible is false if this machine certainly has no NVIDIA GPU: it lacks the device files of Linux, WSL and Jetson.
var Possible = sync.OnceValue(func() bool {
	return slices.ContainsFunc([]string{"/dev/nvidiactl", "/proc/driver/nvidia", "/dev/dxg", "/dev/nvmap"}, func(path string) bool {
		_, err := os.Lstat(path)
		return !os.IsNotExist(err)
	}) || cuda.Loaded()
})

// MaxBoardRanks is the most ranks that can share a board.
const MaxBoardRanks = maxRanks

// Params is what a Comm needs from its communicator.
type Params struct {
	Rank, Size  int
	Local       func(rank int) bool // whether a rank is in this process
	Board       []byte              // BoardSize bytes that all ranks share: zeroed, page-aligned, mapped for this rank
	Unmap       func()              // called once nothing can touch Board
	Carry       Carrier             // serves if there is no Board, or the ranks turn out to be on different GPUs
	ViewsDiffer bool                // the ranks may not all see the same GPUs
	Fail        func(error)         // sets the communicator's error unless it has one, and calls Abort
	Err         func() error
	Log         *zap.Logger

	HoldLimit   time.Duration // how long a failed call holds its stream before it traps
	Registry    *Registry
	RegisterAll bool // all memory counts as registered

	Peers        sched.Options
	TopologyFile string
	RanksInARow  int // on each host; zero if they are placed in another way, or may not read each other's memory
	NoPXN        bool
}

// Comm is one rank's calls on CUDA memory.
type Comm struct {
	params   Params
	process  *process
	board    board
	local    uint64 // a bit for each rank in this process
	near     uint64 // those of them that can reach all of its memory: the ones on its GPU
	everyone uint64
	peers    *sched.Comm // nil unless the ranks have tried that way; set with both locks
	relay    *relay      // nil if the board is used; set under mu, before chosen
	chosen   atomic.Bool

	hasLocalPeer bool
	witnesses    witnesses
	holds        *hold.Controller

	binding sync.Mutex
	device  atomic.Pointer[device] // nil until the first call

	// mu is never held across a driver call, so Waiting and Abort never wait for the GPU. It nests inside device.mu.
	mu       sync.Mutex
	users    int   // threads inside Enqueue, Run or Join
	live     []*op // eager calls, until they are done
	captured []*op // until their graphs, and their leaders', are gone
	graphs   int
	free     []*op
	ids      uint64
	journal  call.Journal
	led      uint64        // the last collective whose lead is in it
	first    *call.Waiting // while it waits to learn the others' GPUs
	mailUsed uint32        // a bit for each mailbox
	noticed  clock.Time    // when Waiting first saw that another rank had aborted
	closed   bool
	freed    bool // the board is unmapped

	aborted, released atomic.Bool // written under mu

	// The device's mu guards the rest.
	tenant    Tenant // or nil
	seq       uint64
	order     order
	verdict   cuda.Ptr // two words, which gates set to refusal: one for a leader's kernels, and one for deliveries
	refusal   uint64
	segments  [maxSlots / segmentSlots]cuda.Ptr // zero until pinned
	mailAddrs [maxRanks]cuda.Ptr
	markers   map[cuda.Stream]cuda.Event // each follows all eager work of this communicator on its stream
	idle      bool                       // every marker has been seen reached

	streamsKeepUp bool // with the hosts, at the last call that was mapped for its duration

	captures map[uint64]*capture
	pins     pins // for stamps and holds
	exports  exports
	imports  imports
	stuck    clock.Time // since when a replay has been waiting, after Close

	afterRelease  cuda.Event  // every graph begins by waiting for it; see trapLaterReplays
	releaseStream cuda.Stream // on which it is recorded
}

// New makes no driver call and touches no page of the board: the first call binds a GPU.
func New(p Params) *Comm { return thisProcess.newComm(p) }

func (pr *process) newComm(p Params) *Comm {
	c := &Comm{params: p, process: pr, holds: hold.New(p.HoldLimit, p.Log)}
	if p.Board == nil {
		c.relay = new(relay)
	} else {
		c.board = layOut(p.Size)
		c.board.memory = p.Board
		c.everyone = math.MaxUint64 >> (64 - p.Size)
	}
	for rank := range p.Size {
		local := rank == p.Rank || p.Local(rank)
		c.hasLocalPeer = c.hasLocalPeer || local && rank != p.Rank
		if local && p.Board != nil {
			c.local |= 1 << rank
		}
	}
	c.near = c.local
	return c
}

// NewOver returns New for a process of its own, whose driver is a double.
func NewOver(driver cuda.Driver) func(Params) *Comm {
	return (&process{load: func() (cuda.Driver, error) { return driver, nil }, sizes: usualSizes}).newComm
}

func (c *Comm) isLocal(rank int) bool { return c.local>>rank&1 != 0 }

var errDestroyed error = fault.New(fault.InvalidUsage, "the communicator has been destroyed")

// enter keeps the communicator from being freed until leave.
func (c *Comm) enter() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closed {
		return errDestroyed
	}
	c.users++
	return nil
}

func (c *Comm) leave() {
	c.mu.Lock()
	c.users--
	unmap := c.freeIfUnbound()
	c.mu.Unlock()
	if unmap {
		c.params.Unmap()
	}
}

// freeIfUnbound needs c.mu. A communicator that has a device is freed by that device's janitor.
func (c *Comm) freeIfUnbound() bool {
	if !c.closed || c.freed || c.users > 0 || c.device.Load() != nil {
		return false
	}
	c.freed = true
	return true
}

// Close follows Abort, or the end of every call, and releases the streams. What the GPU or a graph may still use is freed in the background.
func (c *Comm) Close() {
	const patience = 20 * time.Millisecond // for streams that have all but finished
	c.ReleaseStreams()
	c.holds.ReleaseEager()
	c.witnesses.close(c.params.Err())
	c.mu.Lock()
	c.closed = true
	unmap := c.freeIfUnbound()
	c.mu.Unlock()
	if unmap {
		c.params.Unmap()
	}
	d := c.device.Load()
	for start := time.Now(); d != nil && d.sweepNow() && time.Since(start) < patience; time.Sleep(time.Millisecond) {
		c.mu.Lock()
		over := c.freed || c.graphs > 0
		c.mu.Unlock()
		if over {
			return
		}
	}
}

// bind returns the communicator's GPU, which its first call chooses.
func (c *Comm) bind(first *call.Call) (*device, error) {
	return c.bindTo(func(driver cuda.Driver) (int, error) { return deviceOf(driver, first) })
}

func (c *Comm) bindTo(locate func(cuda.Driver) (int, error)) (*device, error) {
	if d := c.device.Load(); d != nil {
		return d, nil
	}
	c.binding.Lock()
	defer c.binding.Unlock()
	if d := c.device.Load(); d != nil {
		return d, nil
	}
	d, err := c.process.acquire(locate)
	if err != nil {
		return nil, err
	}
	if c.params.Board != nil {
		c.board.header().ranks[c.params.Rank].gpu = d.properties.UUID
		c.board.header().bound.Or(1 << c.params.Rank)
	}
	c.markers, c.captures = map[cuda.Stream]cuda.Event{}, map[uint64]*capture{}
	c.exports.index, c.imports.open = map[uint64]int{}, map[importKey]*mapping{}
	d.mu.Lock()
	d.comms = append(d.comms, c)
	c.device.Store(d)
	d.mu.Unlock()
	return d, nil
}

// pinCell lets the GPU reach a cell, and so makes flags valid for it.
func (c *Comm) pinCell(d *device, n name) (err error) {
	if index := n.slot() / segmentSlots; c.segments[index] == 0 {
		c.segments[index], err = d.Pin(c.board.segment(index))
	}
	return err
}

// flags is the address of a cell on the GPU.
func (c *Comm) flags(n name) cuda.Ptr {
	return c.segments[n.slot()/segmentSlots] + cuda.Ptr(cellOffset(n))
}
