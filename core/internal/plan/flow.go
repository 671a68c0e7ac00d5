package plan

import (
	"cmp"
	"slices"
)

// flow collects a rank's steps piece by piece, and then puts them in the order of time. Every message is received one
// tick after it is sent, so both ends of a link agree on its order, and the earliest step anywhere can always run.
type flow struct {
	member
	batch int // so many pieces travel together; it bounds the scratch memory and the unread messages
	steps []timed
	cells int // of scratch memory, before they are reused
}

type timed struct {
	Step
	piece, time int
}

// piece is data that is reduced towards its owner at time 0, or spreads from it after that.
type piece struct {
	index, owner int
	in, out      Operand
}

func (f *flow) add(p piece, time int, action Action, like Operand, from []Operand, to ...Operand) {
	if len(to) > 0 && f.tally != nil {
		f.tally(Step{Action: action, From: from, To: to})
	} else if len(to) > 0 {
		f.steps = append(f.steps, timed{Step{Action: action, From: from, To: to, Like: like}, p.index, time})
	}
}

// gatherUp adds the steps that reduce p. The owner's last step gives the result to the given places.
func (f *flow) gatherUp(t *tree, p piece, result ...Operand) {
	kept := map[*node]Operand{}
	cell := func(n *node) Operand {
		if _, ok := kept[n]; !ok {
			kept[n] = Operand{Place: Scratch, Index: f.cells}
			f.cells++
		}
		return kept[n]
	}
	for n := range t.nodesNear(f.rank) {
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

// heirs lists the other ranks that hold a node's children.
func (f *flow) heirs(n *node, p piece) (to []Operand) {
	for _, child := range n.children {
		if holder := child.holder(p.owner); holder != f.rank {
			to = append(to, peer(holder))
		}
	}
	return to
}

// spreadDown adds the steps that take p to every rank. It returns where the owner must put p at time 0.
func (f *flow) spreadDown(t *tree, p piece) (first []Operand) {
	for n := range t.nodesNear(f.rank) {
		if n.holder(p.owner) != f.rank {
			continue
		}
		to := f.heirs(n, p)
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

// lapUp is gatherUp round a ring of teams, which ends at the owner's.
func (f *flow) lapUp(g *grouping, p piece, result ...Operand) {
	count, team := len(g.teams), g.team[f.rank]
	time := -((g.team[p.owner] - team + count) % count)
	if agent := g.agent(team, p.owner); agent != f.rank {
		f.add(p, time-1, Copy, p.in, []Operand{p.in}, peer(agent))
		return
	}
	var from []Operand
	if previous := (team + count - 1) % count; time > 1-count {
		reduced := time > 2-count || len(g.teams[previous]) > 1
		from = append(from, Operand{Place: Peer, Index: g.agent(previous, p.owner), Partial: reduced})
	}
	for _, rank := range g.teams[team] {
		from = append(from, peer(rank))
		if rank == f.rank {
			from[len(from)-1] = p.in
		}
	}
	switch next := peer(g.agent((team+1)%count, p.owner)); {
	case time == 0:
		f.add(p, time, Finish, p.in, from, result...)
	case len(from) == 1:
		f.add(p, time, Copy, p.in, from, next)
	default:
		f.add(p, time, Accumulate, p.in, from, next)
	}
}

// lapDown is spreadDown round a ring of teams, which starts at the owner's.
func (f *flow) lapDown(g *grouping, p piece) (first []Operand) {
	count, team := len(g.teams), g.team[f.rank]
	time := (team - g.team[p.owner] + count) % count
	if agent := g.agent(team, p.owner); agent != f.rank {
		f.add(p, time+1, Copy, p.out, []Operand{peer(agent)}, p.out)
		return nil
	}
	var to []Operand
	if time < count-1 {
		to = append(to, peer(g.agent((team+1)%count, p.owner)))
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
	f.add(p, time, Copy, p.out, []Operand{peer(g.agent((team+count-1)%count, p.owner))}, to...)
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
				free, s.Cells = append(free, s.Cells), s.Cells+1
			}
			renamed[o.Index], free = free[len(free)-1], free[:len(free)-1]
			step.To[i].Index = renamed[o.Index]
		}
		for i, o := range step.From {
			if o.Place == Scratch {
				step.From[i].Index, free = renamed[o.Index], append(free, renamed[o.Index])
			}
		}
		s.Steps = append(s.Steps, step.Step)
	}
}
