package relay

import (
	"cmp"
	"context"
	"slices"

	"go.uber.org/zap"

	"goccl/core/internal/call"
	"goccl/core/internal/cuda"
	"goccl/core/internal/exec"
	"goccl/core/internal/fault"
	"goccl/core/internal/gpu/device"
	"goccl/core/internal/gpu/poll"
	"goccl/core/internal/gpu/sched"
)

var (
	_ device.Executor = (*Comm)(nil)
	_ exec.Op         = (*group)(nil)
)

// DefaultRailBytes is the usual Config.RailBytes.
const DefaultRailBytes = 4 << 20

// Config is what an executor needs beside its Comm.
type Config struct {
	Channel     *Channel
	Peers       sched.Config
	RanksInARow int // on each host; zero if they are placed in another way, or may not read each other's memory
	NoPXN       bool
	RailBytes   int // the size from which a call goes by rail; an all-to-all, which gains less, needs four times that
}

// Comm is one rank's executor in one communicator.
type Comm struct {
	*device.Comm
	device.IdleClient
	Config
	relay *relay

	// The device's lock guards these.
	seq  uint64
	gate device.Gate // which the rails' kernels need, and which never closes
}

// New makes no driver call.
func New(comm *device.Comm, config Config) *Comm {
	return &Comm{Comm: comm, Config: config, relay: new(relay)}
}

func (c *Comm) Fit(device.Placement) device.Fit { return device.LastResort }
func (c *Comm) Takes(call.Kind) bool            { return true }
func (c *Comm) Describe() (string, []zap.Field) { return "pinned host memory", nil }

func (c *Comm) Start() (device.Readiness, error) {
	c.Mu.Lock()
	defer c.Mu.Unlock()
	c.Attach(c)
	return device.Ready, nil
}

func (c *Comm) Waiting(out []call.Waiting) []call.Waiting { return c.relay.waiting(out) }
func (c *Comm) Abort()                                    { c.relay.release() }

func (c *Comm) Close() {
	c.gate.Free(c.Device())
	c.relay.dispose(c.Device())
}

func (c *Comm) MayHoldAStream() bool { return len(c.relay.transfers) > 0 }
func (c *Comm) HasGarbage() bool     { return c.tendYard() }
func (c *Comm) InUse() bool          { return !c.relay.yard.deserted() }

func (c *Comm) Collect(cuda.Context, bool) {
	garbage := c.tendYard()
	if garbage {
		c.relay.yard.dispose(c.Device())
	}
}

func (c *Comm) Allocated() int {
	if c.relay.yard.own == nil {
		return 0
	}
	return c.arenaBytes()
}

// group is this executor's calls in a device.Group, from any communicators.
type group struct {
	whole     *device.Group // until it ends
	items     []item        // likewise
	transfers []*transfer
}

type item struct {
	*device.Call
	comm *Comm
}

// Post checks the call's memory.
func (c *Comm) Post(r *exec.Request, op exec.Op) (exec.Op, error) {
	made := device.CallOf(r)
	if made.Captured() {
		return op, fault.New(fault.InvalidUsage, "a call that goes through host memory cannot be captured in a CUDA graph")
	}
	if err := made.CheckMemory(); err != nil {
		return op, err
	}
	g := device.OpFor[group](made.Group, op)
	g.whole, g.items = made.Group, append(g.items, item{made, c})
	return g, nil
}

func (g *group) Launch(context.Context) error {
	atOnce := false
	for i, it := range g.items {
		d := it.comm.Device()
		if err := g.whole.Enter(d); err != nil {
			return err
		}
		if i == 0 {
			atOnce = g.enqueuesAtOnce(d)
		}
		t, err := it.comm.startTransfer(d, it.Call, atOnce)
		if t != nil {
			g.transfers, g.whole.Started = append(g.transfers, t), true
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// enqueuesAtOnce reports whether the group's relayed calls may put waits in their streams. Nothing that this process
// has yet to enqueue may be what they wait for.
func (g *group) enqueuesAtOnce(d *device.Device) bool {
	first := g.items[0].comm
	return g.whole.Blocking && !first.HasLocalPeer && !d.Owes(false) && !slices.ContainsFunc(g.whole.Calls, func(c device.Call) bool {
		return c.Comm != first.Comm || call.PointToPoint(c.Kind) || first.choosesLate(&c.Signature)
	})
}

// Finish waits on the host for the calls whose copies are not on their streams.
func (g *group) Finish(ctx context.Context) error {
	for _, t := range g.transfers {
		if t.enqueued {
			continue
		}
		g.whole.Leave()
		err := t.wait(ctx)
		if err != nil && t.busy.Load() {
			return poll.Interrupted(err)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// Join waits on the host.
func (g *group) Join(uintptr) error { return g.Wait(context.Background()) }

func (g *group) Done() bool {
	return !slices.ContainsFunc(g.transfers, func(t *transfer) bool { return t.busy.Load() })
}

func (g *group) Wait(ctx context.Context) (err error) {
	for _, t := range g.transfers {
		err = cmp.Or(err, t.wait(ctx))
	}
	return err
}

func (g *group) Reset() {
	clear(g.items)
	clear(g.transfers)
	g.items, g.transfers = g.items[:0], g.transfers[:0]
}
