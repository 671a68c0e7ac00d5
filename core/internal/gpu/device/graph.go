package device

import (
	"cmp"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"goccl/core/internal/cuda"
)

// Graph is what a communicator has in one CUDA graph. Eager work has a nil Graph. The device's lock guards it.
type Graph struct {
	ID     uint64 // of its capture
	Thread int    // the one that is capturing it
	Spins  bool   // it has a kernel that waits for other ranks

	destroyed atomic.Bool
	alive     func() bool
	imports   map[*imported]bool
	replayed  cuda.Event // follows the communicator's nodes in the latest replay that has been launched

	// The driver cannot see that one stream's flags release another's, and might order a graph's branches against them. So all of
	// the communicator's nodes form one chain, which ends at the event tail, on the stream last.
	tail    cuda.Event
	last    cuda.Stream
	started bool
}

// Destroyed reports whether the graph, its copies and its replays are all gone. It needs no lock.
func (g *Graph) Destroyed() bool { return g.destroyed.Load() }

// GraphOf returns nil for a stream that is not being captured. It needs a Session.
func (c *Comm) GraphOf(capture cuda.Capture) (*Graph, error) {
	if graph := c.graphs[capture.ID]; graph != nil || capture.ID == 0 {
		return graph, nil
	}
	d := c.Device()
	c.dropGraphs(d)
	alive, err := d.Watch(capture.Graph)
	if err != nil {
		return nil, err
	}
	tail, err := d.NewEvent()
	if err != nil {
		return nil, err
	}
	replayed, err := d.NewEvent()
	if err != nil {
		return nil, err
	}
	if c.afterRelease == 0 {
		if c.afterRelease, err = d.NewEvent(); err != nil {
			return nil, err
		}
	}
	graph := &Graph{ID: capture.ID, Thread: unix.Gettid(), alive: alive, tail: tail, replayed: replayed, imports: map[*imported]bool{}}
	c.graphs[capture.ID] = graph
	c.Mu.Lock()
	defer c.Mu.Unlock()
	c.graphCount++
	return graph, nil
}

// GraphOn is GraphOf for whatever capture a stream is in.
func (c *Comm) GraphOn(s cuda.Stream) (*Graph, error) {
	capture, err := c.Device().Capturing(s)
	if err != nil {
		return nil, err
	}
	return c.GraphOf(capture)
}

// GraphCount is the number of graphs that have the communicator's calls. It needs Mu.
func (c *Comm) GraphCount() int { return c.graphCount }

// HasGraphs reports whether any graph has the communicator's calls. It takes Mu.
func (c *Comm) HasGraphs() bool {
	c.Mu.Lock()
	defer c.Mu.Unlock()
	return c.graphCount > 0
}

// Captures reports whether a stream is being captured into this graph.
func (g *Graph) Captures(d *Device, s cuda.Stream) bool {
	capture, err := d.Capturing(s)
	return err == nil && capture.ID == g.ID
}

// Open reports whether the graph's capture is still going on.
func (g *Graph) Open(d *Device) bool { return g.Captures(d, g.last) }

// Begin must precede the communicator's work on a stream, and graph.End must follow it. It needs a Session.
func (c *Comm) Begin(graph *Graph, s cuda.Stream) error {
	switch d := c.Device(); {
	case graph == nil:
		d.Mark(c, s)
	case !graph.started:
		return d.Await(s, c.afterRelease, true)
	case !graph.last.Same(s):
		return d.Await(s, graph.tail, false)
	}
	return nil
}

// BeginIfCaptured is Begin for work that says by itself when it has ended, and so needs no marker.
func (c *Comm) BeginIfCaptured(graph *Graph, s cuda.Stream) error {
	if graph == nil {
		return nil
	}
	return c.Begin(graph, s)
}

// End makes the work since Begin the end of the graph's chain. It does nothing for a nil graph.
func (g *Graph) End(d *Device, s cuda.Stream) error {
	if g == nil {
		return nil
	}
	g.last, g.started = s, true
	return cmp.Or(d.Record(s, g.replayed, true), d.Record(s, g.tail, false))
}

// dropGraphs frees what destroyed graphs held.
func (c *Comm) dropGraphs(d *Device) {
	for id, graph := range c.graphs {
		if graph.alive() {
			continue
		}
		for mapped := range graph.imports {
			mapped.graphs--
		}
		_ = d.DestroyEvent(graph.tail)
		_ = d.DestroyEvent(graph.replayed)
		graph.destroyed.Store(true)
		delete(c.graphs, id)
	}
	var err error
	c.Mu.Lock()
	c.graphCount = len(c.graphs)
	for _, client := range c.Clients() {
		err = cmp.Or(err, client.DropGraphs())
	}
	c.Mu.Unlock()
	if err != nil {
		c.Fail(err)
	}
}
