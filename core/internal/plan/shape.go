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
	Loose        bool // it need not keep the fixed order
	Rounded      bool // and it rounds at each hop, so that no accumulators travel
	Prescaled    bool // each rank scales its own input: PreMulSum
	Summed       bool // its inputs are accumulators
	Team         Team
}

func (shape Shape) String() string {
	if shape.Hierarchical {
		return "hierarchical " + shape.Algorithm.Name
	}
	return shape.Algorithm.Name + [...]string{Host: " in a host", Rail: " along a rail"}[shape.Team]
}

// Number tells apart the shapes that one collective can take. It is never zero.
func (shape Shape) Number() int32 {
	number := int32(2*slices.Index(algorithms, shape.Algorithm) + 2)
	if shape.Hierarchical {
		number++
	}
	return number
}

// drafter makes the schedules of one shape. What does not depend on the rank is worked out once.
type drafter struct {
	Shape
	hosts   []int32
	byHost  *grouping
	n, root int
	singles *grouping
	trees   map[treeKey]*tree
}

type treeKey struct {
	rail    int
	ordered bool
}

// member is the rank whose schedule is being made.
type member struct {
	*drafter
	rank int

	// tally, if set, may be given steps in any order, in place of the schedule. A large one is slow to keep.
	tally func(Step)
}

func (p *Planner) drafter(shape Shape) *drafter {
	return &drafter{Shape: shape, hosts: p.Hosts, byHost: p.byHost, n: len(p.Hosts), root: int(shape.Root),
		trees: map[treeKey]*tree{}}
}

// Schedule makes one rank's schedule.
func (p *Planner) Schedule(shape Shape, rank int) *Schedule {
	if shape.Team != Everyone {
		return p.teamSchedule(shape, rank)
	}
	return p.drafter(shape).schedule(rank, nil)
}

func (d *drafter) schedule(rank int, tally func(Step)) *Schedule {
	s := &Schedule{Width: d.n, Depth: leastDepth, tally: tally}
	d.Algorithm.build(member{d, rank, tally}, s)
	if len(d.byHost.teams) == 1 {
		s.Width = d.n
	}
	if d.Prescaled {
		s.prescale()
	} else if d.Rounded {
		s.round()
	}
	if d.Summed {
		s.takeSums(d.Rounded)
	}
	return s
}

func (d *drafter) inOrder() []int {
	ranks := make([]int, d.n)
	for rank := range ranks {
		ranks[rank] = rank
	}
	return ranks
}

// teams is the grouping for work whose order is free. Without a hierarchy, the ranks of a host are still neighbours.
func (d *drafter) teams() *grouping {
	if d.Hierarchical {
		return d.byHost
	}
	if d.singles == nil {
		d.singles = singly(slices.Concat(d.byHost.teams...))
	}
	return d.singles
}

func (d *drafter) cached(key treeKey, build func() *tree) *tree {
	if d.trees[key] == nil {
		d.trees[key] = build()
	}
	return d.trees[key]
}

// trie is the shape's tree of the fixed order: over the ranks themselves if ordered, or else over its teams.
func (d *drafter) trie(radix int, ordered bool) *tree {
	return d.cached(treeKey{ordered: ordered}, func() *tree {
		if !ordered {
			return newTrie(d.teams(), radix, func(int, int) bool { return false })
		}
		return newTrie(singly(d.inOrder()), radix, func(lo, hi int) bool {
			return d.Hierarchical && !slices.ContainsFunc(d.hosts[lo:hi], func(host int32) bool { return host != d.hosts[lo] })
		})
	})
}

// TileBytes keeps the tiles that a rank has in flight, one or two for each of so many, within a core's own cache.
func TileBytes(width int) int {
	const budget, least, most = 1 << 20, 16 << 10, 128 << 10
	return min(max(budget>>bits.Len(uint(width-1)), least), most)
}
