package core

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"time"
)

// Ranks leave at random moments, the coordinator among them, and those who have a decision leave at once too.
func TestSurvivorsAgreeOnWhoFailed(t *testing.T) {
	for seed := range uint64(40) {
		random := rand.New(rand.NewPCG(seed, 0))
		comms, victims := connect(t, 5), random.Perm(5)[:1+random.IntN(3)]
		comms[victims[0]].Abort()
		delays, lists := random.Perm(10), make([][]int, 5)
		errs := parallel(5, func(rank int) (err error) {
			if slices.Contains(victims, rank) {
				time.AfterFunc(time.Duration(delays[5+rank])*400*time.Microsecond, comms[rank].Abort)
			}
			time.Sleep(time.Duration(delays[rank]) * 300 * time.Microsecond)
			lists[rank], err = comms[rank].FailedRanks(ctx)
			comms[rank].Abort()
			return err
		})
		first := slices.IndexFunc(comms, func(c *Comm) bool { return !slices.Contains(victims, c.Rank()) })
		for rank, list := range lists {
			if !slices.Contains(victims, rank) && (errs[rank] != nil || !slices.Equal(list, lists[first]) ||
				!slices.Contains(list, victims[0]) || slices.ContainsFunc(list, func(r int) bool { return !slices.Contains(victims, r) })) {
				t.Fatalf("seed %d: with victims %v the ranks have %v, %v", seed, victims, lists, errs)
			}
		}
	}
}

func TestAHealthyCommunicatorHasNoFailedRanks(t *testing.T) {
	each(t, connect(t, 3), func(c *Comm) error {
		for range 20 {
			if failed, err := c.FailedRanks(ctx); err != nil || len(failed) > 0 {
				return errors.Join(err, fmt.Errorf("%v failed", failed))
			}
		}
		return c.Do(ctx, sum(floats(4)))
	})
}

func TestAgreementNamesARankThatDoesNotCome(t *testing.T) {
	comms := connect(t, 2)
	t.Setenv("GOCCL_INIT_TIMEOUT", "0.2")
	_, err := comms[0].FailedRanks(ctx)
	wantError(t, err, ErrTimeout, "rank 1 (host")
	comms[1].Abort()
	_, err = comms[1].FailedRanks(ctx)
	wantError(t, err, ErrInvalidUsage, "aborted")
	if failed, err := comms[0].FailedRanks(ctx); !slices.Equal(failed, []int{1}) {
		t.Error(failed, err)
	}
}

func TestFollowersDoNotBlameTheCoordinator(t *testing.T) {
	comms := connect(t, 3)
	t.Setenv("GOCCL_INIT_TIMEOUT", "0.5")
	for _, err := range parallel(2, func(i int) error {
		_, err := comms[2*i].FailedRanks(ctx)
		return err
	}) {
		wantError(t, err, ErrTimeout, "rank 1 (host")
	}
}

func TestAllSurvivorsShrinkOrNoneDoes(t *testing.T) {
	for delay := range 30 {
		comms, second := connect(t, 5), 1+delay%4
		comms[0].Abort()
		time.AfterFunc(time.Duration(delay)*300*time.Microsecond, comms[second].Abort)
		sizes := make([]int, 5)
		for rank, err := range parallel(5, func(rank int) error {
			for excluded := []int{0}; rank != 0; {
				child, err := comms[rank].Shrink(ctx, excluded, Config{})
				if err == nil {
					sizes[rank] = child.Size()
					comms[rank].Abort()
					return child.Destroy()
				} else if excluded, err = comms[rank].FailedRanks(ctx); err != nil {
					return err
				}
			}
			return nil
		}) {
			if rank != 0 && rank != second && (err != nil || sizes[rank] != sizes[1+second%4]) {
				t.Fatalf("rank %d got %v; the sizes are %v", rank, err, sizes)
			}
		}
	}
}

func TestAgreeingCallsARankOutOfAMeeting(t *testing.T) {
	for waiter := range 2 {
		comms := connect(t, 3)
		comms[2].Abort()
		each(t, comms[:2], func(c *Comm) error {
			if c.Rank() != waiter {
				c.Revoke()
			} else if _, err := c.Subgroup(ctx, []int{0, 1}, Config{}); !errors.Is(err, ErrInvalidUsage) {
				return fmt.Errorf("the rendezvous ended with %w", err)
			}
			_, err := c.FailedRanks(ctx)
			return err
		})
	}
}
