package recovery

import (
	"context"
	"crypto/sha256"
	"fmt"
	"slices"

	"github.com/pkg/errors"

	"goccl/core/internal/fault"
	"goccl/core/internal/member"
)

// FailedRanks agrees with the other survivors on the ranks that have exited, left or stopped answering. With needsQuorum, it is an
// error if the survivors are not the majority.
func (v *Voter) FailedRanks(ctx context.Context, needsQuorum bool) ([]int, error) {
	v.quorumWaived.Store(!needsQuorum)
	d, err := v.agreeOnFailed(ctx)
	if needsQuorum && d.minority != nil {
		return nil, v.noMajority(*d.minority)
	}
	return slices.Clone(d.failed), err
}

// Survivors is FailedRanks for a caller that has a rule of its own for a minority.
func (v *Voter) Survivors(ctx context.Context) (failed []int, minority bool, err error) {
	d, err := v.agreeOnFailed(ctx)
	return slices.Clone(d.failed), d.minority != nil, err
}

// WaiveQuorum lets the next Shrink do without a majority.
func (v *Voter) WaiveQuorum() { v.quorumWaived.Store(true) }

func (v *Voter) agreeOnFailed(ctx context.Context) (d decision, err error) {
	view := v.view
	// A survivor that is blocked in a call could not take part, so fail the communicator if there is reason to.
	if first := view.Departures().FirstExit(); first != nil {
		view.Fail(fault.New(fault.RankLost, "%s exited", view.Describe(first.Rank)).WithExitOf(view.Member(first.Rank).PID))
	}
	view.AnnounceRevocation()

	wait := &member.Wait{What: "the survivors' agreement on who has failed", Ranks: view.AllRanks(), Recovery: true}
	err = view.Await(ctx, wait, func(ctx context.Context) (err error) {
		d, err = v.agree(ctx, whoFailed, wait.Ranks, false)
		return err
	})
	return d, err
}

// Staying returns the ranks that a shrink keeps.
func (v *Voter) Staying(excluded []int) ([]int, error) {
	view := v.view
	excluded = slices.Sorted(slices.Values(excluded))
	if n := len(excluded); n > 0 && (excluded[0] < 0 || excluded[n-1] >= view.Size) || slices.Contains(excluded, view.Rank) {
		return nil, fault.New(fault.InvalidArgument, "the ranks to exclude must be from 0 to %d, and not the caller's, %d", view.Size-1, view.Rank)
	}
	return without(view.AllRanks(), excluded), nil
}

// Shrink calls join, which makes this rank's end of a communicator of the ranks that stay. They then agree on whether all of them have
// it, and whether they are the majority. After an error the caller must discard what join has made.
func (v *Voter) Shrink(ctx context.Context, staying []int, join func(context.Context) error) error {
	wait := &member.Wait{What: member.Forming(staying), Ranks: staying, Recovery: true}
	return v.view.Await(ctx, wait, func(ctx context.Context) error {
		joinErr := join(ctx)
		if errors.Is(joinErr, fault.Timeout) { // a rank has not come, and an agreement would wait for it all over again
			return fault.Wrap(fault.Timeout, joinErr, "every rank that stays must exclude the same ones; by their new numbers")
		}
		name := fmt.Sprintf("%.8x", sha256.Sum256(fmt.Append(nil, staying)))
		d, err := v.agree(ctx, name, staying, joinErr != nil)
		switch {
		case joinErr != nil:
			return joinErr
		case err != nil:
			return err
		case len(d.failed) > 0:
			return fault.New(fault.RankLost, "%s was lost while the communicator shrank", v.view.Describe(d.failed[0]))
		case d.minority != nil:
			return v.noMajority(*d.minority)
		case d.objected:
			return fault.New(fault.RankLost, "another rank could not join the smaller communicator")
		default:
			return nil
		}
	})
}
