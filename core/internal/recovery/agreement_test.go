package recovery

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	"goccl/core/internal/control/wire"
	"goccl/core/internal/fault"
	"goccl/core/internal/member"
	"goccl/core/internal/member/membertest"
)

func newVoters(t *testing.T, size int, timeout time.Duration) (*membertest.Job, []*Voter) {
	voters := make([]*Voter, size)
	job := membertest.New(t, size, membertest.Options{Hooks: func(rank int) member.Hooks {
		return member.Hooks{
			Answer: func(_ int, q *wire.Question) *wire.Answer { return voters[rank].Answer(q.GetVote()) },
			FinalStatus: func() *wire.FinalStatus {
				return &wire.FinalStatus{Calls: new(wire.CallStatus), Votes: voters[rank].Votes()}
			},
		}
	}})
	for rank, view := range job.Views {
		voters[rank] = NewVoter(view, func() (time.Duration, error) { return timeout, nil })
	}
	return job, voters
}

// Some ranks exit beforehand, and each survivor leaves as soon as it has the decision.
func TestSurvivorsGetTheSameList(t *testing.T) {
	for seed := range uint64(100) {
		random := rand.New(rand.NewPCG(seed, 0))
		size := 2 + random.IntN(7)
		job, voters := newVoters(t, size, time.Minute)
		shuffled, deaths := random.Perm(size), random.IntN(size)
		dead, alive := slices.Sorted(slices.Values(shuffled[:deaths])), shuffled[deaths:]
		for _, rank := range dead {
			job.Exit(rank)
		}
		if err := errors.Join(job.Each(alive, func(rank int) error {
			defer job.Views[rank].Leave()
			failed, err := voters[rank].FailedRanks(t.Context(), true)
			if err == nil && !slices.Equal(failed, dead) {
				err = fmt.Errorf("rank %d got %v, want %v", rank, failed, dead)
			}
			return err
		})...); err != nil {
			t.Fatalf("seed %d: %v", seed, err)
		}
	}
}

func TestOnlyTheMajorityGoesOnAfterASplit(t *testing.T) {
	for _, c := range []struct {
		size     int
		minority []int
	}{{5, []int{0, 1}}, {4, []int{1, 3}}} {
		job, voters := newVoters(t, c.size, time.Minute)
		job.CutOff(c.minority...)
		for rank, err := range job.Each(job.Views[0].AllRanks(), func(rank int) error {
			_, err := voters[rank].FailedRanks(t.Context(), true)
			return err
		}) {
			if stopped := err != nil && strings.Contains(err.Error(), "majority"); stopped != slices.Contains(c.minority, rank) {
				t.Errorf("%+v: rank %d got %v", c, rank, err)
			}
		}
		if err := errors.Join(job.Each(c.minority, func(rank int) error {
			_, err := voters[rank].FailedRanks(t.Context(), false)
			return err
		})...); err != nil {
			t.Errorf("%+v, without a quorum: %v", c, err)
		}
	}
}

func TestAShrinkFailsEverywhereIfOneRankCannotJoin(t *testing.T) {
	job, voters := newVoters(t, 4, time.Minute)
	job.Exit(3)
	staying := []int{0, 1, 2}
	for _, unable := range []int{1, -1} {
		errs := job.Each(staying, func(rank int) error {
			return voters[rank].Shrink(t.Context(), staying, func(context.Context) error {
				if rank == unable {
					return fault.New(fault.System, "no memory")
				}
				return nil
			})
		})
		for _, rank := range staying {
			if (errs[rank] != nil) != (unable >= 0) {
				t.Errorf("with rank %d unable, rank %d got %v", unable, rank, errs[rank])
			}
		}
	}
}

func TestATimeoutNamesTheRankThatDidNotCome(t *testing.T) {
	job, voters := newVoters(t, 3, 200*time.Millisecond)
	errs := job.Each([]int{0, 1}, func(rank int) error {
		_, err := voters[rank].FailedRanks(t.Context(), true)
		return err
	})
	for _, err := range errs[:2] {
		if !errors.Is(err, fault.Timeout) || !strings.Contains(err.Error(), "rank 2 (host") {
			t.Error(err)
		}
	}
}
