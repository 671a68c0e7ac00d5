package gpu

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"goccl/core/internal/config"
	"goccl/core/internal/gpu/conn"
	"goccl/core/internal/gpu/device"
	"goccl/core/internal/gpu/proxy"
	"goccl/core/internal/gpu/rma"
	"goccl/core/internal/gpu/sched"
	"goccl/core/internal/gpu/shared"
	"goccl/core/internal/host"
	"goccl/core/internal/plan"
	"goccl/internal/fork"
	"goccl/internal/memfile"
	"goccl/transport"
)

// PeerInfo is what a rank tells the others about its GPUs at the rendezvous. Its size is fixed.
type PeerInfo struct {
	Process    uint64
	Visible    uint64 // equal for ranks that see the same GPUs
	FileLimit  int64  // on the size of a file, which the control block is
	HostName   uint32 // of the host.Comm that serves its calls on CUDA memory
	MayHaveGPU bool
	NoP2P      bool
	Forced     bool // it wants a kernel for each rank, even on one GPU
}

// PeerInfo describes this rank.
func (c *Comm) PeerInfo(settings *config.Settings) PeerInfo {
	return PeerInfo{
		Process: c.process.id, Visible: c.process.visibleGPUs(), FileLimit: memfile.Limit(), HostName: c.host.Name(),
		MayHaveGPU: c.process.mayHaveGPU(), NoP2P: settings.NoP2P, Forced: settings.Peers.Forced,
	}
}

// Mesh is what a Comm needs from its communicator's links.
type Mesh interface {
	// WithLinks calls f with the link to each rank, and keeps them open meanwhile. It is false if they are closed.
	WithLinks(f func([]transport.Link)) bool

	// ShareMemory gives every rank the same zeroed memory. They must all be on one host, and all call it.
	ShareMemory(ctx context.Context) (memory []byte, unmap func(), err error)

	// SendNote returns once a rank of this host has the note, with the file's memory if there is one.
	SendNote(rank int, note []byte, file ...fork.File) error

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

	Reducers plan.Reducers
	Reducer  host.Reducer // nil unless this rank talks to reducing servers

	MinChannels, MaxChannels int // the program's bounds, which the settings override
}

// Connect is called by every rank. Ranks of one host get their control block now, so that the first call need not wait for it.
func (c *Comm) Connect(ctx context.Context, to Connection) error {
	noP2P := c.rulesOutP2P(to)
	p := c.deviceParams(to)
	var controlBlock []byte
	mayHaveGPU := slices.ContainsFunc(to.Peers, func(other PeerInfo) bool { return other.MayHaveGPU })
	if !noP2P && mayHaveGPU && onOneHost(to.Planner) && p.Size <= device.MaxRanks {
		var err error
		if controlBlock, p.Unmap, err = to.Mesh.ShareMemory(ctx); err != nil {
			return err
		}
		p.Directory = shared.Directory(controlBlock, p.Size)
	}
	names := make([]uint32, len(to.Peers))
	for rank, info := range to.Peers {
		names[rank] = info.HostName
	}
	to.Mesh.WithLinks(func(links []transport.Link) { c.host.Connect(links, names, to.Planner) })
	if members := append(to.Planner.ReducerMembers(), p.Size); to.Reducer != nil {
		c.proxy.Servers = proxy.Servers{Reducer: to.Reducer, Accumulates: !slices.Contains(members, p.Rank+1)}
	}
	comm := c.process.devices.NewComm(p)
	w := &wiring{comm: comm, controlBlock: controlBlock, sched: c.schedConfig(comm, to)}
	if p.Size > 1 && (w.sharedGPUBlock() == nil || p.ViewsDiffer) {
		c.process.devices.NeedsPeerKernels.Store(true)
	}
	e := newExecutors(w)
	e.oneSided = c.newRMA(e, to.Mesh, to.Planner, noP2P)
	c.executors.Store(e)
	return nil
}

func onOneHost(planner *plan.Planner) bool { return slices.Max(planner.Hosts) == 0 }

