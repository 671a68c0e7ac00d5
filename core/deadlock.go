package core

// This file follows a stalled call from rank to rank, across communicators, to a cycle or to a rank that waits for nobody.
// The result goes into reports. cycle.go decides whether a cycle fails.

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"goccl/core/internal/call"
	"goccl/core/internal/fault"
)

// maxFollowed bounds the ranks that a search asks, beyond the stalled call's own.
const maxFollowed = 256

// suspect is an actor that something waits for.
type suspect struct {
	name     string
	absence  string    // why it has no activity
	activity *activity // nil if it did not answer
	followed bool
}

func (c *Comm) suspect(rank int, r *report) *suspect {
	s := &suspect{name: c.describe(rank)}
	if r != nil && r.Failure != nil && r.Failure.Code == fault.Timeout { // it has explained this already
		c.fail(r.Failure)
	}
	switch group := c.group.Load(); {
	case r != nil && r.Activity != nil:
		s.activity = r.Activity
	case c.departures.has(rank):
		s.absence = "gone"
	case group.Member(rank).HostID == group.Member(c.rank).HostID:
		s.absence = "stopped: it does not answer"
	default:
		s.absence = "stopped or cut off: it does not answer"
	}
	return s
}

// meets reports whether two ranks' calls are parts of one.
func (w *wait) meets(other *wait) bool {
	if w.Comm != other.Comm || w.CUDA != other.CUDA || w.Seq != other.Seq || w.Meeting != other.Meeting {
		return false
	}
	names := func(a, b *wait) bool { return int(a.Root) == b.Rank || a.Root == AnyRank }
	return !call.PointToPoint(w.Kind) || call.Answers(w.Kind, other.Kind) && w.Tag == other.Tag && names(w, other) && names(other, w)
}

// holds returns the suspect's part in a call that needs it or, if it has none, the calls that keep it from coming.
func (s *suspect) holds(needing *wait) (part *wait, others []*wait) {
	for i := 0; s.activity != nil && i < len(s.activity.Waits); i++ {
		if w := &s.activity.Waits[i]; w.meets(needing) {
			return w, nil
		} else if w.Blocks {
			others = append(others, w)
		}
	}
	return nil, others
}

func (s *suspect) doing(needing *wait) string {
	switch part, others := s.holds(needing); {
	case s.activity == nil:
		return s.absence
	case part != nil:
		return "waiting in it too"
	case others == nil && s.activity.Failure != "":
		return s.activity.Failure
	case others == nil:
		return "busy outside goccl"
	case others[0].Comm == needing.Comm:
		return "blocked in " + others[0].String()
	default:
		return fmt.Sprintf("blocked in %v of communicator %s", others[0], others[0].Label)
	}
}

// link is a call on a path of waits.
type link struct {
	actor actor
	*wait
}

type search struct {
	origin *Comm
	ctx    context.Context //nolint:containedctx // a search is one call's arguments
	known  map[actor]*suspect
	asked  int

	chain, cause string // of the first rank found that waits for nobody
}

// run returns lines for a report, and what the stall comes down to.
func (s *search) run(own *wait) (text, cause string) {
	c := s.origin
	s.known[c.actor] = &suspect{name: c.describe(c.rank), activity: c.activity()}
	cycle := s.follow(own, []link{{c.actor, own}})
	if cycle == nil {
		return s.chain, s.cause
	}
	var waits []*wait
	for _, l := range cycle {
		waits = append(waits, l.wait)
	}
	// Ranks that enter the cycle at different calls may go round it through different ranks, but the calls are the same.
	var calls []string
	for _, l := range cycle {
		calls = append(calls, fmt.Sprint(l.Comm, l.Seq, l.Meeting))
		if call.PointToPoint(l.Kind) {
			calls[len(calls)-1] += fmt.Sprint(" ", l.Rank)
		}
	}
	return "\n  these calls wait for each other in a cycle:" + s.list(cycle) + "\n  " + adviceOn(waits), "cycle " + slices.Min(calls)
}

