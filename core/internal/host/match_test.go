package host

import (
	"math/rand/v2"
	"slices"
	"testing"
)

// item counts how often its key is read.
type item struct {
	tag   uint32
	reads *int
	next  *item
}

func (i *item) Key() uint32 {
	*i.reads++
	return i.tag
}

func (i *item) Next() **item { return &i.next }

func TestMatchQueueAgreesWithAList(t *testing.T) {
	for seed := range uint64(50) {
		rng, tags := rand.New(rand.NewPCG(seed, 1)), uint32(1+seed*seed%60)
		var queue matchQueue[item, *item]
		var model []*item
		for step := range 3000 {
			tag := rng.Uint32N(tags)
			if growing := step/300%2 == 0; rng.IntN(4) > 0 == growing {
				added := &item{tag: tag, reads: new(int)}
				queue.push(added)
				model = append(model, added)
				continue
			}
			var want *item
			if i := slices.IndexFunc(model, func(i *item) bool { return i.tag == tag }); i >= 0 {
				want = model[i]
				model = slices.Delete(model, i, i+1)
			}
			if queue.find(tag) != want || queue.take(tag) != want || queue.len() != len(model) {
				t.Fatalf("seed %d, step %d: not the earliest item with tag %d", seed, step, tag)
			}
		}
		listed := slices.Collect(queue.all)
		var drained []*item
		queue.drain(func(i *item) { drained = append(drained, i) })
		for _, items := range [][]*item{model, listed, drained} {
			slices.SortStableFunc(items, func(a, b *item) int { return int(a.tag) - int(b.tag) })
		}
		if !slices.Equal(listed, model) || !slices.Equal(drained, model) || queue.len() != 0 {
			t.Fatalf("seed %d: the items that are left differ", seed)
		}
	}
}

func TestMatchingInReverseOrderReadsEachKeyAFewTimes(t *testing.T) {
	const count = 100_000
	var queue matchQueue[item, *item]
	reads := 0
	for tag := range uint32(count) {
		queue.push(&item{tag: tag, reads: &reads})
	}
	for tag := count - 1; tag >= 0; tag-- {
		if queue.take(uint32(tag)) == nil {
			t.Fatalf("tag %d is missing", tag)
		}
	}
	if reads > 3*count || queue.older != nil {
		t.Errorf("%d reads for %d items; the map is kept: %v", reads, count, queue.older != nil)
	}
}

func TestSignalCountsAgreeWithAMap(t *testing.T) {
	rng, model := rand.New(rand.NewPCG(1, 2)), map[int32]int64{}
	var signals signalCounts
	for step := range 20_000 {
		tag := rng.Int32N(3)
		if rng.IntN(2) == 0 {
			signals.add(tag)
			model[tag]++
			continue
		}
		wanted := 1 + rng.Int64N(3)
		want := min(model[tag], wanted)
		model[tag] -= want
		if got := signals.take(tag, wanted); got != want || signals.empty() != (model[0]+model[1]+model[2] == 0) {
			t.Fatalf("step %d: took %d signals, not %d", step, got, want)
		}
	}
}
