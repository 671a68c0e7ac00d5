package host

import (
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"goccl/core/internal/fault"
	"goccl/transport"
)

// Engine moves the data of one endpoint: of all the communicators that share its links.
type Engine struct {
	doorbell transport.Doorbell
	wake     chan struct{} // to the background driver; closed by Close
	stopped  chan struct{}
	wanted   atomic.Int32 // goroutines queueing for mu, to which a spinning driver must yield it

	mu             sync.Mutex // guards the rest, and all of the engine's communicators, channels and unfinished tasks
	networks       []transport.Network
	ports          []*port
	portOf         map[transport.Link]*port
	unflushed      []*port // remote ports that have sent since the last flush
	channels       map[uint32]*channel
	nextChannel    uint32
	active         []*Comm    // the communicators that may have unfinished calls, and are not parked
	parked         int        // the number of parked communicators; see park.go
	needRoom       fifo[Comm] // parked communicators that wait for room in a link; an entry may be out of date
	nextPort       int        // the port that was last polled on behalf of parked communicators
	creditToReturn []*channel // the channels that found their link full when they had credit to return
	spare          []*arrival // free for reuse
	scratches      [][]byte   // scratch memory that no collective is using
	arrivals       uint       // counts received frames
	passNumber     uint
	putBytes       uint          // counts received bytes of puts
	waiters        int           // callers that are driving
	sleepers       int           // drivers that are waiting for the doorbell
	asleepSince    time.Duration // zero unless a driver has gone to sleep and nothing has moved since
	yieldLimit     time.Duration // how long a driver yields before it sleeps
	gotReferences  bool          // ever; until then, steps need not look for them
	crowded        bool          // another thread wanted this core when a driver last offered it
}

// port is the engine's end of a link.
type port struct {
	link   transport.Link
	users  int        // the channels on it
	index  int        // in engine.ports
	held   []*arrival // received frames that are still in the link's slots, oldest first
	recent *channel   // the channel of the last frame, which saves a lookup

	direct transport.Direct // the same link; nil unless it is in shared memory

	remote    transport.Remote // the same link; nil if it is in shared memory
	sent      uint64           // counts the frames sent, if it is remote
	unflushed bool
	emptyIn   uint // the last pass in which it was found empty, if it is remote
}

func (e *Engine) sentOn(p *port) {
	p.sent++
	if !p.unflushed {
		p.unflushed = true
		e.unflushed = append(e.unflushed, p)
	}
}

// flush sends the frames that remote links are holding back. It runs after every pass and sweep, so that small frames for one
// link share a system call.
func (e *Engine) flush() {
	for _, p := range e.unflushed {
		p.remote.Flush()
		p.unflushed = false
	}
	e.unflushed = e.unflushed[:0]
}

// NewEngine starts an engine. Its links must all ring the given doorbell, and be in shared memory or on the given networks.
func NewEngine(doorbell transport.Doorbell, networks ...transport.Network) *Engine {
	e := &Engine{yieldLimit: yieldFor, doorbell: doorbell, networks: networks, wake: make(chan struct{}, 1), stopped: make(chan struct{}),
		channels: map[uint32]*channel{}, portOf: map[transport.Link]*port{}}
	processors.Store(int32(runtime.GOMAXPROCS(0)))
	go e.driveInBackground()
	return e
}

// Close stops the engine, whose communicators must all be closed. Once it returns, nobody touches the doorbell.
func (e *Engine) Close() {
	close(e.wake)
	<-e.stopped
	for {
		e.lock()
		left := e.sleepers
		e.wakeSleepers()
		e.mu.Unlock()
		if left == 0 {
			return
		}
		yield()
	}
}

func (e *Engine) lock() {
	if !e.mu.TryLock() {
		e.wanted.Add(1)
		e.mu.Lock()
		e.wanted.Add(-1)
	}
}

// wakeSleepers tells sleeping drivers of a change for which no link rings the doorbell.
func (e *Engine) wakeSleepers() {
	if e.sleepers > 0 {
		e.doorbell.Ring()
	}
}

// pass does a bounded amount of work on every unfinished call, and reports whether anything moved. Any frame that arrives
// counts as movement, because it may be for a call that this pass has already looked at.
func (e *Engine) pass() (moved bool) {
	kept, arrivals := 0, e.arrivals
	e.passNumber++
	if e.parked > 0 {
		e.pollForParked()
	}
	crowded := len(e.active) > parkAbove
	for i := 0; i < len(e.active); i++ { // a frame for a parked communicator adds to the list
		c := e.active[i]
		c.changed, c.lacksRoom = false, false
		advanced := c.advance()
		moved = moved || advanced
		switch {
		case c.unfinished == 0:
			c.listed = false
		case crowded && !advanced && !c.changed:
			c.listed = false
			c.park()
		default:
			e.active[kept] = c
			kept++
		}
	}
	if crowded {
		clear(e.active[kept:]) // stale pointers would keep closed communicators alive
	}
	e.active = e.active[:kept]
	if len(e.unflushed) > 0 {
		e.flush()
	}
	return moved || e.arrivals != arrivals
}

