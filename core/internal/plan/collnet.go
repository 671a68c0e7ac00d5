package plan

// This file has the all-reduce whose sums are done by reducing servers. To a schedule they are one more party, whose number follows the
// last rank's. Package collnet deals that party's tiles out to the real servers.

import (
	"cmp"
	"slices"
)

// Reducers describes a communicator's reducing servers. The zero value is none.
type Reducers struct {
	Count int
	Speed float64 // bytes a second that they take from each member, while all members send

	lanes int // that the executor uses towards the servers; zero for the planner's Lanes
}

// On describes the servers for an executor that uses so many lanes.
func (r Reducers) On(lanes int) Reducers {
	r.lanes = lanes
	return r
}

// WithReducers returns a planner for a runner that can reach such servers.
func (p *Planner) WithReducers(r Reducers) *Planner {
	other := NewPlanner(p.Cluster, p.rules)
	other.reducers = r
	return other
}

// groupSize is how many ranks act as one towards the servers. Each group must be on one host, and all must be equal subtrees of the fixed
// order but for a shorter last one. Then the fixed order over the groups completes that over the ranks.
func groupSize(hosts []int32) int {
	for size := 1; ; size *= 2 {
		for group := range slices.Chunk(hosts, 2*size) {
			if slices.Min(group) != slices.Max(group) || size >= len(hosts) {
				return size
			}
		}
	}
}

// ReducerMembers lists the ranks that talk to the servers: the first of each group.
func (c *Cluster) ReducerMembers() (ranks []int) {
	for rank, size := 0, groupSize(c.Hosts); rank < len(c.Hosts); rank += size {
		ranks = append(ranks, rank)
	}
	return ranks
}

// ReducerChannels is the most lanes that a GPU uses towards the servers.
const ReducerChannels = 8

// ReducerMemory is the most that a server is asked to hold for a communicator's calls on one kind of memory.
const ReducerMemory = 1 << 30

// ReducerWindow is how many tiles a lane has with the servers at once, and their largest size. A lane has one for each server, but a long
// link has so many lanes that it needs fewer. Slow servers get more and smaller tiles, so that a sum need not wait long for one.
func (p *Planner) ReducerWindow() (tiles, tileBytes int) {
	const fewest, slow = 8, 100e6 / 8 // slow is in bytes a second from a member to a server
	lanes, smallest := cmp.Or(p.reducers.lanes, p.Lanes()), TileBytes(8*fewest)
	switch {
	case p.IsLong():
		tiles, tileBytes = max(MostLanes/lanes, 1), TileBytes(1)
	case p.reducers.Speed < slow*float64(p.reducers.Count):
		tiles, tileBytes = max(p.reducers.Count, 2*fewest), smallest
	default:
		tiles, tileBytes = max(p.reducers.Count, fewest), TileBytes(2*fewest)
	}
	// Once the other servers are lost, one may get every member's whole window. It also has buffers for each member, and the results.
	perLane := (ReducerMemory/(len(p.ReducerMembers())+1) - 2*TileBytes(1)) / lanes
	for tileBytes > smallest && tiles*tileBytes > perLane {
		tileBytes /= 2
	}
	return max(min(tiles, perLane/tileBytes), 1), tileBytes
}

// collNet sends each group's sum to the servers, and gets the whole sum back: 2 rounds, B.
func (m member) collNet(s *Schedule) {
	tiles, tileBytes := m.planner.ReducerWindow()
	s.Pieces, s.Depth, s.Width, s.Hops = tiles, max(tiles, leastDepth), tileBudget/tileBytes, 2
	size, servers := groupSize(m.hosts), peer(m.n)
	s.Wide = size > 1
	if size > 1 {
		s.LocalHops = 2
	}
	first := m.rank - m.rank%size
	switch {
	case m.rank == m.n:
		m.serveMembers(s, size)
		return
	case m.rank != first:
		for piece := range tiles {
			s.send(in(piece), peer(first))
		}
		for piece := range tiles {
			s.receive(first, out(piece))
		}
		return
	}
	var rest []Operand
	for rank := first + 1; rank < min(first+size, m.n); rank++ {
		rest = append(rest, peer(rank))
	}
	action := Accumulate
	if rest == nil {
		action = Copy
	}
	for piece := range tiles {
		s.add(action, in(piece), slices.Concat([]Operand{in(piece)}, rest), servers)
	}
	for piece := range tiles {
		s.add(Copy, out(piece), []Operand{servers}, append(slices.Clone(rest), out(piece))...)
	}
}

func (m member) serveMembers(s *Schedule, size int) {
	for piece := range s.Pieces {
		var from, to []Operand
		for rank := 0; rank < m.n; rank += size {
			from, to = append(from, Operand{Place: Peer, Index: rank, Partial: size > 1 && rank < m.n-1}), append(to, peer(rank))
		}
		s.add(Finish, in(piece), from, to...)
	}
}

// networkFor is the way between hosts, or that to the servers.
func (p *Planner) networkFor(a *Algorithm) Link {
	if !a.usesReducers() {
		return p.Network
	}
	link := *p.slowest()
	if link.Speed == 0 || p.reducers.Speed < link.Speed {
		link.Speed = p.reducers.Speed
	}
	return link
}
