package sched

import (
	"slices"

	"goccl/core/internal/call"
	"goccl/core/internal/gpu/kernels"
	"goccl/core/internal/plan"
	"goccl/core/internal/reduce"
)

// program is this rank's schedule of one shape, as the kernel takes it. A ring or a tree has a version for each route, and
// the channels take those in turn.
type program struct {
	plan.Shape
	versions [][]kernels.Step
	pieces   int
	wide     bool
	oneShot  bool   // in LL, the kernel fuses its steps
	logged   uint16 // a bit for each protocol that it has run in

	// These are the same on all ranks, and are for one tile: the most that any rank has.
	hops, steps, operands, sends int
}

// programKey is all of a signature that its shapes depend on.
type programKey struct {
	kind                       call.Kind
	root                       int32
	narrow, average, prescaled bool
}

// candidates are the schedules that the user allows and the kernel can run. If there are none, they are those that keep
// the fixed order.
func (c *endpoint) candidates(s *call.Signature) []*program {
	key := programKey{s.Kind, s.Root, s.Type != reduce.Accumulator(s.Type), s.Op == reduce.Average, s.Op == reduce.PreMulSum}
	if known := c.programs[key]; known != nil {
		return known
	}
	var allowed, ordered []*program
	for _, e := range c.planner.Estimates(s) {
		if !e.Algorithm.OnGPU() {
			continue
		}
		p := c.compile(e.Shape)
		if p != nil && e.Candidate {
			allowed = append(allowed, p)
		}
		if p != nil && e.Algorithm.Ordered() {
			ordered = append(ordered, p)
		}
	}
	if allowed == nil {
		allowed = ordered
	}
	c.programs[key] = allowed
	return allowed
}

func (c *endpoint) shapeNamed(s *call.Signature, name string) plan.Shape {
	all := c.planner.Estimates(s)
	return all[slices.IndexFunc(all, func(e plan.Estimate) bool { return e.Algorithm.Name == name })].Shape
}

// compile returns nil, on every rank, for a shape that some rank's kernel could not run.
func (c *endpoint) compile(shape plan.Shape) *program {
	p := &program{Shape: shape}
	var inOrder []uint8
	for rank := range c.size {
		inOrder = append(inOrder, uint8(rank))
	}
	for rank := range c.size {
		s := c.planner.Schedule(shape, rank)
		if _, ok := encode(shape, s, inOrder, rank); !ok || s.Depth > kernels.Slots {
			return nil
		}
		operands, sends := 0, 0
		for _, step := range s.Steps {
			operands += len(step.From) + len(step.To)
			for _, to := range step.To {
				if to.Place == plan.Peer {
					sends++
				}
			}
		}
		p.pieces, p.wide, p.hops = s.Pieces, s.Wide, s.Hops
		p.steps, p.operands, p.sends = max(p.steps, len(s.Steps)), max(p.operands, operands), max(p.sends, sends)
	}
	p.oneShot = shape.Algorithm.Name == plan.Butterfly && c.size <= kernels.MostHeld && !p.wide
	orders := [][]uint8{inOrder}
	if shape.Algorithm.FollowsRoutes() {
		orders = nil
		for i := range min(c.route.ringCount, kernels.MaxSteps/p.steps) {
			orders = append(orders, c.route.ring(i))
		}
	}
	for _, order := range orders {
		place, placed := slices.Index(order, uint8(c.Rank)), shape
		if call.Rooted(shape.Algorithm.Kind) {
			placed.Root = int32(slices.Index(order, uint8(shape.Root)))
		}
		steps, _ := encode(placed, c.planner.Schedule(placed, place), order, c.Rank)
		p.versions = append(p.versions, steps)
	}
	return p
}

// encode takes a schedule whose ranks are places in an order. A step may have one operand of this rank's on each side, and
// none in scratch memory.
func encode(shape plan.Shape, s *plan.Schedule, order []uint8, rank int) (steps []kernels.Step, ok bool) {
	kind := shape.Algorithm.Kind
	block := func(o plan.Operand) uint8 {
		index := uint8(o.Index)
		if o.Place == plan.Input && call.SplitsInput(kind) || o.Place == plan.Output && call.SplitsOutput(kind) {
			index = order[index]
		}
		if o.Place == plan.Output {
			index += kernels.MaxPeers
		}
		return index
	}
	for _, step := range s.Steps {
		e := kernels.Step{Action: uint8(step.Action), Like: block(step.Like), Input: kernels.NoBlock, Output: kernels.NoBlock}
		for place, from := range step.From {
			switch {
			case from.Place == plan.Peer:
				e.From |= 1 << order[from.Index]
				e.Order |= uint64(place) << (4 * order[from.Index])
			case from.Place == plan.Scratch || e.Input != kernels.NoBlock:
				return nil, false
			default:
				e.Input = block(from)
				e.Order |= uint64(place) << (4 * rank)
			}
		}
		for _, to := range step.To {
			switch {
			case to.Place == plan.Peer:
				e.To |= 1 << order[to.Index]
			case to.Place == plan.Scratch || e.Output != kernels.NoBlock:
				return nil, false
			default:
				e.Output = block(to)
			}
		}
		steps = append(steps, e)
	}
	return steps, len(steps) <= kernels.MaxSteps
}
