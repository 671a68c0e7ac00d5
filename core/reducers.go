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

// usingReducers has the process's communicators that have a client, as keys.
var usingReducers sync.Map

// connectReducers returns the planner for calls on host memory.
func (c *Comm) connectReducers(ctx context.Context, peers []mesh.PeerInfo, planner *plan.Planner, secret handshake.Secret,
	settings *config.Settings,
) (*plan.Planner, error) {
	if rank := slices.IndexFunc(peers, func(p mesh.PeerInfo) bool { return p.Reducers != peers[0].Reducers }); rank >= 0 {
		return nil, fault.New(fault.Mismatch, "GOCCL_REDUCERS has %d servers on rank 0, and %d on rank %d", peers[0].Reducers, peers[rank].Reducers, rank)
	}
	if len(settings.Reducers) == 0 || slices.Max(planner.Hosts) == 0 {
		return planner, nil
	}
	members := c.members
	planner, client, err := collnet.Connect(ctx, collnet.Params{
		Rank: c.Rank(), Job: members, Secret: secret, Log: c.spec.log, Engine: c.mesh.Engine(), Doorbell: c.mesh.Doorbell(),
		WithLinks: c.mesh.WithLinks, Fail: members.Fail,
		Tell: func(rank int, epoch uint64) {
			members.Go(func() {
				members.Ask(members.Life(), rank, &wire.Question{Kind: &wire.Question_ReducerEpoch{ReducerEpoch: epoch}})
			})
		},
	}, settings, planner)
	if client != nil {
		c.reducers.Store(client)
		usingReducers.Store(c, nil)
		exit.NeedHook()
	}
	return planner, err
}

// leaveReducers follows this rank's last call.
func (c *Comm) leaveReducers() {
	client := c.reducers.Load()
	if client == nil {
		return
	}
	ctx, stop := c.members.UntilFailure(context.Background())
	defer stop()
	ctx, cancel := clock.WithTimeout(ctx, c.monitor.Heartbeat)
	defer cancel()
	client.Leave(ctx)
}

func leaveAllReducers() {
	var leaving sync.WaitGroup
	for c := range usingReducers.Range {
		leaving.Go(c.(*Comm).leaveReducers)
	}
	leaving.Wait()
}

func (c *Comm) closeReducers() {
	if client := c.reducers.Swap(nil); client != nil {
		usingReducers.Delete(c)
		client.Close()
	}
}
