package relay

import (
	"context"
	"sync/atomic"

	"goccl/core/internal/host"
)

// Channel runs the parts of one communicator's relayed calls. It is made before the ranks meet, since they must exchange its name.
type Channel struct {
	*host.Comm
	used atomic.Bool
}

// Used reports whether it may have run a part.
func (ch *Channel) Used() bool { return ch.used.Load() }

// carry runs a leg, and returns when it has ended.
func (ch *Channel) carry(leg *Leg) error {
	ch.used.Store(true)
	task := &host.Task{Call: leg.Call, Length: leg.Length, Team: leg.Team, BarrierOnly: leg.BarrierOnly, Progress: leg.Progress}
	task.Bind(ch.Comm)
	_ = host.Run(context.Background(), []*host.Task{task}) // only its context could make it fail
	return task.Err()
}
