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
	"goccl/core/internal/trace"
	"goccl/transport"
)

// Params is what a Comm needs from its communicator. The functions are called under the engine's lock, and must not
// block.
type Params struct {
	Rank, Size int
	CUDA       bool // its calls are parts of calls on CUDA memory
	Log        *zap.Logger
	Owner      exec.Owner // needed only by calls that come through Post, and never called under the lock
	Failure    *fault.Latch
	Failed     func()         // this Comm has set Failure
	Stalled    func()         // a call may wait for long, so Waiting should be polled
	Knock      func(rank int) // that rank should call Serve
}

// Comm is one rank's calls on host memory. Its methods are safe for concurrent use.
type Comm struct {
	Params
	engine    *Engine
	tileBytes int    // of a message in shared memory
	weight    weight // of messages

	spareGroup atomic.Pointer[group] // kept so that a blocking group allocates nothing

	// Guarded by engine.mu.
	channels   []channel // by rank
	listed     bool      // in engine.active
	changed    bool      // a frame has arrived since the engine last began to advance it
	lacksRoom  bool      // its collective has found a link full since then
	ended      bool      // failed or closed: it has no tasks and drops what arrives
	cutShort   bool      // it had tasks when it ended
	unfinished int
	lastID     uint64
	journal    call.Journal

	parked, queuedForRoom bool // counted in engine.parked; in engine.needRoom

	collectives       fifo[Task] // run one at a time, in order
	issued, completed uint64
	completedAt       time.Duration               // of the last one that read the clock
	history           [historySize]call.Signature // of the latest completed collectives, by sequence number
	planner           *plan.Planner
	neighbours        []*port // in shared memory, if there are other hosts too
	programs          map[plan.Shape]*program
	runner

	busy     []*channel // those with unfinished sends or receives
	wildcard taskQueue  // receives from any rank that have met no message
	nextTurn int        // the rank whose messages the next of those looks at first

	windows map[uint32][]byte
	bulky   []*channel // those that have brought a put of several frames
	serving bool
}

// Task is one call on its way through the engine. Its owner fills in Call, and may reuse it once it is Done.
type Task struct {
	call.Call

	// Length, if not zero, is the elements in the longest block: these are a part of the blocks that Count describes.
	Length int

	// Team is the ranks that run such a part, and has a block for each. If Meets is set they only wait for each other, and
	// compare their calls.
	Team  plan.Team
	Meets bool

	// Course is nil unless the call is traced. The engine leaves it when the task is done.
	Course *trace.Course

	comm      *Comm
	done      uint32 // atomic while the task is started
	submitted bool
	err       error
	id        uint64

	// On the clock, which a small call that goes smoothly never reads; zero until then.
	since, leftAt time.Duration // the second is when a thread last gave up waiting
	waiters       int
	threads       [2]int32 // the last two that have waited for longer than a spin, or zero
	followers     []*follower

	// Of a send or a receive.
	source int
	offer  uint32 // the low bits of the send's id
	moved  int    // bytes
	frame  uint64 // the port's number for its last one
	next   *Task  // for a matchQueue
}

type taskQueue = matchQueue[Task, *Task]

// Key is what the frame that a task waits for will carry: a grant has its send's offer, and any other has a tag.
func (t *Task) Key() uint32 {
	if t.Kind == call.Send {
		return t.offer
	}
	return uint32(t.Tag)
}

func (t *Task) Next() **Task { return &t.next }

// Bind readies t to run on c.
func (t *Task) Bind(c *Comm) { t.comm, t.done, t.submitted = c, 0, false }

// Done reports whether the started task has finished. goccl no longer touches its buffers.
func (t *Task) Done() bool { return atomic.LoadUint32(&t.done) != 0 }

// Err is the result of a task that is Done.
func (t *Task) Err() error { return t.err }

// Source is the sender that a finished receive met.
func (t *Task) Source() int { return t.source }

func (t *Task) length() int {
	if t.Length != 0 {
		return t.Length
	}
	return int(t.Count)
}

func (t *Task) bytes() int { return t.length() * t.Type.Size() }

func (t *Task) small() bool { return t.Count != call.Uneven && t.bytes() <= eagerLimit }

