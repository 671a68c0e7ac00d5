package recovery

// Survivors agree by questions alone, so that a rank which has finished still serves the rest.
//
// The lowest rank that has not gone is the coordinator. It asks each other rank until that one has a decision already, follows this
// coordinator, or has gone. Then it decides. The others ask the coordinator for its decision. A rank follows a new coordinator only
// when the last one can tell it nothing more. So if any survivor holds a decision, the new coordinator finds it before making another.

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"goccl/core/internal/control/wire"
	"goccl/core/internal/fault"
	"goccl/core/internal/member"
	"goccl/internal/clock"
)

// whoFailed names the agreement of FailedRanks. That of a shrink is named after its ranks.
const whoFailed = "failed"

// Voter is one rank's part in a communicator's agreements. Its methods are safe for concurrent use.
type Voter struct {
	view *member.View

	// timeout returns how long the ranks may take to come to an agreement, or why this one can take no part.
	timeout func() (time.Duration, error)

	// quorumWaived says that the last list of failed ranks was asked for without a quorum, so Shrink needs none either.
	quorumWaived atomic.Bool

	agreeing sync.Mutex // held throughout a round

	mu    sync.Mutex
	votes map[string]vote // by agreement
}

// voters has those of the process's communicators that are registered.
var voters member.Registry[*Voter]

// NewVoter returns a Voter that can already answer other ranks. It calls timeout at the start of each agreement.
func NewVoter(view *member.View, timeout func() (time.Duration, error)) *Voter {
	return &Voter{view: view, timeout: timeout}
}

// Register lets the communicator's subgroups find it, since they apply the majority rule to the whole job.
func (v *Voter) Register() { voters.Add(v.view, v) }

// Unregister undoes Register.
func (v *Voter) Unregister() { voters.Remove(v.view) }

func (v *Voter) vote(name string) vote {
	v.mu.Lock()
	defer v.mu.Unlock()
	return v.votes[name]
}

func (v *Voter) setVote(name string, own vote) {
	v.mu.Lock()
	defer v.mu.Unlock()
	if v.votes == nil {
		v.votes = map[string]vote{}
	}
	v.votes[name] = own
}

// Votes returns them all, for the final status. A rank that has left thus still passes on what was decided.
func (v *Voter) Votes() map[string]*wire.Vote {
	v.mu.Lock()
	defer v.mu.Unlock()
	all := make(map[string]*wire.Vote, len(v.votes))
	for name, own := range v.votes {
		all[name] = own.encode()
	}
	return all
}

// Answer serves another rank's Voter.
func (v *Voter) Answer(q *wire.VoteQuestion) *wire.Answer {
	own := v.vote(q.GetAgreement())
	// The asker waits for this rank to join a new agreement on who has failed. So it will never come to any rendezvous at which this
	// rank may be waiting.
	if q.GetTakingPart() && q.GetAgreement() == whoFailed && q.GetRounds() >= own.rounds && v.view.Failure() != nil {
		v.view.CancelWaits()
	}
	return &wire.Answer{Kind: &wire.Answer_Vote{Vote: own.encode()}}
}

// round is one rank's part in reaching one decision.
type round struct {
	*Voter
	name  string
	ranks []int
	own   vote
}

// agree runs the next round of an agreement among some ranks. objects says that this rank could not do its part in a shrink.
func (v *Voter) agree(ctx context.Context, name string, ranks []int, objects bool) (decision, error) {
	view := v.view
	timeout, err := v.timeout()
	if err != nil {
		return decision{}, err
	}
	if view.HasLeft() {
		return decision{}, fault.New(fault.InvalidUsage, "rank %d has aborted the communicator, and so has left it; revoking would not have", view.Rank)
	}
	v.agreeing.Lock()
	defer v.agreeing.Unlock()
	limited, cancel := clock.WithTimeout(ctx, timeout)
	defer cancel()
	r := &round{Voter: v, name: name, ranks: ranks, own: v.vote(name)}
	r.own.present, r.own.objects = true, objects
	for _, coordinator := range ranks {
		r.own.coordinator = coordinator
		v.setVote(name, r.own)
		decided, awaited := r.run(limited)
		switch {
		case decided != nil:
			v.setVote(name, vote{rounds: decided.rounds, decision: decided.decision})
			return decided.decision, nil
		case ctx.Err() != nil:
			return decision{}, fault.Wrap(fault.Aborted, ctx.Err(), "stopped waiting for the other survivors")
		case view.HasLeft():
			return decision{}, fault.New(fault.Aborted, "rank %d left the communicator while it waited for the other survivors", view.Rank)
		case limited.Err() != nil:
			return decision{}, fault.New(fault.Timeout, "the survivors cannot agree on who has failed: %s has not come within "+
				"GOCCL_INIT_TIMEOUT, %v. Every survivor must take part.", view.Describe(r.findAbsent(awaited)), timeout)
		}
	}
	return decision{}, fault.New(fault.RankLost, "rank %d is not in the majority: the other ranks had given up on it, "+
		"and have gone on or ended. It should exit.", view.Rank)
}

