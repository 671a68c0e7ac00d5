package core

// This file builds a Comm from its parts, and connects it. Every way to make a communicator ends in spec.join.

import (
	"cmp"
	"context"
	"encoding/hex"
	"math"
	"slices"
	"strings"
	"time"

	"goccl/core/internal/call"
	"goccl/core/internal/collnet"
	"goccl/core/internal/config"
	"goccl/core/internal/control"
	"goccl/core/internal/control/wire"
	"goccl/core/internal/exec"
	"goccl/core/internal/fault"
	"goccl/core/internal/gpu"
	"goccl/core/internal/host"
	"goccl/core/internal/member"
	"goccl/core/internal/mesh"
	"goccl/core/internal/monitor"
	"goccl/core/internal/plan"
	"goccl/core/internal/recovery"
	"goccl/core/internal/trace"
	"goccl/core/internal/tunnel"
	"goccl/internal/clock"
	"goccl/internal/handshake"
	"goccl/transport"
)

// join makes the Comm at a rendezvous. If it fails, it frees what it has made.
func (s spec) join(ctx context.Context, at *control.Rendezvous, settings *config.Settings) (*Comm, error) {
	links, err := s.machine.Open(mesh.Params{
		Rank: s.rank, Secret: at.Secret, SharedBytes: gpu.ControlBlockSize(s.size), Settings: settings, Log: s.log,
		Relay: s.lineage.Served.Relay(),
	})
	if err != nil {
		return nil, err
	}
	name := at.Secret.Name()
	c := s.build(hex.EncodeToString(name[:8]), links, settings)
	err = c.connect(ctx, at, settings)
	links.EndStartUp()
	if err != nil {
		c.close()
		return nil, err
	}
	c.members.Register()
	c.monitor.Register()
	c.voter.Register()
	c.mesh.WatchLiveness()
	return c, nil
}

// build makes every part. That comes before the rendezvous, since other ranks' frames and questions can arrive before it has ended here.
func (s spec) build(id string, links *mesh.Mesh, settings *config.Settings) *Comm {
	c := &Comm{spec: s, mesh: links, checker: checker{rank: s.rank, size: s.size, timeout: s.config.Timeout, windows: s.windows}}
	c.members = member.New(member.Params{
		Rank: s.rank, Size: s.size, ID: id, Name: s.config.Name, Log: s.log, InitTimeout: s.config.InitTimeout,
		Lineage: s.lineage.Complete(id, s.rank, member.Participant(links.EndpointID())),
	}, c.hooks())

	c.tunnel = tunnel.New(func(ctx context.Context, rank int, q *wire.Question) *wire.Answer {
		return c.members.Ask(ctx, rank, q).Answer
	}, control.CheckSameUser)
	watch := func() { c.monitor.Arm() }
	c.host = c.newHostComm(false, watch)
	s.windows.moveTo(c.host)
	c.host.RestoreUnexpected(s.unexpected)
	c.spec.unexpected = nil
	c.gpu = s.gpus.NewComm(gpu.Params{
		Rank: s.rank, Size: s.size, Log: s.log, Members: c.members, Registry: s.registry, Timeout: s.config.Timeout,
		HoldTimeout: s.holdTimeout, Watch: watch, NewHostComm: func(stalled func()) *host.Comm { return c.newHostComm(true, stalled) },
	})
	links.ListenForNotes(c.gpu.DeliverNote)

	calls := exec.Inspectors{Host: c.host, CUDA: c.gpu}
	c.monitor = monitor.New(monitor.Params{
		View: c.members, Calls: calls, Links: links, DumpDir: settings.DumpDir,
		Limits:         monitor.Limits{StallWarning: settings.StallWarning, Heartbeat: settings.HeartbeatTimeout},
		CancelReceives: func(from func(peer int) bool) { c.host.CancelReceives(fault.ErrDestroyed, from) },
		ReplaysQueued:  c.gpu.ReplaysQueued,
	})
	c.voter = recovery.NewVoter(c.members, func() (time.Duration, error) {
		settings, err := c.childSettings(Config{})
		return settings.InitTimeout, err
	})
	c.pause = recovery.NewPause(c.members, calls, pausable{c})
	return c
}

func (c *Comm) newHostComm(cuda bool, stalled func()) *host.Comm {
	members := c.members
	return c.mesh.Engine().NewComm(host.Params{
		Rank: members.Rank, Size: members.Size, CUDA: cuda, Log: members.Log, Owner: members, Failure: members.Latch(),
		Failed: func() { members.Go(members.Spread) }, Stalled: stalled, WakeTarget: members.Wake,
		IsDone: func(rank int) bool {
			_, orderly := members.DepartedAt(rank)
			return orderly
		},
	})
}

