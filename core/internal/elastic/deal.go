package elastic

import (
	"math/bits"
	"slices"
	"time"
)

// nobody owns a shard that has yet to be dealt.
const nobody = -1

// deal gives each shard that has no owner to a worker. costs has each worker's time for a shard, or zero if that is unknown.
//
// A worker's shards come in runs whose lengths are powers of two, the longest runs first. So in a whole step each run is a subtree of the
// fixed order, and the worker sends one sum for it.
func deal(owners []int, costs []time.Duration) {
	var free []int
	for shard, owner := range owners {
		if owner == nobody {
			free = append(free, shard)
		}
	}
	counts := shareOut(len(free), costs)
	for run := 1 << bits.Len(uint(len(free))); run > 0; run /= 2 {
		for worker, count := range counts {
			if count&run == 0 {
				continue
			}
			for _, shard := range free[:run] {
				owners[shard] = worker
			}
			free = free[run:]
		}
	}
}

// shareOut returns how many shards each worker gets. It gives equal shares unless others are clearly faster, since times are noisy, and
// unequal shares cost more traffic.
func shareOut(shards int, costs []time.Duration) []int {
	const clearly = 0.85
	fastest := slices.Max(costs)
	for _, cost := range costs {
		if cost > 0 {
			fastest = min(fastest, cost)
		}
	}
	equal, bySpeed := make([]int, len(costs)), make([]int, len(costs))
	timeOf := func(worker, count int) time.Duration { return time.Duration(count) * max(costs[worker], fastest) }
	for shard := range shards {
		equal[shard%len(costs)]++
		soonest := 0
		for worker := range costs {
			if timeOf(worker, bySpeed[worker]+1) < timeOf(soonest, bySpeed[soonest]+1) {
				soonest = worker
			}
		}
		bySpeed[soonest]++
	}
	length := func(counts []int) (longest time.Duration) {
		for worker, count := range counts {
			longest = max(longest, timeOf(worker, count))
		}
		return longest
	}
	if float64(length(bySpeed)) < clearly*float64(length(equal)) {
		return bySpeed
	}
	return equal
}

// costEstimate estimates a worker's time for a shard. It takes the best of late, so that one pause does not count.
type costEstimate struct {
	latest []time.Duration
	idle   int // steps
}

func (s *costEstimate) add(busy time.Duration, shards int) {
	const kept, forgottenAfter = 3, 100 // A worker that was too slow for any shard is tried again.
	if shards > 0 {
		s.latest, s.idle = append(s.latest[max(len(s.latest)+1-kept, 0):], busy/time.Duration(shards)), 0
		return
	}
	s.idle++
	if s.idle > forgottenAfter {
		s.latest = nil
	}
}

// cost ignores a single time, since a first step is slow.
func (s *costEstimate) cost() time.Duration {
	if len(s.latest) < 2 {
		return 0
	}
	return slices.Min(s.latest)
}
