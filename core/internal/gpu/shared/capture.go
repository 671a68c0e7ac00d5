package shared

import (
	"cmp"
	"slices"

	"golang.org/x/sys/unix"

	"goccl/core/internal/cuda"
)

// capture is what a communicator has in one CUDA graph. The device's mu guards it.
type capture struct {
	id       uint64
	thread   int
	alive    func() bool
	mappings map[*mapping]bool
	order    order
	replayed cuda.Event // follows the communicator's nodes in the latest replay that has been launched

	// The driver cannot see that one stream's flags release another's, and might order a graph's branches against
	// them. So all of the communicator's nodes form one chain, which ends at tail, on stream last.
	tail    cuda.Event
	last    cuda.Stream
	started bool

	hasFlights bool
}

// captureOf returns nil for a stream that is not being captured.
func (c *Comm) captureOf(d *device, info cuda.Capture) (*capture, error) {
	if graph := c.captures[info.ID]; graph != nil || info.ID == 0 {
		return graph, nil
	}
	c.dropGraphs(d)
	alive, err := d.Watch(info.Graph)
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
	graph := &capture{id: info.ID, thread: unix.Gettid(), alive: alive, tail: tail, replayed: replayed, mappings: map[*mapping]bool{}}
	c.captures[info.ID] = graph
	c.mu.Lock()
	defer c.mu.Unlock()
	c.graphs++
	return graph, nil
}

// open reports whether a stream is still being captured into this graph.
func (g *capture) open(d *device, s cuda.Stream) bool {
	info, err := d.Capturing(s)
	return err == nil && info.ID == g.id
}

// begin precedes work on a stream, and graph.end follows it. The graph is nil for eager work.
func (c *Comm) begin(d *device, graph *capture, s cuda.Stream) error {
	switch {
	case graph == nil:
		d.mark(c, s)
	case !graph.started:
		return d.Await(s, c.afterRelease, true)
	case !graph.last.Same(s):
		return d.Await(s, graph.tail, false)
	}
	return nil
}

func (g *capture) end(d *device, s cuda.Stream) error {
	if g == nil {
		return nil
	}
	g.last, g.started = s, true
	return cmp.Or(d.Record(s, g.replayed, true), d.Record(s, g.tail, false))
}

// dropGraphs frees what destroyed graphs held. A slot waits for its leader's graph too, which writes its flags.
func (c *Comm) dropGraphs(d *device) {
	for id, graph := range c.captures {
		if !graph.alive() {
			for mapped := range graph.mappings {
				mapped.graphs--
			}
			_ = d.DestroyEvent(graph.tail)
			_ = d.DestroyEvent(graph.replayed)
			delete(c.captures, id)
		}
	}
	unjoined := false
	c.mu.Lock()
	c.graphs = len(c.captures)
	c.captured = slices.DeleteFunc(c.captured, func(o *op) bool {
		if !o.orphan && c.captures[o.capture.id] == nil {
			o.orphan, unjoined = true, unjoined || o.pending
			if o.leads() && !o.pending {
				for _, n := range c.board.members(o.name, o.entry.Kind) {
					e := c.board.entry(n)
					e.dropped.Store(e.value)
				}
			}
		}
		// After an abort the slot must stay as it is: Ticket takes a recycled one for a success.
		if !o.orphan || o.pending || o.entry.dropped.Load() != o.value || c.aborted.Load() {
			return false
		}
		c.recycle(o)
		return true
	})
	c.mu.Unlock()
	if unjoined {
		c.params.Fail(errUnjoined)
	}
}

// replaying reports whether a replay has reached one of the communicator's calls, and not finished it.
func (c *Comm) replaying() bool {
	return !c.released.Load() && slices.ContainsFunc(c.captured, func(o *op) bool { return !o.orphan && !o.done() })
}
