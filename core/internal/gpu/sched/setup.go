package sched

import (
	"cmp"
	"slices"
	"sync"
	"sync/atomic"

	"go.uber.org/zap"

	"goccl/core/internal/call"
	"goccl/core/internal/cuda"
	"goccl/core/internal/fault"
	"goccl/core/internal/gpu/kernels"
	"goccl/core/internal/plan"
	"goccl/internal/clock"
)

// Params is what a Comm needs.
type Params struct {
	Options
	Rank         int
	GPUs         [][16]byte // by rank
	Local        uint64     // a bit for each rank in this process
	Table        []byte     // TableSize bytes that all ranks share: zeroed, page-aligned, mapped for this rank
	TopologyFile string
	GPU          cuda.Context
	Kernel       func() (cuda.Function, error) // loads it, if need be
	// Map opens a rank's export until that rank frees it, and returns what to add to that rank's addresses.
	Map func(rank int, e Export) (shift cuda.Ptr, err error)
	Log *zap.Logger
}

// Comm is one rank's end.
type Comm struct {
	Params
	size    int
	table   *table
	seats   []*seat
	own     *seat
	rules   Options // rank 0's
	route   route
	planner *plan.Planner
	banned  [call.EndKind]uint8 // protocols
	tuning  *zap.Logger

	kernel     cuda.Function
	pinned     cuda.Ptr // the start of its seat
	arenaBytes int
	side       cuda.Stream
	sideDone   cuda.Event
	busySide   bool // sideDone has yet to be seen reached
	deadline   clock.Time
	fault      error // that ended the start here

	programs   map[programKey][]*program
	argument   kernels.Call
	chosen     *program // by the last launch; nil for a barrier
	loaded     *program // whose steps are in the argument
	grid       cuda.Grid
	launched   atomic.Uint64
	room       uint64     // calls up to this one can be posted
	tail       cuda.Event // while there are graphs, follows the last launch or replay
	last       cuda.Stream
	wishesSeen [MaxRanks]uint32
	stuckIn    uint64

	// mu is never held across a driver call. It guards the rest; captured is written with the context too.
	mu       sync.Mutex
	status   *kernels.Status // a copy, once closed
	flights  []flight        // a ring of eager calls
	oldest   int
	issued   int
	latest   flight            // the last call to come, launched or not
	captured map[uint32]flight // by the low bits of their sequence numbers
	lost     bool              // the context
	closed   bool
}

// The stages of the start. A rank enters one when every rank has been through the one before.
const (
	seated = iota + 1
	allocated
	mapped
	probed
	tested
)

// New makes no driver call.
func New(p Params) *Comm {
	c := &Comm{Params: p, size: len(p.GPUs), programs: map[programKey][]*program{}, flights: make([]flight, inFlight),
		captured: map[uint32]flight{}}
	c.table, c.seats = layOut(p.Table, c.size)
	c.own, c.tuning = c.seats[p.Rank], p.Log.Named("TUNING")
	c.status = &c.own.pinned.status
	return c
}

func (c *Comm) isLocal(rank int) bool { return c.Local>>rank&1 != 0 }

// Start takes the next step if it can, and never waits for another rank: one thread may stand for several. Once it is
// over, every rank gets the same answer.
func (c *Comm) Start() (over, usable bool) {
	for !c.table.refused.Load() {
		stage := c.own.stage.Load()
		if slices.ContainsFunc(c.seats, func(s *seat) bool { return s.stage.Load() < stage }) {
			return false, false
		} else if stage == tested {
			return true, true
		}
		switch done, err := []func() (bool, error){c.sit, c.allocate, c.mapArenas, c.testQueues, c.testInPlace}[stage](); {
		case err != nil:
			c.Log.Warn("CUDA calls will go through host memory: " + fault.From(err).Message)
			c.fault = err
			c.table.refused.Store(true)
		case done:
			c.own.stage.Store(stage + 1)
		case !c.table.refused.Load():
			return false, false
		}
	}
	c.own.pinned.status.Stop.Store(^uint32(0)) // for the self-test, whose buffers are goccl's own
	return true, false
}

// Starting lists the ranks that the start still needs. It needs no context.
func (c *Comm) Starting() (ranks []int) {
	for rank, s := range c.seats {
		if rank != c.Rank && s.stage.Load() < tested && !c.table.refused.Load() {
			ranks = append(ranks, rank)
		}
	}
	return ranks
}

func (c *Comm) sit() (bool, error) {
	c.own.Facts = Facts{Options: c.Options, GPU: c.GPU.Properties()}
	return true, c.own.Survey(c.GPU, c.GPUs)
}

// publishRoute is rank 0's. A machine without peer access is nothing to warn of.
func (c *Comm) publishRoute() {
	var ranks []Facts
	for _, s := range c.seats {
		ranks = append(ranks, s.Facts)
	}
	var err error
	if c.table.route, err = findRoute(among(c.TopologyFile, ranks), ranks, 0); err != nil {
		c.Log.Named("GRAPH").Info("no kernels over peer memory: " + err.Error())
		c.table.refused.Store(true)
		return
	}
	c.table.routed.Store(true)
	for i := range c.table.route.ringCount {
		c.Log.Named("GRAPH").Sugar().Infof("ring %d: %d", i, c.table.route.ring(i))
	}
}

