package shared

import (
	"iter"
	"math/bits"

	"goccl/core/internal/cuda"
	"goccl/core/internal/gpu/device"
	"goccl/internal/align"
)

// round is the part of a plan that fits in some memory of the staging pool. The zero value is a whole plan with no staging.
type round struct {
	stagers uint64
	memory  cuda.Ptr
	bytes   uint64
}

const (
	regionAlignment = 256
	scalesBytes     = 16 * device.MaxRanks // at the start of a pool
)

func stagedScale(pool cuda.Ptr, rank int) cuda.Ptr { return pool + cuda.Ptr(16*rank) }

// roundIn gives rounds the two halves of a pool in turn, so that one rank can fill while another still drains. A lone stager gets all of
// it: each round costs two turns on the GPU, however large it is.
func roundIn(pool cuda.Ptr, poolBytes int, stagers uint64, number uint32) round {
	parts := uint64(min(bits.OnesCount64(stagers), 2))
	part := uint64(poolBytes-scalesBytes) / parts &^ (regionAlignment - 1)
	return round{stagers, pool + scalesBytes + cuda.Ptr(uint64(number)%parts*part), part}
}

// cursor is where a round starts.
type cursor struct {
	job    int
	offset uint64
}

func (p *place) staged(stagers uint64) bool { return !p.StaysMapped() && stagers>>p.rank()&1 != 0 }

// piece is a job's part in a round. It has a region of the pool for each staged source. A result takes the place of
// the first, and all of its staged destinations share it.
type piece struct {
	job
	offset, length uint64
	all            []place
	stagers        uint64
	regions        cuda.Ptr
}

// places yields each source and destination, with its region or zero.
func (p piece) places(yield func(*place, cuda.Ptr) bool) {
	next := p.regions
	for i := range p.all {
		if i == p.sources {
			next = p.regions
		}
		var region cuda.Ptr
		if p.all[i].staged(p.stagers) {
			region = next
			if i < p.sources || p.action == swaps {
				next += cuda.Ptr(align.Up(p.length, regionAlignment))
			}
		}
		if !yield(&p.all[i], region) {
			return
		}
	}
}

func (p *piece) regionCount() (count uint64) {
	var results uint64
	for i := range p.all {
		switch {
		case !p.all[i].staged(p.stagers):
		case i < p.sources:
			count++
		case p.action == swaps || results == 0:
			results++
		}
	}
	return max(count, results)
}

// pieces yields the round that starts at a cursor, and moves the cursor past it.
func (p *plan) pieces(at *cursor, r round) iter.Seq[piece] {
	return func(yield func(piece) bool) {
		for at.job < len(p.jobs) {
			j := p.jobs[at.job]
			next := piece{j, at.offset, j.bytes - at.offset, p.places[j.first:j.end], r.stagers, r.memory}
			if regions := next.regionCount(); regions > 0 {
				next.length = min(next.length, r.bytes/regions&^(regionAlignment-1))
				used := regions * align.Up(next.length, regionAlignment)
				r.memory, r.bytes = r.memory+cuda.Ptr(used), r.bytes-used
			}
			at.offset += next.length
			if at.offset == j.bytes {
				*at = cursor{job: at.job + 1}
			}
			if next.length == 0 || !yield(next) {
				return
			}
		}
	}
}
