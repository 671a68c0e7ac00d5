package message

import (
	"time"
	"unsafe"

	"goccl/core/internal/call"
	"goccl/core/internal/cuda"
	"goccl/core/internal/gpu/conn"
	"goccl/core/internal/gpu/device"
	"goccl/core/internal/gpu/kernels"
	"goccl/core/internal/gpu/proxy"
	"goccl/core/internal/trace"
	"goccl/internal/align"
	"goccl/internal/clock"
)

const mostLanes = 64

// geometryOf gives a path enough lanes to fill it. Very many ranks get fewer, since a rank may have a connection to each.
func geometryOf(path conn.Path, ranks int) kernels.Geometry {
	g := kernels.Geometry{Lanes: 16, Depth: 2, SlotBytes: 64 << 10, ForMessages: true}
	if path == conn.Peer {
		g.Lanes, g.SlotBytes = mostLanes, 32<<10
	} else if ranks > 64 {
		g.Lanes = 8
	}
	return g
}

// cut says how a message that is not small is spread over a connection. Both ends get the same answer.
func cut(bytes uint64, path conn.Path, g kernels.Geometry) (lanes, tileBytes uint64) {
	leastTile := uint64(4 << 10)
	if path == conn.Proxy { // Each tile costs a system call.
		leastTile = uint64(g.SlotBytes)
	}
	lanes = min(align.Units(bytes, leastTile), uint64(g.Lanes))
	tiles := lanes * align.Units(bytes, lanes*uint64(g.SlotBytes))
	return lanes, align.Up(align.Units(bytes, tiles), 128)
}

// state is a message's memory on the GPU and on the host. Later messages use it again.
type state struct {
	stateClass
	onGPU  device.Region
	report *kernels.Report
	pinned cuda.Ptr
}

// stateClass keeps apart the states that cannot stand in for each other. A replay resets a word that an eager message counts on.
type stateClass struct{ small, captured bool }

func (c *Comm) takeState(d *device.Device, class stateClass) (*state, error) {
	if spare := c.spareStates[class]; len(spare) > 0 {
		c.spareStates[class] = spare[:len(spare)-1]
		return spare[len(spare)-1], nil
	}
	bytes := int(unsafe.Sizeof(kernels.MessageState{}))
	if !class.small {
		bytes += 8 * (mostLanes - 1)
	}
	onGPU, err := c.connections.Pool.Take(d, bytes)
	if err != nil {
		return nil, err
	}
	pinned, err := c.TakePinned(int(unsafe.Sizeof(kernels.Report{})))
	if err != nil {
		return nil, err
	}
	return &state{class, onGPU, device.At[kernels.Report](pinned), pinned.Addr}, nil
}

// message is a send or a receive. Its fields are changed with both the device's lock and Comm.mu, so either is enough to read them.
type message struct {
	call.Record
	comm    *Comm
	timeout time.Duration
	graph   *device.Graph // nil for an eager one

	argument   kernels.Message
	capacity   uint64 // the bytes that its connection holds; zero until that exists
	state      *state // nil before it has one, and once it is retired
	runsBefore uint64 // of its state

	postedBy       *launch // unless its join has posted it; that may write to its state even after it is over
	posted, joined bool
	retired        bool
	times          kernels.Times // once it is retired

	stuckIn uint64 // one more than the run in which Stuck last saw it
	alone   clock.Time
}

func (m *message) direction() direction { return direction{int(m.Root), m.Kind == call.Send} }

func (m *message) connected() bool { return m.capacity != 0 }

// newMessage lists a call for the monitor. It needs a Session.
func (c *Comm) newMessage(made *device.Call) (*message, error) {
	graph, err := c.GraphOf(made.Capture)
	if err != nil {
		return nil, err
	}
	c.lastID++
	m := &message{Record: call.Record{Signature: made.Signature, Rank: c.Rank}, comm: c, timeout: made.Timeout, graph: graph}
	m.argument = kernels.Message{
		Status: c.connections.StatusAddr, Addr: made.Buffers.Out.Addr, Bytes: uint64(made.Count) * uint64(made.Type.Size()), ID: c.lastID,
		Tag: uint32(made.Tag), TileBytes: kernels.SmallBytes, Lanes: 1, Type: made.Type, Sends: made.Kind == call.Send, Captured: graph != nil,
	}
	if m.argument.Sends {
		m.argument.Addr = made.Buffers.In.Addr
	}
	if m.argument.Bytes > kernels.SmallBytes {
		m.argument.Lanes = mostLanes // until its connection is known
	}
	c.Mu.Lock()
	defer c.Mu.Unlock()
	c.AddToJournal(&made.Call, 0)
	c.mu.Lock()
	defer c.mu.Unlock()
	c.messages = append(c.messages, m)
	return m, nil
}

