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
	"goccl/core/internal/gpu/device"
	"goccl/core/internal/gpu/kernels"
	"goccl/core/internal/plan"
	"goccl/internal/clock"
)

// endpointParams is what an endpoint needs.
type endpointParams struct {
	Config
	Rank   int
	GPUs   [][16]byte // by rank
	Local  uint64     // a bit for each rank in this process
	Table  []byte     // ControlBytes that all ranks share: zeroed, page-aligned, mapped for this rank
	GPU    cuda.Context
	Kernel func() (cuda.Function, error) // loads it, if need be
	// Map opens a rank's export until that rank frees it, and returns what to add to that rank's addresses.
	Map func(rank int, b device.Block) (shift cuda.Ptr, err error)
	Log *zap.Logger
}

// endpoint is one rank's end of the connections between the ranks' kernels. Unless it says otherwise, a method needs the GPU's
// context, and serves one goroutine at a time.
type endpoint struct {
	endpointParams
	size    int
	table   *table
	ranks   []*rankState
	own     *rankState
	rules   Options // rank 0's
	route   route
	planner *plan.Planner
	banned  [call.EndKind]uint8 // protocols
	tuning  *zap.Logger

	kernel     cuda.Function
	pinned     cuda.Ptr // the start of its rank state
	arenaBytes int
	mappings   [MaxRanks]device.Mapping // of the ranks' arenas
	side       cuda.Stream
	sideDone   cuda.Event
	busySide   bool // sideDone has yet to be seen reached
	deadline   clock.Time
	fault      error // that ended the start on this rank

	programs     map[programKey][]*program
	argument     kernels.Call
	chosen       *program // by the last launch; nil for a barrier
	loaded       *program // whose steps are in the argument
	grid         cuda.Grid
	launched     atomic.Uint64
	room         uint64     // calls up to this one can be posted
	tail         cuda.Event // while there are graphs, follows the last launch or replay
	last         cuda.Stream
	requestsSeen [MaxRanks]uint32
	stuckIn      uint64 // the long wait that Stuck last saw

	// mu is never held across a driver call. It guards the rest; captured is written with the context too.
	mu       sync.Mutex
	status   *kernels.Status         // in pinned memory; a copy, once closed
	launches []launchRecord          // a ring of eager calls
	oldest   int                     // the first of them that may be unfinished
	issued   int                     // how many there have been
	latest   launchRecord            // the last call to come, launched or not
	captured map[uint32]launchRecord // by the low bits of their sequence numbers
	lost     bool                    // the context is lost
	closed   bool
}

// The stages of the start. A rank enters one when every rank has been through the one before.
const (
	published = iota + 1
	allocated
	mapped
	probed
	tested
)

// newEndpoint makes no driver call.
func newEndpoint(p endpointParams) *endpoint {
	c := &endpoint{endpointParams: p, size: len(p.GPUs), programs: map[programKey][]*program{}, launches: make([]launchRecord, inFlight),
		captured: map[uint32]launchRecord{}}
	c.table, c.ranks = layOut(p.Table, c.size)
	c.own, c.tuning = c.ranks[p.Rank], p.Log.Named("TUNING")
	c.status = &c.own.pinned.status
	return c
}

func (c *endpoint) isLocal(rank int) bool { return c.Local>>rank&1 != 0 }

