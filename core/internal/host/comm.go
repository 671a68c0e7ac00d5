package host

import (
	"cmp"
	"slices"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"goccl/core/internal/call"
	"goccl/core/internal/exec"
	"goccl/core/internal/fault"
	"goccl/core/internal/plan"
	"goccl/transport"
)

// Params is what a Comm needs from its communicator. The functions are called under the engine's lock, and must not block.
type Params struct {
	Rank, Size int
	CUDA       bool // it serves calls on CUDA memory
	Log        *zap.Logger
	Owner      exec.Owner // needed only by calls that come through Post, and never called under the lock
	Failure    *fault.Latch
	Failed     func()         // called when this Comm has set Failure
	Stalled    func()         // called when a call may wait for long, so that the monitor starts to poll Waiting
	WakeTarget func(rank int) // asks that rank to call Serve, because a put to it does not move

	// IsDone reports whether a rank has destroyed the communicator in good order. It may be nil.
	IsDone func(rank int) bool
}

// Comm is one rank's calls on host memory. Its methods are safe for concurrent use.
type Comm struct {
	Params
	engine    *Engine
	tileBytes int    // the most payload in one frame of a send, in shared memory
	weight    weight // the credit that one byte of an eager message costs

	spareGroup atomic.Pointer[group] // kept so that a blocking group allocates nothing

	// Guarded by engine.mu.
	channels    []channel // by rank
	listed      bool      // it is in engine.active
	changed     bool      // a frame has arrived since the engine last began to advance it
	lacksRoom   bool      // its collective has found a link full since the engine last began to advance it
	ended       bool      // failed or closed: it has no tasks and drops what arrives
	interrupted bool      // it had unfinished tasks when it ended
	unfinished  int       // tasks that have been submitted and are not done
	lastID      uint64    // the id of the latest task
	journal     call.Journal

	parked        bool // it is counted in engine.parked
	queuedForRoom bool // it is in engine.needRoom

	collectives         fifo[Task]                  // finish in order
	issued, completed   uint64                      // counts of collectives, and so the sequence numbers of the latest ones
	completedAt         time.Duration               // the uptime when the last timed collective completed; at first, when Connect ran
	history             [historySize]call.Signature // of the latest completed collectives, by sequence number
	planner             *plan.Planner
	neighbours          []*port // the links in shared memory; listed only if some ranks are on other hosts
	programs            map[plan.Shape]*program
	laneCount           int
	long                bool      // some link between hosts has a long round trip
	*runner                       // of the oldest collective
	ahead, spareRunners []*runner // those of the later ones that have begun, in order; and unused ones

	slots  []transport.Slot  // for each of a step's sends
	frames []transport.Frame // for each receive of a fast step

	busy     []*channel // the channels that have unfinished sends or receives
	wildcard taskQueue  // receives from any rank that have matched no message yet
	nextTurn int        // the rank at which the next such receive starts its search

	windows  map[uint32][]byte // the memory that other ranks may put into, by window id
	longPuts []*channel        // the channels that have brought a put of several frames
	serving  bool              // a thread is in Serve

	rawReceiver RawReceiver // see raw.go

	reducer Reducer  // see reducer.go; nil on most ranks
	servers *channel // likewise
}

// NewComm makes a communicator. It keeps the frames that arrive for it from now on, but can run no call before Connect.
func (e *Engine) NewComm(p Params) *Comm {
	c := &Comm{Params: p, engine: e, tileBytes: plan.TileBytes(p.Size), channels: make([]channel, p.Size),
		programs: map[plan.Shape]*program{}}
	c.weight, c.runner = weightOf(c.tileBytes, windowTiles), &runner{comm: c, lanes: make([]lane, 1)}
	e.lock()
	defer e.mu.Unlock()
	for rank := range c.channels {
		ch := &c.channels[rank]
		*ch = channel{comm: c, rank: rank, id: e.nextChannel}
		ch.lanes = ch.firstLanes[:]
		e.channels[ch.id] = ch
		e.nextChannel++
	}
	return c
}

// Name identifies this Comm to the other ranks, which pass it to Connect. An engine never reuses a name, so a late frame for a
// closed Comm is dropped.
func (c *Comm) Name() uint32 { return c.channels[0].id }

// Connect takes, for every rank including this one, the link to it and the Name of its Comm. The links must outlive the Comm.
func (c *Comm) Connect(links []transport.Link, names []uint32, planner *plan.Planner) {
	c.engine.lock()
	defer c.engine.mu.Unlock()
	c.planner, c.laneCount, c.completedAt = planner, planner.Lanes(), uptime()
	c.long = c.laneCount > 1 && planner.IsLong()
	c.engine.yieldLimit = max(c.engine.yieldLimit, time.Duration(planner.Crowding*float64(yieldFor)))
	for rank := range c.channels {
		ch := &c.channels[rank]
		ch.port, ch.remoteID = c.engine.attach(links[rank]), names[rank]+uint32(c.Rank)
		if c.laneCount > 1 && ch.port.remote == nil && rank != c.Rank {
			c.neighbours = append(c.neighbours, ch.port)
		}
	}
}

