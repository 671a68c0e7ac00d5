package host

// This file times collectives, so that goccl status can name the rank that comes late.

import (
	"time"

	"goccl/core/internal/call"
)

// recordLead records how long the collective that has just completed took, from the moment that its turn came. All ranks
// finish at about the same time, so the rank that took least came last. That needs no common clock.
func (c *Comm) recordLead() {
	t, now := c.task, uptime()
	if took := now - max(t.since, c.completedAt); took > 500*time.Microsecond {
		c.journal.AddLead(call.Lead{Seq: c.completed, By: took, Idle: max(t.since-c.completedAt, 1), Kind: t.Kind, Root: t.Root})
	}
	c.completedAt = now
}

// startLeadTimers starts timing the queued collectives that are not timed yet. Small ones are timed only once they have to
// wait.
func (c *Comm) startLeadTimers(now time.Duration) {
	queue := c.collectives.all()
	for i := len(queue) - 1; i >= 0 && queue[i].since == 0; i-- {
		queue[i].since = now
	}
}
