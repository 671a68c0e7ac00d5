package plan

import "goccl/core/internal/call"

// The algorithms in this file move each piece along a tree or round a ring. One description serves every collective: a
// reduce-scatter is the way up, an all-gather is the way down, and an all-reduce is both. In a hierarchical shape the ranks of
// a host are a team. Otherwise each rank is a team by itself.

const (
	mostPieces       = 64
	mostReducePieces = 16 // fewer, because the root needs a link to the owner of each
)

// route adds the steps of one piece: up reduces it to its owner, and down broadcasts it from there.
type route struct {
	up   func(p piece, result ...Operand)
	down func(p piece) []Operand
}

// routePieces fills s by sending each of the collective's pieces along r. owners gives each piece's owner. An all-gather and a
// reduce-scatter ignore it, because their blocks belong to the ranks.
func (f *flow) routePieces(s *Schedule, owners []int, r route) {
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
			f.reduceToRoot(p, r)
		}
	}
	s.Wide = call.Reduces(kind)
	f.finish(s)
}

// deliver reduces a piece and takes it to the root.
func (f *flow) reduceToRoot(p piece, r route) {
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

// alongTrees returns the route that reduces on the tree from up, and broadcasts on the tree from down. It adds to s the hops
// of the directions that the collective uses.
func (f *flow) alongTrees(s *Schedule, up, down func(piece) *tree) route {
	kind := f.Algorithm.Kind
	if call.Reduces(kind) {
		s.addHops(up(piece{}).root.hops, f.Hierarchical)
	}
	if kind != call.Reduce && kind != call.ReduceScatter {
		s.addHops(down(piece{}).root.hops, f.Hierarchical)
	}
	return route{
		func(p piece, result ...Operand) { f.reduceOnTree(up(p), p, result...) },
		func(p piece) []Operand { return f.broadcastOnTree(down(p), p) },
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
		s.addHops(1, false)
	}
	owners := make([]int, pieces)
	for i := range owners { // their low bits share out the first rounds, and their high bits the last
		owners[i] = i + pieces*(i%(m.n/pieces))
	}
	f := &flow{member: m, batch: pieces}
	s.Width, s.Depth = pieces, max(pieces, leastDepth)
	f.routePieces(s, owners, f.alongTries(s, radix))
	s.Wide = s.Wide && m.trie(radix, !m.Loose).isDeep()
}

// binomial moves the whole buffer to or from one rank: log n rounds each way, of 7B.
func (m member) binomial(s *Schedule) {
	f := &flow{member: m, batch: 1}
	s.Width = radix
	f.routePieces(s, []int{m.root}, f.alongTries(s, radix))
	s.Wide = s.Wide && m.trie(radix, !m.Loose).isDeep()
}

// doubleTree moves half of the buffer along each of two binary trees: log n rounds each way, which tiles overlap, of B
// in all.
func (m member) doubleTree(s *Schedule) {
	f := &flow{member: m, batch: 2}
	s.Width, s.Depth = 4, 2*leastDepth
	trees := func(p piece) *tree {
		return m.cached(treeKey{rail: p.index}, func() *tree {
			return rootedTree(m.teams(), m.root, p.index, inBinaryTree(p.index == 1))
		})
	}
	f.routePieces(s, []int{m.root, m.root}, f.alongTrees(s, trees, trees))
}

// chain moves the buffer from team to team: n-1 rounds, which tiles overlap, of B in all.
func (m member) chain(s *Schedule) {
	f := &flow{member: m, batch: 1}
	s.Width = 1
	line := func(piece) *tree {
		return m.cached(treeKey{}, func() *tree { return rootedTree(m.teams(), m.root, 0, inChain) })
	}
	f.routePieces(s, []int{m.root}, f.alongTrees(s, line, line))
}

// ring passes each rank's piece round the teams: n-1 rounds each way, of B(n-1)/n in all.
func (m member) ring(s *Schedule) {
	f, g := &flow{member: m, batch: m.n}, m.teams()
	least, most := g.sizes()
	s.Width, s.Depth = most, leastDepth*((most+least-1)/least)
	s.addHops(len(g.teams)-1, m.Hierarchical)
	if m.Algorithm.Kind == call.AllReduce {
		s.addHops(len(g.teams)-1, m.Hierarchical)
	}
	f.routePieces(s, m.inOrder(), route{
		func(p piece, result ...Operand) { f.reduceOnRing(g, p, result...) },
		func(p piece) []Operand { return f.broadcastOnRing(g, p) },
	})
}
