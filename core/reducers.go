package core

// This file gives a communicator its reducing servers.

import (
	"context"
	"slices"
	"sync"

	"goccl/core/internal/collnet"
	"goccl/core/internal/config"
	"goccl/core/internal/control/wire"
	"goccl/core/internal/fault"
	"goccl/core/internal/mesh"
	"goccl/core/internal/plan"
	"goccl/internal/clock"
	"goccl/internal/exit"
	"goccl/internal/handshake"
)

// usingReducers has the process's communicators that have such servers, as keys.
var usingReducers sync.Map

// connectReducers returns nil if the communicator has no use for any.
func (c *Comm) connectReducers(ctx context.Context, peers []mesh.PeerInfo, planner *plan.Planner, secret handshake.Secret,
	settings *config.Settings,
) (*collnet.Servers, error) {
	if rank := slices.IndexFunc(peers, func(p mesh.PeerInfo) bool { return p.Reducers != peers[0].Reducers }); rank >= 0 {
		return nil, fault.New(fault.Mismatch, "GOCCL_REDUCERS has %d servers on rank 0, and %d on rank %d", peers[0].Reducers, peers[rank].Reducers, rank)
	}
	if len(settings.Reducers) == 0 || slices.Max(planner.Hosts) == 0 {
		return nil, nil //nolint:nilnil // as documented
	}
	members := c.members
	servers, err := collnet.Connect(ctx, collnet.Params{
		Rank: c.Rank(), Size: c.Size(), Job: members, Secret: secret, Log: c.spec.log, Engine: c.mesh.Engine(), Doorbell: c.mesh.Doorbell(),
		WithLinks: c.mesh.WithLinks, Fail: members.Fail,
		Tell: func(rank int, memory collnet.Memory, epoch uint64) {
			q := &wire.Question{Kind: &wire.Question_Epoch{Epoch: &wire.ReducerEpoch{Memory: uint32(memory), Number: epoch}}}
			members.Go(func() { members.Ask(members.Life(), rank, q) })
		},
	}, settings, planner)
	if err != nil {
		return nil, err
	}
	c.reducers.Store(servers)
	usingReducers.Store(c, nil)
	exit.NeedHook()
	return servers, nil
}

// leaveReducers follows this rank's last call.
func (c *Comm) leaveReducers() {
	servers := c.reducers.Load()
	if servers == nil {
		return
	}
	ctx, stop := c.members.UntilFailure(context.Background())
	defer stop()
	ctx, cancel := clock.WithTimeout(ctx, c.monitor.Heartbeat)
	defer cancel()
	servers.Leave(ctx)
}

func leaveAllReducers() {
	var leaving sync.WaitGroup
	for c := range usingReducers.Range {
		leaving.Go(c.(*Comm).leaveReducers)
	}
	leaving.Wait()
}

func (c *Comm) closeReducers() {
	if servers := c.reducers.Swap(nil); servers != nil {
		usingReducers.Delete(c)
		servers.Close()
	}
}
