package core

import (
	"errors"
	"slices"
	"testing"
)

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
