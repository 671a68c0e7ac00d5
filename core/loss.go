package core

import (
	"slices"
	"time"

	"github.com/pkg/errors"

	"goccl/core/internal/call"
	"goccl/core/internal/fault"
	"goccl/internal/clock"
	"goccl/transport"
)

// This file says when a waiting call can no longer finish. Over a network the news of a rank and its last frames take
// different ways, so either may come first.

// newsWithin is how long one of the two is given to catch up with the other, if nothing says that it is coming.
const newsWithin = 400 * time.Millisecond

// remote returns the link to a rank, or nil if that is in shared memory.
func (c *Comm) remote(rank int) transport.Remote {
	link, _ := c.links[rank].(transport.Remote)
	return link
}

// stillArriving returns those of the departed ranks whose frames may be on their way.
func (c *Comm) stillArriving(gone []departure) (inbound map[int]bool) {
	for _, d := range gone {
		if link := c.remote(d.rank); link != nil && link.Inbound() {
			if inbound == nil {
				inbound = map[int]bool{}
				c.waiting(nil) // finds the ends of streams
			}
			if link.Inbound() {
				inbound[d.rank] = true
			}
		}
	}
	return inbound
}

// lostPeer returns the error of a call that needs a rank that has gone.
func (c *Comm) lostPeer(r *round, waiting call.Waiting, age time.Duration) error {
	gone := r.gone
	silent := func(d departure) bool {
		patience := newsWithin
		if last := d.farewell; last == nil || last.sentAllFor(waiting) && c.judge(last) == nil {
			patience = c.heartbeat // its stream will end, or will bring what this call needs
		}
		return !r.inbound[d.rank] || min(age, clock.Since(d.learnedAt)) >= patience
	}
	for _, d := range gone {
		if slices.Contains(waiting.Peers, d.rank) && silent(d) {
			return c.lost(waiting.Record, &d)
		}
	}
	if takesAnyRank(waiting) && c.size > 1 && len(gone) >= c.size-1 && c.allOthersIn(gone) &&
		!slices.ContainsFunc(gone, func(d departure) bool { return !silent(d) }) {
		return c.lost(waiting.Record, &gone[0])
	}
	return nil
}

func (c *Comm) allOthersIn(gone []departure) bool {
	others := map[int]bool{}
	for _, d := range gone {
		others[d.rank] = true
	}
	return len(others) == c.size-1
}

// brokenLinks returns those of the ranks that the calls wait for whose links have failed.
func (c *Comm) brokenLinks(calls []call.Waiting) (ranks []int) {
	awaited := map[int]bool{}
	if slices.ContainsFunc(calls, takesAnyRank) {
		calls = []call.Waiting{{Peers: c.everyone()}}
	}
	for _, w := range calls {
		for _, rank := range w.Peers {
			if link := c.remote(rank); link != nil && !awaited[rank] {
				awaited[rank] = true
				if link.Err() != nil {
					ranks = append(ranks, rank)
				}
			}
		}
	}
	return ranks
}

func takesAnyRank(w call.Waiting) bool { return w.Kind == Recv && w.Root == AnyRank }

// mayNeed reports whether what a call waits for may be due from a rank.
func mayNeed(w call.Waiting, rank int) bool { return takesAnyRank(w) || slices.Contains(w.Peers, rank) }

// damagedLink returns the error of a call whose data may have been damaged on the way. That is final, and it is the cause even if the
// sender has gone since.
func (c *Comm) damagedLink(r *round, waiting call.Waiting) error {
	for _, rank := range r.broken {
		if err := c.remote(rank).Err(); errors.Is(err, transport.ErrDamaged) && mayNeed(waiting, rank) {
			return c.unreachable(rank, c.rank, waiting.Record, err.Error())
		}
	}
	return nil
}

// cutPeer returns the error of a call that needs a rank that is there, but whose link is not.
func (c *Comm) cutPeer(r *round, waiting call.Waiting, state *watched) error {
	for _, rank := range r.broken {
		err := c.remote(rank).Err()
		if err == nil || !mayNeed(waiting, rank) || c.departures.has(rank) {
			continue
		}
		if state.cutSince.IsZero() {
			state.cutSince = clock.Now()
		}
		if clock.Since(state.cutSince) < newsWithin {
			return nil
		}
		return c.unreachable(c.rank, rank, waiting.Record, err.Error())
	}
	state.cutSince = clock.Time{}
	return nil
}

// sentAllFor reports whether a farewell shows that its rank did its part in a call.
func (r *report) sentAllFor(waiting call.Waiting) bool {
	theirs := r.status(waiting.CUDA)
	return waiting.Seq > 0 && theirs.Completed >= waiting.Seq || waiting.Granted && theirs.Idle
}

func (c *Comm) unreachable(from, to int, made call.Record, why string) error {
	return fault.New(fault.RankLost, "%s cannot reach %s for %v: %s", c.describe(from), c.describe(to), made, why)
}

// lost is the error for a call that needs a rank that has gone.
func (c *Comm) lost(made call.Record, d *departure) error {
	what, where := "exited", ""
	if r := d.farewell; r != nil {
		if err := c.judge(r); err != nil {
			return err
		}
		what = "destroyed"
		if r.Failure != nil {
			what = "aborted"
		}
		what += " the communicator (" + r.lastCall() + ")"
	}
	if c.isPart {
		where = " of communicator " + c.label()
	}
	if first := c.departures.firstExit(); first != nil && first.learnedAt.Before(d.learnedAt) && first.rank != d.rank {
		where += "\n  Before that, " + c.describe(first.rank) + " exited."
	}
	return fault.New(fault.RankLost, "%s %s; rank %d needs it for %v%s%s", c.describe(d.rank), what, c.rank, made, where, c.firstCauseOf(d.rank))
}

// checkRecipients fails a call whose data is for a rank that has gone. Nothing else would: there may be room to send it.
func (c *Comm) checkRecipients(s *call.Signature) error {
	root := int(s.Root)
	for _, d := range c.departures.all() {
		gives := call.HasInput(s.Kind, c.rank == root) && call.HasOutput(s.Kind, d.rank == root)
		if gives || s.Kind == Barrier || call.Delivers(s.Kind) && d.rank == root {
			c.fail(c.lost(call.Record{Signature: *s}, &d))
			return c.Err()
		}
	}
	return nil
}
