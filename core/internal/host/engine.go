// Package host runs calls on host memory, over links.
//
// An Engine serves every communicator of one endpoint. Whoever waits for a call drives the engine, and so advances all
// of its calls; a goroutine drives it when calls are unfinished and nobody waits.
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

// Engine moves the data of one endpoint.
type Engine struct {
	bell    transport.Bell
	wake    chan struct{} // to the background driver; closed by Close
	stopped chan struct{}
	wanted  atomic.Int32 // goroutines queueing for mu, to which a spinning driver must yield it

	mu          sync.Mutex // guards the rest, and all of the engine's communicators, channels and unfinished tasks
	networks    []transport.Network
	ports       []*port
	portOf      map[transport.Link]*port
	unflushed   []*port
	channels    map[uint32]*channel
	nextChannel uint32
	active      []*Comm    // those that may have unfinished calls, but for the parked ones
	parked      int        // how many are
	needRoom    fifo[Comm] // has the parked ones that wait for room in a link, and some that no longer do
	nextPort    int        // the last that was polled for the parked ones
	debtors     []*channel // those that found no room to give credit back
	spare       []*arrival
	scratches   [][]byte      // that no collective is using
	arrivals    uint          // counts frames
	landed      uint          // counts the bytes of puts
	waiters     int           // callers that are driving
	sleepers    int           // drivers that are waiting for the bell
	asleepSince time.Duration // zero unless a driver has gone to sleep and nothing has moved since
	patience    time.Duration // how long a driver yields before it sleeps
	crowded     bool          // another thread wanted this core when a driver last offered it
}

// port is the engine's end of a link.
type port struct {
	link   transport.Link
	users  int
	index  int        // in engine.ports
	held   []*arrival // those still in the link's slots, oldest first
	recent *channel   // saves looking up the usual one

	remote    transport.Remote // the link, unless it is in shared memory
	sent      uint64           // frames, if it is remote
	unflushed bool
}

// hasLeft reports whether a remote port's frames, up to the given one, no longer need this process.
func (p *port) hasLeft(frame uint64) bool {
	p.remote.Flush()
	return p.sent-frame >= uint64(p.remote.Pending())
}

func (e *Engine) sentOn(p *port) {
	p.sent++
	if !p.unflushed {
		p.unflushed, e.unflushed = true, append(e.unflushed, p)
	}
}

// flush follows every pass and sweep, so that small frames for one link share a system call.
func (e *Engine) flush() {
	for _, p := range e.unflushed {
		p.remote.Flush()
		p.unflushed = false
	}
	e.unflushed = e.unflushed[:0]
}

// NewEngine starts an engine whose links all ring bell, and are in shared memory or on the networks.
func NewEngine(bell transport.Bell, networks ...transport.Network) *Engine {
	e := &Engine{patience: yieldFor, bell: bell, networks: networks, wake: make(chan struct{}, 1), stopped: make(chan struct{}),
		channels: map[uint32]*channel{}, portOf: map[transport.Link]*port{}}
	processors.Store(int32(runtime.GOMAXPROCS(0)))
	go e.driveInBackground()
	return e
}

// Close stops the engine, whose communicators must all be closed. Once it returns, nobody touches the bell.
func (e *Engine) Close() {
	close(e.wake)
	<-e.stopped
	for {
		e.lock()
		left := e.sleepers
		e.rouse()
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

// rouse tells sleeping drivers of a change that no link will.
func (e *Engine) rouse() {
	if e.sleepers > 0 {
		e.bell.Ring()
	}
}

// pass does a bounded amount of work on every unfinished call, and reports whether anything moved. A frame that one
// call takes in may be for another, and may finish it.
func (e *Engine) pass() (moved bool) {
	kept, arrivals := 0, e.arrivals
	if e.parked > 0 {
		e.tendParked()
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
		clear(e.active[kept:]) // or they could not be freed once they are closed
	}
	e.active = e.active[:kept]
	if len(e.unflushed) > 0 {
		e.flush()
	}
	return moved || e.arrivals != arrivals
}

// sweep is for a driver with nothing left to do. Calls poll only the links they wait on, and read frames in place, so
// frames for one call could stop another for ever. This empties every link.
func (e *Engine) sweep() (moved bool) {
	for _, p := range e.ports {
		moved = e.empty(p) || moved
	}
	e.debtors = slices.DeleteFunc(e.debtors, func(ch *channel) bool {
		ch.inDebt = !ch.comm.ended && !ch.repay()
		return !ch.inDebt
	})
	e.flush()
	return moved
}

// empty takes in a link's frames, and gives it back its slots. A network does not run out of those.
func (e *Engine) empty(p *port) (moved bool) {
	const endless = 256 << 20 // more than a link holds: no credit bounds puts
	for landed := e.landed; e.landed-landed < endless && e.poll(p); {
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

// adopt is poll, for a frame that has been received already.
func (e *Engine) adopt(p *port, f *transport.Frame) {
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

func (e *Engine) dispatch(p *port, a *arrival) {
	e.spare = e.spare[:len(e.spare)-1]
	e.arrivals++
	a.port, a.inSlot = p, a.Len > transport.InlineSize
	if a.inSlot {
		p.held = append(p.held, a)
	}
	if id := a.header().channel; p.recent == nil || p.recent.id != id {
		p.recent = e.channels[id]
	}
	if p.recent == nil || p.recent.comm.ended {
		e.discard(a)
	} else {
		p.recent.comm.notice()
		p.recent.accept(a)
	}
}

// maxSpare keeps a burst of early messages from pinning memory for ever.
const maxSpare = 1024

// discard is done with an arrival.
func (e *Engine) discard(a *arrival) {
	if a.inSlot {
		a.port.link.Release(a.takeSlot())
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

func (e *Engine) attach(link transport.Link) *port {
	p := e.portOf[link]
	if p == nil {
		p = &port{link: link, index: len(e.ports)}
		p.remote, _ = link.(transport.Remote)
		e.portOf[link], e.ports = p, append(e.ports, p)
	}
	p.users++
	return p
}

func (e *Engine) detach(p *port) {
	p.recent = nil
	p.users--
	if p.users > 0 {
		return
	}
	for len(p.held) > 0 { // for a communicator that is still connecting
		a := p.held[len(p.held)-1]
		p.held = p.held[:len(p.held)-1]
		a.evict()
	}
	last := len(e.ports) - 1
	e.ports[last].index, e.ports[p.index] = p.index, e.ports[last]
	e.ports = slices.Delete(e.ports, last, last+1)
	delete(e.portOf, p.link)
}

// collapse fails every call after a panic, since any of them may be half done.
func (e *Engine) collapse(value any) {
	err := fault.Panicked(value)
	for _, ch := range e.channels {
		if c := ch.comm; c.listed && !c.ended || c.unfinished > 0 {
			c.fail(err)
		}
	}
}
