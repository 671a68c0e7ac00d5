package member

// This file has the waits for other ranks that go over the control plane, and are not calls.

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/pkg/errors"
	"google.golang.org/protobuf/proto"

	"goccl/core/internal/control/wire"
	"goccl/core/internal/fault"
	"goccl/internal/clock"
)

// Wait is a rank's wait at a rendezvous. A stall report shows it as it shows a call.
type Wait struct {
	What     string // describes it, in the same words on all of its ranks
	Ranks    []int
	Recovery bool // it is the survivors' own, so it does not wait for ranks that have gone

	Since  clock.Time // set by Await
	cancel context.CancelCauseFunc
}

// Forming describes the wait of the ranks of a new communicator.
func Forming(ranks []int) string {
	const shown = 8
	if len(ranks) > shown {
		return fmt.Sprintf("the making of a group of %d ranks, from %v", len(ranks), ranks[:shown])
	}
	return fmt.Sprint("the making of a group of ranks ", ranks)
}

// Await runs wait while w is listed, so that a stall report shows it and CancelWaits can end it. It works after the communicator has
// failed, and an error does not fail it.
func (v *View) Await(ctx context.Context, w *Wait, wait func(context.Context) error) error {
	ctx, w.cancel = context.WithCancelCause(ctx)
	defer w.cancel(nil)
	w.Since = clock.Now()
	v.waits.Store(w, nil)
	defer v.waits.Delete(w)
	defer v.hooks.Watch(ctx, w)()

	err := wait(ctx)
	if failure := v.Failure(); err != nil && failure != nil && errors.Is(context.Cause(ctx), failure) {
		return v.Err()
	}
	if errors.Is(err, fault.RankLost) && !w.Recovery {
		lost := v.withOwnFailure(*fault.From(err))
		v.shareAsFirstCause(lost)
		return lost
	}
	return err
}

// Waits lists those that are under way.
func (v *View) Waits() (all []*Wait) {
	for w := range v.waits.Range {
		all = append(all, w.(*Wait))
	}
	return all
}

// CancelWaits ends all waits but the survivors' own with the communicator's failure, which must be set.
func (v *View) CancelWaits() {
	for _, w := range v.Waits() {
		if !w.Recovery {
			w.cancel(v.Failure())
		}
	}
}

// AwaitAsCollective is Await for a wait of every rank that fares like a collective: it ends when the communicator fails, and its own
// failure fails the communicator.
func (v *View) AwaitAsCollective(ctx context.Context, what string, wait func(context.Context) error) error {
	ctx, cancel := v.UntilFailure(ctx)
	defer cancel()
	if err := v.Await(ctx, &Wait{What: what, Ranks: v.AllRanks()}, wait); err != nil {
		v.Fail(fault.Wrap(fault.System, err, "%s of communicator %s failed", what, v.Label()))
		return v.Err()
	}
	return nil
}

// AllGather gives every rank a short note from each. It fares like a collective.
func (v *View) AllGather(ctx context.Context, purpose string, note []byte) (notes [][]byte, err error) {
	err = v.AwaitAsCollective(ctx, "a "+purpose, func(ctx context.Context) (err error) {
		notes, err = v.control().AllGather(ctx, purpose, note, v.InitTimeout)
		return err
	})
	return notes, err
}

// AllGatherAtStartUp is AllGather for a communicator that is still connecting. No report shows it, and the caller handles its error.
func (v *View) AllGatherAtStartUp(ctx context.Context, purpose string, note []byte) ([][]byte, error) {
	notes, err := v.control().AllGather(ctx, purpose, note, v.InitTimeout)
	if errors.Is(err, fault.RankLost) {
		v.awaitLateFailure()
	}
	return notes, err
}

// AllGatherForChild is AllGather for making another communicator. It works after this one has failed, and does not fail it.
func (v *View) AllGatherForChild(ctx context.Context, purpose string, note []byte, timeout time.Duration) (notes [][]byte, err error) {
	err = v.Await(ctx, &Wait{What: "a " + purpose, Ranks: v.AllRanks()}, func(ctx context.Context) (err error) {
		notes, err = v.control().AllGather(ctx, purpose, note, timeout)
		return err
	})
	return notes, err
}

// Split is called by every rank. It returns those that gave the same color, in the order of their keys and then of their ranks.
func (v *View) Split(ctx context.Context, color, key int, timeout time.Duration) (ranks []int, err error) {
	notes, err := v.AllGatherForChild(ctx, "split", wire.Marshal(&wire.SplitNote{Color: int64(color), Key: int64(key)}), timeout)
	if err != nil {
		return nil, err
	}
	keys := make([]int64, len(notes))
	for rank, text := range notes {
		if note := new(wire.SplitNote); proto.Unmarshal(text, note) == nil && note.GetColor() == int64(color) {
			ranks, keys[rank] = append(ranks, rank), note.GetKey()
		}
	}
	slices.SortStableFunc(ranks, func(a, b int) int { return cmp.Compare(keys[a], keys[b]) })
	return ranks, nil
}
