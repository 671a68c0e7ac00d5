package shared

// The way depends on whether the ranks share a GPU, and a rank's GPU is not known before its first call. The first rank that
// can tell settles the way for all, by writing it on the board.

import (
	"cmp"
	"context"
	"math/bits"
	"slices"
	"time"

	"go.uber.org/zap"

	"goccl/core/internal/call"
	"goccl/core/internal/gpu/sched"
	"goccl/internal/clock"
)

const undecided, byBoard, byRelay, byPeers = 0, 1, 2, 3

// FirstMessageWait is how long a first send or receive waits to learn the other ranks' GPUs. The stages of a pipeline all make a
// call at about the same time, but a bystander may never make one. Tests change it.
var FirstMessageWait = 3 * time.Second

// chooseWays binds all of a group's communicators before any waits, and then has them take turns: they may be each other's
// peers.
func chooseWays(ctx context.Context, requests []Request) error {
	for _, r := range requests {
		if _, err := r.Comm.bind(r.Call); err != nil {
			return err
		}
	}
	open := func(r Request) bool { return !r.Comm.chosen.Load() }
	if !slices.ContainsFunc(requests, open) {
		return nil
	}
	defer func() {
		for _, r := range requests {
			r.Comm.setFirst(nil)
		}
	}()
	for pause, start := newPause(ctx), clock.Now(); ; {
		for _, r := range requests {
			if open(r) {
				if err := r.Comm.choose(r.Call, clock.Since(start)); err != nil {
					return err
				}
			}
		}
		if !slices.ContainsFunc(requests, open) {
			return nil
		} else if err := pause.wait(); err != nil {
			return interrupted(err)
		}
	}
}

// choose sets c.chosen, unless it must wait for other ranks. On the board, byPeers means only that they will try that way.
func (c *Comm) choose(first *call.Call, waited time.Duration) (err error) {
	way := uint32(byRelay)
	if c.params.Board != nil {
		settled := &c.board.header().way
		settled.CompareAndSwap(undecided, c.judgeWay(call.PointToPoint(first.Kind) && waited >= FirstMessageWait))
		way = settled.Load()
		if way == byPeers {
			way, err = c.startPeers()
		}
	}
	if way == undecided {
		c.setFirst(&call.Waiting{Record: call.Record{Signature: first.Signature, Rank: c.params.Rank, Seq: 1},
			ID: call.FirstCallIDs, Timeout: first.Timeout})
		return cmp.Or(err, c.params.Err())
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.first = nil
	if way == byRelay && c.relay == nil {
		c.relay = new(relay)
	}
	if way != byRelay && c.near != 1<<c.params.Rank {
		c.device.Load().crowded.Store(true)
	}
	if !c.chosen.Swap(true) {
		fields := []zap.Field{zap.Int("gpu", c.device.Load().ordinal)}
		if way == byPeers {
			fields = append(fields, c.peers.Describe()...)
		}
		c.params.Log.Info("CUDA calls use "+map[uint32]string{byBoard: "stream flags and one kernel for all ranks",
			byRelay: "pinned host memory", byPeers: "kernels over peer memory"}[way], fields...)
	}
	return nil
}

// judgeWay is undecided if it is worth waiting for the other ranks. Kernels that wait for each other need a GPU each, since
// processes take turns on one.
func (c *Comm) judgeWay(impatient bool) uint32 {
	h := c.board.header()
	bound, gpus := h.bound.Load(), map[[16]byte]bool{}
	for _, rank := range ranksIn(bound) {
		gpus[h.ranks[rank].gpu] = true
	}
	fits := 1 < c.params.Size && c.params.Size <= sched.MaxRanks
	forced := c.params.Peers.Forced && fits
	switch apart := fits && len(gpus) == bits.OnesCount64(bound); {
	case bound == c.everyone && (apart || forced):
		return byPeers
	case forced:
		return undecided
	case len(gpus) > 1 && !apart:
		return byRelay
	case len(gpus) == 1 && (bound == c.everyone || !c.params.ViewsDiffer && c.device.Load().driver.Count() == 1):
		return byBoard
	case impatient:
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
	if c.peers != nil {
		w.Peers = c.peers.Starting()
	}
	return w
}

func ranksIn(set uint64) (ranks []int) {
	for ; set != 0; set &= set - 1 {
		ranks = append(ranks, bits.TrailingZeros64(set))
	}
	return ranks
}