// Start takes the next steps of the set-up, and never waits for another rank: one thread may drive several. Once it is
// over, every rank gets the same answer.
func (c *endpoint) Start() (over, usable bool) {
	for !c.table.refused.Load() {
		stage := c.own.stage.Load()
		if slices.ContainsFunc(c.ranks, func(s *rankState) bool { return s.stage.Load() < stage }) {
			return false, false
		}
		if stage == tested {
			return true, true
		}
		steps := []func() (bool, error){c.publishInfo, c.allocate, c.mapArenas, c.testQueues, c.testInPlace}
		done, err := steps[stage]()
		switch {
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
	c.own.pinned.status.Stop.Store(^uint32(0)) // ends the self-test at once, since its buffers are goccl's own
	return true, false
}

// Starting lists the ranks that the start still needs. It needs no context.
func (c *endpoint) Starting() (ranks []int) {
	for rank, s := range c.ranks {
		if rank != c.Rank && s.stage.Load() < tested && !c.table.refused.Load() {
			ranks = append(ranks, rank)
		}
	}
	return ranks
}

func (c *endpoint) publishInfo() (bool, error) {
	c.own.PeerInfo = PeerInfo{Options: c.Options, GPU: c.GPU.Properties()}
	return true, c.own.QueryPeerAccess(c.GPU, c.GPUs)
}

// publishRoute is rank 0's. A machine without peer access is nothing to warn of.
func (c *endpoint) publishRoute() {
	var infos []PeerInfo
	for _, s := range c.ranks {
		infos = append(infos, s.PeerInfo)
	}
	var err error
	if c.table.route, err = findRoute(among(c.TopologyFile, infos), infos, 0); err != nil {
		c.Log.Named("GRAPH").Info("no kernels over peer memory: " + err.Error())
		c.table.refused.Store(true)
		return
	}
	c.table.routed.Store(true)
	for i := range c.table.route.ringCount {
		c.Log.Named("GRAPH").Sugar().Infof("ring %d: %d", i, c.table.route.ring(i))
	}
}

// allocate takes rank 0's route and settings, and makes this rank's arena. It is done once the arena has been zeroed.
func (c *endpoint) allocate() (done bool, err error) {
	if c.busySide {
		return c.sideFinished()
	}
	if c.Rank == 0 {
		c.publishRoute()
	}
	if !c.table.routed.Load() {
		return false, nil
	}
	c.route, c.rules = c.table.route, c.ranks[0].Options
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

// endSide marks the end of the work on the side stream, which sideFinished then polls for.
func (c *endpoint) endSide() error {
	c.busySide = true
	return c.GPU.Record(c.side, c.sideDone, false)
}

func (c *endpoint) sideFinished() (bool, error) {
	reached, err := c.GPU.Reached(c.sideDone)
	c.busySide = !reached && err == nil
	return reached, err
}

func (c *endpoint) mapArenas() (_ bool, err error) {
	for rank, s := range c.ranks {
		c.mappings[rank], err = device.Map(c.GPU, device.PeerMemory{Local: c.isLocal(rank), Base: s.arena, GPU: c.GPUs[rank], Handle: s.handle})
		if err != nil {
			return false, fault.Wrap(fault.CUDA, err, "rank %d cannot map the memory of rank %d", c.Rank, rank)
		}
		c.argument.Arenas[rank], c.own.arenas[rank] = c.mappings[rank].Addr, c.mappings[rank].Addr
	}
	return true, nil
}

// Describe is for the log, once the start is over.
func (c *endpoint) Describe() []zap.Field {
	return []zap.Field{zap.Int("channels", c.route.most), zap.Stringer("farthest peer", c.route.farthest),
		zap.Bool("LL128", c.route.wholeLines)}
}

// Allocated is the bytes of its arena. It needs only that no other method is running.
func (c *endpoint) Allocated() int {
	if c.closed || c.own.arena == 0 {
		return 0
	}
	return c.arenaBytes
}

// InUse reports whether a kernel of this process may still touch the arena. Another process's kernels do not count, since its
// mapping keeps the memory allocated. It needs no context.
func (c *endpoint) InUse() bool {
	for rank, s := range c.ranks {
		if c.isLocal(rank) && !s.retired.Load() && (rank == c.Rank || s.stage.Load() >= allocated) {
			return true
		}
	}
	return false
}

// Close may wait for the whole GPU. It ignores errors: they mean that the context is lost, and with it what was to be freed.
func (c *endpoint) Close() {
	c.mu.Lock()
	last := new(kernels.Status)
	last.Ended.Store(c.status.Ended.Load())
	last.Finished.Store(c.status.Finished.Load())
	c.status, c.closed = last, true
	c.mu.Unlock()

	for rank := range c.mappings {
		_ = c.mappings[rank].Close(c.GPU)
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
