package core

// Survivors agree by questions alone, so that one who has gone on still serves the rest. The lowest rank that has not gone
// is the chair. It asks each other rank until that one has a verdict already, follows this chair, or has gone; the others
// ask the chair. A rank follows a new chair only when the last can tell it nothing more, so a verdict that any survivor
// holds is found before another is made.

import (
	"context"
	"crypto/sha256"
	"fmt"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/pkg/errors"

	"goccl/core/internal/fault"
	"goccl/internal/clock"
)

// ballot is a rank's place in the agreements of one set of ranks. A rank is never two of them ahead of a survivor.
type ballot struct {
	Decided int     // how many
	Verdict verdict // of the last

	// Of the next, once the rank has come to it.
	Present bool
	Chair   int
	Objects bool
}

// whoFailed names the agreements of FailedRanks.
const whoFailed = "failed"

type verdict struct {
	Failed   []int
	Objected bool
	Minority *sides `json:",omitempty"` // set if the survivors have no quorum
	Excluded []int  `json:",omitempty"` // the ranks that a successful shrink left out
}

type ballots struct {
	turn sync.Mutex // held throughout an agreement

	// quorumWaived says that the last list of failed ranks was asked for without a quorum, so Shrink needs none either.
	quorumWaived atomic.Bool

	mu    sync.Mutex
	bySet map[string]ballot
}

func (b *ballots) all() map[string]ballot {
	b.mu.Lock()
	defer b.mu.Unlock()
	return maps.Clone(b.bySet)
}

func (b *ballots) set(name string, value ballot) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.bySet == nil {
		b.bySet = map[string]ballot{}
	}
	b.bySet[name] = value
}

// FailedRanks lists the ranks that have exited, left or stopped answering. All the others must call it, and they get the
// same list, even if more die meanwhile; those may then be left for the next call. It works after the communicator has
// failed, and fails it on every rank if one has exited or this one has revoked it, so that no survivor stays blocked in a
// call. A rank that was given up on and has come back finds itself in the list.
//
// Ranks that are only silent may be going on behind a network split. So the survivors must outnumber them, or be as many and
// include the lowest rank. Otherwise FailedRanks returns [ErrRankLost], saying that this rank is not in the majority. Ranks
// that were seen to exit or leave count for neither side.
func (c *Comm) FailedRanks(ctx context.Context) ([]int, error) { return c.failedRanks(ctx, true) }

// FailedRanksWithoutQuorum is [Comm.FailedRanks] for a program that goes on however few the survivors are. Until the next
// call of FailedRanks, [Comm.Shrink] needs no majority either. After a network split both sides can then go on.
func (c *Comm) FailedRanksWithoutQuorum(ctx context.Context) ([]int, error) {
	return c.failedRanks(ctx, false)
}

func (c *Comm) failedRanks(ctx context.Context, needsQuorum bool) ([]int, error) {
	c.ballots.quorumWaived.Store(!needsQuorum)
	if first := c.departures.firstExit(); first != nil {
		c.fail(fault.New(fault.RankLost, "%s exited", c.describe(first.rank)))
	}
	c.announceRevocation()
	m := &meeting{what: "the survivors' agreement on who has failed", ranks: c.everyone(), recovers: true}
	v, err := meet(ctx, c, m, func(ctx context.Context) (verdict, error) { return c.agree(ctx, whoFailed, m.ranks, false) })
	if needsQuorum && v.Minority != nil {
		return nil, c.noMajority(*v.Minority)
	}
	return v.Failed, err
}

// announceRevocation tells the other ranks of a Revoke that was kept quiet because no call was pending. They would
// otherwise stay in their calls, while this rank waits for them to agree.
func (c *Comm) announceRevocation() {
	if revoked := c.idleAbort.Load(); revoked != nil {
		c.group.Load().Fail(revoked)
	}
}