// prepare reports whether the message has all that it needs to be posted. It needs a Session.
func (m *message) prepare(d *device.Device) (ready bool, err error) {
	c := m.comm
	if m.state != nil {
		return m.state.onGPU.Ready(d)
	}
	table := c.tagsOf(m.direction())
	if room, err := table.hasRoom(m); !room {
		return false, err
	}
	s, err := c.takeState(d, stateClass{m.argument.Bytes <= kernels.SmallBytes, m.graph != nil})
	if err != nil {
		return false, err
	}
	c.mu.Lock()
	m.state, m.runsBefore, m.argument.State, m.argument.Report = s, s.report.Runs.Load(), s.onGPU.Addr, s.pinned
	table.add(m)
	c.mu.Unlock()
	return s.onGPU.Ready(d)
}

// connect reports whether the message's connection exists, and otherwise begins to make it. It needs a Session.
func (m *message) connect() (connected bool, err error) {
	if m.connected() || m.findConnection() {
		return true, nil
	}
	if err := m.comm.connections.Advance(); err != nil {
		return false, err
	}
	return m.findConnection(), nil
}

func (m *message) findConnection() bool {
	c, a := m.comm, &m.argument
	path, chosen := c.connections.PathTo(int(m.Root))
	if !chosen {
		return false
	}
	g := geometryOf(path, c.Size)
	connection := c.connections.Connection(conn.Key{Peer: int(m.Root), Sends: a.Sends, Geometry: g})
	if connection == nil {
		return false
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	a.Connection, m.capacity = *connection, uint64(g.Lanes*g.Depth*g.SlotBytes)
	if a.Bytes > kernels.SmallBytes {
		lanes, tileBytes := cut(a.Bytes, path, g)
		a.Lanes, a.TileBytes = uint8(lanes), uint32(tileBytes)
	}
	return true
}

// The next few need Comm.mu, or the device's lock, and a Comm that is not closed.

func (m *message) phase() kernels.Phase {
	switch {
	case m.retired:
		return kernels.Over
	case m.state == nil:
		return kernels.Queued
	default:
		return m.state.report.Phase(m.argument.ID)
	}
}

func (m *message) isOver() bool { return m.phase() == kernels.Over }

// isUnfinished is true of a captured message only while it is being replayed.
func (m *message) isUnfinished() bool {
	phase := m.phase()
	return phase == kernels.Reached || phase == kernels.Queued && m.graph == nil
}

// runs counts the times that it has finished.
func (m *message) runs() uint64 {
	if m.state == nil {
		return 0
	}
	return m.state.report.Runs.Load() - m.runsBefore
}

// retire needs both locks.
func (m *message) retire() {
	c := m.comm
	if s := m.state; s != nil {
		c.finished[m.direction()] += m.runs()
		c.tagsOf(m.direction()).remove(m)
		m.times = s.report.Read()
		c.spareStates[s.stateClass] = append(c.spareStates[s.stateClass], s)
	}
	m.retired, m.state = true, nil
}

// outcome reports whether the message needs its buffer no longer: it has finished, or failed, or was only captured.
func (m *message) outcome() (over bool, err error) {
	c := m.comm
	if m.graph != nil {
		return true, c.Err()
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	switch {
	case m.retired || !c.closed && m.isOver():
		return true, nil
	case c.closed || c.connections.Lost():
		return true, c.Err()
	case c.Aborted() && (!m.posted || !c.abortedAt.IsZero() && clock.Since(c.abortedAt) > device.ExitGrace): // A warp may be copying.
		return true, c.Err()
	default:
		return false, nil
	}
}

// trace gives the completion tracker a message that is about to be posted.
func (m *message) trace(span *trace.Span) {
	c, choice := m.comm, trace.Choice{Protocol: trace.Simple, Channels: 1}
	if m.graph != nil {
		span.Capture(choice)
		return
	}
	var frames *proxy.Trace
	if way := m.direction(); !c.connections.IsNeighbour(way.peer) {
		call := proxy.Call{IsMessage: true, Direction: trace.Direction{Peer: way.peer, Sends: way.sends}, Tag: uint32(m.Tag)}
		frames = c.connections.Proxy.Trace(call, int(m.argument.Bytes))
	}
	c.Track(span, false, func() device.Observation {
		seen := device.Observation{Choice: choice, StampedBy: c.Rank, Proxied: frames != nil}
		seen.Over, seen.Err = m.outcome()
		if seen.Over {
			seen.Frames = c.connections.Proxy.EndTrace(frames)
		}
		times := m.readTimes()
		seen.Begun, seen.Stamps = times.Began != 0, []kernels.Times{times}
		return seen
	})
}

// readTimes leaves out those of the state's last message.
func (m *message) readTimes() kernels.Times {
	c := m.comm
	c.mu.Lock()
	defer c.mu.Unlock()
	if m.retired || c.closed {
		return m.times
	}
	switch m.phase() {
	case kernels.Queued:
		return kernels.Times{}
	case kernels.Reached:
		return kernels.Times{Began: m.state.report.Read().Began}
	default:
		return m.state.report.Read()
	}
}
