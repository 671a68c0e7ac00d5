package message

import (
	"cmp"
	"context"
	"slices"

	"goccl/core/internal/call"
	"goccl/core/internal/cuda"
	"goccl/core/internal/exec"
	"goccl/core/internal/fault"
	"goccl/core/internal/gpu/device"
	"goccl/core/internal/gpu/poll"
)

var _ exec.Op = (*group)(nil)

// group is this executor's calls in a device.Group, from any communicators.
type group struct {
	whole   *device.Group // until it ends
	batches []*batch
}

// batch is a group's messages of one communicator on one stream. They are posted by one launch, and joined by one.
type batch struct {
	comm     *Comm
	stream   cuda.Stream
	calls    []*device.Call // until the device.Group ends
	messages []*message
	number   uint64 // of its first call, among the communicator's
	joiner   joiner // in a blocking group
}

// Post checks the call's memory.
func (c *Comm) Post(r *exec.Request, op exec.Op) (exec.Op, error) {
	made := device.CallOf(r)
	if what, addr, bytes := bufferOf(made); bytes > 0 {
		if _, err := made.Inspect(what, addr, bytes); err != nil {
			return op, err
		}
	}
	g, stream := device.OpFor[group](made.Group, op), cuda.Stream(made.Stream)
	at := slices.IndexFunc(g.batches, func(b *batch) bool { return b.comm == c && b.stream == stream })
	if at < 0 {
		at, g.batches = len(g.batches), append(g.batches, &batch{comm: c, stream: stream, number: made.Number})
	}
	g.whole, g.batches[at].calls = made.Group, append(g.batches[at].calls, made)
	return g, nil
}

func (g *group) inOrder(ctx context.Context, try func(*batch) (through bool, err error)) error {
	return g.whole.InOrder(ctx, len(g.batches), func(i int) *device.Call { return g.batches[i].calls[0] },
		func(i int) (bool, error) { return try(g.batches[i]) })
}

// Launch posts the messages. If nothing else of a blocking group goes to their GPU, the same launch joins them.
func (g *group) Launch(ctx context.Context) error {
	g.whole.Started = true
	for _, b := range g.batches {
		if err := b.makeMessages(&g.whole.Session); err != nil {
			return err
		}
	}
	return g.inOrder(ctx, func(b *batch) (bool, error) {
		if ready, err := b.prepare(g.whole.Device); !ready {
			return false, err
		}
		if g.whole.Blocking && b.isAloneIn(g.whole) {
			return b.joiner.advance(&g.whole.Session, b, b.stream)
		}
		return b.post(g.whole.Device)
	})
}

// isAloneIn reports whether a group has only messages, and none but the batch's on its GPU.
func (b *batch) isAloneIn(g *device.Group) bool {
	for i := range g.Calls {
		made := &g.Calls[i]
		own := made.Comm == b.comm.Comm && cuda.Stream(made.Stream) == b.stream
		if !call.PointToPoint(made.Kind) || !own && made.Comm.Device() == b.comm.Device() {
			return false
		}
	}
	return true
}

// makeMessages is most of the host's work for a group. If other ranks' threads need the device, it leaves the session.
func (b *batch) makeMessages(s *device.Session) error {
	c := b.comm
	if err := s.Enter(c.Device()); err != nil {
		return err
	}
	graph, err := c.GraphOf(b.calls[0].Capture)
	if err != nil {
		return err
	}
	if c.Device().Contended.Load() {
		s.Leave()
	}
	messages := make([]message, len(b.calls))
	b.messages = make([]*message, len(b.calls))
	c.Mu.Lock()
	c.mu.Lock()
	for i, made := range b.calls {
		b.messages[i] = &messages[i]
		c.add(&messages[i], made, graph)
	}
	c.Mu.Unlock()
	if len(c.messages) >= c.reapAt {
		c.reapLocked()
	}
	for _, m := range b.messages { // Those with one tag must get their entries in order, so prepare does the rest.
		if lacksState, lacksTag := m.takeState(); lacksState || lacksTag {
			break
		}
	}
	c.mu.Unlock()
	for i, made := range b.calls {
		if made.Span != nil {
			b.messages[i].trace(made.Span)
		}
	}
	return nil
}

