package recovery

// A rank that is only silent may be on the other side of a network split, where it takes this side for the failed one. So that at most
// one side goes on, each compares itself with the ranks that it cannot hear. Ranks that were seen to exit or to leave are on neither
// side. A rank whose host merely refuses connections was not seen to exit.

import (
	"context"
	"fmt"
	"slices"
	"sync"

	"goccl/core/internal/backoff"
	"goccl/core/internal/control"
	"goccl/core/internal/fault"
	"goccl/internal/clock"
)

// sides is how one rank sees a communicator. Both lists are sorted.
type sides struct {
	reachable, silent []int
	ofJob             bool // the ranks are those of the whole job, of which this communicator is a part
}

// hasQuorum reports whether the reachable ranks may go on: they are the majority, or the half with the lowest rank.
func (s sides) hasQuorum() bool {
	if len(s.silent) == 0 || len(s.reachable) > len(s.silent) {
		return true
	}
	return len(s.reachable) == len(s.silent) && s.reachable[0] < s.silent[0]
}

// minority returns the two sides if the ranks of this round, less the failed ones, have no quorum. Otherwise it returns nil.
func (r *round) minority(ctx context.Context, failed []int) *sides {
	var s sides
	switch {
	case r.name == whoFailed:
		s = r.awaitExitProofs(ctx, r.sidesOf(without(slices.Clone(r.ranks), failed)))
		s.silent = slices.Compact(slices.Sorted(slices.Values(append(s.silent, r.wentOnWithoutUs()...))))
	case len(failed) > 0 || r.quorumWaived.Load(): // this shrink fails anyway, or needs no quorum
		return nil
	default:
		s = r.probeSides(ctx, r.ranks)
	}
	if s.hasQuorum() {
		return r.jobMinority(ctx)
	}
	return &s
}

// sidesOf takes every rank as silent that is neither reachable nor out. reachable must be sorted.
func (v *Voter) sidesOf(reachable []int) sides {
	return sides{reachable: reachable, silent: slices.DeleteFunc(without(v.view.AllRanks(), reachable), v.isOut)}
}

// isOut reports whether a rank is on neither side: it has left, or was seen to exit.
func (v *Voter) isOut(rank int) bool {
	gone := v.view.Departures().Of(rank)
	return gone != nil && gone.Final != nil || v.view.SeenToExit(rank)
}

// awaitExitProofs gives the proof of each reported exit time to arrive, if the quorum depends on that.
func (v *Voter) awaitExitProofs(ctx context.Context, s sides) sides {
	ctx, cancel := clock.WithTimeout(ctx, control.ExitConfirmedWithin)
	defer cancel()
	var pace backoff.Backoff
	for {
		s.silent = slices.DeleteFunc(s.silent, v.isOut)
		if s.hasQuorum() || !slices.ContainsFunc(s.silent, v.view.Exited) || !pace.Wait(ctx) {
			return s
		}
	}
}

// wentOnWithoutUs lists the ranks that left after a shrink which excluded this one. This rank may have been cut off too briefly for
// any heartbeat to be missed.
func (v *Voter) wentOnWithoutUs() (ranks []int) {
	for _, gone := range v.view.Departures() {
		if gone.Final == nil {
			continue
		}
		for _, theirs := range gone.Final.Votes {
			if slices.Contains(decodeVote(theirs).decision.excluded, v.view.Rank) {
				ranks = append(ranks, gone.Rank)
				break
			}
		}
	}
	return ranks
}

// probeSides is sidesOf for ranks that mean to leave others out by their own choice. Those others may be healthy, or may be cut off and
// not yet known to be. If it matters, it waits until enough of them have answered or gone, or all are unresponsive.
func (v *Voter) probeSides(ctx context.Context, staying []int) sides {
	s := v.sidesOf(slices.Clone(staying))
	if s.hasQuorum() {
		return s
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	if left, limited := clock.Remaining(ctx); limited { // leave time to tell the others, who wait for as long as this rank
		defer clock.AfterFunc(left/2, cancel).Stop()
	}
	var mu sync.Mutex // guards s
	unknown := slices.Clone(s.silent)
	v.view.InParallel(len(unknown), func(i int) {
		rank := unknown[i]
		reply := v.view.Ping(ctx, rank)
		out := v.isOut(rank)
		if reply.Silent() && !out {
			return
		}
		mu.Lock()
		defer mu.Unlock()
		s.silent = slices.DeleteFunc(s.silent, func(other int) bool { return other == rank })
		if !out {
			at, _ := slices.BinarySearch(s.reachable, rank)
			s.reachable = slices.Insert(s.reachable, at, rank)
		}
		if s.hasQuorum() {
			cancel()
		}
	})
	return v.awaitExitProofs(ctx, s)
}

// jobMinority returns the two sides of the whole job, if this communicator is a part of it and this rank's side has no quorum there.
// Without that check, each side of a split could be the majority of some subgroup.
func (v *Voter) jobMinority(ctx context.Context) *sides {
	whole := v.whole()
	if whole == nil || whole.quorumWaived.Load() {
		return nil
	}
	s := whole.probeSides(ctx, []int{whole.view.Rank})
	if s.hasQuorum() || whole.view.HasLeft() {
		return nil
	}
	s.ofJob = true
	return &s
}

// whole returns the Voter of the communicator of which this one is a part. It is nil if there is none, or if this rank has left that.
func (v *Voter) whole() *Voter {
	if !v.view.IsPart {
		return nil
	}
	for _, other := range voters.OfParticipant(v.view.Participant) {
		if !other.view.IsPart && other.view.Whole == v.view.Whole && !other.view.HasLeft() {
			return other
		}
	}
	return nil
}

// noMajority is the error of a side that must not go on.
func (v *Voter) noMajority(s sides) error {
	silent := fmt.Sprint("job rank ", s.silent[0])
	if !s.ofJob {
		silent = v.view.Describe(s.silent[0])
	}
	if more := len(s.silent) - 1; more > 0 {
		silent += fmt.Sprintf(" and %d more", more)
	}
	tie := ""
	if len(s.reachable) == len(s.silent) {
		tie = " (in an even split, that is the half with the lowest rank)"
	}
	return fault.New(fault.RankLost, "rank %d is not in the majority%s: its side has %d of the %d ranks that may be running. "+
		"The rest, %s, are out of reach but were not seen to exit, and may be going on behind a network split. Exit, or use "+
		"failed_ranks with quorum=False if you know that they are down.",
		v.view.Rank, tie, len(s.reachable), len(s.reachable)+len(s.silent), silent)
}
