package monitor

// Watching and explaining calls must take only a small share of a core, though a process may have thousands of communicators that all
// wait, or all fail, at once. This file holds the limits that they share.

import (
	"context"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"

	"goccl/core/internal/member"
	"goccl/internal/clock"
)

var (
	runningWatchdogs atomic.Int64

	// routineQuestions bounds those that await their answers. A flood of them would delay heartbeats and events.
	routineQuestions = semaphore.NewWeighted(64)

	explanationLimit, dumpLimit member.RateLimit
)

// sharedInterval is how far apart each watchdog does something, if all of them together may do it once in the given time.
func sharedInterval(together time.Duration) time.Duration {
	return time.Duration(runningWatchdogs.Load()) * together
}

// askInTurn calls ask once there is room for a routine question, unless the communicator ends first.
func (m *Monitor) askInTurn(ask func(context.Context)) {
	if routineQuestions.Acquire(m.View.Life(), 1) != nil {
		return
	}
	defer routineQuestions.Release(1)
	ctx, cancel := clock.WithTimeout(m.View.Life(), longestAskInterval)
	defer cancel()
	ask(ctx)
}
