package plan

import (
	"iter"
	"slices"
)

// This file has the algorithms in which a rank sends straight to the ranks that need its data. Costs are for n ranks and a
// buffer of B bytes. They give the rounds of messages, and the bytes that the busiest rank sends.

// others yields every other rank, stepping up (+1) or down (-1) from this one, so that no two ranks start with the same
// peer. A rank that sends upwards is heard in order by ranks that receive downwards.
func (m member) others(direction int) iter.Seq[int] {
	return func(yield func(int) bool) {
		for i := 1; i < m.n; i++ {
			if !yield((m.rank + m.n + direction*i) % m.n) {
				return
			}
		}
	}
}

func (m member) peers() (list []Operand) {
	for r := range m.others(+1) {
		list = append(list, peer(r))
	}
	return list
}

// allRanks has an operand for each rank, in rank order: a peer for every other rank, and own for this one.
func (m member) allRanks(own Operand) []Operand {
	list := make([]Operand, m.n)
	for r := range list {
		list[r] = peer(r)
	}
	list[m.rank] = own
	return list
}

// scatterBlocks sends each other rank its block of the input.
func (m member) scatterBlocks(s *Schedule) {
	for r := range m.others(+1) {
		s.send(in(r), peer(r))
	}
}

// gatherBlocks receives each other rank's block of the output.
func (m member) gatherBlocks(s *Schedule) {
	for r := range m.others(-1) {
		s.receive(r, out(r))
	}
}

// allReduce has each rank reduce one piece and send the result to all: 2 rounds, 2B(n-1)/n.
func (m member) allReduce(s *Schedule) {
	s.Pieces, s.Hops = m.n, 2
	m.scatterBlocks(s)
	s.add(Finish, in(m.rank), m.allRanks(in(m.rank)), m.allRanks(out(m.rank))...)
	m.gatherBlocks(s)
}

// radix is how many subtrees of the fixed order most algorithms join in one round. It must be a power of two.
const radix = 8

// butterfly has every rank reduce everything: log n rounds of (radix-1)B. Each round joins up to radix neighbouring
// subtrees, whose ranks all hold their subtree's sum. The last subtree may be short; its ranks then serve several.
func (m member) butterfly(s *Schedule, radix int) {
	s.Pieces = 1
	s.Wide = m.n > radix
	s.Cells = 1
	s.Width = min(m.n, radix)
	own := in(0)
	s.countStep = nil // each round adds to the step before it
	s.send(own)
	for width := 1; width == 1 || width < m.n; width *= radix {
		first, place := m.rank-m.rank%(width*radix), m.rank%width
		size := func(subtree int) int { return min(width, m.n-subtree) }
		previous := &s.Steps[len(s.Steps)-1]
		var from []Operand
		for subtree := first; subtree < min(first+width*radix, m.n); subtree += width {
			if subtree == m.rank-place {
				from = append(from, own)
				continue
			}
			from = append(from, Operand{Place: Peer, Partial: width > 1, Index: subtree + place%size(subtree)})
			for served := place; served < size(subtree); served += size(m.rank - place) {
				previous.To = append(previous.To, peer(subtree+served))
			}
		}
		s.add(Accumulate, in(0), from, scratch)
		own = scratch.partial()
		s.Hops++
	}
	last := &s.Steps[len(s.Steps)-1]
	last.Action, last.To = Finish, []Operand{out(0)}
	s.Steps = slices.DeleteFunc(s.Steps, func(step Step) bool { return len(step.To) == 0 })
}

// reduce has each rank reduce one piece and send the result to the root: 2 rounds, B. The root reads 2B rather than nB.
func (m member) reduce(s *Schedule) {
	s.Pieces, s.Hops = m.n, 2
	m.scatterBlocks(s)
	if m.rank == m.root {
		s.add(Finish, in(m.rank), m.allRanks(in(m.rank)), out(m.rank))
		m.gatherBlocks(s)
	} else {
		s.add(Finish, in(m.rank), m.allRanks(in(m.rank)), peer(m.root))
	}
}

// The rest take 1 round, and send each block straight to the ranks that need it.

func (m member) allGather(s *Schedule) {
	s.Hops = 1
	s.send(in(0), append(m.peers(), out(m.rank))...)
	m.gatherBlocks(s)
}

func (m member) reduceScatter(s *Schedule) {
	s.Hops = 1
	m.scatterBlocks(s)
	s.add(Finish, out(0), m.allRanks(in(m.rank)), out(0))
}

func (m member) allToAll(s *Schedule) {
	s.Hops = 1
	m.scatterBlocks(s)
	s.send(in(m.rank), out(m.rank))
	m.gatherBlocks(s)
}

// allToAllPairwise swaps blocks with one partner a round, and sends a few rounds ahead. So no rank is flooded, and tiles
// stay large.
func (m member) allToAllPairwise(s *Schedule) {
	const ahead = 4
	s.Width, s.Hops = ahead, (m.n+ahead-1)/ahead
	partner := func(round int) int { return (round + m.n - m.rank) % m.n }
	for round := -ahead; round < m.n; round++ {
		if round >= 0 && partner(round) != m.rank {
			s.receive(partner(round), out(partner(round)))
		}
		if round+ahead >= m.n {
			continue
		}
		if to := partner(round + ahead); to == m.rank {
			s.send(in(to), out(to))
		} else {
			s.send(in(to), peer(to))
		}
	}
}

func (m member) gather(s *Schedule) {
	s.Hops = 1
	if m.rank == m.root {
		s.send(in(0), out(m.rank))
		m.gatherBlocks(s)
	} else {
		s.send(in(0), peer(m.root))
	}
}

func (m member) scatter(s *Schedule) {
	s.Hops = 1
	if m.rank == m.root {
		m.scatterBlocks(s)
		s.send(in(m.rank), out(0))
	} else {
		s.receive(m.root, out(0))
	}
}
