package core

// A rank that is only silent may be on the other side of a network split, where it takes this side for the failed one. So
// that at most one side goes on, each compares itself with the ranks that it cannot hear. Ranks that were seen to exit or to
// leave are on neither side. A rank whose host merely refuses connections was not seen to exit.

import (
	"context"
	"fmt"
	"slices"
	"sync"

	"goccl/core/internal/control"
	"goccl/core/internal/fault"
	"goccl/internal/clock"
)

// sides is how one rank sees a communicator. Both lists are sorted.
type sides struct {
	Reachable []int `json:",omitempty"`
	Silent    []int `json:",omitempty"`
	OfJob     bool  `json:",omitempty"` // the ranks are those of the communicator of which this one is a part
}

// hasQuorum reports whether the reachable ranks may go on: they are the majority, or the half with the lowest rank.
func (s sides) hasQuorum() bool {
	if len(s.Silent) == 0 || len(s.Reachable) > len(s.Silent) {
		return true
	}
	return len(s.Reachable) == len(s.Silent) && s.Reachable[0] < s.Silent[0]
}

// sidesOf takes every rank that is not known to be reachable, and is not known to be out, as silent. reachable must be sorted.
func (c *Comm) sidesOf(reachable []int) sides {
	s := sides{Reachable: reachable}
	for rank := range c.size {
		if _, found := slices.BinarySearch(reachable, rank); !found && !c.isOut(rank) {
			s.Silent = append(s.Silent, rank)
		}
	}
	return s
}

// isOut reports whether a rank is on neither side: it gave its farewell, or was seen to exit.
func (c *Comm) isOut(rank int) bool {
	gone := c.departures.first([]int{rank})
	return gone != nil && gone.farewell != nil || c.group.Load().SeenToExit(rank)
}

// awaitWitnesses gives the proof of each reported exit time to arrive, if the quorum depends on that.
func (c *Comm) awaitWitnesses(ctx context.Context, s sides) sides {
	ctx, cancel := clock.WithTimeout(ctx, control.WitnessWithin)
	defer cancel()
	for pace := newBackoff(); ; {
		s.Silent = slices.DeleteFunc(s.Silent, c.isOut)
		if s.hasQuorum() || !slices.ContainsFunc(s.Silent, c.departures.exited) || !pace.wait(ctx) {
			return s
		}
	}
}

// wentOnWithout lists the ranks that left after a shrink which excluded this one. It may have been cut off too briefly for
// any heartbeat to be missed.
func (c *Comm) wentOnWithout() (ranks []int) {
	for _, gone := range c.departures.all() {
		if gone.farewell == nil {
			continue
		}
		for _, b := range gone.farewell.Ballots {
			if slices.Contains(b.Verdict.Excluded, c.rank) {
				ranks = append(ranks, gone.rank)
				break
			}
		}
	}
	return ranks
}

// probeSides is sidesOf for ranks that mean to leave others out by their own choice. Those may be healthy, or may be cut off
// and not yet known to be. If it matters, it waits until enough of them have answered or departed, or all are unresponsive.
func (c *Comm) probeSides(ctx context.Context, staying []int) sides {
	s := c.sidesOf(slices.Clone(staying))
	if s.hasQuorum() {
		return s
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	if left, limited := clock.Remaining(ctx); limited { // leave time to tell the others, who wait for as long as this rank
		defer clock.AfterFunc(left/2, cancel).Stop()
	}
	var mu sync.Mutex // guards s
	unknown := slices.Clone(s.Silent)
	c.inParallel(len(unknown), func(i int) {
		rank := unknown[i]
		answer := c.ask(ctx, rank, question{})
		departed := c.isOut(rank)
		if answer == nil && !departed {
			return
		}
		mu.Lock()
		defer mu.Unlock()
		s.Silent = slices.DeleteFunc(s.Silent, func(other int) bool { return other == rank })
		if !departed {
			at, _ := slices.BinarySearch(s.Reachable, rank)
			s.Reachable = slices.Insert(s.Reachable, at, rank)
		}
		if s.hasQuorum() {
			cancel()
		}
	})
	return c.awaitWitnesses(ctx, s)
}

// jobMinority returns the two sides of the whole job, if c is a part of it and this rank's side has no quorum there. Otherwise
// each side of a split could be the majority of some subgroup.
func (c *Comm) jobMinority(ctx context.Context) *sides {
	whole := c.wholeOf()
	if whole == nil || whole.ballots.quorumWaived.Load() {
		return nil
	}
	s := whole.probeSides(ctx, []int{whole.rank})
	if s.hasQuorum() || whole.left.Load() {
		return nil
	}
	s.OfJob = true
	return &s
}

// noMajority is the error of a side that must not go on.
func (c *Comm) noMajority(s sides) error {
	silent := fmt.Sprint("job rank ", s.Silent[0])
	if !s.OfJob {
		silent = c.describe(s.Silent[0])
	}
	if more := len(s.Silent) - 1; more > 0 {
		silent += fmt.Sprintf(" and %d more", more)
	}
	tie := ""
	if len(s.Reachable) == len(s.Silent) {
		tie = " (in an even split, that is the half with the lowest rank)"
	}
	return fault.New(fault.RankLost, "rank %d is not in the majority%s: its side has %d of the %d ranks that may be running. "+
		"The rest, %s, are out of reach but were not seen to exit, and may be going on behind a network split. Exit, or use "+
		"failed_ranks with quorum=False if you know that they are down.",
		c.rank, tie, len(s.Reachable), len(s.Reachable)+len(s.Silent), silent)
}
