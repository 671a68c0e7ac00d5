package message

import (
	"cmp"
	"slices"
	"sync"
	"sync/atomic"
	"unsafe"

	"goccl/core/internal/cuda"
	"goccl/core/internal/gpu/device"
	"goccl/core/internal/gpu/kernels"
	"goccl/core/internal/gpu/rounds"
	"goccl/internal/align"
)

// launch is one kernel, or one that is launched in several rounds.
type launch struct {
	launchMemory // zero once it is retired
	comm         *Comm
	graph        *device.Graph
	weight       int  // in the driver's queue
	wakes        bool // the Waker knows its flag

	// These are set by fill, and last until the launch is enqueued.
	argument *kernels.MessageCall
	blocks   int
}

// launchMemory is used again by later launches.
type launchMemory struct {
	tally   device.Region
	pinned  device.Pinned // a launchFlags
	spilled device.Pinned // messages that do not fit in the argument
}

type launchFlags struct {
	wake  kernels.Wake
	ended atomic.Uint64
}

var arguments = sync.Pool{New: func() any { return new(kernels.MessageCall) }}

// newLaunch returns nil if it must wait for the GPU. It needs a Session.
func (c *Comm) newLaunch(d *device.Device, graph *device.Graph) (*launch, error) {
	memory, full := c.takeLaunchMemory(graph)
	if full {
		return nil, nil
	}
	var err error
	if memory.tally.Addr == 0 {
		if memory.tally, err = c.connections.Pool.Take(d, 8); err != nil {
			return nil, err
		}
		if memory.pinned, err = c.TakePinned(int(unsafe.Sizeof(launchFlags{}))); err != nil {
			return nil, err
		}
	}
	if ready, err := memory.tally.Ready(d); !ready {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.spareLaunches = append(c.spareLaunches, memory)
		return nil, err
	}
	clear(memory.pinned.Memory)
	return &launch{launchMemory: memory, comm: c, graph: graph}, nil
}

// takeLaunchMemory returns zero if there is none to spare, or if the driver's queue is full.
func (c *Comm) takeLaunchMemory(graph *device.Graph) (memory launchMemory, full bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if graph == nil && c.queued >= rounds.MostQueued {
		c.reapLocked()
		if c.queued >= rounds.MostQueued {
			return memory, true
		}
	}
	if last := len(c.spareLaunches) - 1; last >= 0 {
		memory, c.spareLaunches = c.spareLaunches[last], c.spareLaunches[:last]
	}
	return memory, false
}

func (l *launch) wake() rounds.Wake {
	return rounds.Wake{Wake: &device.At[launchFlags](l.pinned).wake, Addr: l.pinned.Addr, Comm: l.comm.Comm}
}

// listen must precede a round that can pause.
func (l *launch) listen(d *device.Device) {
	l.wakes = true
	rounds.WakerOf(d).Add(l.wake())
}

// hasEnded needs Comm.mu, and a Comm that is not closed.
func (l *launch) hasEnded() bool {
	return l.pinned.Addr == 0 || device.At[launchFlags](l.pinned).ended.Load() != 0
}

// retire needs Comm.mu.
func (l *launch) retire() {
	c := l.comm
	if l.wakes {
		rounds.WakerOf(c.Device()).Remove(l.wake())
	}
	c.queued -= l.weight
	c.spareLaunches, l.launchMemory = append(c.spareLaunches, l.launchMemory), launchMemory{}
}

// list returns the kernels' view of some messages, and counts their lanes.
func list(to []kernels.Message, own, others []*message) (_ []kernels.Message, lanes int) {
	for i, messages := range [...][]*message{own, others} {
		for _, m := range messages {
			to = append(to, m.argument)
			to[len(to)-1].Own, to[len(to)-1].FirstLane = i == 0, uint32(lanes)
			lanes += int(m.argument.Lanes)
		}
	}
	return to, lanes
}

// fill makes the argument, but for its round. No earlier round may be running.
func (l *launch) fill(d *device.Device, own, others []*message) (err error) {
	const lanesInBlock, mostBlocks = 4, 32
	if l.argument == nil {
		l.argument = arguments.Get().(*kernels.MessageCall)
	}
	a := l.argument
	all, lanes := list(a.Messages[:0], own, others)
	a.Tally, a.Ended = l.tally.Addr, l.pinned.Addr+cuda.Ptr(unsafe.Offsetof(launchFlags{}.ended))
	a.Count, a.HasOthers, a.Spilled = uint32(len(all)), len(others) > 0, 0
	a.Posts, a.Waits, a.Hold, a.Table = false, false, kernels.Hold{}, 0
	l.blocks = max(min(align.Units(lanes, lanesInBlock), mostBlocks, d.Multiprocessors/4), 1)
	l.comm.ReturnPinned(l.spilled)
	l.spilled = device.Pinned{}
	if len(all) > kernels.InlineMessages {
		l.spilled, err = device.CopyToPinned(l.comm.Comm, all)
		a.Spilled = l.spilled.Addr
	}
	return err
}

func (l *launch) grid() cuda.Grid {
	grid := cuda.Grid{X: l.blocks, Y: 1, Threads: kernels.MessageThreads}
	if l.argument.Table != 0 {
		grid.X++
	}
	return grid
}

func (l *launch) run(d *device.Device, stream cuda.Stream, round kernels.Round) error {
	l.argument.Round = round
	return d.Launch(stream, d.PeerKernel(kernels.RunMessages), l.grid(), kernels.Bytes(l.argument))
}

// keep has the communicator keep the launch's memory until it has ended.
func (l *launch) keep(roundCount int) {
	c := l.comm
	c.mu.Lock()
	defer c.mu.Unlock()
	if l.graph == nil {
		l.weight = rounds.Weight(roundCount)
	}
	c.launches, c.queued = append(c.launches, l), c.queued+l.weight
}