// sweep takes in the frames of every link. A driver does that before it sleeps. Calls poll only the links that they wait on,
// and leave frames in their slots, so frames for one call could otherwise fill a link and stop another call for ever.
func (e *Engine) sweep() (moved bool) {
	for _, p := range e.ports {
		moved = e.drainLink(p) || moved
	}
	e.creditToReturn = slices.DeleteFunc(e.creditToReturn, func(ch *channel) bool {
		ch.creditQueued = !ch.comm.ended && !ch.returnCredit()
		return !ch.creditQueued
	})
	e.flush()
	return moved
}

// drainLink takes in a link's frames. In shared memory, where slots are few, it also moves all but transport.MayHold of the
// held frames to the heap.
func (e *Engine) drainLink(p *port) (moved bool) {
	const mostPutBytes = 256 << 20 // more than a link holds; puts need no credit, so they could come for ever
	for putBytes := e.putBytes; e.putBytes-putBytes < mostPutBytes && e.poll(p); {
		moved = true
	}
	if len(p.held) > transport.MayHold && p.remote == nil {
		for _, a := range p.held[transport.MayHold:] {
			a.evict()
		}
		p.held, moved = p.held[:transport.MayHold], true
	}
	return moved
}

// poll hands a link's next frame, if there is one, to its channel.
func (e *Engine) poll(p *port) bool {
	a := e.nextSpare()
	if !p.link.Receive(&a.Frame) {
		return false
	}
	e.dispatch(p, a)
	return true
}

// pollForLane asks a remote link only until it is first empty in a pass. There may be a hundred lanes, and each poll is a system call.
func (e *Engine) pollForLane(p *port) bool {
	if p.remote == nil {
		return e.poll(p)
	}
	if p.emptyIn != e.passNumber && e.poll(p) {
		return true
	}
	p.emptyIn = e.passNumber
	return false
}

// dispatchFrame hands a frame that the fast path has taken from a link to its channel.
func (e *Engine) dispatchFrame(p *port, f *transport.Frame) {
	a := e.nextSpare()
	a.Frame = *f
	e.dispatch(p, a)
}

func (e *Engine) nextSpare() *arrival {
	if len(e.spare) == 0 {
		e.spare = append(e.spare, new(arrival))
	}
	return e.spare[len(e.spare)-1]
}

// dispatch hands a, which nextSpare returned, to its channel. It drops a frame for a communicator that has ended.
func (e *Engine) dispatch(p *port, a *arrival) {
	e.spare = e.spare[:len(e.spare)-1]
	e.arrivals++
	a.port, a.inSlot = p, a.Len > transport.InlineSize
	if a.inSlot && p.direct != nil && p.direct.IsReference(a.Slot) {
		a.inSlot, a.isReference, e.gotReferences = false, true, true
	}
	if a.inSlot {
		p.held = append(p.held, a)
	}
	if id := a.header().channel; p.recent == nil || p.recent.id != id {
		p.recent = e.channels[id]
	}
	if p.recent == nil || p.recent.comm.ended {
		e.discard(a)
	} else {
		p.recent.comm.markChanged()
		p.recent.accept(a)
	}
}

// maxSpare keeps a burst of early messages from pinning memory for ever.
const maxSpare = 1024

// discard frees an arrival and its payload.
func (e *Engine) discard(a *arrival) {
	if a.inSlot {
		a.port.link.Release(a.takeSlot())
	} else if a.isReference {
		a.port.link.Release(a.Slot)
		a.isReference = false
	} else if a.evicted != nil {
		evictions[sizeClass(a.Len)].Put(a.evicted)
		a.evicted = nil
	}
	if len(e.spare) < maxSpare {
		e.spare = append(e.spare, a)
	}
}

// takeSlot makes the slot the caller's, to send or release.
func (a *arrival) takeSlot() transport.Slot {
	held := a.port.held
	if i := slices.Index(held, a); i < len(held)-1 {
		copy(held[i:], held[i+1:])
	}
	a.port.held, a.inSlot = held[:len(held)-1], false
	return a.Slot
}

// attach returns the link's port, which all communicators on the link share.
func (e *Engine) attach(link transport.Link) *port {
	p := e.portOf[link]
	if p == nil {
		p = &port{link: link, index: len(e.ports)}
		p.remote, _ = link.(transport.Remote)
		p.direct, _ = link.(transport.Direct)
		if zeroCopy, ok := link.(transport.ZeroCopy); ok {
			zeroCopy.SetPlacer(e.place)
		}
		e.portOf[link] = p
		e.ports = append(e.ports, p)
	}
	p.users++
	return p
}

// detach drops one user of a port, and removes the port with the last.
func (e *Engine) detach(p *port) {
	p.recent = nil
	p.users--
	if p.users > 0 {
		return
	}
	for len(p.held) > 0 { // these frames belong to a communicator that is still connecting
		a := p.held[len(p.held)-1]
		p.held = p.held[:len(p.held)-1]
		a.evict()
	}
	last := len(e.ports) - 1
	e.ports[last].index, e.ports[p.index] = p.index, e.ports[last]
	e.ports = slices.Delete(e.ports, last, last+1)
	delete(e.portOf, p.link)
}

// failAllAfterPanic fails every communicator that has a call, since any call may be half done.
func (e *Engine) failAllAfterPanic(value any) {
	err := fault.Panicked(value)
	for _, ch := range e.channels {
		if c := ch.comm; c.listed && !c.ended || c.unfinished > 0 {
			c.fail(err)
		}
	}
}