func (b *batch) graph() *device.Graph { return b.messages[0].graph }

// prepare reports whether all of the messages can be posted.
func (b *batch) prepare(d *device.Device) (ready bool, err error) {
	c := b.comm
	if c.Aborted() {
		return false, c.Err()
	}
	for _, m := range b.messages {
		if m.posted {
			break
		}
		if ready, err := m.prepare(d); !ready {
			return false, err
		}
	}
	return true, nil
}

// connect reports whether all of the messages have their connections. It begins to make all that are missing.
func (b *batch) connect() (connected bool, err error) {
	connected = true
	for _, m := range b.messages {
		if !m.connected() && !m.findConnection() {
			connected = false
		}
	}
	if connected {
		return true, nil
	}
	if err := b.comm.connections.Advance(); err != nil {
		return false, err
	}
	return !slices.ContainsFunc(b.messages, func(m *message) bool { return !m.connected() && !m.findConnection() }), nil
}

// Finish joins each batch on its own stream, unless Launch has.
func (g *group) Finish(ctx context.Context) error {
	return g.inOrder(ctx, func(b *batch) (bool, error) { return b.joiner.advance(&g.whole.Session, b, b.stream) })
}

// Join waits on the host until the messages' connections exist.
func (g *group) Join(stream uintptr) error {
	joiners := make([]joiner, len(g.batches))
	for backoff := poll.New(context.Background()); ; _ = backoff.Wait() {
		all := true
		for i, b := range g.batches { // They take turns, since they may be each other's peers.
			joined, err := b.join(&joiners[i], cuda.Stream(stream), &backoff)
			if err != nil {
				return err
			}
			all = all && joined
		}
		if all {
			return nil
		}
	}
}

var errUnjoined = fault.New(fault.CUDA, "a graph capture ended before a call in it was waited for")

// join takes a step of Join.
func (b *batch) join(j *joiner, stream cuda.Stream, backoff *poll.Backoff) (joined bool, err error) {
	c, d, graph := b.comm, b.comm.Device(), b.graph()
	if over, err := b.outcome(); j.done || over && graph == nil && !j.rounds.Begun() {
		return true, err
	}
	if d.Foreign(stream) || c.AddUser() != nil { // A destroyed communicator's calls are over, or are being aborted.
		return b.outcome()
	}
	defer c.RemoveUser()
	var s device.Session
	defer s.Leave()
	if err := s.Enter(d); err != nil {
		return false, err
	}
	capture, err := d.Capturing(stream)
	switch {
	case err != nil:
		return false, err
	case graph == nil && capture.ID != 0: // A replay must not wait for it, so the host does.
		return b.outcome()
	case graph != nil && !graph.Open(d) && !b.messages[0].joined:
		return false, errUnjoined
	case graph != nil && !graph.Open(d): // Only replays run it.
		return true, nil
	case graph != nil && b.messages[0].joined:
		return true, cmp.Or(c.Begin(graph, stream), graph.End(d, stream))
	}
	joined, err = j.advance(&s, b, stream)
	if s.Moved {
		backoff.Reset()
	}
	return joined, err
}

func (b *batch) outcome() (over bool, err error) {
	for _, m := range b.messages {
		over, failure := m.outcome()
		if !over {
			return false, nil
		}
		err = cmp.Or(err, failure)
	}
	return true, err
}

// Done is also true of calls that were only captured.
func (g *group) Done() bool {
	return !slices.ContainsFunc(g.batches, func(b *batch) bool {
		over, _ := b.outcome()
		return !over
	})
}

func (g *group) Wait(ctx context.Context) (err error) {
	for backoff := poll.New(ctx); !g.Done(); {
		if err := backoff.Wait(); err != nil {
			return err
		}
	}
	for _, b := range g.batches {
		_, failure := b.outcome()
		err = cmp.Or(err, failure)
	}
	return err
}

func (g *group) Reset() {
	clear(g.batches)
	g.batches = g.batches[:0]
}
