package core

import (
	"context"
	"fmt"
	"slices"
	"testing"
	"time"
)

// ranksOf tells every rank of a child what each was in the parent, and destroys the child.
func ranksOf(child *Comm, own int) ([]int32, error) {
	all := make([]int32, child.Size())
	if err := child.Do(ctx, &Call{Kind: AllGather, Send: Slice([]int32{int32(own)}), Recv: Slice(all)}); err != nil {
		return nil, err
	}
	return all, child.Destroy()
}

func wantRanks(child *Comm, err error, own int, want ...int32) error {
	if err != nil {
		return err
	}
	got, err := ranksOf(child, own)
	if err == nil && (!slices.Equal(got, want) || want[child.Rank()] != int32(own)) {
		err = fmt.Errorf("rank %d is rank %d of %v, want %v", own, child.Rank(), got, want)
	}
	return err
}

func TestSplitOrdersByKeyThenRank(t *testing.T) {
	colors, keys := []int{7, 0, 7, NoColor, 7, 0}, []int{1, 5, -3, 0, 1, 5}
	each(t, connect(t, len(colors)), func(c *Comm) error {
		for range 3 {
			child, err := c.Split(ctx, colors[c.Rank()], keys[c.Rank()], Config{})
			if want := map[int][]int32{7: {2, 0, 4}, 0: {1, 5}}[colors[c.Rank()]]; want != nil {
				err = wantRanks(child, err, c.Rank(), want...)
			} else if child != nil {
				err = fmt.Errorf("NoColor got a communicator")
			}
			if err != nil {
				return err
			}
		}
		return nil
	})
}

func TestSurvivorsCarryOnWithoutRankZero(t *testing.T) {
	comms := connect(t, 4)
	comms[0].Abort()
	each(t, comms[1:], func(c *Comm) error {
		if c.Do(ctx, sum(floats(4))) == nil {
			return fmt.Errorf("the loss went unnoticed")
		}
		child, err := c.Subgroup(ctx, []int{3, 1, 2}, Config{})
		_ = c.Destroy() // the child outlives it
		return wantRanks(child, err, c.Rank(), 3, 1, 2)
	})
}

func TestASubgroupNamesARankThatCannotCome(t *testing.T) {
	for lost := range 2 { // the coordinator, or another
		comms := connect(t, 3)
		time.AfterFunc(20*time.Millisecond, comms[lost].Abort)
		for rank, err := range parallel(3, func(rank int) (err error) {
			if rank != lost {
				_, err = comms[rank].Subgroup(ctx, []int{0, 1, 2}, Config{})
			}
			return err
		}) {
			if rank != lost {
				wantError(t, err, ErrRankLost, fmt.Sprint("rank ", lost, " (host"))
			}
		}
	}
}

func TestASubgroupNamesALateRank(t *testing.T) {
	comms := connect(t, 3)
	t.Setenv("GOCCL_INIT_TIMEOUT", "0.2")
	for _, err := range parallel(2, func(rank int) error {
		_, err := comms[rank].Subgroup(ctx, []int{0, 1, 2}, Config{})
		return err
	}) {
		wantError(t, err, ErrTimeout, "rank 2 did not join")
	}
	each(t, comms, func(c *Comm) error { return c.Do(ctx, sum(floats(4))) })
}

func TestARevokedCommunicatorCanGrow(t *testing.T) {
	comms := connect(t, 2)
	id, _ := NewUniqueID()
	for _, err := range parallel(3, func(rank int) error {
		if rank == 2 {
			child, err := initAt(t, id, rank, 3)
			return wantRanks(child, err, rank, 0, 1, 2)
		}
		comms[rank].Revoke()
		wantError(t, comms[rank].Do(ctx, sum(floats(4))), ErrInvalidUsage, "revoked")
		child, err := comms[rank].Grow(ctx, map[int]*UniqueID{1: &id}[rank], 3, Config{})
		return wantRanks(child, err, rank, 0, 1, 2)
	}) {
		if err != nil {
			t.Error(err)
		}
	}
}

func TestBadSubgroupsAreRefused(t *testing.T) {
	c := connect(t, 2)[0]
	for _, ranks := range [][]int{nil, {1}, {0, 0}, {0, 2}, {-1, 0}} {
		_, err := c.Subgroup(ctx, ranks, Config{})
		wantError(t, err, ErrInvalidArgument)
	}
	ended, cancel := context.WithCancel(ctx)
	cancel()
	_, err := c.Subgroup(ended, []int{0, 1}, Config{})
	wantError(t, err, ErrAborted)
}

func BenchmarkSubgroup(b *testing.B) {
	comms := connect(b, 2)
	var made []*Comm
	for b.Loop() {
		children := make([]*Comm, 2)
		each(b, comms, func(c *Comm) (err error) {
			if children[c.Rank()], err = c.Subgroup(ctx, []int{0, 1}, Config{}); err != nil {
				return err
			}
			return children[c.Rank()].Do(ctx, sum(floats(1)))
		})
		made = append(made, children...)
	}
	each(b, made, (*Comm).Destroy)
}
