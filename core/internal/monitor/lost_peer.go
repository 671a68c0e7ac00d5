package monitor

// This file says when a waiting call can no longer finish, because a rank has gone or a link has failed. Over a network a rank's
// departure and its last frames travel separately, so either may arrive first.

import (
	"slices"
	"time"

	"github.com/pkg/errors"

	"goccl/core/internal/call"
	"goccl/core/internal/fault"
	"goccl/core/internal/member"
	"goccl/internal/clock"
	"goccl/transport"
)

// catchUpWithin is how long a departure or a rank's last frames may lag behind the other, if nothing says that more is coming.
const catchUpWithin = 400 * time.Millisecond

// stillArriving returns those of the departed ranks whose frames may be on their way.
func (m *Monitor) stillArriving(gone member.Departures) (inbound map[int]bool) {
	for _, d := range gone {
		if !m.Links.Inbound(d.Rank) {
			continue
		}
		if inbound == nil {
			inbound = map[int]bool{}
			m.waiting() // reads the links, and so finds those that have ended
		}
		if m.Links.Inbound(d.Rank) {
			inbound[d.Rank] = true
		}
	}
	return inbound
}

// lostPeer returns the error of a call that needs a rank that has gone.
func (m *Monitor) lostPeer(r *round, c *watchedCall) error {
	mayStillDeliver := func(d member.Departure) bool {
		patience := catchUpWithin
		sentAll := d.Final != nil && sentAllFor(d.Final.Calls, c.Waiting) && m.failureIn(d.Final.Calls) == nil
		if d.Final == nil || sentAll {
			patience = m.Heartbeat // its link will end, or will bring what this call needs
		}
		inbound := r.inbound[d.Rank] || (c.AtServer || c.Reduced && sentAll) && slices.Contains(c.Leaving, d.Rank)
		waited := min(c.age, clock.Since(d.LearnedAt))
		return inbound && waited < patience || sentAll && m.Links.IsRemote(d.Rank) && waited < transport.ArrivesWithin
	}
	for _, d := range r.gone {
		if slices.Contains(c.Peers, d.Rank) && !mayStillDeliver(d) {
			return m.lost(c.Record, &d)
		}
	}
	if takesAnyRank(c.Waiting) && m.View.Size > 1 && m.allOthersIn(r.gone) && !slices.ContainsFunc(r.gone, mayStillDeliver) {
		return m.lost(c.Record, &r.gone[0])
	}
	return nil
}

// sentAllFor reports whether a final status shows that its rank did its part in a call.
func sentAllFor(final *member.CallStatus, w call.Waiting) bool {
	theirs := final.Of(w.CUDA)
	return w.Seq > 0 && theirs.Completed >= w.Seq || w.Granted && theirs.Idle
}

func (m *Monitor) allOthersIn(gone member.Departures) bool {
	if len(gone) < m.View.Size-1 {
		return false
	}
	others := map[int]bool{}
	for _, d := range gone {
		others[d.Rank] = true
	}
	return len(others) == m.View.Size-1
}

// lost is the error for a call that needs a rank that has gone.
func (m *Monitor) lost(made call.Record, d *member.Departure) error {
	v := m.View
	what := "exited"
	if d.Final != nil {
		if err := m.failureIn(d.Final.Calls); err != nil {
			return err
		}
		what = "destroyed"
		if d.Final.Calls.Failure != nil {
			what = "aborted"
		}
		what += " the communicator (" + d.Final.Calls.LastCall() + ")"
	}
	err := fault.New(fault.RankLost, "%s %s; rank %d needs it for %v", v.Describe(d.Rank), what, v.Rank, made)
	if d.Final == nil {
		err = err.WithExitOf(v.Member(d.Rank).PID)
	}
	if v.IsPart {
		err.Message += " of communicator " + v.Label()
	}
	if first := v.Departures().FirstExit(); first != nil && first.LearnedAt.Before(d.LearnedAt) && first.Rank != d.Rank {
		err.Message += "\n  Before that, " + v.Describe(first.Rank) + " exited."
		err = err.WithExitOf(v.Member(first.Rank).PID)
	}
	return err.WithFirstCause(v.FirstCauseOf(d.Rank))
}

// CheckRecipients fails the communicator if a new call has data for a rank that has gone. Nothing else would, since the link may have
// room for that data.
func (m *Monitor) CheckRecipients(s *call.Signature) error {
	root := int(s.Root)
	for _, d := range m.View.Departures() {
		gives := call.HasInput(s.Kind, m.View.Rank == root) && call.HasOutput(s.Kind, d.Rank == root)
		if gives || s.Kind == call.Barrier || call.Delivers(s.Kind) && d.Rank == root {
			m.View.Fail(m.lost(call.Record{Signature: *s}, &d))
			return m.View.Err()
		}
	}
	return nil
}

// brokenLinks returns those of the ranks that the calls wait for whose links have failed.
func (m *Monitor) brokenLinks(calls []call.Waiting) (ranks []int) {
	if slices.ContainsFunc(calls, takesAnyRank) {
		calls = []call.Waiting{{Peers: m.View.AllRanks()}}
	}
	checked := map[int]bool{}
	for _, w := range calls {
		for _, rank := range w.Peers {
			if !checked[rank] && m.Links.Err(rank) != nil {
				ranks = append(ranks, rank)
			}
			checked[rank] = true
		}
	}
	return ranks
}

func takesAnyRank(w call.Waiting) bool { return w.Kind == call.Recv && w.Root == call.AnyRank }

// mayNeed reports whether what a call waits for may be due from a rank.
func mayNeed(w call.Waiting, rank int) bool { return takesAnyRank(w) || slices.Contains(w.Peers, rank) }

// damagedLink returns the error of a call whose data may have been damaged on the way. That is final, and it is the cause even if the
// sender has gone since.
func (m *Monitor) damagedLink(r *round, c *watchedCall) error {
	for _, rank := range r.broken {
		if err := m.Links.Err(rank); errors.Is(err, transport.ErrDamaged) && mayNeed(c.Waiting, rank) {
			return m.unreachable(rank, m.View.Rank, c.Record, err.Error())
		}
	}
	return nil
}

// brokenLink returns the error of a call that needs a rank whose link has failed. It waits a moment first, in case that rank turns out
// to have gone.
func (m *Monitor) brokenLink(r *round, c *watchedCall) error {
	for _, rank := range r.broken {
		err := m.Links.Err(rank)
		if err == nil || !mayNeed(c.Waiting, rank) || m.View.HasGone(rank) {
			continue
		}
		if c.linkBrokenSince.IsZero() {
			c.linkBrokenSince = clock.Now()
		}
		if clock.Since(c.linkBrokenSince) < catchUpWithin {
			return nil
		}
		return m.unreachable(m.View.Rank, rank, c.Record, err.Error())
	}
	c.linkBrokenSince = clock.Time{}
	return nil
}

func (m *Monitor) unreachable(from, to int, made call.Record, why string) error {
	return fault.New(fault.RankLost, "%s cannot reach %s for %v: %s", m.View.Describe(from), m.View.Describe(to), made, why)
}
