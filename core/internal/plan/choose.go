package plan

import (
	"math/bits"
	"slices"

	"goccl/core/internal/call"
	"goccl/core/internal/reduce"
)

// Banned is what NCCL_ALGO rules out, by collective. The zero value allows everything.
type Banned [call.EndKind]NameSet

// Rules is what the user allows: NCCL_ALGO and GOCCL_REPRODUCIBLE. The zero value is the default. All ranks must hold
// equal values, so it is comparable, and encoding/binary can carry it.
type Rules struct {
	Banned   Banned
	AnyOrder bool
}

// RulesOf takes the values of NCCL_ALGO and GOCCL_REPRODUCIBLE.
func RulesOf(banned Banned, reproducible bool) Rules {
	return Rules{Banned: banned, AnyOrder: !reproducible}
}

// permitsOrder reports whether the algorithm's order of reduction is acceptable. Only GOCCL_REPRODUCIBLE=0 admits
// another order. NCCL_ALGO never does, since programs name NCCL's tree in order to get reproducible results.
func (r *Rules) permitsOrder(a *Algorithm) bool { return a.Ordered() || r.AnyOrder }

// OnlyRoutes reports whether the rules leave a collective at least one algorithm, and only rings and trees.
func (r *Rules) OnlyRoutes(kind call.Kind) bool {
	found := false
	for _, a := range algorithms {
		if a.Kind != kind || a.usesReducers() || r.Banned[kind].Has(a.Name) || !r.permitsOrder(a) {
			continue
		}
		if !a.FollowsRoutes() {
			return false
		}
		found = true
	}
	return found
}

// Planner chooses and makes a communicator's schedules. One goroutine at a time may use it.
type Planner struct {
	Cluster
	rules    Rules
	reducers Reducers
	byHost   *grouping
	choices  [call.EndKind][]*profile
	known    map[Shape]*profile
}

// NewPlanner is cheap. The planner works out the costs of a collective's algorithms when it is first asked for that
// collective.
func NewPlanner(cluster Cluster, rules Rules) *Planner {
	return &Planner{Cluster: cluster, rules: rules, byHost: byHost(cluster.Hosts), known: map[Shape]*profile{}}
}

// shapes lists a collective's algorithms. One that has a hierarchical form is listed in both forms if the cluster has several
// hosts, and some host has several ranks.
func (p *Planner) shapes(kind call.Kind) (shapes []Shape) {
	withReducers := p.reducers.Count > 0 && kind != call.Barrier
	if kind == call.Barrier {
		kind = call.AllReduce
	}
	for _, a := range algorithms {
		if a.Kind != kind || a.traits&forwards != 0 && !p.Forwards || a.usesReducers() && !withReducers {
			continue
		}
		shape := Shape{Algorithm: a, Loose: call.Reduces(kind) && (!a.Ordered() || p.rules.AnyOrder && a.hasHierarchicalForm())}
		shapes = append(shapes, shape)
		if hosts := len(p.byHost.teams); a.hasHierarchicalForm() && 1 < hosts && hosts < len(p.Hosts) {
			shape.Hierarchical = true
			shapes = append(shapes, shape)
		}
	}
	return shapes
}

// prefer keeps the items that pass, or all of them if none does.
func prefer[T any](items []T, passes func(T) bool) []T {
	if !slices.ContainsFunc(items, passes) {
		return items
	}
	return slices.DeleteFunc(items, func(item T) bool { return !passes(item) })
}

// Obeys reports whether NCCL_ALGO leaves the collective an algorithm whose order is permitted. If not, the algorithms
// that it names are ignored for this collective.
func (p *Planner) Obeys(kind call.Kind) bool {
	return slices.ContainsFunc(p.shapes(kind), func(s Shape) bool {
		return p.rules.permitsOrder(s.Algorithm) && !p.rules.Banned[kind].Has(s.Algorithm.Name)
	})
}

