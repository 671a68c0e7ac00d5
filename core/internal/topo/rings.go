package topo

import "slices"

// ringSearch looks for as many rings as the NVLinks can carry at once. A ring takes one link, in one direction, for each
// of its hops. The problem is hard in general, so the search has a fixed number of steps: every rank gets the same answer.
type ringSearch struct {
	direct   [][]int // links left, by sender and receiver
	up, down []int   // links left to and from the switches

	open         bool    // look for one path, which need not close
	steps, most  int     // steps left; the most rings to look for
	rings, found [][]int // the rings so far; the best set so far
}

const ringSteps = 200_000

// nvlinkRings returns none if the links do not make a ring of all the GPUs.
func nvlinkRings(gpus []Device, most int) [][]int { return search(gpus, &ringSearch{most: most}, 0) }

// nvlinkPath is one ring that need not close, or nil.
func nvlinkPath(gpus []Device, first int) []int {
	return slices.Concat(search(gpus, &ringSearch{most: 1, open: true}, first)...)
}

func search(gpus []Device, s *ringSearch, first int) [][]int {
	s.steps = ringSteps
	for _, a := range gpus {
		row, degree := make([]int, len(gpus)), a.switchLinks()
		s.up = append(s.up, degree)
		s.down = append(s.down, degree)
		for i, b := range gpus {
			if a.Node != b.Node {
				row[i] = directLinks(a.Node, b.Node)
				degree += row[i]
			}
		}
		s.direct = append(s.direct, row)
		s.most = min(s.most, degree)
	}
	if s.most > 0 {
		s.extend([]int{first})
	}
	return s.found
}

// extend tries every way to continue a path, and reports whether the search is over.
func (s *ringSearch) extend(path []int) bool {
	s.steps--
	if s.steps < 0 {
		return true
	}
	last := path[len(path)-1]
	if len(path) == len(s.direct) && s.open {
		s.found = [][]int{path}
		return true
	}
	if len(path) == len(s.direct) {
		return s.hop(last, 0, func() bool {
			s.rings = append(s.rings, slices.Clone(path))
			defer func() { s.rings = s.rings[:len(s.rings)-1] }()
			if len(s.rings) > len(s.found) {
				s.found = slices.Clone(s.rings)
			}
			return len(s.found) == s.most || s.extend([]int{0})
		})
	}
	for next := range s.direct {
		if !slices.Contains(path, next) && s.hop(last, next, func() bool { return s.extend(append(path, next)) }) {
			return true
		}
	}
	return false
}

// hop takes a link between two GPUs, if one is left, calls then, and puts the link back. It returns then's result, or false.
func (s *ringSearch) hop(from, to int, then func() bool) bool {
	taken := []*int{&s.direct[from][to]}
	if *taken[0] == 0 {
		taken = []*int{&s.up[from], &s.down[to]}
	}
	if slices.ContainsFunc(taken, func(left *int) bool { return *left == 0 }) {
		return false
	}
	for _, left := range taken {
		*left--
	}
	over := then()
	for _, left := range taken {
		*left++
	}
	return over
}

// nearestRing always goes on to the nearest GPU that is left. In a tree that crosses each link once in each direction.
func nearestRing(gpus []Device, first int) []int {
	ring, left := []int{first}, []int(nil)
	for gpu := range gpus {
		if gpu != first {
			left = append(left, gpu)
		}
	}
	for len(left) > 0 {
		from := gpus[ring[len(ring)-1]].Node
		next := slices.MinFunc(left, func(a, b int) int {
			return int(Between(from, gpus[a].Node).Level) - int(Between(from, gpus[b].Node).Level)
		})
		ring = append(ring, next)
		left = slices.DeleteFunc(left, func(g int) bool { return g == next })
	}
	return ring
}
