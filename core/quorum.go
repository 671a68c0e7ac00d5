package core

// A rank that is only silent may be on the other side of a network split, where it takes this side for the failed one. So
// that at most one side goes on, each compares itself with the ranks that it cannot hear. Ranks that were seen to exit or to
// leave are on neither side.

import (
	"context"
	"fmt"
	"slices"
	"sync"

	"goccl/core/internal/fault"
	"goccl/internal/clock"
)

// sides is how one rank sees a communicator. Both lists are sorted.
type sides struct {
	Reachable []int `json:",omitempty"`
	Silent    []int `json:",omitempty"`
}

// hasQuorum reports whether the reachable ranks may go on: they are the majority, or the half with the lowest rank.
func (s sides) hasQuorum() bool {
	if len(s.Silent) == 0 || len(s.Reachable) > len(s.Silent) {
		return true
	}
	return len(s.Reachable) == len(s.Silent) && s.Reachable[0] < s.Silent[0]
}

// sidesOf takes every rank that is not known to be reachable, and has not departed, as silent. reachable must be sorted.
func (c *Comm) sidesOf(reachable []int) sides {
	s := sides{Reachable: reachable}
	for rank := range c.size {
		if _, found := slices.BinarySearch(reachable, rank); !found && !c.departures.has(rank) {
			s.Silent = append(s.Silent, rank)
		}
	}
	return s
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
		departed := c.departures.has(rank)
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
	return s
}

// noMajority is the error of a side that must not go on.
func (c *Comm) noMajority(s sides) error {
	silent := c.describe(s.Silent[0])
	if more := len(s.Silent) - 1; more > 0 {
		silent += fmt.Sprintf(" and %d more", more)
	}
	tie := ""
	if len(s.Reachable) == len(s.Silent) {
		tie = " (in an even split, that is the half with the lowest rank)"
	}
	return fault.New(fault.RankLost, "rank %d is not in the majority%s: its side has %d of the %d ranks that may be running. "+
		"The rest, %s, went silent but were not seen to exit, and may be going on behind a network split. Exit, or use "+
		"failed_ranks with quorum=False if you know that they are down.",
		c.rank, tie, len(s.Reachable), len(s.Reachable)+len(s.Silent), silent)
}
