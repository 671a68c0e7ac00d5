package core

import (
	"context"
	"fmt"
	"strings"
	"sync"
	"time"

	"goccl/core/internal/call"
	"goccl/core/internal/fault"
)

// Limits on the explanation of a stalled call.
const (
	answerWithin = 300 * time.Millisecond
	maxAsked     = 64
	maxShown     = 8
)

// whereabouts says what the ranks that a call waits for are doing, a line each. Those that have made the call are left
// out if others have not.
func (c *Comm) whereabouts(waiting call.Waiting) string {
	ctx, cancel := context.WithTimeout(c.life, answerWithin)
	defer cancel()
	ranks := waiting.Peers[:min(len(waiting.Peers), maxAsked)]
	reports := make([]*report, len(ranks))
	var asking sync.WaitGroup
	for i, rank := range ranks {
		asking.Add(1)
		fault.Go(c.logPanic, func() {
			defer asking.Done()
			reports[i] = c.reportOf(ctx, rank, 0)
		})
	}
	asking.Wait()

	var late, arrived []string
	for i, r := range reports {
		line := "\n  waiting for " + c.describe(ranks[i]) + ": "
		switch {
		case r == nil:
			late = append(late, line+"it does not answer")
		case waiting.Seq > 0 && r.status(waiting.CUDA).Issued >= waiting.Seq:
			arrived = append(arrived, line+r.lastCall())
		default:
			late = append(late, line+r.lastCall())
		}
	}
	if late == nil {
		late = arrived
	}
	if len(late) > maxShown {
		late = append(late[:maxShown], fmt.Sprintf("\n  and %d more", len(late)-maxShown))
	}
	if !waiting.CUDA && call.PointToPoint(waiting.Kind) && len(reports) == 1 {
		late = append(late, c.cycleFrom(ctx, waiting.Record, reports[0]))
	}
	return strings.Join(late, "")
}

// cycleFrom follows unmatched sends and receives from peer to peer, and describes them if they lead back here.
func (c *Comm) cycleFrom(ctx context.Context, start call.Record, peer *report) string {
	text := "\n  these calls wait for each other in a cycle:"
	for made, hops := &start, 0; made != nil && hops < maxAsked; hops++ {
		text += fmt.Sprintf("\n    rank %d: %v", made.Rank, made)
		if int(made.Root) == c.rank {
			return text + "\n  Start the receives before waiting for the sends, or make both in one group."
		}
		if hops > 0 {
			peer = c.reportOf(ctx, int(made.Root), 0)
		}
		if peer == nil {
			break
		}
		made = peer.Unmet
	}
	return ""
}
