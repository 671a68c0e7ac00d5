package monitor

// One stall holds up many ranks. This file picks the one that reports it.

import (
	"context"
	"sync"
	"time"

	"goccl/core/internal/control/wire"
)

// claim asks the job's arbiter for the right to report a stall. The arbiter is the first rank that answers, in this participant's
// largest communicator. If none does, a report too many is better than none.
func (m *Monitor) claim(ctx context.Context, stall string, holdFor time.Duration) bool {
	const maxTries = 3
	q := &wire.Question{Kind: &wire.Question_Claim{Claim: &wire.ReportClaim{Stall: []byte(stall), HoldNs: int64(holdFor)}}}
	largest := append(m.siblings(), m)[0].View
	for rank, tries := 0, 0; rank < largest.Size && tries < maxTries; rank++ {
		if largest.HasGone(rank) {
			continue
		}
		tries++
		if answer := largest.AskBriefly(ctx, rank, q).Answer; answer != nil {
			return answer.GetGranted()
		}
	}
	return true
}

// claimed is the arbiter's set of the stalls that have been reported lately.
var claimed sync.Map

// grant is the arbiter's side of claim.
func grant(c *wire.ReportClaim) bool {
	stall := string(c.GetStall())
	if _, taken := claimed.LoadOrStore(stall, nil); taken {
		return false
	}
	time.AfterFunc(time.Duration(c.GetHoldNs()), func() { claimed.Delete(stall) })
	return true
}
