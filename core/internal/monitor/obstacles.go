package monitor

// This file says why this rank has not done its part in another rank's call. An obstacle is a stalled call of this participant's, in
// any communicator, that keeps it from getting that far.

import (
	"cmp"
	"slices"
	"sync"

	"goccl/core/internal/call"
	"goccl/internal/clock"
	"goccl/internal/compare"
)

const maxObstacles = 8 // that one probe is passed through

// stalledCall is a call that has kept a thread or a stream waiting for half of the cycle limit or more.
type stalledCall struct {
	call.Waiting
	monitor      *Monitor
	state        *callState
	blockedSince clock.Time
}

// stalledCalls has those of the whole process, as each watchdog's last round saw them.
var stalledCalls sync.Map // from *Monitor to []stalledCall

func (m *Monitor) publishStalled(calls []stalledCall) {
	if len(calls) == 0 {
		stalledCalls.Delete(m)
	} else {
		stalledCalls.Store(m, calls)
	}
}

// stalledInParticipant returns the stalled calls in all of this participant's communicators.
func (m *Monitor) stalledInParticipant() (calls []stalledCall) {
	for other, stalled := range stalledCalls.Range {
		if other.(*Monitor).View.Participant == m.View.Participant {
			calls = append(calls, stalled.([]stalledCall)...)
		}
	}
	return calls
}

// whyAwaited says why another rank's call has not had this rank's share. Either this rank has a collective under way that must end
// first, which may be its part in that very call, or it has obstacles.
func (m *Monitor) whyAwaited(needs call.Record) (part *call.Waiting, obstacles []stalledCall) {
	parts := m.partsIn(needs)
	running := filter(parts, func(w call.Waiting) bool { return !w.Queued })
	switch {
	case len(running) > 0 && needs.Seq > 0:
		return &running[0], nil
	case len(running) > 0:
		return nil, nil // the message is on its way
	case len(parts) > 0: // its stream has not reached it, and may be waiting for another call
		obstacles = filter(m.stalledInParticipant(), func(s stalledCall) bool { return s.CUDA && !s.Queued })
	case !needs.CUDA && m.hasIssued(needs):
		return nil, nil // it has just finished here
	default: // it has not been made or, if it is in a graph, not been replayed
		obstacles = m.callers.obstacles(roleOf(counterpart(needs.Kind), needs.CUDA), m.stalledInParticipant(), m.cycleLimit()/4)
	}
	return nil, confirmed(obstacles)
}

// counterpart is the kind of call that another rank makes to match one of the given kind.
func counterpart(kind call.Kind) call.Kind {
	switch kind {
	case call.Send:
		return call.Recv
	case call.Recv:
		return call.Send
	default:
		return kind
	}
}

// hasIssued reports whether another rank's call is a collective that this rank has made too.
func (m *Monitor) hasIssued(theirs call.Record) bool {
	return theirs.Seq > 0 && m.Calls.Of(theirs.CUDA).Status(m.View.Rank, 0).Issued >= theirs.Seq
}

// partsIn returns this rank's unfinished calls that match another rank's. If the matching collective has been made but waits its
// turn, the earlier ones stand for it.
func (m *Monitor) partsIn(needs call.Record) []call.Waiting {
	made := m.hasIssued(needs)
	return filter(m.waiting(), func(w call.Waiting) bool {
		switch {
		case w.CUDA != needs.CUDA:
			return false
		case needs.Seq == 0:
			return w.Kind == counterpart(needs.Kind) && w.Tag == needs.Tag && (int(w.Root) == needs.Rank || w.Root == call.AnyRank)
		default:
			return w.Seq == needs.Seq || made && w.Seq > 0 && w.Seq < needs.Seq
		}
	})
}

// confirmed returns the oldest few calls that can be in a cycle, have blocked for the whole limit, and still wait now.
func confirmed(calls []stalledCall) (still []stalledCall) {
	now := clock.Now()
	calls = filter(calls, func(s stalledCall) bool {
		return mayBeInCycle(s.Waiting) && now.Sub(s.blockedSince) >= s.monitor.cycleLimit()
	})
	slices.SortFunc(calls, func(a, b stalledCall) int {
		reached := compare.TrueFirst(!a.Queued, !b.Queued) // a stream waits for the call that it has reached
		return cmp.Or(reached, cmp.Compare(a.blockedSince.Sub(b.blockedSince), 0),
			cmp.Compare(a.monitor.View.ID, b.monitor.View.ID), cmp.Compare(a.ID, b.ID))
	})
	for _, s := range calls[:min(len(calls), maxObstacles)] {
		current := s.monitor.waiting()
		if i := slices.IndexFunc(current, func(w call.Waiting) bool { return keyOf(w) == keyOf(s.Waiting) }); i >= 0 {
			s.Waiting = current[i]
			still = append(still, s)
		}
	}
	return still
}