// candidates are what the cost model chooses from. The order of reduction is a requirement. NCCL_ALGO and the limit on
// connections are preferences, each of which is dropped if it would leave nothing.
func (p *Planner) candidates(kind call.Kind) []*profile {
	if p.choices[kind] != nil {
		return p.choices[kind]
	}
	banned := p.rules.Banned[kind]
	shapes := slices.DeleteFunc(p.shapes(kind), func(s Shape) bool { return !p.rules.permitsOrder(s.Algorithm) })
	shapes = prefer(shapes, func(s Shape) bool { return !banned.Has(s.Algorithm.Name) })
	shapes = prefer(shapes, func(s Shape) bool {
		return s.Hierarchical && !banned.Has(HierarchicalForm) || !s.Hierarchical && !banned.Has(FlatForm)
	})
	var profiles []*profile
	for _, shape := range shapes {
		profiles = append(profiles, p.measure(shape))
	}
	p.choices[kind] = prefer(profiles, func(c *profile) bool { return c.connections <= MostConnections(len(p.Hosts)) })
	return p.choices[kind]
}

// MostConnections is the limit on how many ranks of other hosts one rank talks to. A schedule that needs more is chosen only
// if every candidate does.
func MostConnections(ranks int) int { return radix * bits.Len(uint(ranks-1)) }

// nominalBlock is the size that Choose assumes when the ranks' blocks may differ, since all ranks must choose alike.
const nominalBlock = 256 << 10

// Choose picks the schedule for a call. It looks only at what all ranks agree on, and allocates only at a collective's
// first call.
func (p *Planner) Choose(s *call.Signature) Shape {
	if s.Bits != 0 { // Any other schedule would round a value at each hop.
		return Shape{Algorithm: find(s.Kind, Direct)}
	}
	bytes := float64(s.Count) * float64(s.Type.Size())
	if s.Count == call.Uneven || s.Kind == call.AllToAll {
		bytes = nominalBlock
	}
	var best Shape
	var least float64
	for i, c := range p.candidates(s.Kind) {
		shape := c.shapeFor(s)
		if time := p.predict(c, bytes, widening(shape, s)); i == 0 || time < least {
			best, least = shape, time
		}
	}
	return best
}

// shapeFor completes the profile's shape with what depends on the call.
func (c *profile) shapeFor(s *call.Signature) Shape {
	shape := c.Shape
	shape.Root, shape.Prescaled = s.Root, s.Op == reduce.PreMulSum
	// An average is divided once, at the end, so its sums must not overflow on the way.
	shape.Rounded = shape.Loose && s.Type != reduce.Accumulator(s.Type) && !shape.Prescaled && s.Op != reduce.Average
	return shape
}

// widening is the base-2 logarithm of how much larger than its elements a call's partial results are.
func widening(shape Shape, s *call.Signature) int {
	if shape.Rounded {
		return 0
	}
	return bits.Len(uint(reduce.Accumulator(s.Type).Size()/s.Type.Size())) - 1
}

// Estimate is what the cost model says of one way to run a call.
type Estimate struct {
	Shape
	Seconds     float64
	Sent        float64 // bytes, by the rank that sends most
	Crossing    float64 // bytes into or out of the busiest host
	Rounds      int
	Connections int  // to other hosts, of the rank that has most
	Named       bool // NCCL_ALGO allows its algorithm
	Permitted   bool // GOCCL_REPRODUCIBLE accepts its order of reduction
	Candidate   bool // Choose considers it
}

// Estimates predicts the cost of every algorithm for a call, including those that the rules leave out.
func (p *Planner) Estimates(s *call.Signature) (all []Estimate) {
	candidates := p.candidates(s.Kind)
	for _, shape := range p.shapes(s.Kind) {
		c := p.measure(shape)
		shape = c.shapeFor(s)
		bytes, wide := float64(s.Count)*float64(s.Type.Size()), widening(shape, s)
		all = append(all, Estimate{
			Shape: shape, Seconds: p.predict(c, bytes, wide), Rounds: c.hops + c.localHops, Connections: c.connections,
			Sent: c.block(bytes) * c.sent[wide], Crossing: c.block(bytes) * c.crossing[wide], Candidate: slices.Contains(candidates, c),
			Named: !p.rules.Banned[s.Kind].Has(shape.Algorithm.Name), Permitted: p.rules.permitsOrder(shape.Algorithm),
		})
	}
	return all
}