func (c *Comm) allocate() (done bool, err error) {
	if c.busySide {
		return c.sideFinished()
	}
	if c.Rank == 0 {
		c.publishRoute()
	}
	if !c.table.routed.Load() {
		return false, nil
	}
	c.route, c.rules = c.table.route, c.seats[0].Options
	for kind := range call.EndKind {
		c.banned[kind] = c.rules.Proto.Banned(kind.String())
	}
	c.planner = plan.NewPlanner(plan.OneHost(c.size), c.rules.Rules)
	a := &c.argument
	a.Rank, a.Ranks, a.Channels = uint8(c.Rank), uint8(c.size), uint8(c.route.most)
	a.Lap = 1<<cmp.Or(c.rules.FlagBits, 16) - 1
	a.Layout, c.arenaBytes = arenaLayout(c.size, c.route.most)
	err = inTurn(
		func() (err error) { c.kernel, err = c.Kernel(); return err },
		func() (err error) { c.pinned, err = c.GPU.Pin(c.own.pinnedPage()); return err },
		func() (err error) { c.side, err = c.GPU.NewStream(); return err },
		func() (err error) { c.sideDone, err = c.GPU.NewEvent(); return err },
		func() (err error) { c.tail, err = c.GPU.NewEvent(); return err },
		func() (err error) { c.own.arena, err = c.GPU.Alloc(c.arenaBytes); return err },
		func() error { return c.GPU.Zero(c.side, c.own.arena, c.arenaBytes) },
		c.endSide,
	)
	a.Status = c.pinned
	if err == nil && c.Local != 1<<c.size-1 {
		c.own.handle, err = c.GPU.Export(c.own.arena)
	}
	return false, err
}

func inTurn(steps ...func() error) error {
	for _, step := range steps {
		if err := step(); err != nil {
			return err
		}
	}
	return nil
}

func (c *Comm) endSide() error {
	c.busySide = true
	return c.GPU.Record(c.side, c.sideDone, false)
}

func (c *Comm) sideFinished() (bool, error) {
	reached, err := c.GPU.Reached(c.sideDone)
	c.busySide = !reached && err == nil
	return reached, err
}

func (c *Comm) mapArenas() (_ bool, err error) {
	for rank, s := range c.seats {
		arena, handle := s.arena, s.handle
		if !c.isLocal(rank) {
			arena, err = c.GPU.Import(&handle)
		} else if c.GPUs[rank] != c.GPUs[c.Rank] {
			err = c.GPU.Befriend(c.GPUs[rank])
		}
		if err != nil {
			return false, fault.Wrap(fault.CUDA, err, "rank %d cannot map the memory of rank %d", c.Rank, rank)
		}
		c.argument.Arenas[rank], c.own.arenas[rank] = arena, arena
	}
	return true, nil
}

// Describe is for the log, once the start is over.
func (c *Comm) Describe() []zap.Field {
	return []zap.Field{zap.Int("channels", c.route.most), zap.Stringer("farthest peer", c.route.farthest),
		zap.Bool("LL128", c.route.wholeLines)}
}

// Allocated is the bytes of its arena. It needs only that no other method is running.
func (c *Comm) Allocated() int {
	if c.closed || c.own.arena == 0 {
		return 0
	}
	return c.arenaBytes
}

// Deserted reports whether the arena can be freed. Another process keeps it alive by its mapping, but this one does not.
// It needs no context.
func (c *Comm) Deserted() bool {
	for rank, s := range c.seats {
		if c.isLocal(rank) && !s.retired.Load() && (rank == c.Rank || s.stage.Load() >= allocated) {
			return false
		}
	}
	return true
}

// Close may wait for the whole GPU. It ignores errors: they mean that the context is lost, and with it what was to be freed.
func (c *Comm) Close() {
	c.mu.Lock()
	last := new(kernels.Status)
	last.Ended.Store(c.status.Ended.Load())
	last.Finished.Store(c.status.Finished.Load())
	c.status, c.closed = last, true
	c.mu.Unlock()

	for rank, arena := range c.argument.Arenas {
		if arena != 0 && !c.isLocal(rank) {
			_ = c.GPU.Unimport(arena)
		}
	}
	if c.own.arena != 0 {
		_ = c.GPU.Free(c.own.arena)
	}
	if c.pinned != 0 {
		_ = c.GPU.Unpin(c.own.pinnedPage())
	}
	if c.side != 0 {
		_ = c.GPU.DestroyStream(c.side)
	}
	for _, event := range []cuda.Event{c.sideDone, c.tail} {
		if event != 0 {
			_ = c.GPU.DestroyEvent(event)
		}
	}
}
