package plan

import "goccl/core/internal/call"

// The algorithms here move each piece along a tree or round a ring. One description serves every collective: a
// reduce-scatter is the way up, an all-gather the way down, and an all-reduce both. In a hierarchical shape the ranks
// of a host are a team; otherwise each rank is its own.

const (
	mostPieces       = 64
	mostReducePieces = 16 // the root has a link to each one's owner
)

// route is the two ways of a piece.
type route struct {
	up   func(p piece, result ...Operand)
	down func(p piece) []Operand
}

// move has the collective's pieces take their routes. owners is by piece, and is not used if the blocks are the ranks'.
func (f *flow) move(s *Schedule, owners []int, r route) {
	kind, count := f.Algorithm.Kind, f.n
	if kind != call.AllGather && kind != call.ReduceScatter {
		s.Pieces, count = len(owners), len(owners)
	}
	for i := range count {
		p := piece{i, i, in(i), out(i)}
		if s.Pieces > 0 {
			p.owner = owners[i]
		}
		switch kind {
		case call.AllReduce:
			r.up(p, r.down(p)...)
		case call.ReduceScatter:
			r.up(p, out(0))
		case call.AllGather:
			f.add(p, 0, Copy, p.out, []Operand{in(0)}, r.down(p)...)
		case call.Broadcast:
			f.add(p, 0, Copy, p.out, []Operand{p.in}, r.down(p)...)
		default:
			f.deliver(p, r)
		}
	}
	s.Wide = call.Reduces(kind)
	f.finish(s)
}

// deliver reduces a piece and takes it to the root.
func (f *flow) deliver(p piece, r route) {
	switch {
	case f.rank != f.root:
		r.up(p, peer(f.root))
	case p.owner != f.root:
		f.add(p, 1, Copy, p.out, []Operand{peer(p.owner)}, p.out)
		fallthrough
	default:
		r.up(p, p.out)
	}
}

// alongTrees counts the hops, and returns the route. A collective does not use the tree of a way that it does not go.
func (f *flow) alongTrees(s *Schedule, up, down func(piece) *tree) route {
	kind := f.Algorithm.Kind
	if call.Reduces(kind) {
		s.travel(up(piece{}).root.hops, f.Hierarchical)
	}
	if kind != call.Reduce && kind != call.ReduceScatter {
		s.travel(down(piece{}).root.hops, f.Hierarchical)
	}
	return route{
		func(p piece, result ...Operand) { f.gatherUp(up(p), p, result...) },
		func(p piece) []Operand { return f.spreadDown(down(p), p) },
	}
}

func (f *flow) alongTries(s *Schedule, radix int) route {
	up := func(piece) *tree { return f.trie(radix, !f.Loose) }
	return f.alongTrees(s, up, func(piece) *tree { return f.trie(radix, false) })
}

// halve is recursive halving and doubling, with radix parts in place of two: log n rounds each way, of B in all. It
// keeps the fixed order for any n.
func (m member) halve(s *Schedule, radix int) {
	pieces := min(m.n, mostPieces)
	if m.Algorithm.Kind == call.Reduce {
		pieces = min(m.n, mostReducePieces)
		s.travel(1, false)
	}
	owners := make([]int, pieces)
	for i := range owners { // their low bits share out the first rounds, and their high bits the last
		owners[i] = i + pieces*(i%(m.n/pieces))
	}
	f := &flow{member: m, batch: pieces}
	s.Width, s.Depth = pieces, max(pieces, leastDepth)
	f.move(s, owners, f.alongTries(s, radix))
	s.Wide = s.Wide && m.trie(radix, !m.Loose).isDeep()
}

// binomial moves the whole buffer to or from one rank: log n rounds each way, of 7B.
func (m member) binomial(s *Schedule) {
	f := &flow{member: m, batch: 1}
	s.Width = radix
	f.move(s, []int{m.root}, f.alongTries(s, radix))
	s.Wide = s.Wide && m.trie(radix, !m.Loose).isDeep()
}

// doubleTree moves half of the buffer along each of two binary trees: log n rounds each way, which tiles overlap, of B
// in all.
func (m member) doubleTree(s *Schedule) {
	f := &flow{member: m, batch: 2}
	s.Width, s.Depth = 4, 2*leastDepth
	trees := func(p piece) *tree {
		return m.cached(treeKey{rail: p.index}, func() *tree {
			return rooted(m.teams(), m.root, p.index, inBinaryTree(p.index == 1))
		})
	}
	f.move(s, []int{m.root, m.root}, f.alongTrees(s, trees, trees))
}

// chain moves the buffer from team to team: n-1 rounds, which tiles overlap, of B in all.
func (m member) chain(s *Schedule) {
	f := &flow{member: m, batch: 1}
	s.Width = 1
	line := func(piece) *tree {
		return m.cached(treeKey{}, func() *tree { return rooted(m.teams(), m.root, 0, inChain) })
	}
	f.move(s, []int{m.root}, f.alongTrees(s, line, line))
}

// ring passes each rank's piece round the teams: n-1 rounds each way, of B(n-1)/n in all.
func (m member) ring(s *Schedule) {
	f, g := &flow{member: m, batch: m.n}, m.teams()
	least, most := g.sizes()
	s.Width, s.Depth = most, leastDepth*((most+least-1)/least)
	s.travel(len(g.teams)-1, m.Hierarchical)
	if m.Algorithm.Kind == call.AllReduce {
		s.travel(len(g.teams)-1, m.Hierarchical)
	}
	f.move(s, m.inOrder(), route{
		func(p piece, result ...Operand) { f.lapUp(g, p, result...) },
		func(p piece) []Operand { return f.lapDown(g, p) },
	})
}
