package plan

import (
	"cmp"
	"slices"
)

// flow collects a rank's steps piece by piece, each with a logical time, and then sorts them by that time. Every message is
// received one tick after it is sent. So both ends of a link agree on the order of its messages, and the earliest step of any
// rank can always run.
type flow struct {
	member
	batch int // how many pieces travel together; it bounds the scratch memory and the unread messages
	steps []timed
	cells int // of scratch memory, before they are reused
}

type timed struct {
	Step
	piece, time int
}

// piece is one part of the buffer. Its reduction ends at its owner at time 0, and its broadcast starts there at time 0.
type piece struct {
	index, owner int
	in, out      Operand
}

func (f *flow) add(p piece, time int, action Action, like Operand, from []Operand, to ...Operand) {
	if len(to) == 0 {
		return
	}
	if f.countStep != nil {
		f.countStep(Step{Action: action, From: from, To: to})
	} else {
		f.steps = append(f.steps, timed{Step{Action: action, From: from, To: to, Like: like}, p.index, time})
	}
}

// reduceOnTree adds this rank's steps in reducing p up a tree. The owner's last step writes to result.
func (f *flow) reduceOnTree(t *tree, p piece, result ...Operand) {
	kept := map[*node]Operand{}
	cell := func(n *node) Operand {
		if _, ok := kept[n]; !ok {
			kept[n] = Operand{Place: Scratch, Index: f.cells}
			f.cells++
		}
		return kept[n]
	}
	for n := range t.nodesOf(f.rank) {
		if n.holder(p.owner) != f.rank {
			continue
		}
		var from []Operand
		for _, child := range n.children {
			switch holder := child.holder(p.owner); {
			case holder != f.rank:
				from = append(from, Operand{Place: Peer, Index: holder, Partial: child.children != nil})
			case child.children == nil:
				from = append(from, p.in)
			default:
				from = append(from, cell(child).partial())
			}
		}
		if n.parent == nil {
			f.add(p, 0, Finish, p.in, from, result...)
			continue
		}
		switch next := n.parent.holder(p.owner); {
		case n.children != nil && next == f.rank:
			f.add(p, -n.depth, Accumulate, p.in, from, cell(n))
		case n.children != nil:
			f.add(p, -n.depth, Accumulate, p.in, from, peer(next))
		case next != f.rank:
			f.add(p, -n.depth, Copy, p.in, []Operand{p.in}, peer(next))
		}
	}
}

// childPeers lists the other ranks that hold a node's children.
func (f *flow) childPeers(n *node, p piece) (to []Operand) {
	for _, child := range n.children {
		if holder := child.holder(p.owner); holder != f.rank {
			to = append(to, peer(holder))
		}
	}
	return to
}

// broadcastOnTree adds this rank's steps in taking p down a tree to every rank. On the owner it returns the destinations of
// the step at time 0, which the caller adds.
func (f *flow) broadcastOnTree(t *tree, p piece) (first []Operand) {
	for n := range t.nodesOf(f.rank) {
		if n.holder(p.owner) != f.rank {
			continue
		}
		to := f.childPeers(n, p)
		if n.parent == nil {
			first = append(to, p.out)
		} else if above := n.parent.holder(p.owner); above == f.rank {
			f.add(p, n.depth, Copy, p.out, []Operand{p.out}, to...)
		} else {
			f.add(p, n.depth, Copy, p.out, []Operand{peer(above)}, append(to, p.out)...)
		}
	}
	return first
}

// reduceOnRing adds this rank's steps in reducing p round a ring of teams that ends at the owner's team. The owner's last step
// writes to result.
func (f *flow) reduceOnRing(g *grouping, p piece, result ...Operand) {
	count, team := len(g.teams), g.team[f.rank]
	time := -((g.team[p.owner] - team + count) % count)
	if delegate := g.delegate(team, p.owner); delegate != f.rank {
		f.add(p, time-1, Copy, p.in, []Operand{p.in}, peer(delegate))
		return
	}
	var from []Operand
	if previous := (team + count - 1) % count; time > 1-count {
		reduced := time > 2-count || len(g.teams[previous]) > 1
		from = append(from, Operand{Place: Peer, Index: g.delegate(previous, p.owner), Partial: reduced})
	}
	for _, rank := range g.teams[team] {
		from = append(from, peer(rank))
		if rank == f.rank {
			from[len(from)-1] = p.in
		}
	}
	switch next := peer(g.delegate((team+1)%count, p.owner)); {
	case time == 0:
		f.add(p, time, Finish, p.in, from, result...)
	case len(from) == 1:
		f.add(p, time, Copy, p.in, from, next)
	default:
		f.add(p, time, Accumulate, p.in, from, next)
	}
}

// broadcastOnRing adds this rank's steps in taking p round a ring of teams that starts at the owner's team. On the owner it
// returns the destinations of the step at time 0, which the caller adds.
func (f *flow) broadcastOnRing(g *grouping, p piece) (first []Operand) {
	count, team := len(g.teams), g.team[f.rank]
	time := (team - g.team[p.owner] + count) % count
	if delegate := g.delegate(team, p.owner); delegate != f.rank {
		f.add(p, time+1, Copy, p.out, []Operand{peer(delegate)}, p.out)
		return nil
	}
	var to []Operand
	if time < count-1 {
		to = append(to, peer(g.delegate((team+1)%count, p.owner)))
	}
	for _, rank := range g.teams[team] {
		if rank != f.rank {
			to = append(to, peer(rank))
		}
	}
	to = append(to, p.out)
	if time == 0 {
		return to
	}
	f.add(p, time, Copy, p.out, []Operand{peer(g.delegate((team+count-1)%count, p.owner))}, to...)
	return nil
}

// finish puts the steps in s. Each cell of scratch memory is read once, and can then be used again.
func (f *flow) finish(s *Schedule) {
	slices.SortStableFunc(f.steps, func(a, b timed) int {
		return cmp.Or(a.piece/f.batch-b.piece/f.batch, a.time-b.time, a.piece-b.piece)
	})
	renamed, free := make([]int, f.cells), []int{}
	s.Steps = slices.Grow(s.Steps, len(f.steps))
	for _, step := range f.steps {
		for i, o := range step.To {
			if o.Place != Scratch {
				continue
			}
			if len(free) == 0 {
				free = append(free, s.Cells)
				s.Cells++
			}
			renamed[o.Index], free = free[len(free)-1], free[:len(free)-1]
			step.To[i].Index = renamed[o.Index]
		}
		for i, o := range step.From {
			if o.Place == Scratch {
				step.From[i].Index = renamed[o.Index]
				free = append(free, renamed[o.Index])
			}
		}
		s.Steps = append(s.Steps, step.Step)
	}
}
