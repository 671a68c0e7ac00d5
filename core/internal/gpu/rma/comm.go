package rma

import (
	"context"
	"encoding/binary"
	"slices"
	"sync"
	"time"

	"goccl/core/internal/cuda"
	"goccl/core/internal/exec"
	"goccl/core/internal/fault"
	"goccl/core/internal/gpu/device"
	"goccl/core/internal/gpu/kernels"
	"goccl/core/internal/gpu/poll"
	"goccl/internal/clock"
)

var (
	_ exec.Executor = (*Comm)(nil)
	_ device.Client = (*Comm)(nil)
)

// Params is what a Comm needs from its communicator.
type Params struct {
	GPU     *device.Comm
	Team    Team
	Timeout time.Duration // for waits that are not calls

	AllGather func(ctx context.Context, note []byte) ([][]byte, error) // gives every rank a note from each
	Connect   func(context.Context) (HostChannel, error)               // every rank calls it
	Departed  func(rank int) Departure

	// HasPeerAccess is called in a session until it has chosen. It runs the self-test between this rank's GPU and another's.
	HasPeerAccess func(rank int) (has, chosen bool, err error)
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

// HostChannel carries messages between the ranks' hosts. One goroutine sends and another receives.
type HostChannel interface {
	Send(rank int, envelope, payload []byte) error
	ReceiveEnvelope(into []byte) (rank int, err error)
	ReceivePayload(rank int, into []byte) error
	Close() // ends the calls above
}

// Comm is one rank's windows, device communicators and one-sided calls.
type Comm struct {
	Params
	device.IdleClient
	Rank, Size int
	life       context.Context
	end        context.CancelFunc
	workers    sync.WaitGroup // added to under mu, unless stopped
	released   chan struct{}  // closed after stopped is set, once no stream is held

	// setup is held to make a window or a device communicator. The first one that is made sets these fields, for good.
	setup      sync.Mutex
	bound      bool // it is a client of the GPU
	functions  []cuda.Function
	side       cuda.Stream
	uploaded   cuda.Event
	table      cuda.Ptr
	lastDevice uint32 // the number of the latest device communicator

	// The device's lock guards these.
	ranges   []*addressRange
	exported *cuda.VirtualExport // while a window is being made

	// mu is never held across a driver call. Pinned memory may be touched by a worker, in a session, or under mu unless closed.
	mu      sync.Mutex
	own     *page
	pages   []*page // by member of the team
	ready   bool    // a window has been made
	stopped bool
	closed  bool
	undo    undo // to run when the communicator is freed
	garbage undo // to run as soon as the GPU is quiescent
	windows map[uint32]*Window
	slots   []bool // of gates and descriptors: whether each is taken
	devices map[uint32]*DeviceComm
	bytes   int // of GPU memory
	calls
	network
}

// undo lists functions that free resources. They are run from last to first.
type undo []func(cuda.Context)

func (u *undo) add(f func(cuda.Context)) { *u = append(*u, f) }

// New makes no driver call.
func New(p Params) *Comm {
	c := &Comm{Params: p, Rank: p.GPU.Rank, Size: p.GPU.Size, released: make(chan struct{}), pages: make([]*page, p.Team.Size), slots: []bool{true},
		windows: map[uint32]*Window{}, devices: map[uint32]*DeviceComm{}}
	c.life, c.end = context.WithCancel(context.Background())
	c.peers, c.senderWakeup, c.arrivals = map[int]*peer{}, make(chan struct{}, 1), make(chan struct{}, 1)
	return c
}

// keep notes something to free with the communicator. It is called in a session.
func (c *Comm) keep(free func(cuda.Context)) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.undo.add(free)
}

// setUp gets what every window needs, unless an earlier one has.
func (c *Comm) setUp(ctx context.Context, locate device.Locator) error {
	if !c.bound {
		if err := c.GPU.BindClient(c, locate); err != nil {
			return err
		}
		c.bound = true
	}
	if c.own != nil {
		return nil
	}
	if err := c.GPU.Do(false, c.allocateResources); err != nil {
		return err
	}
	return c.awaitSide(ctx)
}