// hooks leads from the membership to the other parts. Those do not exist yet, so each hook looks its part up when it is called.
func (c *Comm) hooks() member.Hooks {
	return member.Hooks{
		Abort: func() {
			c.executor(false).Abort()
			c.executor(true).Abort()
		},
		Failed: func() {
			if c.monitor.DumpDir != "" {
				c.monitor.Dump()
			}
		},
		Departed:    func() { c.monitor.Kick() },
		Idle:        func() bool { return len(c.monitor.Calls.Waiting(nil)) == 0 },
		Collectives: func() uint64 { return c.host.History().Until + c.gpu.History().Until },
		Answer: func(from int, q *wire.Question) *wire.Answer {
			switch {
			case q.GetWake() != nil:
				fault.Go(c.members.Fail, c.host.Serve)
				return member.Acknowledgement()
			case q.GetCallBack() != nil:
				c.mesh.CallBack(from, q.GetCallBack())
				return member.Acknowledgement()
			case q.GetEpoch() != nil:
				if servers := c.reducers.Load(); servers != nil { // or its first tile will begin that epoch
					servers.Hear(collnet.Memory(q.GetEpoch().GetMemory()), q.GetEpoch().GetNumber())
				}
				return member.Acknowledgement()
			case q.GetTunnel() != nil:
				return c.tunnel.Answer(from, q.GetTunnel())
			case q.GetVote() != nil:
				return c.voter.Answer(q.GetVote())
			default:
				return c.monitor.Answer(from, q)
			}
		},
		FinalStatus: func() *wire.FinalStatus {
			return &wire.FinalStatus{Calls: c.monitor.CallStatus(c.Rank(), math.MaxUint64), Votes: c.voter.Votes()}
		},
		Watch: func(ctx context.Context, w *member.Wait) func() { return c.monitor.WatchRendezvous(ctx, w) },
	}
}

// connect exchanges peer infos at the rendezvous, and then links the ranks. If linking fails here, it fails on every rank.
func (c *Comm) connect(ctx context.Context, at *control.Rendezvous, settings *config.Settings) (err error) {
	own := mesh.CommInfo{
		Participant: uint64(c.members.Participant), JobRank: c.members.JobRank, HostCommName: c.host.Name(), GPU: c.gpu.PeerInfo(settings),
		Reducers: uint8(len(settings.Reducers)),
	}
	copy(own.Job[:], c.members.Job)
	c.control, err = at.Join(ctx, control.Params{
		Rank: c.Rank(), Size: c.Size(), PeerInfo: c.mesh.PeerInfo(own), Release: Version, Settings: *settings,
		Served: c.spec.lineage.Served, Log: c.spec.log, Handler: c.members.Handler(),
	})
	if err != nil {
		return err
	}
	peers := c.readPeerInfos()

	ctx, stopTimer := clock.WithTimeoutCause(ctx, settings.InitTimeout,
		fault.New(fault.Timeout, "no answer within %s, %v", at.Purpose.TimeoutSetting(), settings.InitTimeout))
	defer stopTimer()
	ctx, cancel := c.members.UntilFailure(ctx)
	defer cancel()
	if err := c.link(ctx, peers, at.Secret, settings); err != nil {
		c.members.Fail(err)
		return c.members.Result(err)
	}
	return nil
}

// readPeerInfos also attaches the membership to the control plane. One that cannot be read stays zero, and the mesh reports that.
func (c *Comm) readPeerInfos() []mesh.PeerInfo {
	infos, peers := make([]mesh.PeerInfo, c.Size()), make([]member.Peer, c.Size())
	for rank := range infos {
		peers[rank].JobRank = int32(rank)
		if info, ok := mesh.DecodePeerInfo(c.control.Member(rank).PeerInfo); ok {
			infos[rank], peers[rank] = info, member.Peer{Participant: member.Participant(info.Participant), JobRank: info.JobRank}
		}
	}
	c.members.Attach(c.control, peers, cmp.Or(strings.TrimRight(string(infos[0].Job[:]), "\x00"), c.members.ID))
	return infos
}

// link makes the links, and hands them to the executors.
func (c *Comm) link(ctx context.Context, peers []mesh.PeerInfo, secret handshake.Secret, settings *config.Settings) error {
	cluster, err := c.mesh.Connect(ctx, c.members, peers)
	if err != nil {
		return err
	}
	c.checker.crowding = crowdingOf(cluster.Hosts, c.Rank(), c.spec.log)
	planner := plan.NewPlanner(cluster, peers[0].Rules)
	servers, err := c.connectReducers(ctx, peers, planner, secret, settings)
	if err != nil {
		return err
	}
	hostPlanner, gpus := planner, gpu.Connection{
		Mesh: c.mesh, Planner: planner, Rules: peers[0].Rules, Settings: settings,
		MinChannels: c.spec.config.MinChannels, MaxChannels: c.spec.config.MaxChannels,
	}
	if servers != nil {
		hostPlanner, gpus.Reducers, gpus.Reducer = planner.WithReducers(servers.Describe()), servers.Describe(), servers.For(collnet.CUDA)
	}
	for kind := call.AllReduce; kind <= call.ReduceScatter; kind++ {
		if !hostPlanner.Obeys(kind) {
			c.spec.log.Named("TUNING").Sugar().Infof("NCCL_ALGO allows no algorithm that %v may run (a ring or a tree reduces only with "+
				"GOCCL_REPRODUCIBLE=0); falling back to goccl's own choice", kind)
		}
	}
	var hostNames []uint32
	for _, info := range peers {
		hostNames, gpus.Peers = append(hostNames, info.HostCommName), append(gpus.Peers, info.GPU)
	}
	c.mesh.WithLinks(func(links []transport.Link) { c.host.Connect(links, hostNames, hostPlanner) })
	if servers != nil && servers.For(collnet.Host) != nil {
		c.host.UseReducer(servers.For(collnet.Host))
	}
	if err := c.gpu.Connect(ctx, gpus); err != nil {
		return err
	}
	c.tracer = trace.Open(trace.Communicator{
		ID: c.members.ID, Name: c.members.Name, Rank: c.Rank(), Size: c.Size(), Hosts: int(slices.Max(cluster.Hosts)) + 1,
	}, settings.TraceDir, settings.Profiler, c.spec.log)
	c.monitor.Trace(c.tracer)
	return nil
}
