package plan

import (
	"iter"
	"slices"
)

// Costs below are for n ranks and a buffer of B bytes: rounds of messages, and bytes that the busiest rank sends.

// member is the rank whose schedule is being made.
type member struct{ rank, n, root int }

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

// everyone is one operand a rank, in rank order, with own in this rank's place.
func (m member) everyone(own Operand) []Operand {
	list := make([]Operand, m.n)
	for r := range list {
		list[r] = peer(r)
	}
	list[m.rank] = own
	return list
}

// deal sends each other rank its block of the input.
func (m member) deal(s *Schedule) {
	for r := range m.others(+1) {
		s.send(in(r), peer(r))
	}
}

// collect receives each other rank's block of the output.
func (m member) collect(s *Schedule) {
	for r := range m.others(-1) {
		s.receive(r, out(r))
	}
}

// allReducePieces has each rank reduce one piece and answer everyone: 2 rounds, 2B(n-1)/n.
func (m member) allReducePieces(s *Schedule) {
	s.Pieces = m.n
	m.deal(s)
	s.add(Finish, in(m.rank), m.everyone(in(m.rank)), m.everyone(out(m.rank))...)
	m.collect(s)
}

// radix is how many subtrees of the fixed order the butterfly joins in one round. It must be a power of two.
const radix = 8

// allReduceButterfly has every rank reduce everything: log n rounds of 7B. Each round joins up to radix neighbouring
// subtrees, whose ranks all hold their subtree's sum. The last subtree may be short; its ranks then serve several.
func (m member) allReduceButterfly(s *Schedule) {
	s.Pieces, s.Wide = 1, m.n > radix
	own := in(0)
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
	}
	last := &s.Steps[len(s.Steps)-1]
	last.Action, last.To = Finish, []Operand{out(0)}
	s.Steps = slices.DeleteFunc(s.Steps, func(step Step) bool { return len(step.To) == 0 })
}

// allReduceRing passes each piece round twice: 2(n-1) rounds, 2B(n-1)/n. It does not keep the fixed order.
func (m member) allReduceRing(s *Schedule) {
	if m.n == 1 {
		m.allReducePieces(s)
		return
	}
	s.Pieces, s.Wide = m.n, true
	next, previous := peer((m.rank+1)%m.n), (m.rank+m.n-1)%m.n
	piece := func(round int) int { return (m.rank + 2*m.n - round) % m.n }
	sum := func(round int) []Operand { return []Operand{peer(previous).partial(), in(piece(round))} }
	s.add(Accumulate, in(piece(0)), []Operand{in(piece(0))}, next)
	for round := 1; round < m.n-1; round++ {
		s.add(Accumulate, in(piece(round)), sum(round), next)
	}
	s.add(Finish, in(piece(m.n-1)), sum(m.n-1), out(piece(m.n-1)), next)
	for round := m.n; round < 2*m.n-2; round++ {
		s.receive(previous, out(piece(round)), next)
	}
	s.receive(previous, out(piece(2*m.n-2)))
}

// broadcastTree forwards down a tree in which each rank has fanout children: with one, a chain that sends B in n-1
// rounds, which tiles overlap; with k, kB in log n rounds.
func (m member) broadcastTree(s *Schedule, fanout int) {
	s.Pieces = 1
	place := (m.rank + m.n - m.root) % m.n
	var children []Operand
	for child := place*fanout + 1; child <= (place+1)*fanout && child < m.n; child++ {
		children = append(children, peer((m.root+child)%m.n))
	}
	if place == 0 {
		s.send(in(0), append(children, out(0))...)
	} else {
		s.receive((m.root+(place-1)/fanout)%m.n, out(0), children...)
	}
}

// reduceDirect has the root reduce everything: 1 round, B.
func (m member) reduceDirect(s *Schedule) {
	s.Pieces = 1
	if m.rank == m.root {
		s.add(Finish, in(0), m.everyone(in(0)), out(0))
	} else {
		s.send(in(0), peer(m.root))
	}
}

// reducePieces shares the arithmetic out: 2 rounds, B, and the root reads 2B rather than nB.
func (m member) reducePieces(s *Schedule) {
	s.Pieces = m.n
	m.deal(s)
	if m.rank == m.root {
		s.add(Finish, in(m.rank), m.everyone(in(m.rank)), out(m.rank))
		m.collect(s)
	} else {
		s.add(Finish, in(m.rank), m.everyone(in(m.rank)), peer(m.root))
	}
}

// The rest take 1 round, and send each block straight to the ranks that need it.

func (m member) allGather(s *Schedule) {
	s.send(in(0), append(m.peers(), out(m.rank))...)
	m.collect(s)
}

func (m member) reduceScatter(s *Schedule) {
	m.deal(s)
	s.add(Finish, out(0), m.everyone(in(m.rank)), out(0))
}

func (m member) allToAll(s *Schedule) {
	m.deal(s)
	s.send(in(m.rank), out(m.rank))
	m.collect(s)
}

func (m member) gather(s *Schedule) {
	if m.rank == m.root {
		s.send(in(0), out(m.rank))
		m.collect(s)
	} else {
		s.send(in(0), peer(m.root))
	}
}

func (m member) scatter(s *Schedule) {
	if m.rank == m.root {
		m.deal(s)
		s.send(in(m.rank), out(0))
	} else {
		s.receive(m.root, out(0))
	}
}