// run tries the round under the present coordinator, and returns a vote that has the decision. It returns nil if the coordinator has
// gone or ctx has ended, and then names a rank that it was waiting for.
func (r *round) run(ctx context.Context) (decided *vote, awaited int) {
	if r.own.coordinator == r.view.Rank {
		return r.coordinate(ctx)
	}
	theirs, _ := r.await(ctx, r.own.coordinator, func(vote) bool { return false })
	if theirs.rounds > r.own.rounds {
		return &theirs, 0
	}
	return nil, r.own.coordinator
}

func (r *round) coordinate(ctx context.Context) (decided *vote, awaited int) {
	self := r.view.Rank
	if r.view.Unresponsive(self) { // the others have given up on this rank, and follow another
		return nil, self
	}
	follows := func(v vote) bool { return v.rounds == r.own.rounds && v.present && v.coordinator == self }
	votes, gone := make([]vote, len(r.ranks)), make([]bool, len(r.ranks))
	r.view.InParallel(len(r.ranks), func(i int) { votes[i], gone[i] = r.await(ctx, r.ranks[i], follows) })
	var d decision
	for i, theirs := range votes {
		switch {
		case theirs.rounds > r.own.rounds:
			return &theirs, 0
		case gone[i]:
			d.failed = append(d.failed, r.ranks[i])
		case !follows(theirs):
			return nil, r.ranks[i]
		}
		d.objected = d.objected || theirs.objects
	}
	d.minority = r.minority(ctx, d.failed)
	if len(d.failed) == 0 && !d.objected && d.minority == nil {
		d.excluded = without(r.view.AllRanks(), r.ranks)
	}
	return &vote{rounds: r.own.rounds + 1, decision: d}, 0
}

// await asks a rank until it has finished this round, is ready or has gone, or until ctx ends.
func (r *round) await(ctx context.Context, rank int, ready func(vote) bool) (theirs vote, gone bool) {
	q := r.question(true)
	pause, longest := 200*time.Microsecond, 5*time.Millisecond+time.Duration(len(r.ranks))*50*time.Microsecond
	for !r.view.HasLeft() {
		switch reply := r.view.Ask(ctx, rank, q); {
		case reply.Final != nil:
			return decodeVote(reply.Final.Votes[r.name]), true
		case reply.Answer != nil:
			theirs = decodeVote(reply.Answer.GetVote())
		default: // silence shows that it has gone, unless this rank stopped asking
			return theirs, ctx.Err() == nil && !r.view.HasLeft()
		}
		if ctx.Err() != nil || theirs.rounds > r.own.rounds || ready(theirs) {
			break
		}
		time.Sleep(pause)
		pause = min(2*pause, longest)
	}
	return theirs, false
}

func (r *round) question(takingPart bool) *wire.Question {
	return &wire.Question{Kind: &wire.Question_Vote{Vote: &wire.VoteQuestion{Agreement: r.name, TakingPart: takingPart, Rounds: r.own.rounds}}}
}

// findAbsent names a rank that has not come to this round. The rank that was being waited for may itself only be waiting for that one.
func (r *round) findAbsent(awaited int) int {
	for i, reply := range r.view.AskAll(context.Background(), r.ranks, r.question(false)) {
		if theirs := reply.Answer.GetVote(); theirs != nil && !theirs.GetPresent() && theirs.GetRounds() <= r.own.rounds {
			return r.ranks[i]
		}
	}
	return awaited
}

// without removes from ranks, in place, those in a sorted list.
func without(ranks, sorted []int) []int {
	return slices.DeleteFunc(ranks, func(rank int) bool {
		_, found := slices.BinarySearch(sorted, rank)
		return found
	})
}