// Shrink makes a communicator of all but some ranks, in their present order. Only those that stay call it. Either all of
// them get one or, as when another dies meanwhile, none does; they can then call [Comm.FailedRanks] and try again.
//
// It keeps the majority rule of FailedRanks, wherever the list came from. Excluded ranks that still answer are no obstacle.
func (c *Comm) Shrink(ctx context.Context, excluded []int, cfg Config) (*Comm, error) {
	excluded = slices.Sorted(slices.Values(excluded))
	if n := len(excluded); n > 0 && (excluded[0] < 0 || excluded[n-1] >= c.size) || slices.Contains(excluded, c.rank) {
		return nil, fault.New(fault.InvalidArgument, "the ranks to exclude must be from 0 to %d, and not the caller's, %d", c.size-1, c.rank)
	}
	c.ReleaseStreams()
	ranks := without(c.everyone(), excluded)
	return meet(ctx, c, &meeting{what: forming(ranks), ranks: ranks, recovers: true}, func(ctx context.Context) (*Comm, error) {
		return c.shrink(ctx, ranks, cfg)
	})
}

// without removes from ranks, in place, those in a sorted list.
func without(ranks, sorted []int) []int {
	return slices.DeleteFunc(ranks, func(rank int) bool {
		_, found := slices.BinarySearch(sorted, rank)
		return found
	})
}

func (c *Comm) shrink(ctx context.Context, ranks []int, cfg Config) (*Comm, error) {
	child, err := c.subgroup(ctx, ranks, cfg, c.lineage)
	if errors.Is(err, fault.Timeout) { // a rank has not come, and has been waited for long enough
		return nil, fault.Wrap(fault.Timeout, err, "every rank that stays must exclude the same ones; by their new numbers")
	}
	v, trouble := c.agree(ctx, fmt.Sprintf("%.8x", sha256.Sum256(fmt.Append(nil, ranks))), ranks, err != nil)
	switch {
	case err != nil:
		return nil, err
	case trouble != nil:
	case len(v.Failed) > 0:
		trouble = fault.New(fault.RankLost, "%s was lost while the communicator shrank", c.describe(v.Failed[0]))
	case v.Minority != nil:
		trouble = c.noMajority(*v.Minority)
	case v.Objected:
		trouble = fault.New(fault.RankLost, "another rank could not join the smaller communicator")
	default:
		return child, nil
	}
	child.Abort()
	_ = child.Destroy() // the abort is its error
	return nil, trouble
}

// agreement is one rank's part in reaching a verdict.
type agreement struct {
	*Comm
	name  string
	ranks []int
	own   ballot
}

func (c *Comm) agree(ctx context.Context, name string, ranks []int, objects bool) (verdict, error) {
	settings, err := c.childSettings(Config{})
	if err != nil {
		return verdict{}, err
	} else if c.left.Load() {
		return verdict{}, fault.New(fault.InvalidUsage, "rank %d has aborted the communicator, and so has left it; revoking would not have", c.rank)
	}
	c.ballots.turn.Lock()
	defer c.ballots.turn.Unlock()
	limited, cancel := clock.WithTimeout(ctx, settings.InitTimeout)
	defer cancel()
	a := &agreement{Comm: c, name: name, ranks: ranks}
	a.own = c.ballots.all()[a.name]
	a.own.Present, a.own.Objects = true, objects
	for _, a.own.Chair = range ranks {
		c.ballots.set(a.name, a.own)
		decided, late := a.sit(limited)
		switch {
		case decided != nil:
			c.ballots.set(a.name, ballot{Decided: decided.Decided, Verdict: decided.Verdict})
			v := decided.Verdict
			v.Failed = slices.Clone(v.Failed) // the caller may change it, while other ranks still ask for the ballot
			return v, nil
		case ctx.Err() != nil:
			return verdict{}, fault.Wrap(fault.Aborted, ctx.Err(), "stopped waiting for the other survivors")
		case c.left.Load():
			return verdict{}, fault.New(fault.Aborted, "rank %d left the communicator while it waited for the other survivors", c.rank)
		case limited.Err() != nil:
			return verdict{}, fault.New(fault.Timeout, "the survivors cannot agree on who has failed: %s has not come within "+
				"GOCCL_INIT_TIMEOUT, %v. Every survivor must take part.", c.describe(a.absentee(late)), settings.InitTimeout)
		}
	}
	return verdict{}, fault.New(fault.RankLost, "rank %d is not in the majority: the other ranks had given up on it, "+
		"and have gone on or ended. It should exit.", c.rank)
}

