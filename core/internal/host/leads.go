package host

// What tells who a straggler is.

import (
	"time"

	"goccl/core/internal/call"
)

// noteLead records how long the collective that has just completed took, once it was its turn. All ranks finish one at
// about the same time, so that tells who came last, with no clock in common.
func (c *Comm) noteLead() {
	t, now := c.task, uptime()
	if took := now - max(t.since, c.completedAt); took > 500*time.Microsecond {
		c.journal.AddLead(call.Lead{Seq: c.completed, By: took, Kind: t.Kind, Root: t.Root})
	}
	c.completedAt = now
}

// stampCollectives starts the clock of those that have yet to start theirs.
func (c *Comm) stampCollectives(now time.Duration) {
	queue := c.collectives.all()
	for i := len(queue) - 1; i >= 0 && queue[i].since == 0; i-- {
		queue[i].since = now
	}
}
