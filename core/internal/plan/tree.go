package plan

import (
	"math/bits"
	"slices"
)

// node is a subtree's value: on the way up, the reduction of its leaves; on the way down, a copy for them.
type node struct {
	parent   *node
	children []*node // in the order in which they are combined
	// holder returns the rank that computes or keeps this node's value, for a piece with the given owner.
	holder func(owner int) int
	depth  int
	hops   int  // between hosts, on the longest way down
	relay  bool // it only forwards, and its holder is not one of its own leaves
}

// tree says how values flow between all ranks and an owner. Who holds a node may depend on the owner, so that many
// pieces with different owners share the work out.
type tree struct {
	root   *node
	leaves []*node // by rank
	relays []*node
}

func newTree(ranks int) *tree { return &tree{leaves: make([]*node, ranks)} }

func (t *tree) leaf(rank int) *node {
	t.leaves[rank] = &node{holder: func(int) int { return rank }}
	return t.leaves[rank]
}

func (t *tree) leavesOf(ranks []int) (leaves []*node) {
	for _, rank := range ranks {
		leaves = append(leaves, t.leaf(rank))
	}
	return leaves
}

// join makes a node. It is local if its children are on one host.
func join(holder func(int) int, local bool, children ...*node) *node {
	n := &node{children: children, holder: holder}
	for _, child := range children {
		child.parent, n.hops = n, max(n.hops, child.hops)
	}
	if !local {
		n.hops++
	}
	return n
}

// setRoot finishes the tree, and gives each node its depth.
func (t *tree) setRoot(root *node) *tree {
	if root.children == nil {
		root = join(root.holder, true, root)
	}
	for pending := []*node{root}; len(pending) > 0; pending = pending[1:] {
		for _, child := range pending[0].children {
			child.depth = pending[0].depth + 1
			pending = append(pending, child)
		}
	}
	t.root = root
	return t
}

// isDeep reports whether the way up has partial results.
func (t *tree) isDeep() bool {
	return slices.ContainsFunc(t.root.children, func(n *node) bool { return n.children != nil })
}

// nodesOf yields the only nodes that rank can hold: those above its leaf, and the relays.
func (t *tree) nodesOf(rank int) func(func(*node) bool) {
	return func(yield func(*node) bool) {
		for n := t.leaves[rank]; n != nil; n = n.parent {
			if !n.relay && !yield(n) {
				return
			}
		}
		for _, n := range t.relays {
			if !yield(n) {
				return
			}
		}
	}
}

// ceilPow2 is the least power of two that is not below n.
func ceilPow2(n int) int { return 1 << bits.Len(uint(n-1)) }

// trie is the tree of the fixed order over a grouping's teams, with up to radix of its subtrees joined at once. A
// subtree is held by the team whose number ends in the same bits as the owner's, so partners are a power of two apart.
type trie struct {
	*tree
	*grouping
	radix    int
	together func(lo, hi int) bool // whether these teams are on one host, and so are joined first
}

func newTrie(g *grouping, radix int, together func(lo, hi int) bool) *tree {
	t := trie{newTree(len(g.team)), g, radix, together}
	return t.setRoot(t.subtree(0, len(g.teams)))
}

func (t trie) holder(lo, hi int) func(int) int {
	size, whole := hi-lo, ceilPow2(hi-lo)
	return func(owner int) int {
		offset := t.team[owner] & (whole - 1)
		if offset >= size {
			offset -= whole / 2
		}
		return t.delegate(lo+offset, owner)
	}
}

// relay returns the holder of a relay node. That is the neighbour of the rank that would otherwise hold it, because a step
// cannot take two messages from one rank.
func (t trie) relay(lo, reach int) func(int) int {
	return func(owner int) int { return t.delegate(lo+(t.team[owner]&(reach-1)^1), owner) }
}

// subtree builds the node over the teams from lo up to hi.
func (t trie) subtree(lo, hi int) *node {
	if hi-lo == 1 {
		members := t.teams[lo]
		if len(members) == 1 {
			return t.leaf(members[0])
		}
		return join(t.holder(lo, hi), true, t.leavesOf(members)...)
	}
	local, width := t.together(lo, hi), 1
	if !local {
		width = t.width(lo, hi)
	}
	var children []*node
	for start := lo; start < hi; start += width {
		end := min(start+width, hi)
		child := t.subtree(start, end)
		// The few ranks of a short last subtree would have to talk to nearly every other rank. Its values fan out through
		// relays in the first subtree instead.
		for reach := ceilPow2(end - start); !local && ceilPow2(hi-lo) > 2*radix*reach; {
			reach *= radix
			child = join(t.relay(lo, reach), false, child)
			child.relay = true
			t.relays = append(t.relays, child)
		}
		children = append(children, child)
	}
	return join(t.holder(lo, hi), local, children...)
}

// width is how many teams each child of a subtree covers. No child may split a run of teams that one host could reduce by
// itself.
func (t trie) width(lo, hi int) int {
	width := ceilPow2(hi-lo) / 2
	for ; width > max(ceilPow2(hi-lo)/t.radix, 1); width /= 2 {
		for start := lo; start < hi; start += width {
			if end := min(start+width, hi); end-start > width/2 && t.together(start, end) {
				return width
			}
		}
	}
	return width
}

// rootedTree builds a tree of teams, with the root's team on top. arrange is given the number of other teams, and returns the
// parent of each position; position 0 is the root's team. Each other team acts through the member with index rail.
func rootedTree(g *grouping, root, rail int, arrange func(others int) (parents []int)) *tree {
	t, count := newTree(len(g.team)), len(g.teams)
	below := make([][]int, count)
	for position, parent := range arrange(count - 1) {
		if position > 0 {
			below[parent] = append(below[parent], position)
		}
	}
	var build func(position int) *node
	build = func(position int) *node {
		members := g.teams[(g.team[root]+position)%count]
		delegate, children := members[rail%len(members)], t.leavesOf(members)
		if position == 0 {
			delegate = root
		}
		for _, child := range below[position] {
			children = append(children, build(child))
		}
		if len(children) == 1 {
			return children[0]
		}
		return join(func(int) int { return delegate }, below[position] == nil, children...)
	}
	return t.setRoot(build(0))
}

func inChain(others int) []int {
	parents := make([]int, others+1)
	for position := 1; position <= others; position++ {
		parents[position] = position - 1
	}
	return parents
}

// inBinaryTree makes one of two trees. In the first, odd positions are leaves; the second is its mirror image, or is
// shifted by one, so that no position has children in both.
func inBinaryTree(second bool) func(int) []int {
	return func(others int) []int {
		moved := func(position int) int {
			switch {
			case !second || position == 0:
				return position
			case others%2 == 0:
				return others + 1 - position
			default:
				return position%others + 1
			}
		}
		parents := make([]int, others+1)
		var place func(lo, hi, parent int)
		place = func(lo, hi, parent int) { // the positions above lo and below hi
			if hi-lo > 1 {
				middle := lo + ceilPow2(hi-lo)/2
				parents[moved(middle)] = moved(parent)
				place(lo, middle, middle)
				place(middle, hi, middle)
			}
		}
		place(0, others+1, 0)
		return parents
	}
}
