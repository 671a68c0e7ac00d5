package gpu

// A board serves only ranks that share a GPU, and a rank's GPU is not known before its first call. The first rank that can
// tell settles the way for all, by writing it on the board.

import (
	"context"
	"math/bits"

	"go.uber.org/zap"

	"goccl/core/internal/call"
)

const undecided, byBoard, byRelay = 0, 1, 2

// chooseWays binds all of a group's communicators before any waits: they may be each other's peers.
func chooseWays(ctx context.Context, requests []Request) error {
	for _, r := range requests {
		if _, err := r.Comm.bind(r.Call); err != nil {
			return err
		}
	}
	for _, r := range requests {
		if !r.Comm.chosen.Load() {
			if err := r.Comm.choose(ctx, r.Call); err != nil {
				return err
			}
		}
	}
	return nil
}

func (c *Comm) choose(ctx context.Context, first *call.Call) error {
	way := uint32(byRelay)
	if c.params.Board != nil {
		settled := &c.board.header().way
		defer c.setFirst(nil)
		for pause := newPause(ctx); ; {
			if settled.CompareAndSwap(undecided, c.judgeWay(first)); settled.Load() != undecided {
				break
			}
			c.setFirst(&call.Waiting{Record: call.Record{Signature: first.Signature, Rank: c.params.Rank, Seq: 1},
				ID: 1 << 62, Timeout: first.Timeout})
			if err := pause.wait(); err != nil {
				return interrupted(err)
			} else if err := c.params.Err(); err != nil {
				return err
			}
		}
		way = settled.Load()
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if way == byRelay && c.relay == nil {
		c.relay = new(relay)
	}
	if !c.chosen.Swap(true) {
		c.params.Log.Info("CUDA calls use "+map[uint32]string{byBoard: "stream flags and one kernel for all ranks",
			byRelay: "pinned host memory"}[way], zap.Int("gpu", c.device.Load().ordinal))
	}
	return nil
}

// judgeWay is undecided if it is worth waiting for the other ranks. For a message it is not: they may never make a call.
func (c *Comm) judgeWay(first *call.Call) uint32 {
	h := c.board.header()
	bound := h.bound.Load()
	for rest := bound; rest != 0; rest &= rest - 1 {
		if h.ranks[bits.TrailingZeros64(rest)].gpu != h.ranks[c.params.Rank].gpu {
			return byRelay
		}
	}
	switch {
	case bound == c.everyone || !c.params.ViewsDiffer && c.device.Load().driver.Count() == 1:
		return byBoard
	case call.PointToPoint(first.Kind):
		return byRelay
	default:
		return undecided
	}
}

func (c *Comm) setFirst(w *call.Waiting) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.first = w
}

// waitingFirst needs c.mu.
func (c *Comm) waitingFirst() call.Waiting {
	w := *c.first
	w.Peers = ranksIn(c.everyone &^ c.board.header().bound.Load())
	return w
}

func ranksIn(set uint64) (ranks []int) {
	for ; set != 0; set &= set - 1 {
		ranks = append(ranks, bits.TrailingZeros64(set))
	}
	return ranks
}