func (c *Comm) allocateResources(g cuda.Context) error {
	module, functions, err := g.Load(kernels.OneSidedImage, kernels.OneSidedNames)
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
	c.mark(side)
	if err := g.Zero(side, table, c.tableBytes()); err != nil {
		return err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.stopped {
		return c.whyStopped()
	}
	own.gates[presence].Store(present)
	own.status.HoldState.Store(uint64(c.GPU.Holds.Argument(0, false).State))
	c.functions, c.side, c.own, c.pages[c.Rank-c.Team.First] = functions, side, own, own
	c.bytes += c.tableBytes()
	return nil
}

// mark keeps the GPU from counting as quiescent until a stream has done its present work. It is called in a session.
func (c *Comm) mark(s cuda.Stream) { c.GPU.Device().Mark(c.GPU, s) }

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
	blocksDoneAt  = directoryAt + maxWindows/entriesPerBlock*directoryBlockBytes // a word for each rank
)

func (c *Comm) tableBytes() int { return blocksDoneAt + 4*c.Size }

// awaitSide waits for the work on the side stream. It needs setup.
func (c *Comm) awaitSide(ctx context.Context) error {
	return c.finish(ctx, false, c.uploaded)
}

// finish waits for the work on the side stream, by recording an event there and polling it.
func (c *Comm) finish(ctx context.Context, background bool, e cuda.Event) error {
	err := c.GPU.Do(background, func(g cuda.Context) error { return g.Record(c.side, e, false) })
	done := false
	stopped := poll.Until(ctx, slowest, func() bool {
		if err == nil {
			err = c.GPU.Do(background, func(g cuda.Context) (err error) {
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

// allGather gives every rank a value from each. If any rank has a problem, all get the first one's instead.
func allGather[T any](ctx context.Context, c *Comm, own T, problem error) ([]T, error) {
	const longest = 600
	note, _ := binary.Append(nil, binary.LittleEndian, own) // its size is fixed
	if problem != nil {
		f := fault.From(problem)
		note = append(append(note, byte(f.Code)), f.Message[:min(len(f.Message), longest)]...)
	}
	notes, err := c.AllGather(ctx, note)
	all := make([]T, len(notes))
	for rank, note := range notes {
		n, err := binary.Decode(note, binary.LittleEndian, &all[rank])
		if err != nil {
			return nil, errOutOfStep
		}
		if n < len(note) {
			return nil, fault.New(fault.Code(note[n]), "rank %d: %s", rank, note[n+1:])
		}
	}
	return all, err
}

var errOutOfStep = fault.New(fault.InvalidUsage, "the ranks did not make their CUDA windows and device communicators in one order")

func (c *Comm) ServesUserKernels() bool { return true }

// Busy reports whether a user's kernel may be waiting. If another rank is in this process, it must assume so. A kernel that says
// that it waits for another process counts too, since that process may in turn need this one's next call.
func (c *Comm) Busy() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return len(c.devices) > 0 && !c.closed && (c.GPU.HasLocalPeer || !c.stopped && c.own.status.Awaited.Load() != 0)
}

// HasGarbage reports whether closed windows have left anything to free.
func (c *Comm) HasGarbage() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return len(c.garbage) > 0
}

// Collect ignores errors: they mean that the context is lost, and with it what was to be freed.
func (c *Comm) Collect(g cuda.Context, final bool) {
	c.mu.Lock()
	work := c.garbage
	c.garbage = nil
	if final {
		for _, w := range c.windows {
			work = append(work, w.undo...)
		}
		work = slices.Concat(c.undo, work)
		c.undo, c.windows = nil, nil
	}
	c.mu.Unlock()
	if final && c.table != 0 { // Freeing it waits for the users' kernels, which unmapping and unpinning do not.
		c.unexport(g)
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