// adviceOn says how to mend a cycle.
func adviceOn(cycle []*wait) string {
	onOtherMemory := func(a *wait) bool {
		return slices.ContainsFunc(cycle, func(b *wait) bool {
			return a.Comm == b.Comm && a.Kind == b.Kind && a.CUDA != b.CUDA && a.Seq > 0 && b.Seq > 0
		})
	}
	switch {
	case slices.ContainsFunc(cycle, func(w *wait) bool { return w.Kind == WaitSignal }):
		return "Send a signal before any call that waits for its receiver."
	case slices.ContainsFunc(cycle, func(w *wait) bool { return w.Count == 0 && w.Kind != Barrier && w.Meeting == "" }):
		return "Every rank must make a call of no elements too, with the same count and in the same order."
	case slices.ContainsFunc(cycle, onOtherMemory):
		return "The ranks disagree on the kind of memory. Pass host memory on every rank, or CUDA memory on every rank."
	case slices.ContainsFunc(cycle, func(w *wait) bool { return !call.PointToPoint(w.Kind) }):
		return "Make these calls in the same order on every rank, or start them all before waiting for any."
	default:
		return "Start the receives before waiting for the sends, or make both in one group."
	}
}

// list numbers ranks as the largest communicator does, if the path leaves the stalled call's.
func (s *search) list(path []link) string {
	var text strings.Builder
	mixed := slices.ContainsFunc(path, func(l link) bool { return l.Comm != s.origin.id })
	for _, l := range path {
		if mixed {
			fmt.Fprintf(&text, "\n    %s: %v of communicator %s", s.name(l.actor), l.wait, l.Label)
		} else {
			fmt.Fprintf(&text, "\n    rank %d: %v", l.Rank, l.wait)
		}
	}
	return text.String()
}

// seat finds an actor in the largest communicator that this one shares with it.
func (s *search) seat(a actor) (*Comm, int) {
	for _, c := range append(s.origin.family(), s.origin) {
		if rank := slices.Index(c.actors, a); rank >= 0 {
			return c, rank
		}
	}
	return nil, 0
}

func (s *search) name(a actor) string {
	if c, rank := s.seat(a); c != nil {
		return c.describe(rank)
	}
	return s.known[a].name
}

// follow goes on from a rank's part in the last call of the path, and returns a cycle if it finds one.
func (s *search) follow(w *wait, path []link) (cycle []link) {
	for _, a := range w.Actors {
		who := s.find(a)
		if who == nil {
			continue
		}
		part, others := who.holds(w)
		for _, other := range others {
			if i := slices.IndexFunc(path, func(l link) bool {
				return l.meets(other) || l.actor == a && l.Record == other.Record && l.Comm == other.Comm && call.PointToPoint(l.Kind)
			}); i >= 0 {
				return append([]link{{a, other}}, path[i+1:]...)
			}
		}
		if who.followed {
			continue
		}
		who.followed = true
		if part != nil {
			cycle = s.follow(part, path)
		} else if others == nil && s.cause == "" {
			s.settleOn(a, who, w, path)
		}
		for i := 0; cycle == nil && i < len(others); i++ {
			cycle = s.follow(others[i], append(slices.Clip(path), link{a, others[i]}))
		}
		if cycle != nil {
			return cycle
		}
	}
	return nil
}

func (s *search) settleOn(a actor, who *suspect, needing *wait, path []link) {
	s.cause = fmt.Sprint("actor ", a)
	if who.activity != nil { // a later stall of its making is another
		s.cause += fmt.Sprint(" after ", who.activity.Calls)
	}
	if len(path) > 1 {
		s.chain = "\n  the wait leads through:" + s.list(path[1:]) + "\n  to " + s.name(a) + ": " + who.doing(needing)
	}
}

// find asks an actor through any communicator that this one shares with it. It returns nil if there is none.
func (s *search) find(a actor) *suspect {
	if _, tried := s.known[a]; tried || s.asked == maxFollowed || s.ctx.Err() != nil {
		return s.known[a]
	}
	s.asked++
	s.known[a] = nil
	if c, rank := s.seat(a); c != nil {
		s.known[a] = c.suspect(rank, c.askAll(s.ctx, []int{rank}, question{Activity: true})[0])
	}
	return s.known[a]
}
