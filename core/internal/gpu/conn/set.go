package conn

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"
	"unsafe"

	"goccl/core/internal/config"
	"goccl/core/internal/cuda"
	"goccl/core/internal/fault"
	"goccl/core/internal/gpu/device"
	"goccl/core/internal/gpu/kernels"
	"goccl/core/internal/gpu/poll"
	"goccl/core/internal/gpu/proxy"
	"goccl/core/internal/gpu/rounds"
	"goccl/core/internal/plan"
	"goccl/internal/fork"
)

// Options are the user's settings.
type Options struct {
	Level        config.Level // the farthest GPUs that may reach each other's memory
	NoP2P        bool
	Spins        bool // kernels spin even on a GPU that ranks share
	OneQueue     bool // the driver puts all of the process's streams in one queue
	TopologyFile string
}

// Params is what a Set needs from its communicator.
type Params struct {
	Options
	Cluster plan.Cluster
	Proxy   *proxy.Proxy
	Inbox   *Inbox

	// SendNote returns once a rank of this host has the note in its Inbox, with the file's memory if there is one.
	SendNote func(rank int, note []byte, file ...fork.File) error

	// Departed reports whether a rank is known to have left or exited.
	Departed func(rank int) bool

	// WarnOnce warns of something that the process's other communicators are likely to meet too.
	WarnOnce func(subject, text string)
}

// Set is one rank's connections. Unless a method says otherwise, it needs a Session, and follows OpenFor.
type Set struct {
	Params
	device.IdleClient
	comm *device.Comm

	// Pool is GPU memory that lasts as long as the communicator.
	Pool device.Pool

	// Status is valid until the communicator's executors are closed.
	Status     *kernels.Status
	StatusAddr cuda.Ptr

	// The device's lock guards these.
	own        hello
	first      device.Region // of the pool; it has the handshakes, if the ranks may work in place
	pairs      map[int]*Pair
	ends       map[Key]*end
	unfinished []setUp
	mappings   map[mappingKey]*device.Mapping
	pins       device.Pins
	unpinned   [][]byte // mapped host memory that the driver has refused
	poolRefs   poolRefs
	liveness   cuda.Event // asking about it tells whether the context is lost

	responding       atomic.Bool
	lost             atomic.Bool
	sharesWithThread atomic.Bool // another rank of this process is on this GPU
	poller           poller

	// mu is never held across a driver call.
	mu        sync.Mutex
	outboxes  map[int]*outbox
	unsettled map[int]int // by rank, the set-ups that are unfinished
	working   bool        // some set-up can go on without another rank
	questions map[int]question
}

// setUp is a pair or a connection's end, while it is being made.
type setUp interface {
	// advance never waits. It reports whether the set-up has finished, or else whether it needs only this rank's GPU to go on.
	advance() (finished, working bool, err error)
	peer() int
}

// New makes no driver call.
func New(comm *device.Comm, p Params) *Set {
	s := &Set{Params: p, comm: comm}
	s.poller.kicks = make(chan struct{}, 1)
	p.Inbox.listen(s.respond)
	return s
}

// Description says how the executors that use a Set move data, for the log.
const Description = "kernels over connections"

// OpenFor attaches an executor to the Comm, which must be bound, and readies all that its kernels need. It may be repeated.
func (s *Set) OpenFor(executor device.Executor) error {
	if err := cmp.Or(s.open(), s.comm.Device().LoadPeerKernels()); err != nil {
		return err
	}
	s.comm.Mu.Lock()
	defer s.comm.Mu.Unlock()
	if s.comm.Aborted() { // That abort would never reach the executor.
		return s.comm.Err()
	}
	s.comm.Attach(executor)
	return nil
}

func (s *Set) open() error {
	if s.Status != nil {
		return nil
	}
	c, d := s.comm, s.comm.Device()
	c.Mu.Lock()
	c.Attach(s)
	c.Mu.Unlock()
	status, err := c.TakePinned(kernels.StatusBytes(c.Size + 1)) // The last peer is the reducing servers.
	if err != nil {
		return err
	}
	if s.liveness, err = d.NewEvent(); err != nil {
		return err
	}
	if s.first, err = s.Pool.Take(d, max(s.handshakeBytes(), 1)); err != nil {
		return err
	}
	s.pairs, s.ends, s.mappings = map[int]*Pair{}, map[Key]*end{}, map[mappingKey]*device.Mapping{}
	s.own = s.describeSelf(d)
	s.mu.Lock()
	defer s.mu.Unlock()
	s.Status, s.StatusAddr = device.At[kernels.Status](status), status.Addr
	if c.Aborted() {
		s.Status.Stop.Store(^uint32(0))
	}
	return nil
}

// handshakeBytes is zero if the ranks can never work on each other's buffers.
func (s *Set) handshakeBytes() int {
	if s.NoP2P || !s.comm.HasControlBlock() || s.comm.Size > kernels.MaxInPlace {
		return 0
	}
	return kernels.MaxChannels * kernels.MaxInPlace * int(unsafe.Sizeof(kernels.Handshakes{}))
}

func (s *Set) begin(u setUp) {
	s.unfinished = append(s.unfinished, u)
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.unsettled == nil {
		s.unsettled = map[int]int{}
	}
	s.unsettled[u.peer()]++
	s.working = true
}

