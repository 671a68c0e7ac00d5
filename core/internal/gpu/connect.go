package gpu

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"goccl/core/internal/config"
	"goccl/core/internal/fault"
	"goccl/core/internal/gpu/rma"
	"goccl/core/internal/gpu/sched"
	"goccl/core/internal/gpu/shared"
	"goccl/core/internal/host"
	"goccl/core/internal/plan"
	"goccl/internal/memfile"
	"goccl/transport"
)

// PeerInfo is what a rank tells the others about its GPUs at the rendezvous. Its size is fixed.
type PeerInfo struct {
	Process    uint64
	Visible    uint64 // equal for ranks that see the same GPUs
	FileLimit  int64  // on the size of a file, which the control block is
	RelayName  uint32
	MayHaveGPU bool
	NoP2P      bool
}

// PeerInfo describes this rank.
func (c *Comm) PeerInfo(settings *config.Settings) PeerInfo {
	return PeerInfo{
		Process: c.process.id, Visible: c.process.visibleGPUs(), FileLimit: memfile.Limit(), RelayName: c.relay.Name(),
		MayHaveGPU: c.process.mayHaveGPU(), NoP2P: settings.NoP2P,
	}
}

// ControlBlockSize is the bytes that a communicator asks of Mesh.ShareMemory.
func ControlBlockSize(ranks int) int { return shared.BoardSize(ranks) }

// Mesh is what a Comm needs from its communicator's links.
type Mesh interface {
	// WithLinks calls f with the link to each rank, and keeps them open meanwhile. It is false if they are closed.
	WithLinks(f func([]transport.Link)) bool

	// ShareMemory gives every rank the same zeroed memory. They must all be on one host, and all call it.
	ShareMemory(ctx context.Context) (memory []byte, unmap func(), err error)

	// WarnOnce warns of something that the process's other communicators are likely to meet too.
	WarnOnce(subject, text string)
}

// Connection is what a Comm needs once the ranks have met.
type Connection struct {
	Mesh     Mesh
	Peers    []PeerInfo // by rank
	Planner  *plan.Planner
	Rules    plan.Rules
	Settings *config.Settings

	MinChannels, MaxChannels int // the program's bounds, which the settings override
}

// Connect is called by every rank. Ranks of one host get their control block now, so that the first call need not wait for it.
func (c *Comm) Connect(ctx context.Context, to Connection) error {
	noP2P := c.rulesOutP2P(to)
	p := c.sharedParams(to)
	if !noP2P {
		p.RanksInARow, p.NoPXN = to.Planner.RanksInARow(), to.Settings.Routing.NoPXN
	}
	mayHaveGPU := slices.ContainsFunc(to.Peers, func(other PeerInfo) bool { return other.MayHaveGPU })
	if !noP2P && mayHaveGPU && onOneHost(to.Planner) && c.params.Size <= shared.MaxBoardRanks {
		var err error
		if p.Board, p.Unmap, err = to.Mesh.ShareMemory(ctx); err != nil {
			return err
		}
	}
	names := make([]uint32, len(to.Peers))
	for rank, info := range to.Peers {
		names[rank] = info.RelayName
	}
	to.Mesh.WithLinks(func(links []transport.Link) { c.relay.Connect(links, names, to.Planner) })
	e := &executors{shared: c.process.newComm(p)}
	e.rma = c.newRMA(e.shared, to.Mesh, to.Planner, noP2P)
	c.connectedTo.Store(e)
	return nil
}

func onOneHost(planner *plan.Planner) bool { return slices.Max(planner.Hosts) == 0 }

// rulesOutP2P reports whether the ranks must keep out of each other's GPU memory. Rank 0 makes the control block, so its limit on a
// file's size can have the effect of NCCL_P2P_DISABLE.
func (c *Comm) rulesOutP2P(to Connection) bool {
	size, limit := int64(ControlBlockSize(c.params.Size)), to.Peers[0].FileLimit
	if !onOneHost(to.Planner) || size <= limit {
		return slices.ContainsFunc(to.Peers, func(other PeerInfo) bool { return other.NoP2P })
	}
	if c.params.Size > 1 && to.Peers[c.params.Rank].MayHaveGPU {
		to.Mesh.WarnOnce("control block", fmt.Sprintf("CUDA calls go through host memory: direct ones need a file of %d KiB, "+
			"and rank 0's limit on a file's size (ulimit -f) is %d KiB", size>>10, limit>>10))
	}
	return true
}

func (c *Comm) sharedParams(to Connection) shared.Params {
	local := make([]bool, len(to.Peers))
	for rank, info := range to.Peers {
		local[rank] = info.Process == c.process.id
	}
	settings := to.Settings
	p := shared.Params{
		Rank: c.params.Rank, Size: c.params.Size, Log: c.params.Log, Fail: c.params.Members.Fail, Err: c.params.Members.Failure,
		Unmap: func() {}, Local: func(rank int) bool { return local[rank] }, Carry: c.carry,
		HoldLimit: c.params.HoldTimeout, Registry: c.params.Registry, RegisterAll: settings.RegisterAll,
		Peers:        sched.Options{Peers: settings.Peers, Level: settings.Routing.PeerLevel, Rules: to.Rules},
		TopologyFile: settings.TopologyFile,
		ViewsDiffer:  slices.ContainsFunc(to.Peers, func(other PeerInfo) bool { return other.Visible != to.Peers[0].Visible }),
	}
	p.Peers.MinChannels = cmp.Or(p.Peers.MinChannels, to.MinChannels)
	p.Peers.MaxChannels = cmp.Or(p.Peers.MaxChannels, to.MaxChannels)
	return p
}

func (c *Comm) carry(leg *shared.Leg) error {
	c.relays.Store(true)
	task := &host.Task{Call: leg.Call, Length: leg.Length, Team: leg.Team, BarrierOnly: leg.BarrierOnly, Progress: leg.Progress}
	task.Bind(c.relay)
	return runTasks(task)
}

func runTasks(tasks ...*host.Task) error {
	_ = host.Run(context.Background(), tasks) // only its context could make it fail
	return tasks[len(tasks)-1].Err()          // a failure ends them all
}

func (c *Comm) newRMA(g *shared.Comm, mesh Mesh, planner *plan.Planner, noP2P bool) *rma.Comm {
	p, members := c.params, c.params.Members
	team := rma.TeamOf(p.Rank, planner.Hosts)
	if noP2P {
		team = rma.Team{First: p.Rank, Size: 1}
	}
	return rma.New(rma.Params{
		Rank: p.Rank, Size: p.Size, Team: team, GPU: g, Timeout: p.Timeout, Watch: p.Watch, Fail: members.Fail, Err: members.Failure,
		Orderly: func() bool {
			err := members.Failure()
			return err == nil || err == fault.ErrDestroyed //nolint:errorlint // errors.Is would match every error of its code
		},
		Warn: func(message string) { p.Log.Warn(message) },
		Confer: func(ctx context.Context, note []byte) ([][]byte, error) {
			return members.AllGather(ctx, "sharing of CUDA memory", note)
		},
		Connect: func(ctx context.Context) (rma.Wire, error) { return c.connectWire(ctx, mesh, planner) },
		Departed: func(rank int) rma.Departure {
			at, orderly := members.DepartedAt(rank)
			return rma.Departure{Learned: at, Orderly: orderly}
		},
	})
}