// NewComm makes a communicator that keeps whatever arrives for it, though it can run nothing before Connect.
func (e *Engine) NewComm(p Params) *Comm {
	c := &Comm{Params: p, engine: e, tileBytes: plan.TileBytes(p.Size), channels: make([]channel, p.Size),
		programs: map[plan.Shape]*program{}}
	c.weight = weightOf(c.tileBytes, 0)
	e.lock()
	defer e.mu.Unlock()
	for rank := range c.channels {
		ch := &c.channels[rank]
		*ch = channel{comm: c, rank: rank, id: e.nextChannel}
		e.channels[ch.id] = ch
		e.nextChannel++
	}
	return c
}

// Name is what the other ranks pass to Connect. An engine does not reuse it, so late frames reach nobody.
func (c *Comm) Name() uint32 { return c.channels[0].id }

// Connect gives each rank's link, this rank's own too, and the Name of its Comm. The links must outlive the Comm.
func (c *Comm) Connect(links []transport.Link, names []uint32, planner *plan.Planner) {
	c.engine.lock()
	defer c.engine.mu.Unlock()
	c.planner, c.lanes = planner, c.allLanes[:planner.Lanes()]
	c.engine.patience = max(c.engine.patience, time.Duration(planner.Crowding*float64(yieldFor)))
	for rank := range c.channels {
		ch := &c.channels[rank]
		ch.port, ch.remote = c.engine.attach(links[rank]), names[rank]+uint32(c.Rank)
		if len(c.lanes) > 1 && ch.port.remote == nil && rank != c.Rank {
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
	for rank := range c.channels {
		ch := &c.channels[rank]
		delete(e.channels, ch.id)
		if ch.port != nil {
			e.detach(ch.port)
		}
	}
}

func (c *Comm) submit(t *Task) {
	c.engine.asleepSince, t.submitted = 0, true
	c.lastID++
	c.unfinished++
	t.id, t.err, t.source, t.moved, t.since, t.leftAt = c.lastID, nil, call.AnyRank, 0, 0, 0
	t.threads = [2]int32{}
	if c.ended {
		c.finish(t, c.whyEnded())
		return
	}
	c.notice()
	if !c.listed {
		c.activate()
	}
	record := c.journal.Add(&t.Call, c.Rank, c.Size)
	if t.Views != nil && call.PointToPoint(t.Kind) { // a collective packs them when its turn comes
		call.PackInputs(t.Views)
	}
	if t.Course != nil && call.PointToPoint(t.Kind) {
		t.Course.Begin(0, "", 1)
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

func (c *Comm) advance() bool {
	moved := c.collectives.len() > 0 && c.advanceCollective()
	return (len(c.busy) > 0 || c.wildcard.len() > 0) && c.advanceMessages() || moved || c.ended
}

// finish gives t back to its owner.
func (c *Comm) finish(t *Task, err error) {
	if t.Views != nil && err == nil {
		call.UnpackOutputs(t.Views)
	}
	c.unfinished--
	t.err = err
	if t.Course != nil {
		t.Course.Leave(err)
		t.Course = nil
	}
	followers := t.followers // once it is done, its owner may reuse it
	atomic.StoreUint32(&t.done, 1)
	for _, f := range followers {
		f.wake()
	}
	c.engine.rouse()
}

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

func (c *Comm) end() {
	c.ended, c.cutShort = true, c.cutShort || c.unfinished > 0
	err := c.whyEnded()
	c.drop(&c.collectives, err)
	c.dropMatching(&c.wildcard, err)
	c.notice()
	for rank := range c.channels {
		ch := &c.channels[rank]
		for stage := range ch.stages {
			c.drop(&ch.stages[stage], err)
		}
		for stage := range ch.unmatched {
			c.dropMatching(&ch.unmatched[stage], err)
		}
		for lane := range ch.tiles {
			c.engine.discardAll(&ch.tiles[lane])
		}
		ch.early.drain(c.engine.discard)
	}
}

func (e *Engine) discardAll(arrivals *fifo[arrival]) {
	for arrivals.len() > 0 {
		e.discard(arrivals.pop())
	}
}
