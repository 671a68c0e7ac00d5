package core

// One stall holds up many ranks. This file picks the one that reports it.

import (
	"context"
	"sync"
	"time"
)

// claim asks the job's arbiter for the right to report something. That is the first rank of the largest communicator who
// answers. Without one, a report too many is better than none.
func (c *Comm) claim(ctx context.Context, what string, holdFor time.Duration) bool {
	largest := append(c.family(), c)[0]
	for rank, tries := 0, 0; rank < largest.size && tries < 3; rank++ {
		if largest.departures.has(rank) {
			continue
		}
		tries++
		if r := largest.askAll(ctx, []int{rank}, question{Claim: what, HoldFor: holdFor})[0]; r != nil && !r.Left {
			return r.Granted
		}
	}
	return true
}

// claims is the arbiter's record of what has been reported lately.
var claims struct {
	sync.Mutex
	held map[string]bool
}

func grant(what string, holdFor time.Duration) bool {
	claims.Lock()
	defer claims.Unlock()
	if claims.held[what] {
		return false
	} else if claims.held == nil {
		claims.held = map[string]bool{}
	}
	claims.held[what] = true
	time.AfterFunc(holdFor, func() {
		claims.Lock()
		defer claims.Unlock()
		delete(claims.held, what)
	})
	return true
}
