package relay

// Where NCCL_ALGO names a ring or a tree, a GPU on rails (rail.go) reads only from its neighbours. That changes the order of
// a reduction, so one goes this way only under GOCCL_REPRODUCIBLE=0 (see plan.Rules.OnlyRoutes). Each rail has a chain of
// the host's GPUs over their fastest links, which starts at the rail's own. Its share climbs that chain from the far end,
// and each GPU adds its input. After crossing, the answer descends it. Every hop takes railLag parts, and has a box in
// the inbox.

import (
	"slices"

	"goccl/core/internal/call"
	"goccl/core/internal/cuda"
	"goccl/core/internal/reduce"
)

// goesByChain leaves out averages of narrow types: a chain rounds at each hop, so their sums could overflow.
func (c *Comm) goesByChain(s *call.Signature) bool {
	overflows := call.Reduces(s.Kind) && s.Op == reduce.Average && s.Type != reduce.Accumulator(s.Type)
	return !overflows && c.Peers.Rules.OnlyRoutes(s.Kind)
}

// boxes has one for each block, or for each way of an all-reduce's shares.
func (j *journey) boxes() int {
	if j.Kind == call.AllReduce {
		return 2 * j.each
	}
	return j.hosts * j.each
}

// box does not move in a short last stretch, since the rails are at different stretches at any one time.
func (s *stretch) box(place uint8, index int) cuda.Ptr {
	return s.inbox(int(place), 0) + cuda.Ptr(index*s.length*s.size)
}

// parcel is a run of the caller's buffer that one rail carries.
type parcel struct {
	user     cuda.Ptr
	bytes    int
	up, down int // its boxes
}

// parcels are in the order of the rail's own blocks.
func (s *stretch) parcels(side *call.Side, rail int) (parcels []parcel) {
	if s.Kind != call.AllReduce {
		for block := rail; block < s.hosts*s.each; block += s.each {
			parcels = append(parcels, parcel{s.user(side, block), s.bytes, block, block})
		}
	} else if share := s.share * s.size; rail*share < s.bytes {
		parcels = []parcel{{s.user(side, 0) + cuda.Ptr(rail*share), min(share, s.bytes-rail*share), rail, s.each + rail}}
	}
	return parcels
}

// climb returns this rank's hops towards the network in a part.
func (j *journey) climb(part int) (moves []move) {
	own := uint8(j.place)
	for rail, chain := range j.chains {
		depth := slices.Index(chain, own)
		s, ok := j.stretch(part - railLag*(j.each-1-depth))
		if !ok {
			continue
		}
		for i, p := range s.parcels(&j.In, rail) {
			to := s.box(own, p.up)
			if depth == 0 {
				to = s.packed(i)
			}
			if depth == j.each-1 {
				moves = append(moves, copying(p.bytes, p.user, to))
			} else {
				moves = append(moves, move{p.bytes, []cuda.Ptr{s.box(chain[depth+1], p.up), p.user, to}, 2, depth > 0})
			}
		}
	}
	return moves
}

// descend returns its hops away from the network, in the part in which the given stretch crosses.
func (j *journey) descend(crossing int) (moves []move) {
	own := uint8(j.place)
	for rail, chain := range j.chains {
		depth := slices.Index(chain, own)
		s, ok := j.stretch(crossing - railLag*depth)
		if !ok {
			continue
		}
		for i, p := range s.parcels(&j.Out, rail) {
			m := copying(p.bytes, s.outbox(rail, i), p.user)
			if depth > 1 {
				m.addrs[0] = s.box(chain[depth-1], p.down)
			}
			if 0 < depth && depth < j.each-1 {
				m.addrs = append(m.addrs, s.box(own, p.down))
			}
			moves = append(moves, m)
		}
	}
	return moves
}
