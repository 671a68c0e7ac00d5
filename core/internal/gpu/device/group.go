package device

import (
	"context"
	"slices"
	"sync"

	"goccl/core/internal/cuda"
	"goccl/core/internal/exec"
	"goccl/core/internal/gpu/poll"
)

// Group is the calls that one goroutine is enqueueing together. All of their executors use its one Session, so that a call takes the
// device's lock and enters its context only once. It is reused after End.
type Group struct {
	Session
	Calls    []Call
	Blocking bool // each call is joined at once, on its own stream
	Started  bool // some call can no longer be taken back

	blocks   []Block // of the calls' lists
	stalled  []*Comm
	previous *Call          // the last that was prepared
	seen     [2]cuda.Memory // the allocations of the latest buffers, since a group's often lie in the same ones
	ops      []reusable
}

// Call is a call of a Group, and what has been learned about it. It is valid until the Group's End.
type Call struct {
	exec.Request
	Comm    *Comm
	Group   *Group
	Number  uint64 // among the communicator's CUDA calls
	Capture cuda.Capture

	// CheckMemory sets these.
	Buffers       Buffers
	Lists         []Block // if a side has a list: Size input blocks, and then Size output blocks
	PeerCannotMap bool    // another process could not use some block where it lies

	through bool // InOrder has finished with it
}

// CallOf returns the Call whose Request an Executor has been given.
func CallOf(r *exec.Request) *Call { return r.Prepared.(*Call) }

// Captured reports whether the call's stream is being captured in a graph.
func (c *Call) Captured() bool { return c.Capture.ID != 0 }

var groups = sync.Pool{New: func() any { return new(Group) }}

// NewGroup returns an empty group. Its caller must End it.
func NewGroup(blocking bool) *Group {
	g := groups.Get().(*Group)
	g.Blocking = blocking
	return g
}

// Add copies a request into the group, and keeps its communicator from being freed until End.
func (g *Group) Add(c *Comm, r *exec.Request) error {
	if err := c.AddUser(); err != nil {
		return err
	}
	g.Calls = append(g.Calls, Call{Request: *r, Comm: c, Group: g, Number: c.Holds.Number()})
	return nil
}

// Prepare makes a call ready to be posted, and enters its GPU. Its Comm must be bound, and no call may be added afterwards.
func (c *Call) Prepare() (err error) {
	c.Prepared = c
	d := c.Comm.Device()
	if err := c.Group.Enter(d); err != nil {
		return err
	}
	if err := c.Comm.attachHolds(d); err != nil {
		return err
	}
	if before := c.Group.previous; before != nil && before.Comm == c.Comm && before.Stream == c.Stream {
		c.Capture = before.Capture
		return nil
	}
	c.Group.previous = c
	c.Capture, err = d.Capturing(cuda.Stream(c.Stream))
	return err
}

func (g *Group) newLists(blocks int) []Block {
	used := len(g.blocks)
	g.blocks = slices.Grow(g.blocks, blocks)[:used+blocks]
	clear(g.blocks[used:])
	return g.blocks[used:]
}

// InOrder tries each of count calls, on its GPU, until try says that it is through. It keeps the order of each communicator's calls.
// A call that must wait, as when it is too far ahead of its peers, lets other communicators' calls go on: they may be those peers.
func (g *Group) InOrder(ctx context.Context, count int, at func(i int) *Call, try func(i int) (through bool, err error)) error {
	for i := range count {
		at(i).through = false
	}
	for backoff := poll.New(ctx); ; {
		g.stalled = g.stalled[:0]
		for i := range count {
			c := at(i)
			if c.through || slices.Contains(g.stalled, c.Comm) {
				continue
			}
			d := c.Comm.Device()
			err := g.Enter(d)
			if err != nil {
				return err
			}
			if c.through, err = try(i); err != nil {
				return err
			}
			if !c.through {
				g.stalled = append(g.stalled, c.Comm)
				g.Moved = d.Engine.Advance(true) || g.Moved
			}
			if c.through || g.Moved {
				g.Moved = false
				backoff.Reset()
			}
		}
		if len(g.stalled) == 0 {
			return nil
		}
		g.Leave()
		if err := backoff.Wait(); err != nil {
			return poll.Interrupted(err)
		}
	}
}

// End leaves the GPU, and lets go of the communicators.
func (g *Group) End() {
	g.Leave()
	for i := range g.Calls {
		g.Calls[i].Comm.RemoveUser()
	}
	for _, op := range g.ops {
		op.Reset()
	}
	clear(g.Calls)
	clear(g.stalled)
	g.Calls, g.blocks, g.Started = g.Calls[:0], g.blocks[:0], false
	g.previous, g.seen = nil, [2]cuda.Memory{}
	groups.Put(g)
}

// reusable is an exec.Op that can be emptied.
type reusable interface{ Reset() }

// OpFor returns the Op to which an Executor's Post adds a call: op if the group has one already, or else an empty one. Nobody keeps
// the Ops of a blocking group, so those are reset at its End and used again, and a blocking call allocates nothing.
func OpFor[T any, P interface {
	*T
	reusable
}](g *Group, op exec.Op) P {
	if own, ok := op.(P); ok {
		return own
	}
	if !g.Blocking {
		return new(T)
	}
	for _, kept := range g.ops {
		if own, ok := kept.(P); ok {
			return own
		}
	}
	own := P(new(T))
	g.ops = append(g.ops, own)
	return own
}
