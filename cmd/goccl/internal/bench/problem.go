package bench

import (
	"bytes"
	"math"
	"math/bits"
	"math/rand/v2"
)

const (
	// period is the number of elements after which a block's data repeats. It is prime, so that the check notices a
	// chunk that lands at the wrong multiple of any usual chunk size.
	period = 1021
	poison = 0xff // a NaN in every float type, and no value of ours in an integer type
	guard  = 64   // bytes after the output that must stay poisoned
	page   = 4096
)

// A problem is one call to time. It knows where the buffers lie in each rank's arena, which is the one allocation that
// a worker has. It also knows what they hold before the call, and what they must hold after it.
type problem struct {
	op      operation
	element element
	ranks   int
	count   int64 // elements in a block
	inPlace bool
	// resultFirst is MPI's rule: a reduce-scatter in place leaves its result at the start of the buffer.
	resultFirst bool
	seed        uint64

	data   *dataset   // nil for whole numbers
	inputs [][][]byte // from that, by rank and block
	bits   int        // in which the values travel; 0 if they are exact

	hasFeedback bool // from earlier calls
}

// A region is part of an arena that holds a repeating tile.
type region struct {
	offset, length int64
	tile           []byte
}

// newProblem takes the size of the larger buffer, as nccl-tests does, and rounds it to whole elements.
func newProblem(op operation, e element, ranks int, size int64, inPlace bool) problem {
	p := problem{op: op, element: e, ranks: ranks, inPlace: inPlace && op.hasInPlace}
	p.count = max(1, size/e.width/p.blocks(op.split()))
	return p
}

func (p problem) blocks(split bool) int64 {
	if split {
		return int64(p.ranks)
	}
	return 1
}

func (p problem) blockBytes() int64 { return p.count * p.element.width }
func (p problem) size() int64       { return p.blocks(p.op.split()) * p.blockBytes() }

// layout gives the buffers' offsets, and where the last of them ends.
func (p problem) layout(rank int) (send, recv, end int64) {
	switch own := int64(rank) * p.blockBytes(); {
	case !p.inPlace:
		recv = (p.blocks(p.op.splitSend)*p.blockBytes() + page - 1) / page * page
		return 0, recv, recv + p.blocks(p.op.splitRecv)*p.blockBytes()
	case p.op.splitRecv:
		return own, 0, p.size()
	case p.op.splitSend && !p.resultFirst:
		return 0, own, p.size()
	}
	return 0, 0, p.size()
}

func (p problem) arenaBytes() int64 {
	_, _, end := p.layout(0)
	return end + guard
}

// before lists what to write, in order, ahead of the call.
func (p problem) before(rank int) []region {
	send, recv, end := p.layout(rank)
	sends := rank == root || !p.op.rootSends
	if sends && p.inPlace && !p.op.splitRecv {
		recv = end // the input covers the output
	}
	list := []region{poisoned(recv, end+guard-recv)}
	for block := int64(0); sends && block < p.blocks(p.op.splitSend); block++ {
		if offset := send + block*p.blockBytes(); p.data != nil {
			list = append(list, regionsOf(offset, p.inputs[rank][block])...)
		} else {
			list = append(list, region{offset, p.blockBytes(), p.tile(rank, int(block), 0)})
		}
	}
	return list
}

// after lists what the arena must hold after the given number of calls in a row. If each call sums the results of the
// one before, rounding may depend on the order of the additions. In that case only the guard is listed, as it is on
// a dataset.
func (p problem) after(rank int, calls int64) []region {
	_, recv, end := p.layout(rank)
	list := []region{poisoned(end, guard)}
	if p.op.rootReceives && rank != root || p.data != nil {
		return list
	}
	doublings := 0
	if p.grows() && calls > 1 {
		log := bits.Len(uint(p.ranks)) - 1
		exact := p.ranks == 2 || p.ranks == 1<<log && p.element.limitBits()+log <= p.element.precision()
		if !exact || !p.element.isFloat() || p.op.split() || p.op.rootReceives {
			return list
		}
		doublings = log * int(calls-1)
	}
	for block := range p.blocks(p.op.splitRecv) {
		fromRank, fromBlock := p.op.origin(rank, int(block), p.ranks)
		tile := p.tile(fromRank, fromBlock, doublings)
		list = append(list, region{recv + block*p.blockBytes(), p.blockBytes(), tile})
	}
	return list
}

// grows reports whether each call sums the results of the one before, so that the values keep growing.
func (p problem) grows() bool { return p.inPlace && p.op.reduces() && p.ranks > 1 }

// longestBurst is how many calls may follow one another before the input must be written again.
func (p problem) longestBurst() int64 {
	if !p.grows() {
		return math.MaxInt32
	}
	if p.data != nil {
		return 1
	}
	return int64(1 + p.element.headroom()/bits.Len(uint(p.ranks-1)))
}

func poisoned(offset, length int64) region {
	return region{offset, length, bytes.Repeat([]byte{poison}, guard)}
}

// tile encodes the start of one block of a rank's input, or of the sum of everyRank's.
func (p problem) tile(rank, block, doublings int) []byte {
	units := make([]uint64, min(p.count, period))
	for from := range p.ranks {
		if rank == from || rank == everyRank {
			p.addInput(units, from, block)
		}
	}
	var data []byte
	for _, value := range units {
		data = p.element.append(data, value, doublings)
	}
	return data
}

// addInput adds one block of a rank's input to units. In a reduction each rank gets an equal share of the type's limit,
// so that the sum stays exact. If a share would allow fewer than two values, only some ranks contribute to each
// element.
func (p problem) addInput(units []uint64, rank, block int) {
	limit, sharing := 1<<p.element.limitBits(), 1
	if p.op.reduces() {
		sharing = min(p.ranks, limit/2)
	}
	random := rand.New(rand.NewPCG(p.seed, uint64(rank)<<32|uint64(block)))
	for i := range units {
		if !p.op.reduces() || (rank+i)%p.ranks < sharing {
			units[i] += 1 + random.Uint64N(uint64(limit/sharing))
		}
	}
}
