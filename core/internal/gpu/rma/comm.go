package rma

import (
	"context"
	"encoding/binary"
	"slices"
	"sync"
	"time"

	"goccl/core/internal/cuda"
	"goccl/core/internal/fault"
	"goccl/core/internal/gpu/kernels"
	"goccl/core/internal/gpu/shared"
	"goccl/internal/clock"
)

// Params is what a Comm needs from its communicator.
type Params struct {
	Rank, Size int
	Team       Team
	GPU        *shared.Comm
	Timeout    time.Duration // for waits that are not calls

	Confer   func(ctx context.Context, note []byte) ([][]byte, error) // gives every rank a note from each
	Connect  func(context.Context) (Wire, error)                      // every rank calls it
	Departed func(rank int) Departure
	Watch    func()      // Waiting should be polled
	Fail     func(error) // sets the communicator's error unless it has one, and calls Abort
	Err      func() error
	Orderly  func() bool // Err is nil, or says only that this rank has destroyed the communicator
	Warn     func(message string)
}

// Team is the consecutive ranks that may map each other's memory. All of a communicator's are of one size.
type Team struct{ First, Size int }

func (t Team) has(rank int) bool { return rank >= t.First && rank < t.First+t.Size }

// TeamOf finds the largest teams that each lie on one host.
func TeamOf(rank int, hosts []int32) Team {
	size := min(len(hosts), maxTeam)
	for ; size > 1; size-- {
		fits := len(hosts)%size == 0
		for other := 0; fits && other < len(hosts); other++ {
			fits = hosts[other] == hosts[other-other%size]
		}
		if fits {
			break
		}
	}
	return Team{rank - rank%size, size}
}

// Departure is zero for a rank that is there.
type Departure struct {
	Learned clock.Time
	Orderly bool // it destroyed the communicator
}

// Wire carries messages between the ranks' hosts. One goroutine sends and another receives.
type Wire interface {
	Send(rank int, envelope, payload []byte) error
	ReceiveEnvelope(into []byte) (rank int, err error)
	ReceivePayload(rank int, into []byte) error
	Close() // ends the calls above
}

// Comm is one rank's end.
type Comm struct {
	Params
	hasLocalPeer bool
	life         context.Context
	end          context.CancelFunc
	workers      sync.WaitGroup // added to under mu, unless stopped
	released     chan struct{}  // closed after stopped is set, once no stream is held

	// setup is held to make a window or a device communicator. The first of those sets these, for good.
	setup      sync.Mutex
	lease      *shared.Lease
	functions  []cuda.Function
	side       cuda.Stream
	uploaded   cuda.Event
	table      cuda.Ptr
	lastDevice uint32

	// The lease guards these.
	spans  []*span
	onLoan *cuda.Loan // while a window is being made

	// mu is never held across a driver call. Pinned memory may be touched by a worker, inside the lease, or under mu unless closed.
	mu      sync.Mutex
	own     *page
	pages   []*page // by member of the team
	ready   bool    // a window has been made
	stopped bool
	closed  bool
	undo    undo // at the end
	garbage undo
	windows map[uint32]*Window
	slots   []bool // of gates and descriptors: whether each is taken
	devices map[uint32]*DeviceComm
	bytes   int // of GPU memory
	calls
	network
}

// undo is what frees some resources, in the order in which they were got.
type undo []func(cuda.Context)

func (u *undo) add(f func(cuda.Context)) { *u = append(*u, f) }

// New makes no driver call.
func New(p Params) *Comm {
	c := &Comm{Params: p, released: make(chan struct{}), pages: make([]*page, p.Team.Size), slots: []bool{true},
		windows: map[uint32]*Window{}, devices: map[uint32]*DeviceComm{}}
	c.life, c.end = context.WithCancel(context.Background())
	c.peers, c.roused, c.arrivals = map[int]*peer{}, make(chan struct{}, 1), make(chan struct{}, 1)
	for rank := range p.Size {
		c.hasLocalPeer = c.hasLocalPeer || rank != p.Rank && p.GPU.Local(rank)
	}
	return c
}

// keep has something freed at the end. It is called inside the lease.
func (c *Comm) keep(free func(cuda.Context)) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.undo.add(free)
}

// start gets what is missing of the things that every window needs.
func (c *Comm) start(ctx context.Context, locate func(cuda.Driver) (int, error)) (err error) {
	if c.lease == nil {
		if c.lease, err = c.GPU.Lease(c, locate); err != nil {
			return err
		}
	}
	if c.own != nil {
		return nil
	}
	if err := c.lease.Do(false, c.equip); err != nil {
		return err
	}
	return c.awaitSide(ctx)
}

