package monitor

// A message on host memory never matches a receive on CUDA memory, nor the reverse. A correct program may have both under way, so this
// file fails such a receive only when the message has lain unreceived for as long as a cycle may stand (cycle.go).

import (
	"context"
	"slices"
	"sync/atomic"
	"time"

	"goccl/core/internal/call"
	"goccl/core/internal/fault"
	"goccl/internal/clock"
)

// strayMessage follows a message that would match a waiting receive if it were on the same kind of memory.
type strayMessage struct {
	nextLook time.Duration // by the receive's age
	since    clock.Time    // when it was first seen; zero if there is none
	receives uint64        // made on its kind of memory by then; a later one may have taken it

	reported atomic.Pointer[call.Record] // by its sender, at the last look
	asks     int
}

func (m *Monitor) checkOtherMemory(c *watchedCall) error {
	stray := &c.stray
	if c.Kind != call.Recv || !c.Blocks && !c.CUDA || c.Granted || c.age < max(Interval, stray.nextLook) {
		return nil
	}
	stray.nextLook = c.age + m.Heartbeat
	sent, found := m.unreceived(int(c.Root), c.Tag, !c.CUDA)
	if !found && !c.CUDA {
		rank, reported := int(c.Root), stray.reported.Load()
		if reported != nil {
			sent, found, rank = *reported, true, reported.Rank
		} else if rank == call.AnyRank { // The ranks take turns.
			stray.asks++
			rank = (m.View.Rank + stray.asks) % m.View.Size
		}
		m.askForCUDASend(stray, rank, c.Tag)
	}
	if !found {
		stray.since = clock.Time{}
		return nil
	}
	receives := m.Calls.Of(sent.CUDA).History().Receives
	if stray.since.IsZero() || stray.receives != receives {
		stray.since, stray.receives = clock.Now(), receives
	}
	// This looks at the threads on every round, since whether one is parked is known only from repeated looks.
	limit := m.cycleLimit()
	own := []stalledCall{{Waiting: c.Waiting, monitor: m}}
	blocked := len(m.callers.obstacles(roleOf(call.Recv, sent.CUDA), own, limit/4)) > 0
	if left := limit - clock.Since(stray.since); left > 0 {
		stray.nextLook = c.age + min(m.Heartbeat, left)
		return nil
	}
	if !blocked { // another thread may still receive it
		return nil
	}
	received := call.Record{Signature: c.Signature, Rank: m.View.Rank}
	return fault.Wrap(fault.Mismatch, call.Mismatch(received, sent),
		"a message has not been received for %v, which is ten times GOCCL_HEARTBEAT_TIMEOUT", limit)
}

// unreceived finds a message from a rank, which may be AnyRank, for which this rank has made no receive.
func (m *Monitor) unreceived(from int, tag int32, cuda bool) (call.Record, bool) {
	senders := []int{from}
	if from == call.AnyRank {
		senders = m.View.AllRanks()
	}
	for _, rank := range senders {
		if sent, found := m.Calls.Of(cuda).Unreceived(rank, tag); found {
			return sent, true
		}
	}
	return call.Record{}, false
}

// askForCUDASend has the answer ready for the next look. A message that goes over a connection is known only to its sender's host.
func (m *Monitor) askForCUDASend(stray *strayMessage, rank int, tag int32) {
	m.View.Go(func() {
		m.askInTurn(func(ctx context.Context) {
			var found *call.Record
			if status := m.View.AskCalls(ctx, rank, 0); status != nil {
				sends := status.CUDA.Messages
				if status.CUDA.Sent > m.Calls.CUDA.Status(rank, 0).Matched { // A small send is over without its receive.
					sends = append(sends, status.CUDA.Last)
				}
				i := slices.IndexFunc(sends, func(r call.Record) bool { return r.Kind == call.Send && r.Tag == tag && int(r.Root) == m.View.Rank })
				if i >= 0 {
					found = &sends[i]
				}
			}
			stray.reported.Store(found)
		})
	})
}
