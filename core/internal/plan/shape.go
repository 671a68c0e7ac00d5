package plan

import (
	"math/bits"
	"slices"
)

// Shape is all that a schedule depends on, apart from the cluster and who runs it.
type Shape struct {
	Algorithm    *Algorithm
	Root         int32
	Hierarchical bool // the ranks of a host act as one towards other hosts
	Loose        bool // it need not keep the fixed order of reduction
	Rounded      bool // it is Loose, and rounds to elements at each hop, so that no accumulators travel
	Prescaled    bool // each rank scales its own input: PreMulSum
}

func (shape Shape) String() string {
	if shape.Hierarchical {
		return "hierarchical " + shape.Algorithm.Name
	}
	return shape.Algorithm.Name
}

// Number tells apart the shapes that one collective can take. It is never zero.
func (shape Shape) Number() int32 {
	number := int32(2*slices.Index(algorithms, shape.Algorithm) + 2)
	if shape.Hierarchical {
		number++
	}
	return number
}

// builder makes the schedules of one shape. What does not depend on the rank is worked out once.
type builder struct {
	Shape
	planner      *Planner
	hosts, sites []int32
	byHost       *grouping
	n, root      int
	singles      *grouping
	trees        map[treeKey]*tree
}

type treeKey struct {
	rail    int
	ordered bool
}

// member is the rank whose schedule is being made. Every algorithm is one of its methods.
type member struct {
	*builder
	rank int

	// countStep is set when only the cost is wanted. An algorithm may then give it the steps, in any order, and leave them out
	// of the schedule. That is much faster for a large schedule.
	countStep func(Step)
}

func (p *Planner) builder(shape Shape) *builder {
	return &builder{Shape: shape, planner: p, hosts: p.Hosts, sites: p.Sites, byHost: p.byHost, n: len(p.Hosts), root: int(shape.Root),
		trees: map[treeKey]*tree{}}
}

// Schedule makes one rank's schedule.
func (p *Planner) Schedule(shape Shape, rank int) *Schedule {
	return p.builder(shape).schedule(rank, nil)
}

// schedule runs the algorithm for one rank, and then adapts its steps to the shape's kind of reduction.
func (d *builder) schedule(rank int, countStep func(Step)) *Schedule {
	s := &Schedule{Width: d.n, Depth: leastDepth, countStep: countStep}
	d.Algorithm.build(member{d, rank, countStep}, s)
	if len(d.byHost.teams) == 1 && d.Algorithm.mayUseEveryLink() { // Each link keeps the memory of its largest tiles.
		s.Width = d.n
	}
	if d.Prescaled {
		s.prescale()
	} else if d.Rounded {
		s.round()
	}
	return s
}

// inOrder lists all ranks from 0 up.
func (d *builder) inOrder() []int {
	ranks := make([]int, d.n)
	for rank := range ranks {
		ranks[rank] = rank
	}
	return ranks
}

// teams groups the ranks for work whose order is free: by host if the shape is hierarchical, and otherwise one rank to a team.
// The ranks of a host are neighbours either way.
func (d *builder) teams() *grouping {
	if d.Hierarchical {
		return d.byHost
	}
	if d.singles == nil {
		d.singles = singletons(slices.Concat(d.byHost.teams...))
	}
	return d.singles
}

func (d *builder) cached(key treeKey, build func() *tree) *tree {
	if d.trees[key] == nil {
		d.trees[key] = build()
	}
	return d.trees[key]
}

// trie returns the tree that follows the fixed order of reduction. Its leaves are the ranks in order if ordered is set, and
// otherwise the teams.
func (d *builder) trie(radix int, ordered bool) *tree {
	return d.cached(treeKey{ordered: ordered}, func() *tree {
		if !ordered {
			return newTrie(d.teams(), radix, func(int, int) bool { return false })
		}
		return newTrie(singletons(d.inOrder()), radix, func(lo, hi int) bool {
			return d.Hierarchical && !slices.ContainsFunc(d.hosts[lo:hi], func(host int32) bool { return host != d.hosts[lo] })
		})
	})
}

const tileBudget = 1 << 20

// TileBytes is the size of a tile for a schedule of the given Width. It keeps all the tiles that a rank has in flight within
// its core's own cache.
func TileBytes(width int) int {
	const least, most = 16 << 10, 128 << 10
	return min(max(tileBudget>>bits.Len(uint(width-1)), least), most)
}
