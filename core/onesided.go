package core

// This file joins one-sided calls on CUDA memory to their communicator.

import (
	"context"

	"goccl/core/internal/call"
	"goccl/core/internal/cuda"
	"goccl/core/internal/fault"
	"goccl/core/internal/gpu/rma"
	"goccl/core/internal/gpu/shared"
	"goccl/core/internal/plan"
	"goccl/core/internal/trace"
)

func (c *Comm) newOneSided(g *shared.Comm, planner *plan.Planner, noP2P bool) *rma.Comm {
	team := rma.TeamOf(c.rank, planner.Hosts)
	if noP2P {
		team = rma.Team{First: c.rank, Size: 1}
	}
	return rma.New(rma.Params{
		Rank: c.rank, Size: c.size, Team: team, GPU: g, Timeout: c.timeout, Watch: c.watchdog.arm, Fail: c.fail, Err: c.failure.Err,
		Orderly: func() bool {
			err := c.failure.Err()
			return err == nil || err == errDestroyed //nolint:errorlint // errors.Is would match every error of its code
		},
		Warn: func(message string) { c.log.Warn(message) },
		Confer: func(ctx context.Context, note []byte) ([][]byte, error) {
			return c.confer(ctx, "sharing of CUDA memory", note)
		},
		Connect: func(ctx context.Context) (rma.Wire, error) { return c.connectWire(ctx, planner) },
		Departed: func(rank int) rma.Departure {
			if d := c.departures.first([]int{rank}); d != nil {
				return rma.Departure{Learned: d.learnedAt, Orderly: d.farewell != nil && d.farewell.Failure == nil}
			}
			return rma.Departure{}
		},
	})
}

// sidedCall is a one-sided call on CUDA memory, in a group.
type sidedCall struct {
	comm *Comm
	call *call.Call
	op   *rma.Op
	span *trace.Span
}

// startOnGPU starts a group's calls on CUDA memory, with others in the middle: puts must precede whatever waits.
func (g *Group) startOnGPU(others func() error) error {
	for _, s := range g.sided {
		if err := s.comm.oneSided.Load().Admit(s.call); err != nil {
			return enqueued([]*Comm{s.comm}, err)
		}
	}
	for i := range g.sided {
		s := &g.sided[i]
		var err error
		s.op, err = s.comm.oneSided.Load().Start(s.call)
		if err = enqueued([]*Comm{s.comm}, err); err != nil {
			return err
		}
		s.comm.gpu.Load().Witness(s.span, s.op.Outcome)
	}
	if len(g.gpuRequests) == 0 {
		return nil
	}
	err := others()
	for i := 0; err != nil && i < len(g.sided); i++ { // they cannot be taken back
		g.sided[i].comm.fail(fault.New(fault.CUDA, "a group's one-sided calls had begun when another of its calls failed: %s", fault.From(err).Message))
	}
	return err
}

func (s sidedCall) join(ctx context.Context, stream uintptr) error {
	return enqueued([]*Comm{s.comm}, s.op.Join(ctx, cuda.Stream(stream)))
}