// enqueued takes the driver's answer to the last round. After an error no kernel will say that the launch has ended, so this does.
func (l *launch) enqueued(err error) error {
	arguments.Put(l.argument)
	if err != nil {
		l.comm.mu.Lock()
		defer l.comm.mu.Unlock()
		device.At[launchFlags](l.pinned).ended.Store(1)
	}
	return err
}

// change sets fields of all of a batch's messages. It needs the device's lock.
func (b *batch) change(set func(*message)) {
	b.comm.mu.Lock()
	defer b.comm.mu.Unlock()
	for _, m := range b.messages {
		set(m)
	}
}

// post enqueues a launch that waits for nothing. It needs no connection, unless it is captured.
func (b *batch) post(d *device.Device) (posted bool, err error) {
	c, graph := b.comm, b.graph()
	if connected, err := b.connect(); err != nil || !connected && graph != nil {
		return false, err
	}
	l, err := c.newLaunch(d, graph)
	if l == nil {
		return false, err
	}
	b.change(func(m *message) { m.posted, m.postedBy, m.argument.Started = true, l, true })
	if err := cmp.Or(l.fill(d, b.messages, nil), c.BeginIfCaptured(graph, b.stream)); err != nil {
		return false, err
	}
	l.argument.Posts = true
	l.keep(1)
	if err := l.enqueued(l.run(d, b.stream, kernels.Round{})); err != nil {
		return false, err
	}
	startedOn(d).add(d, b.messages)
	if graph == nil {
		c.connections.KeepPolling()
	}
	return true, graph.End(d, b.stream)
}

// joiner enqueues the launch that waits for a batch. It posts the batch too, if need be.
type joiner struct {
	launch *launch
	rounds rounds.Launcher
	done   bool
}

// advance reports whether the launch is enqueued. It may leave the session.
func (j *joiner) advance(s *device.Session, b *batch, stream cuda.Stream) (done bool, err error) {
	c, d, graph := b.comm, s.Device, b.graph()
	if j.done {
		return true, nil
	}
	if c.Aborted() {
		return false, c.Err()
	}
	if connected, err := b.connect(); !connected {
		return false, err
	}
	if j.launch == nil {
		j.launch, err = c.newLaunch(d, graph)
		if j.launch == nil {
			return false, err
		}
	}
	l, waiting := j.launch, b.waiting()
	if j.rounds.Running(l.wake()) {
		return false, nil
	}
	others, mayWait := startedOn(d).others(d, graph, b.messages)
	if err := l.fill(d, b.messages, others); err != nil {
		return false, err
	}
	l.argument.Posts, l.argument.Waits, l.argument.Hold = !b.messages[0].posted, true, c.Holds.Argument(b.number, graph != nil)
	if l.argument.Table, err = TableFor(d, graph); err != nil {
		return false, err
	}
	b.change(func(m *message) { m.posted = true })
	if graph == nil && (!mayWait || waiting == rounds.OnHost) {
		if worked, err := j.pace(s, stream); !worked {
			return false, err
		}
		waiting = rounds.InKernel
	}
	return true, j.enqueue(s, b, stream, waiting)
}

// pace reports whether the messages are over.
func (j *joiner) pace(s *device.Session, stream cuda.Stream) (over bool, err error) {
	l, d := j.launch, s.Device
	l.listen(d)
	l.comm.connections.KeepPolling()
	over, err = j.rounds.Pace(l.wake(), func(round kernels.Round) error {
		d.Mark(l.comm.Comm, stream)
		return l.run(d, stream, round)
	})
	s.Moved = s.Moved || j.rounds.Woken()
	return over, err
}

func (j *joiner) enqueue(s *device.Session, b *batch, stream cuda.Stream, waiting rounds.Waiting) error {
	c, d, l, count := b.comm, s.Device, j.launch, 1
	if waiting == rounds.InStream {
		count = b.roundCount()
		l.listen(d)
	}
	if err := c.BeginIfCaptured(l.graph, stream); err != nil {
		return err
	}
	j.done = true
	b.change(func(m *message) { m.joined = true })
	startedOn(d).reap(d)
	wake := l.wake()
	l.keep(count)
	if count > 1 || slices.ContainsFunc(b.messages, func(m *message) bool { return m.argument.Connection.Proxied }) {
		c.connections.KeepPolling()
	}
	if count == 1 && l.graph == nil && !l.argument.HasOthers && !j.rounds.Begun() { // Other threads may use the device meanwhile.
		l.argument.Round = kernels.Round{}
		s.Leave()
		return l.enqueued(d.LaunchAlone(stream, d.PeerKernel(kernels.RunMessages), l.grid(), kernels.Bytes(l.argument)))
	}
	err := j.rounds.Enqueue(d, stream, wake, count, func(round kernels.Round) error { return l.run(d, stream, round) })
	return cmp.Or(l.enqueued(err), l.graph.End(d, stream))
}

// waiting takes a peer on another host to share this GPU, until that peer has said otherwise.
func (b *batch) waiting() rounds.Waiting {
	connections := b.comm.connections
	unknown := false
	for _, m := range b.messages {
		unknown = !b.comm.knowsGPU(m.route) || unknown
	}
	if waiting := connections.Waiting(); waiting != rounds.InKernel || !unknown || connections.Spins {
		return waiting
	}
	return rounds.InStream
}

// roundCount allows a round for each time that a connection fills, one for each peer's match, and a few more.
func (b *batch) roundCount() int {
	var fills uint64
	for _, m := range b.messages {
		fills += m.argument.Bytes / m.capacity
	}
	return int(min(3+uint64(len(b.messages))+2*fills, rounds.Most))
}