func (c *Comm) equip(g cuda.Context) error {
	module, functions, err := g.Load(kernels.OneSidedPTX, kernels.OneSidedNames)
	if err != nil {
		return err
	}
	c.keep(func(g cuda.Context) { _ = g.Unload(module) })
	side, err := g.NewStream()
	if err != nil {
		return err
	}
	c.keep(func(g cuda.Context) { _ = g.DestroyStream(side) })
	if c.uploaded, err = c.newEvent(g); err != nil {
		return err
	}
	own, err := c.newPage(g)
	if err != nil {
		return err
	}
	table, err := g.Alloc(c.tableBytes())
	if err != nil {
		return err
	}
	c.table = table
	c.lease.Mark(side)
	if err := g.Zero(side, table, c.tableBytes()); err != nil {
		return err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.stopped {
		return c.whyStopped()
	}
	own.gates[presence].Store(present)
	own.status.HoldState.Store(uint64(c.GPU.Holds().Argument(0, false).State))
	c.functions, c.side, c.own, c.pages[c.Rank-c.Team.First] = functions, side, own, own
	c.bytes += c.tableBytes()
	return nil
}

func (c *Comm) newEvent(g cuda.Context) (cuda.Event, error) {
	e, err := g.NewEvent()
	if err == nil {
		c.keep(func(g cuda.Context) { _ = g.DestroyEvent(e) })
	}
	return e, err
}

// The places in the table, which is in the GPU's memory.
const (
	drainAt       = 0
	ticketsAt     = 64
	descriptorsAt = 128
	directoryAt   = descriptorsAt + maxWindows*descriptorBytes
	blocksDoneAt  = directoryAt + maxWindows/entriesPerChunk*chunkBytes // a word for each rank
)

func (c *Comm) tableBytes() int { return blocksDoneAt + 4*c.Size }

// awaitSide waits for the work on the side stream. It needs setup.
func (c *Comm) awaitSide(ctx context.Context) error {
	return c.finish(ctx, false, c.uploaded)
}

func (c *Comm) finish(ctx context.Context, background bool, e cuda.Event) error {
	err := c.lease.Do(background, func(g cuda.Context) error { return g.Record(c.side, e, false) })
	done := false
	stopped := shared.Poll(ctx, slowest, func() bool {
		if err == nil {
			err = c.lease.Do(background, func(g cuda.Context) (err error) {
				done, err = g.Reached(e)
				return err
			})
		}
		return done || err != nil || c.life.Err() != nil
	})
	switch {
	case done || err != nil:
		return err
	case stopped != nil:
		return stopped
	default:
		return c.whyStopped()
	}
}

// slowest is the interval of a poll that has gone on for long.
const slowest = 100 * time.Millisecond

// agree gives every rank a value from each, or the first rank's problem.
func agree[T any](ctx context.Context, c *Comm, own T, problem error) ([]T, error) {
	const longest = 600
	note, _ := binary.Append(nil, binary.LittleEndian, own) // its size is fixed
	if problem != nil {
		f := fault.From(problem)
		note = append(append(note, byte(f.Code)), f.Message[:min(len(f.Message), longest)]...)
	}
	notes, err := c.Confer(ctx, note)
	all := make([]T, len(notes))
	for rank, note := range notes {
		if n, err := binary.Decode(note, binary.LittleEndian, &all[rank]); err != nil {
			return nil, errOutOfStep
		} else if n < len(note) {
			return nil, fault.New(fault.Code(note[n]), "rank %d: %s", rank, note[n+1:])
		}
	}
	return all, err
}

var errOutOfStep = fault.New(fault.InvalidUsage, "the ranks did not make their CUDA windows and device communicators in one order")

// Busy is the janitor's question. A kernel that waits for another process may need this one's next call just as well.
func (c *Comm) Busy() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return len(c.devices) > 0 && !c.closed && (c.hasLocalPeer || !c.stopped && c.own.status.Awaited.Load() != 0)
}

// HasGarbage is the janitor's question.
func (c *Comm) HasGarbage() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return len(c.garbage) > 0
}

// Collect ignores errors: they mean that the context is lost, and with it what was to be freed.
func (c *Comm) Collect(g cuda.Context, all bool) {
	c.mu.Lock()
	work := c.garbage
	c.garbage = nil
	if all {
		for _, w := range c.windows {
			work = append(work, w.undo...)
		}
		work = slices.Concat(c.undo, work)
		c.undo, c.windows = nil, nil
	}
	c.mu.Unlock()
	if all && c.table != 0 { // Freeing it waits for the users' kernels, which unmapping and unpinning do not.
		c.recall(g)
		c.endNCCLWaits(g)
		_ = g.Free(c.table)
	}
	for _, free := range slices.Backward(work) {
		free(g)
	}
}

// Allocated is the bytes of GPU memory that it holds.
func (c *Comm) Allocated() int {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closed {
		return 0
	}
	return c.bytes
}
