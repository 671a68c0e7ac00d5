package main

import (
	"math/rand/v2"
	"sync"
	"testing"
)

func TestAHandleFindsItsValueUntilRemovedAndNeverAgain(t *testing.T) {
	values := &table[int]{tag: 1}
	var issued sync.Map
	var workers sync.WaitGroup
	for seed := range uint64(4) {
		workers.Go(func() {
			random := rand.New(rand.NewPCG(seed, 0))
			var held, removed []uint64
			for range 3 * pageSize {
				value := new(int)
				handle, err := values.add(value)
				if _, again := issued.LoadOrStore(handle, value); err != nil || again || handle == 0 {
					t.Errorf("add gave %#x, %v; issued before: %v", handle, err, again)
				}
				held = append(held, handle)
				if random.IntN(2) == 0 {
					i := random.IntN(len(held))
					if _, err := values.remove(held[i]); err != nil {
						t.Error(err)
					}
					removed, held[i], held = append(removed, held[i]), handle, held[:len(held)-1]
				}
			}
			for _, handle := range held {
				want, _ := issued.Load(handle)
				if got, _ := values.get(handle); got != want {
					t.Errorf("%#x lost its value", handle)
				}
			}
			for _, handle := range removed {
				if _, err := values.get(handle); err == nil {
					t.Errorf("%#x outlived its removal", handle)
				}
			}
		})
	}
	workers.Wait()
}

func TestASlotThatHasRunOutOfHandlesIsRetired(t *testing.T) {
	values := &table[int]{tag: 1}
	first, _ := values.add(new(int))
	_, _ = values.remove(first)
	values.free[0] |= lastUse
	last, _ := values.add(new(int))
	if _, err := values.remove(last); err != nil {
		t.Fatal(err)
	}
	if next, _ := values.add(new(int)); next != first+1 {
		t.Errorf("got %#x after %#x; want the next slot", next, last)
	}
}