// sit runs one round under the present chair, as that chair or as its follower, and returns the ballot with the verdict.
// It returns none if the chair has gone, or if ctx ends; then it names a rank that it was waiting for.
func (a *agreement) sit(ctx context.Context) (decided *ballot, late int) {
	if a.own.Chair != a.rank {
		theirs, _ := a.await(ctx, a.own.Chair, func(ballot) bool { return false })
		if theirs.Decided > a.own.Decided {
			return &theirs, 0
		}
		return nil, a.own.Chair
	} else if a.group.Load().Unresponsive(a.rank) {
		return nil, a.rank
	}
	all, gone := make([]ballot, len(a.ranks)), make([]bool, len(a.ranks))
	follows := func(b ballot) bool { return b.Decided == a.own.Decided && b.Present && b.Chair == a.rank }
	a.inParallel(len(a.ranks), func(i int) { all[i], gone[i] = a.await(ctx, a.ranks[i], follows) })
	decided = &ballot{Decided: a.own.Decided + 1}
	for i, b := range all {
		switch {
		case b.Decided > a.own.Decided:
			return &b, 0
		case gone[i]:
			decided.Verdict.Failed = append(decided.Verdict.Failed, a.ranks[i])
		case !follows(b):
			return nil, a.ranks[i]
		}
		decided.Verdict.Objected = decided.Verdict.Objected || b.Objects
	}
	v := &decided.Verdict
	v.Minority = a.minority(ctx, v.Failed)
	if len(v.Failed) == 0 && !v.Objected && v.Minority == nil {
		v.Excluded = without(a.everyone(), a.ranks)
	}
	return decided, 0
}

// minority returns the two sides if the ranks of this agreement, less the failed ones, have no quorum. Otherwise it returns nil.
func (a *agreement) minority(ctx context.Context, failed []int) *sides {
	var s sides
	switch {
	case a.name == whoFailed:
		s = a.awaitWitnesses(ctx, a.sidesOf(without(slices.Clone(a.ranks), failed)))
		s.Silent = slices.Compact(slices.Sorted(slices.Values(append(s.Silent, a.wentOnWithout()...))))
	case len(failed) > 0 || a.ballots.quorumWaived.Load(): // this shrink fails anyway, or needs no quorum
		return nil
	default:
		s = a.probeSides(ctx, a.ranks)
	}
	if s.hasQuorum() {
		return a.jobMinority(ctx)
	}
	return &s
}

// await asks a rank until it has a new verdict, is ready or has gone, or ctx ends.
func (a *agreement) await(ctx context.Context, rank int, ready func(ballot) bool) (theirs ballot, gone bool) {
	pause, longest := 200*time.Microsecond, 5*time.Millisecond+time.Duration(len(a.ranks))*50*time.Microsecond
	for ; !a.left.Load(); pause = min(2*pause, longest) {
		r := a.ask(ctx, rank, question{Ballots: true, Agreeing: a.name, Decided: a.own.Decided})
		if r != nil {
			theirs = r.Ballots[a.name]
		}
		gone = r == nil && ctx.Err() == nil && !a.left.Load() || r != nil && r.Left
		if gone || ctx.Err() != nil ||
			theirs.Decided > a.own.Decided || ready(theirs) {
			break
		}
		time.Sleep(pause)
	}
	return theirs, gone
}

// absentee finds a rank that has not come. The one that was being waited for may only be waiting for that.
func (a *agreement) absentee(awaited int) int {
	for i, r := range a.askAll(context.Background(), a.ranks, question{Ballots: true}) {
		if r != nil && !r.Left && !r.Ballots[a.name].Present && r.Ballots[a.name].Decided <= a.own.Decided {
			return a.ranks[i]
		}
	}
	return awaited
}