// Advance takes every set-up as far as it can go without waiting.
func (s *Set) Advance() (err error) {
	if s.comm.Aborted() {
		return s.comm.Err()
	}
	s.setWorking(true)
	for _, n := range s.Inbox.take() {
		err = cmp.Or(err, s.accept(n))
	}
	anyWorking := false
	for i := 0; i < len(s.unfinished) && err == nil; { // One may begin another.
		u := s.unfinished[i]
		var finished, working bool
		finished, working, err = u.advance()
		anyWorking = anyWorking || working || finished // A connection may have been waiting for this pair.
		if !finished {
			i++
			continue
		}
		s.unfinished = slices.Delete(s.unfinished, i, i+1)
		s.mu.Lock()
		s.unsettled[u.peer()]--
		s.mu.Unlock()
	}
	s.setWorking(anyWorking && len(s.unfinished) > 0)
	if anyWorking && len(s.unfinished) > 0 {
		s.respond()
	}
	return err
}

func (s *Set) setWorking(working bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.working = working
}

func (s *Set) hasWork() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.working || !s.Inbox.isEmpty()
}

// Unsettled lists the ranks that some set-up waits for. One that has gone counts only if its last notes are not enough. It needs no
// lock.
func (s *Set) Unsettled() []int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.DeleteFunc(slices.Sorted(maps.Keys(s.unsettled)), func(rank int) bool {
		return s.unsettled[rank] == 0 || rank == s.comm.Size || s.Departed(rank) && (s.working || !s.Inbox.isEmpty())
	})
}

// respond has a goroutine advance the set-ups for as long as they can go on. Notes that come before the rank has a GPU wait for its
// first call. It needs no lock.
func (s *Set) respond() {
	c := s.comm
	if c.Device() == nil || s.responding.Swap(true) {
		return
	}
	fault.Go(c.Fail, func() {
		for backoff := poll.NewAtMost(context.Background(), 10*time.Millisecond); ; _ = backoff.Wait() {
			if !s.advanceInBackground() {
				return
			}
			if s.hasWork() {
				continue
			}
			s.responding.Store(false)
			if !s.hasWork() || s.responding.Swap(true) { // A note may have come just now.
				return
			}
		}
	})
}

// advanceInBackground reports whether the communicator lives on.
func (s *Set) advanceInBackground() bool {
	c := s.comm
	if c.AddUser() != nil {
		return false
	}
	defer c.RemoveUser()
	err := c.Device().Do(true, func() error {
		if err := s.open(); err != nil {
			return err
		}
		return s.Advance()
	})
	if err != nil {
		c.Fail(err)
	}
	return err == nil
}

// Answer begins to answer the notes that have come before the rank had a GPU. It needs no lock.
func (s *Set) Answer() {
	if !s.Inbox.isEmpty() {
		s.respond()
	}
}

// Lost reports whether the context is lost, as after a fault in any kernel of the process. It needs no lock.
func (s *Set) Lost() bool { return s.lost.Load() }

// Poll notices a lost context, and lets other ranks of this process free their memory once no kernel here can touch it.
func (s *Set) Poll() {
	c := s.comm
	busy := c.KernelsMayRun()
	if busy && s.liveness != 0 && !s.Lost() {
		if _, err := c.Device().Reached(s.liveness); err != nil {
			c.Fail(fault.Wrap(fault.CUDA, err, "the GPU has failed"))
			s.lost.Store(true)
		}
	}
	c.Mu.Lock()
	unused := c.Unused()
	c.Mu.Unlock()
	if unused && !busy && !s.Busy() {
		s.poolRefs.release()
	}
}

// Busy reports whether a self-test is on the GPU.
func (s *Set) Busy() bool {
	for _, p := range s.pairs {
		if p.test.isRunning(s.comm.Device()) {
			return true
		}
	}
	return false
}

// InUse reports whether a kernel of this process may still touch the pool. Another process's kernels do not count, since its mapping
// keeps the memory allocated.
func (s *Set) InUse() bool { return s.poolRefs.isHeld() }

func (s *Set) Allocated() int { return s.Pool.Allocated() }

// Abort ends the waits of this rank's kernels and streams. It needs Comm.Mu, and no Session.
func (s *Set) Abort() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.Status != nil {
		s.Status.Stop.Or(kernels.StopBit)
		rounds.WakerOf(s.comm.Device()).Release(s.comm)
	}
}

// Collect ignores errors: they mean that the context is lost, and with it what was to be freed.
func (s *Set) Collect(gpu cuda.Context, final bool) {
	if !final {
		return
	}
	s.stopPoller()
	rounds.WakerOf(s.comm.Device()).Release(s.comm)
	s.Pool.Free(gpu) // This waits for the kernels, the last of which may still be leaving its hold.
	for _, mapping := range s.mappings {
		_ = mapping.Close(gpu)
	}
	for _, p := range s.pairs {
		p.free(gpu)
	}
	for _, e := range s.ends {
		unmap(e.offered.memory)
	}
	s.pins.Free(gpu)
	for _, memory := range s.unpinned {
		unmap(memory)
	}
	if s.liveness != 0 {
		_ = gpu.DestroyEvent(s.liveness)
	}
}
