package message

import (
	"slices"
	"sync"

	"go.uber.org/zap"

	"goccl/core/internal/call"
	"goccl/core/internal/gpu/conn"
	"goccl/core/internal/gpu/device"
	"goccl/internal/clock"
)

var _ device.Executor = (*Comm)(nil)

// Comm is one rank's executor in one communicator.
type Comm struct {
	*device.Comm
	device.IdleClient
	connections *conn.Set

	// mu nests inside Mu, and is never held across a driver call. It guards the rest, so that most of a call's work needs no Session.
	mu            sync.Mutex
	lastID        uint64
	routes        map[direction]*route
	messages      []*message // eager ones until they are seen to be over, and captured ones until their graphs are gone
	launches      []*launch  // likewise
	queued        int        // the weight of those
	reapAt        int        // the number of messages at which it is worth looking for finished ones
	spareStates   map[stateClass][]*state
	spareLaunches []launchMemory
	abortedAt     clock.Time
	closed        bool // pinned memory must not be read any more
}

// New makes no driver call.
func New(comm *device.Comm, connections *conn.Set) *Comm {
	return &Comm{Comm: comm, connections: connections, routes: map[direction]*route{}, spareStates: map[stateClass][]*state{}}
}

// Fit takes any messages.
func (c *Comm) Fit(_ device.Placement, kind call.Kind) device.Fit {
	if call.PointToPoint(kind) {
		return device.Fits
	}
	return device.Unfit
}

// Start waits for no other rank: each message makes its own connection.
func (c *Comm) Start() (ready bool, err error) {
	err = c.Device().Do(false, func() error { return c.connections.OpenFor(c) })
	return err == nil, err
}

func (c *Comm) Describe() (string, []zap.Field) { return conn.Description, nil }

func (c *Comm) Abort() {
	c.mu.Lock()
	c.abortedAt = clock.Now()
	c.mu.Unlock()
	c.connections.Abort()
}

func (c *Comm) Close() {
	c.reap()
	c.mu.Lock()
	c.closed = true
	c.mu.Unlock()
	startedOn(c.Device()).reap(c.Device())
}

// reap takes back what finished calls have used.
func (c *Comm) reap() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.reapLocked()
}

func (c *Comm) reapLocked() {
	if c.closed {
		return
	}
	c.messages = slices.DeleteFunc(c.messages, func(m *message) bool {
		done := m.graph == nil && m.isOver() && (m.postedBy == nil || m.postedBy.hasEnded()) || m.graph != nil && m.graph.Destroyed()
		if done {
			m.retire()
		}
		return done
	})
	c.launches = slices.DeleteFunc(c.launches, func(l *launch) bool {
		done := l.graph == nil && l.hasEnded() || l.graph != nil && l.graph.Destroyed()
		if done {
			l.retire()
		}
		return done
	})
	const fewest = 32
	c.reapAt = 2*len(c.messages) + fewest
}

// Poll also takes the messages of a failed communicator out of the table, before the reclaimer frees their memory.
func (c *Comm) Poll() {
	c.reap()
	startedOn(c.Device()).reap(c.Device())
}

func (c *Comm) DropGraphs() error {
	c.reap()
	return nil
}

// Spinning also counts a started message, whose peers ring a bell that must be heard.
func (c *Comm) Spinning() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closed || c.connections.Lost() {
		return false
	}
	return slices.ContainsFunc(c.launches, func(l *launch) bool { return l.graph == nil && !l.hasEnded() }) ||
		!c.Aborted() && slices.ContainsFunc(c.messages, func(m *message) bool { return m.posted && m.isUnfinished() })
}
