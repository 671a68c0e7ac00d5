package core

import (
	"context"

	"github.com/pkg/errors"

	"goccl/core/internal/elastic"
	"goccl/core/internal/fault"
	"goccl/core/internal/status"
)

// workerComm is a communicator as package elastic needs it.
type workerComm struct{ *Comm }

func asWorkerComm(c *Comm, err error) (elastic.Comm, error) {
	if err != nil {
		return nil, err
	}
	return workerComm{c}, nil
}

func (c workerComm) ID() string { return c.members.ID }

func (c workerComm) Process(rank int) (host string, pid int) {
	who := c.members.Member(rank)
	return who.Host, who.PID
}

func (c workerComm) ShowInStatus(describe func() *status.Elastic) { c.monitor.ShowJob(describe) }

func (c workerComm) AllGather(ctx context.Context, own []byte) ([]byte, error) {
	all := make([]byte, c.Size()*len(own))
	return all, c.Do(ctx, &Call{Kind: AllGather, Send: Slice(own), Recv: Slice(all)})
}

func (c workerComm) Subgroup(ctx context.Context, ranks []int) (elastic.Comm, error) {
	part, err := c.Comm.Subgroup(ctx, ranks, c.spec.config)
	if err != nil {
		return nil, err
	}
	context.AfterFunc(c.members.Life(), func() {
		if !errors.Is(c.members.Failure(), fault.ErrDestroyed) {
			workerComm{part}.Revoke()
		}
	})
	return workerComm{part}, nil
}

func (c workerComm) FailedRanks(ctx context.Context) (failed []int, minority bool, err error) {
	return c.voter.Survivors(ctx)
}

func (c workerComm) Shrink(ctx context.Context, excluded []int) (elastic.Comm, error) {
	c.voter.WaiveQuorum()
	return asWorkerComm(c.Comm.Shrink(ctx, excluded, c.spec.config))
}

func (c workerComm) HasLost(rank int) bool {
	gone := c.members.Departures().Of(rank)
	return gone != nil && gone.Final == nil || c.members.Unresponsive(rank)
}

func (c workerComm) MayBeRunning(rank int) bool { return !c.members.SeenToExit(rank) }

func (c workerComm) Revoke() {
	c.Comm.Revoke()
	c.members.AnnounceRevocation()
}

func (c workerComm) Destroy() { _ = c.Comm.Destroy() } // The worker has dealt with any failure.
