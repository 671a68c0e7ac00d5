package core

// This file is how ranks ask each other about their state, over the control plane. Nothing here is on the data path.

import (
	"context"
	"encoding/json"
	"sync"
	"sync/atomic"
	"time"

	"goccl/core/internal/fault"
	"goccl/internal/clock"
)

// ask returns a rank's report, or its farewell. It returns nil if the rank has gone without one or is unresponsive, or if
// ctx ends.
func (c *Comm) ask(ctx context.Context, rank int, q question) *report {
	if rank == c.rank {
		return c.report(rank, q)
	}
	group := c.group.Load()
	text, _ := json.Marshal(q)
	for pace := newBackoff(); ; {
		if d := c.departures.first([]int{rank}); d != nil {
			return d.farewell
		}
		if answer, err := group.Ask(ctx, rank, text); err == nil {
			return decodeReport(answer)
		}
		// A rank can stop answering before the news of its departure arrives.
		if group.Unresponsive(rank) || c.left.Load() || !pace.wait(ctx) {
			return nil
		}
	}
}

// answerWithin is how long a rank has before it counts as stopped, in a report.
const answerWithin = time.Second

// askAll is ask for several ranks, each within answerWithin.
func (c *Comm) askAll(ctx context.Context, ranks []int, q question) []*report {
	reports := make([]*report, len(ranks))
	c.inParallel(len(ranks), func(i int) {
		ctx, cancel := clock.WithTimeout(ctx, answerWithin)
		defer cancel()
		reports[i] = c.ask(ctx, ranks[i], q)
	})
	return reports
}

func (c *Comm) inParallel(n int, f func(i int)) {
	const most = 256
	var (
		next    atomic.Int64
		workers sync.WaitGroup
	)
	for range min(n, most) {
		workers.Add(1)
		fault.Go(c.logPanic, func() {
			defer workers.Done()
			for i := int(next.Add(1)) - 1; i < n; i = int(next.Add(1)) - 1 {
				f(i)
			}
		})
	}
	workers.Wait()
}
