package core

// These tests have more waiting calls than the host path handles in its plain way: it then parks communicators, looks tags up in
// maps, and lets threads sleep while others do their work. tests/footprint measures what that saves.

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"time"
)

const crowd = 40

func crowdOfGroups(t *testing.T, comms []*Comm) []map[int]*Comm {
	return subgroups(t, comms, slices.Repeat([][]int{comms[0].members.AllRanks()}, crowd)...)
}

func wantFilled(data []int32, want int) error {
	if slices.Min(data) != int32(want) || slices.Max(data) != int32(want) {
		return fmt.Errorf("%d elements are from %d to %d, not %d", len(data), slices.Min(data), slices.Max(data), want)
	}
	return nil
}

func TestACrowdOfGroupsInAnyOrder(t *testing.T) {
	const size = 3
	for hosts := 1; hosts <= 2; hosts++ {
		place(t, func(rank int) int { return rank % hosts })
		comms := connect(t, size)
		groups := crowdOfGroups(t, comms)
		use := func(rank, i int) (start func() (*Work, error), check func() error) {
			count := 1 << (i % 5 * 4)
			summed, got := slices.Repeat([]int32{int32(i)}, count), make([]int32, count)
			sent := slices.Repeat([]int32{int32(i + rank)}, count)
			from := (rank + size - 1) % size
			start = func() (*Work, error) {
				var g Group
				for _, call := range []*Call{sum(Slice(summed)), send(Slice(sent), (rank+1)%size, i), receive(Slice(got), from, i)} {
					if err := g.Add(groups[i][rank], call); err != nil {
						return nil, err
					}
				}
				return g.Start()
			}
			return start, func() error { return errors.Join(wantFilled(summed, size*i), wantFilled(got, i+from)) }
		}
		finish := func(rank, i int) func() error {
			start, check := use(rank, i)
			work, err := start()
			return func() error {
				if err != nil {
					return err
				}
				return errors.Join(work.Wait(ctx), check())
			}
		}
		// Rank 0 starts them all, rank 1 has a goroutine for each, and rank 2 finishes one before it starts the next.
		for seed := range uint64(3) {
			each(t, comms, func(c *Comm) (err error) {
				order := rand.New(rand.NewPCG(seed, uint64(c.Rank()))).Perm(crowd)
				if c.Rank() == 1 {
					return errors.Join(parallel(crowd, func(i int) error { return finish(1, i)() })...)
				}
				var waits []func() error
				for _, i := range order {
					waits = append(waits, finish(c.Rank(), i))
					if c.Rank() == 2 {
						err = errors.Join(err, waits[len(waits)-1]())
					}
				}
				for _, wait := range waits {
					err = errors.Join(err, wait())
				}
				return err
			})
		}
	}
}

func TestEveryWaitInACrowdCanEnd(t *testing.T) {
	comms := connect(t, 2)
	groups := crowdOfGroups(t, comms)
	endings := []error{ErrAborted, context.DeadlineExceeded, context.Canceled, ErrTimeout, ErrRankLost}
	for i, err := range parallel(crowd, func(i int) error {
		const after = 200 * time.Millisecond
		c, call := groups[i][0], sum(floats(4))
		limited, cancel := context.WithCancel(ctx)
		defer cancel()
		switch i % len(endings) {
		case 0:
			time.AfterFunc(after, c.Abort)
		case 1:
			limited, cancel = context.WithTimeout(ctx, after)
			defer cancel()
		case 2:
			time.AfterFunc(after, cancel)
		case 3:
			call.Timeout = after
		default:
			time.AfterFunc(after, groups[i][1].Abort)
		}
		work, err := c.Start(call)
		if err != nil {
			return err
		}
		return work.Wait(limited)
	}) {
		wantError(t, err, endings[i%len(endings)])
	}
}

func TestACrowdOfMessagesInReverseOrder(t *testing.T) {
	const tags, repeats = 300, 2
	comms := connect(t, 2)
	for _, count := range []int{1, 3000} { // sent at once, and offered
		for _, from := range []int{0, AnyRank} {
			for early := range 2 { // the rank whose calls come first
				each(t, comms, func(c *Comm) error {
					var g Group
					var checks []func() error
					for i := range tags * repeats {
						tag, turn := i%tags, i/tags
						call := send(Slice(slices.Repeat([]int32{int32(i)}, count)), 1, tag)
						if c.Rank() == 1 {
							data := make([]int32, count)
							call = receive(Slice(data), from, tags-1-tag)
							checks = append(checks, func() error { return wantFilled(data, turn*tags+tags-1-tag) })
						}
						if err := g.Add(c, call); err != nil {
							return err
						}
					}
					if c.Rank() != early {
						time.Sleep(20 * time.Millisecond)
					}
					err := g.Do(ctx)
					for _, check := range checks {
						err = errors.Join(err, check())
					}
					return errors.Join(err, c.Do(ctx, &Call{Kind: Barrier}))
				})
			}
		}
	}
}
