package core

import (
	"errors"
	"slices"
	"testing"
)

// Each of six ranks is on one side of a split, on the other, or dead. Either side may or may not have seen each death.
func TestAtMostOneSideOfASplitHasAQuorum(t *testing.T) {
	const (
		size = 6

		left, right, deadForBoth, deadForLeft, deadForRight, deadUnseen, fates = 0, 1, 2, 3, 4, 5, 6
	)
	for code := range 46656 { // fates to the power of size
		var a, b sides
		sameView := true
		for rank, rest := 0, code; rank < size; rank, rest = rank+1, rest/fates {
			fate := rest % fates
			sameView = sameView && fate <= deadForBoth
			if fate == left {
				a.Reachable = append(a.Reachable, rank)
			} else if fate != deadForBoth && fate != deadForLeft {
				a.Silent = append(a.Silent, rank)
			}
			if fate == right {
				b.Reachable = append(b.Reachable, rank)
			} else if fate != deadForBoth && fate != deadForRight {
				b.Silent = append(b.Silent, rank)
			}
		}
		if len(a.Reachable) == 0 || len(b.Reachable) == 0 {
			continue
		}
		if a.hasQuorum() && b.hasQuorum() || sameView && !a.hasQuorum() && !b.hasQuorum() {
			t.Fatalf("%+v goes on: %v; %+v goes on: %v", a, a.hasQuorum(), b, b.hasQuorum())
		}
	}
}

func TestOneRankGoesOnAfterAllOthersHaveLeft(t *testing.T) {
	comms := connect(t, 4)
	for _, c := range comms[:3] {
		c.Abort()
	}
	failed, err := comms[3].FailedRanks(ctx)
	if err != nil || !slices.Equal(failed, []int{0, 1, 2}) {
		t.Fatal(failed, err)
	}
	alone, err := comms[3].Shrink(ctx, failed, Config{})
	if err != nil {
		t.Fatal(err)
	}
	_ = alone.Destroy()
}

func TestAMinorityMayLeaveOutRanksThatStillAnswer(t *testing.T) {
	each(t, connect(t, 5)[3:], func(c *Comm) error {
		smaller, err := c.Shrink(ctx, []int{0, 1, 2}, Config{})
		if err != nil {
			return err
		}
		return errors.Join(smaller.Do(ctx, sum(floats(4))), smaller.Destroy())
	})
}

func TestARankThatOthersWentOnWithoutIsNoMajority(t *testing.T) {
	comms := connect(t, 3)
	each(t, comms[:2], func(c *Comm) error {
		smaller, err := c.Shrink(ctx, []int{2}, Config{})
		if err != nil {
			return err
		}
		c.Abort()
		return smaller.Destroy()
	})
	if failed, err := comms[2].FailedRanks(ctx); !errors.Is(err, ErrRankLost) {
		t.Fatal(failed, err)
	}
}