// Abort ends every task with the communicator's failure, which must be set.
func (c *Comm) Abort() {
	c.engine.lock()
	defer c.engine.mu.Unlock()
	c.end()
}

// Close aborts, and lets go of the links.
func (c *Comm) Close() {
	e := c.engine
	e.lock()
	defer e.mu.Unlock()
	c.end()
	e.active = slices.DeleteFunc(e.active, func(other *Comm) bool { return other == c })
	for _, p := range e.ports {
		p.recent = nil
	}
	for ch := range c.allChannels {
		delete(e.channels, ch.id)
		if ch.port != nil {
			e.detach(ch.port)
		}
	}
}

func (c *Comm) allChannels(yield func(*channel) bool) {
	for rank := range c.channels {
		if !yield(&c.channels[rank]) {
			return
		}
	}
	if c.servers != nil {
		yield(c.servers)
	}
}

// submit puts a task in the queue for its kind. The caller holds the engine's lock, and sees to it that somebody drives.
func (c *Comm) submit(t *Task) {
	c.engine.asleepSince, t.submitted = 0, true
	c.lastID++
	c.unfinished++
	t.id = c.lastID
	t.err = nil
	t.source = call.AnyRank
	t.moved = 0
	t.since = 0
	t.leftAt = 0
	t.threads = [2]int32{}
	if c.ended {
		c.finish(t, c.whyEnded())
		return
	}
	c.markChanged()
	if !c.listed {
		c.activate()
	}
	record := c.journal.Add(&t.Call, c.Rank, c.Size)
	if t.Views != nil && call.PointToPoint(t.Kind) { // a collective packs them when its turn comes
		call.PackInputs(t.Views)
	}
	if t.Progress != nil && call.PointToPoint(t.Kind) {
		t.Progress.Begin(0, "", 1)
	}
	switch t.Kind {
	case call.Send:
		c.postSend(t)
	case call.Recv:
		c.postReceive(t)
	case call.Put, call.PutSignal, call.Signal:
		c.channels[t.Root].enter(putting, t)
	case call.WaitSignal:
		c.channels[t.Root].postWait(t)
	default:
		c.issued++
		record.Seq = c.issued
		c.collectives.push(t)
		if !t.small() {
			t.since = uptime()
		}
	}
}

// advance does what can be done at once for the communicator's tasks, and reports whether anything moved.
func (c *Comm) advance() bool {
	moved := c.collectives.len() > 0 && c.advanceCollectives()
	if len(c.busy) > 0 || c.wildcard.len() > 0 {
		moved = c.advanceMessages() || moved
	}
	return moved || c.ended
}

// finish marks t as done and wakes those who wait for it. After that t belongs to its owner again.
func (c *Comm) finish(t *Task, err error) {
	if t.Views != nil && err == nil {
		call.UnpackOutputs(t.Views)
	}
	c.unfinished--
	t.err = err
	if t.Progress != nil {
		t.Progress.End(err)
		t.Progress = nil
	}
	followers := t.followers // once it is done, its owner may reuse it
	atomic.StoreUint32(&t.done, 1)
	for _, f := range followers {
		f.wake()
	}
	c.engine.wakeSleepers()
}

// fail records err, unless the communicator has failed already, and ends every task.
func (c *Comm) fail(err error) {
	if c.Failure.Set(err) {
		c.Failed()
	}
	c.end()
}

func (c *Comm) drop(tasks *fifo[Task], err error) {
	for tasks.len() > 0 {
		c.finish(tasks.pop(), err)
	}
}

func (c *Comm) dropMatching(tasks *taskQueue, err error) {
	tasks.drain(func(t *Task) { c.finish(t, err) })
}

// ErrSuspended ends the calls on a Comm that was closed without a failure.
var ErrSuspended = fault.New(fault.InvalidUsage, "the communicator is suspended; resume it first")

func (c *Comm) whyEnded() error { return cmp.Or(c.Failure.Err(), error(ErrSuspended)) }

// end finishes every task with an error, and drops the frames that have arrived.
func (c *Comm) end() {
	c.ended, c.interrupted = true, c.interrupted || c.unfinished > 0
	err := c.whyEnded()
	c.recallReferences()
	c.drop(&c.collectives, err)
	c.dropMatching(&c.wildcard, err)
	c.markChanged()
	for ch := range c.allChannels {
		for stage := range ch.stages {
			c.drop(&ch.stages[stage], err)
		}
		for stage := range ch.unmatched {
			c.dropMatching(&ch.unmatched[stage], err)
		}
		for lane := range ch.lanes {
			c.engine.discardAll(&ch.lanes[lane].tiles)
		}
		ch.unexpected.drain(c.engine.discard)
		if ch.lender != nil {
			ch.lender.Recall()
		}
	}
}

func (e *Engine) discardAll(arrivals *fifo[arrival]) {
	for arrivals.len() > 0 {
		e.discard(arrivals.pop())
	}
}