// rulesOutP2P reports whether the ranks must keep out of each other's buffers and windows. Rank 0 makes the control block, so its limit
// on a file's size can have that effect too.
func (c *Comm) rulesOutP2P(to Connection) bool {
	size, limit := int64(ControlBlockSize(c.params.Size)), to.Peers[0].FileLimit
	if !onOneHost(to.Planner) || size <= limit {
		return slices.ContainsFunc(to.Peers, func(other PeerInfo) bool { return other.NoP2P })
	}
	if c.params.Size > 1 && to.Peers[c.params.Rank].MayHaveGPU {
		to.Mesh.WarnOnce("control block", fmt.Sprintf("CUDA calls are slower than they could be: the fastest ones need a file of %d KiB, "+
			"and rank 0's limit on a file's size (ulimit -f) is %d KiB", size>>10, limit>>10))
	}
	return true
}

func (c *Comm) deviceParams(to Connection) device.Params {
	local := make([]bool, len(to.Peers))
	for rank, info := range to.Peers {
		local[rank] = info.Process == c.process.id
	}
	p := c.params
	return device.Params{
		Rank: p.Rank, Size: p.Size, Log: p.Log, Owner: p.Members, Watch: p.Watch,
		Local: func(rank int) bool { return local[rank] }, Exited: p.Members.Exited, Unmap: func() {},
		ViewsDiffer: slices.ContainsFunc(to.Peers, func(other PeerInfo) bool { return other.Visible != to.Peers[0].Visible }),
		HoldLimit:   p.HoldTimeout, Registry: p.Registry, RegisterAll: to.Settings.RegisterAll,
	}
}

func (c *Comm) schedConfig(comm *device.Comm, to Connection) sched.Config {
	s := to.Settings
	options := sched.Options{Peers: s.Peers, NoPXN: s.Routing.NoPXN}
	options.MinChannels = cmp.Or(options.MinChannels, to.MinChannels)
	options.MaxChannels = cmp.Or(options.MaxChannels, to.MaxChannels)
	options.Forced = slices.ContainsFunc(to.Peers, func(other PeerInfo) bool { return other.Forced })
	connections := conn.New(comm, conn.Params{
		Options: conn.Options{
			Level: s.Routing.PeerLevel, NoP2P: s.NoP2P, Spins: options.Forced, TopologyFile: s.TopologyFile,
			OneQueue: config.Getenv("CUDA_DEVICE_MAX_CONNECTIONS") == "1",
		},
		Cluster: to.Planner.Cluster, Proxy: c.proxy, Inbox: &c.inbox, SendNote: to.Mesh.SendNote, WarnOnce: to.Mesh.WarnOnce,
		Departed: func(rank int) bool {
			at, _ := c.params.Members.DepartedAt(rank)
			return !at.IsZero()
		},
	})
	return sched.Config{Options: options, Connections: connections, Cluster: to.Planner.Cluster, Rules: to.Rules, Reducers: to.Reducers, Host: c.host}
}

func (c *Comm) newRMA(e *executors, mesh Mesh, planner *plan.Planner, noP2P bool) *rma.Comm {
	members, comm := c.params.Members, e.Comm
	team := rma.TeamOf(comm.Rank, planner.Hosts)
	if noP2P {
		team = rma.Team{First: comm.Rank, Size: 1}
	}
	return rma.New(rma.Params{
		GPU: comm, Team: team, Timeout: c.params.Timeout, AllGather: c.allGatherForRMA, HasPeerAccess: e.connections.HasPeerAccess,
		Connect: func(ctx context.Context) (rma.HostChannel, error) { return c.connectHostChannel(ctx, mesh, planner) },
		Departed: func(rank int) rma.Departure {
			at, orderly := members.DepartedAt(rank)
			return rma.Departure{Learned: at, Orderly: orderly}
		},
	})
}

func (c *Comm) allGatherForRMA(ctx context.Context, note []byte) ([][]byte, error) {
	return c.params.Members.AllGather(ctx, "sharing of CUDA memory", note)
}
