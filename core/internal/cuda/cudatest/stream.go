package cudatest

import (
	"slices"
	"sync/atomic"

	"github.com/pkg/errors"

	"goccl/core/internal/cuda"
)

type stream struct {
	last  *node
	graph *Graph  // that it is being captured into
	tails []*node // in that graph
}

type event struct {
	after *node
	graph *Graph // if it was last recorded in a capture
	tails []*node
}

// Graph is captured work.
type Graph struct {
	process *Process
	id      uint64
	nodes   []*node
	ended   bool
	gone    atomic.Bool
	replay  *node // the end of the last one

	// External events act when a replay is launched.
	awaits, records map[*node]*event
}

// Stream makes a stream for the application.
func (p *Process) Stream() cuda.Stream {
	defer p.gpu.lock()()
	return p.newStream()
}

func (p *Process) newStream() cuda.Stream {
	s := cuda.Stream(0x1000 + p.gpu.nextID())
	p.streams[s] = &stream{}
	return s
}

// Do enqueues a kernel of the application.
func (p *Process) Do(s cuda.Stream, kernel func()) {
	defer p.gpu.lock()()
	_ = p.enqueue(s, func() bool { kernel(); return true })
}

// Hold keeps a stream busy until resume is called.
func (p *Process) Hold(s cuda.Stream) (resume func()) {
	defer p.gpu.lock()()
	var resumed atomic.Bool
	_ = p.enqueue(s, resumed.Load)
	return func() { resumed.Store(true) }
}

// Idle reports whether a stream has finished its work.
func (p *Process) Idle(s cuda.Stream) bool {
	defer p.gpu.lock()()
	last := p.streams[s].last
	return last == nil || last.done
}

// Finish waits for a stream.
func (p *Process) Finish(s cuda.Stream) {
	defer p.gpu.lock()()
	for last := p.streams[s].last; last != nil && !last.done && !p.gpu.stopped; {
		p.gpu.changed.Wait()
	}
}

func nothing() bool { return true }

func (p *Process) enqueue(handle cuda.Stream, try func() bool) error {
	switch s := p.streams[handle]; {
	case s == nil:
		return p.gpu.complain("stream %#x does not exist", handle)
	case s.graph != nil:
		n := &node{try: try, after: s.tails}
		s.graph.nodes, s.tails = append(s.graph.nodes, n), []*node{n}
	default:
		s.last = p.submit(try, s.last)
	}
	return nil
}

func (p *Process) NewStream() (cuda.Stream, error) {
	defer p.call(1)()
	return p.newStream(), nil
}

func (p *Process) DestroyStream(s cuda.Stream) error {
	defer p.call(-1)()
	delete(p.streams, s)
	return nil
}

func (p *Process) SynchronizeStream(s cuda.Stream) error {
	p.call(0)()
	p.Finish(s)
	return nil
}

func (p *Process) NewEvent() (cuda.Event, error) {
	defer p.call(1)()
	e := cuda.Event(p.gpu.nextID())
	p.events[e] = &event{}
	return e, nil
}

func (p *Process) DestroyEvent(e cuda.Event) error {
	defer p.call(-1)()
	delete(p.events, e)
	return nil
}

func (p *Process) Record(handle cuda.Stream, which cuda.Event, external bool) error {
	defer p.call(0)()
	switch s, e := p.streams[handle], p.events[which]; {
	case external && s.graph == nil:
		return p.gpu.complain("an external event outside a capture")
	case external:
		_ = p.enqueue(handle, nothing)
		s.graph.records[s.tails[0]] = e
	default:
		*e = event{after: s.last, graph: s.graph, tails: s.tails}
	}
	return nil
}

func (p *Process) Await(handle cuda.Stream, which cuda.Event, external bool) error {
	defer p.call(0)()
	switch s, e := p.streams[handle], p.events[which]; {
	case external && s.graph != nil:
		_ = p.enqueue(handle, nothing)
		s.graph.awaits[s.tails[0]] = e
	case external, e.graph != nil && e.graph.ended, s.graph != nil && s.graph != e.graph:
		return p.gpu.complain("a wait for an event across the edge of a capture")
	case e.graph != nil:
		s.graph, s.tails = e.graph, slices.Concat(s.tails, e.tails)
	default:
		s.last = p.submit(nothing, s.last, e.after)
	}
	return nil
}

func (p *Process) Reached(which cuda.Event) (bool, error) {
	defer p.call(0)()
	e := p.events[which]
	if p.faulted {
		return false, errors.New("an illegal memory access was encountered")
	}
	if e.graph != nil {
		return false, p.gpu.complain("a query of a captured event")
	}
	return e.after == nil || e.after.done, nil
}

func (p *Process) Capturing(handle cuda.Stream) (cuda.Capture, error) {
	defer p.call(0)()
	if g := p.streams[handle].graph; g != nil {
		return cuda.Capture{ID: g.id, Graph: cuda.Graph(g.id)}, nil
	}
	return cuda.Capture{}, nil
}

func (p *Process) Watch(handle cuda.Graph) (func() bool, error) {
	defer p.call(0)()
	g := p.graphs[handle]
	return func() bool { return !g.gone.Load() }, nil
}

// Capture returns the work that record puts on a stream, and on the other streams, which it forks from that one.
func (p *Process) Capture(handle cuda.Stream, record func(), others ...cuda.Stream) *Graph {
	p.gpu.mu.Lock()
	g := &Graph{process: p, id: p.gpu.nextID(), awaits: map[*node]*event{}, records: map[*node]*event{}}
	p.graphs[cuda.Graph(g.id)] = g
	for _, s := range append(others, handle) {
		p.streams[s].graph = g
	}
	p.gpu.mu.Unlock()
	record()
	defer p.gpu.lock()()
	g.ended = true
	for _, s := range p.streams {
		if s.graph == g {
			s.graph, s.tails = nil, nil
		}
	}
	return g
}

// Replay enqueues the graph.
func (g *Graph) Replay(handle cuda.Stream) {
	p := g.process
	defer p.gpu.lock()()
	s := p.streams[handle]
	start := p.submit(nothing, s.last, g.replay)
	all, copies := []*node{start}, map[*node]*node{}
	for _, n := range g.nodes {
		after := []*node{start}
		for _, earlier := range n.after {
			after = append(after, copies[earlier])
		}
		if e := g.awaits[n]; e != nil {
			after = append(after, e.after)
		}
		copies[n] = p.submit(n.try, after...)
		if e := g.records[n]; e != nil {
			*e = event{after: copies[n]}
		}
		all = append(all, copies[n])
	}
	s.last = p.submit(nothing, all...)
	g.replay = s.last
}

// Destroy takes effect after the last replay.
func (g *Graph) Destroy() {
	defer g.process.gpu.lock()()
	g.process.submit(func() bool { g.gone.Store(true); return true }, g.replay).always = true
}
