package plan

import "goccl/core/internal/call"

// Algorithm is one way to run one collective.
type Algorithm struct {
	Kind    call.Kind
	Name    string
	Ordered bool // it keeps the fixed order of reduction
	build   func(member, *Schedule)
}

// A barrier is an all-reduce of no elements.
var (
	allReduceButterfly = &Algorithm{call.AllReduce, "butterfly", true, member.allReduceButterfly}
	allReducePieces    = &Algorithm{call.AllReduce, "pieces", true, member.allReducePieces}
	allReduceRing      = &Algorithm{call.AllReduce, "ring", false, member.allReduceRing}
	broadcastTree      = &Algorithm{call.Broadcast, "tree", true, func(m member, s *Schedule) { m.broadcastTree(s, radix) }}
	broadcastChain     = &Algorithm{call.Broadcast, "chain", true, func(m member, s *Schedule) { m.broadcastTree(s, 1) }}
	reduceDirect       = &Algorithm{call.Reduce, "direct", true, member.reduceDirect}
	reducePieces       = &Algorithm{call.Reduce, "pieces", true, member.reducePieces}

	only = [call.EndKind]*Algorithm{
		call.AllGather:     {call.AllGather, "direct", true, member.allGather},
		call.ReduceScatter: {call.ReduceScatter, "direct", true, member.reduceScatter},
		call.AllToAll:      {call.AllToAll, "direct", true, member.allToAll},
		call.Gather:        {call.Gather, "direct", true, member.gather},
		call.Scatter:       {call.Scatter, "direct", true, member.scatter},
		call.Barrier:       allReduceButterfly,
	}
)

// Below these sizes a round of messages costs more than the copying that a second round would save.
const (
	smallAllReduce = 48 << 10 // bytes that a rank takes in during one round of the butterfly
	smallRooted    = 32 << 10
)

// Choose picks the algorithm for a collective on a buffer of the given size. It looks only at what all ranks agree on.
// ring asks for a ring where there is one.
func Choose(kind call.Kind, ranks, bytes int, ring bool) *Algorithm {
	switch kind {
	case call.AllReduce:
		if ring {
			return allReduceRing
		}
		if ranks == 1 || bytes*(min(ranks, radix)-1) <= smallAllReduce {
			return allReduceButterfly
		}
		return allReducePieces
	case call.Broadcast:
		if bytes <= smallRooted {
			return broadcastTree
		}
		return broadcastChain
	case call.Reduce:
		if bytes <= smallRooted || ranks <= 2 {
			return reduceDirect
		}
		return reducePieces
	default:
		return only[kind]
	}
}

// Shape is all that a schedule depends on, apart from who runs it.
type Shape struct {
	Algorithm *Algorithm
	Root      int32
	Prescaled bool // each rank scales its own input: PreMulSum
}

// Schedule makes one rank's schedule.
func (shape Shape) Schedule(rank, ranks int) *Schedule {
	s := new(Schedule)
	shape.Algorithm.build(member{rank: rank, n: ranks, root: int(shape.Root)}, s)
	if shape.Prescaled {
		s.prescale()
	}
	return s
}
