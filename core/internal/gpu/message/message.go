package message

import (
	"time"
	"unsafe"

	"goccl/core/internal/call"
	"goccl/core/internal/cuda"
	"goccl/core/internal/gpu/device"
	"goccl/core/internal/gpu/kernels"
	"goccl/core/internal/gpu/proxy"
	"goccl/core/internal/trace"
	"goccl/internal/clock"
)

// state is a message's memory on the GPU and on the host. Later messages use it again.
type state struct {
	stateClass
	onGPU  device.Region
	report *kernels.Report
	pinned cuda.Ptr
}

// stateClass keeps apart the states that cannot stand in for each other. A replay resets a word that an eager message counts on.
type stateClass struct{ small, captured bool }

// newState needs a Session.
func (c *Comm) newState(d *device.Device, class stateClass) (*state, error) {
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

// message is a send or a receive. Its fields change under Comm.mu. Once it is posted, its argument and joined change with the
// device's lock too, so either is enough to read them.
type message struct {
	call.Record
	comm    *Comm
	route   *route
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

func (m *message) connected() bool { return m.capacity != 0 }

// bufferOf returns the memory of a send or a receive, and its name.
func bufferOf(made *device.Call) (what string, addr cuda.Ptr, bytes int) {
	if made.Kind == call.Send {
		return "the send buffer", device.Address(made.In.First.Addr), int(made.Count) * made.Type.Size()
	}
	return "the receive buffer", device.Address(made.Out.First.Addr), int(made.Count) * made.Type.Size()
}

// add makes m a call's message, and lists it for the monitor. It needs Mu and mu.
func (c *Comm) add(m *message, made *device.Call, graph *device.Graph) {
	_, addr, bytes := bufferOf(made)
	dir := direction{int(made.Root), made.Kind == call.Send}
	c.lastID++
	m.Record, m.comm, m.route, m.timeout, m.graph = call.Record{Signature: made.Signature, Rank: c.Rank}, c, c.routeTo(dir), made.Timeout, graph
	m.argument = kernels.Message{
		Status: c.connections.StatusAddr, Addr: addr, Bytes: uint64(bytes), ID: c.lastID,
		Tag: uint32(made.Tag), TileBytes: kernels.SmallBytes, Lanes: 1, Type: made.Type, Sends: dir.sends, Captured: graph != nil,
	}
	if bytes > kernels.SmallBytes {
		m.argument.Lanes = mostLanes // until its connection is known
	}
	if m.route.connection != nil {
		m.takeConnection()
	}
	c.AddToJournal(&made.Call, 0)
	c.messages = append(c.messages, m)
}

func (m *message) stateClass() stateClass {
	return stateClass{m.argument.Bytes <= kernels.SmallBytes, m.graph != nil}
}

// takeState gives the message a spare state, and an entry for its tag. It reports what was missing. It needs Comm.mu.
func (m *message) takeState() (lacksState, lacksTag bool) {
	c, class := m.comm, m.stateClass()
	spare := c.spareStates[class]
	lacksState, lacksTag = len(spare) == 0, !m.route.tags.hasRoom(m)
	if lacksState || lacksTag {
		return lacksState, lacksTag
	}
	s := spare[len(spare)-1]
	c.spareStates[class] = spare[:len(spare)-1]
	m.state, m.runsBefore, m.argument.State, m.argument.Report = s, s.report.Runs.Load(), s.onGPU.Addr, s.pinned
	m.route.tags.add(m)
	return false, false
}

// prepare reports whether the message has all that it needs to be posted. It needs a Session.
func (m *message) prepare(d *device.Device) (ready bool, err error) {
	c := m.comm
	for m.state == nil {
		c.mu.Lock()
		lacksState, lacksTag := m.takeState()
		if lacksTag {
			c.reapLocked()
			err = m.route.tags.whyNeverRoom(m)
		}
		c.mu.Unlock()
		if lacksTag {
			return false, err
		}
		if lacksState {
			s, err := c.newState(d, m.stateClass())
			if err != nil {
				return false, err
			}
			c.mu.Lock()
			c.spareStates[s.stateClass] = append(c.spareStates[s.stateClass], s)
			c.mu.Unlock()
		}
	}
	return m.state.onGPU.Ready(d)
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
	c := m.comm
	if !c.findConnection(m.route) {
		return false
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	m.takeConnection()
	return true
}

// takeConnection needs Comm.mu.
func (m *message) takeConnection() {
	a, r := &m.argument, m.route
	a.Connection, m.capacity = *r.connection, uint64(r.geometry.Lanes*r.geometry.Depth*r.geometry.SlotBytes)
	if a.Bytes > kernels.SmallBytes {
		lanes, tileBytes := cut(a.Bytes, r.path, r.geometry)
		a.Lanes, a.TileBytes = uint8(lanes), uint32(tileBytes)
	}
}

// currentPhase is Over once the Comm is closed. It takes Comm.mu.
func (m *message) currentPhase() kernels.Phase {
	m.comm.mu.Lock()
	defer m.comm.mu.Unlock()
	if m.comm.closed {
		return kernels.Over
	}
	return m.phase()
}

// The next few need Comm.mu, and a Comm that is not closed.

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

func (m *message) retire() {
	c := m.comm
	if s := m.state; s != nil {
		m.route.finished += m.runs()
		m.route.tags.remove(m)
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
	if dir := m.route.direction; !c.connections.IsNeighbour(dir.peer) {
		call := proxy.Call{IsMessage: true, Direction: trace.Direction{Peer: dir.peer, Sends: dir.sends}, Tag: uint32(m.Tag)}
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
