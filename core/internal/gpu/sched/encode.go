package sched

// This file turns a schedule into a program. That includes naming the connections, on which both of their ends must agree.

import (
	"math/bits"
	"slices"

	"goccl/core/internal/call"
	"goccl/core/internal/gpu/conn"
	"goccl/core/internal/gpu/kernels"
	"goccl/core/internal/plan"
	"goccl/internal/align"
)

// leastDepth is that of a connection. It lets a sender work ahead.
const leastDepth = 4

// link is a connection before its size is known.
type link struct {
	peer    int
	sends   bool
	readers conn.Readers
}

// encoder makes one program.
type encoder struct {
	*program
	terms *terms
	rank  int

	links    []link       // as the operands number them at first
	numbers  map[link]int // the reverse
	messages map[link]int // the most in one tile of any version
	depth    int          // that the schedule asks for
}

func (t *terms) encode(l *plan.Load, multicast bool, rank int, proxied func(peer int) bool) *program {
	p := &program{Load: *l, multicast: multicast, lanes: t.lanesFor(l.Algorithm), starts: []uint32{0}}
	e := &encoder{program: p, terms: t, rank: rank, numbers: map[link]int{}, messages: map[link]int{}}
	orders := t.orders
	if !l.Algorithm.FollowsRoutes() {
		orders = [][]int{nil}
	}
	for _, order := range orders {
		e.addVersion(order)
	}
	e.nameConnections(proxied)
	return p
}

// schedule returns a rank's, with its ranks and blocks taken from an order unless that is nil, and with steps that the kernel can run.
func (e *encoder) schedule(order []int, rank int) (s *plan.Schedule, narrowed bool) {
	shape, kind := e.Shape, e.Algorithm.Kind
	if order != nil {
		rank = slices.Index(order, rank)
		if call.Rooted(kind) {
			shape.Root = int32(slices.Index(order, int(shape.Root)))
		}
	}
	s = e.terms.planner.Schedule(shape, rank)
	for i := 0; order != nil && i < len(s.Steps); i++ {
		rename := func(o plan.Operand) plan.Operand {
			if o.Place == plan.Peer || o.Place == plan.Input && call.SplitsInput(kind) || o.Place == plan.Output && call.SplitsOutput(kind) {
				o.Index = order[o.Index]
			}
			return o
		}
		step := &s.Steps[i]
		step.Like, step.From, step.To = rename(step.Like), mapOperands(step.From, rename), mapOperands(step.To, rename)
	}
	if shape.Prescaled {
		scaleInputs(s)
	}
	cells := s.Cells
	s.Narrow(kernels.MaxOperands)
	return s, s.Cells > cells
}

func mapOperands(list []plan.Operand, f func(plan.Operand) plan.Operand) []plan.Operand {
	mapped := make([]plan.Operand, len(list))
	for i, o := range list {
		mapped[i] = f(o)
	}
	return mapped
}

// scaleInputs puts a step that applies PreMulSum's factor before each that reads this rank's input.
func scaleInputs(s *plan.Schedule) {
	scaled := plan.Operand{Place: plan.Scratch, Index: s.Cells, Partial: true}
	s.Cells++
	var steps []plan.Step
	for _, step := range s.Steps {
		if i := slices.IndexFunc(step.From, func(o plan.Operand) bool { return o.Place == plan.Input }); i >= 0 {
			steps = append(steps, plan.Step{Action: kernels.Scale, From: []plan.Operand{step.From[i]}, To: []plan.Operand{scaled}, Like: step.Like})
			step.From = slices.Clone(step.From)
			step.From[i] = scaled
		}
		steps = append(steps, step)
	}
	s.Steps = steps
}

// readersOf lists the ranks that read one slot in a sender's step. It is empty unless there are several.
func (e *encoder) readersOf(sender int, step *plan.Step) (readers []int) {
	for _, o := range step.To {
		if e.multicast && o.Place == plan.Peer && e.terms.sharesHostMemory(sender, o.Index) {
			readers = append(readers, o.Index)
		}
	}
	if len(readers) < 2 {
		return nil
	}
	return readers
}

// arrivals lists, for each message from a sender to this rank, who reads its slot. It is nil if this rank reads them all alone.
func (e *encoder) arrivals(order []int, sender int) (all []conn.Readers) {
	if !e.multicast || !e.terms.sharesHostMemory(sender, e.rank) {
		return nil
	}
	s, _ := e.schedule(order, sender)
	for i := range s.Steps {
		if slices.ContainsFunc(s.Steps[i].To, func(o plan.Operand) bool { return o.Place == plan.Peer && o.Index == e.rank }) {
			all = append(all, conn.ReadersOf(e.readersOf(sender, &s.Steps[i])))
		}
	}
	return all
}

func (e *encoder) addVersion(order []int) {
	s, narrowed := e.schedule(order, e.rank)
	e.depth, e.cellBytes = s.Depth, max(e.cellBytes, e.terms.tileBytes[kernels.Simple])
	if narrowed && !s.Wide { // Its tiles are not sized for accumulators, but those cells hold them.
		e.cellBytes = 4 * e.terms.tileBytes[kernels.Simple]
	}
	if 2*s.Depth <= leastDepth || len(e.terms.infos) <= 8 { // Deeper connections to many ranks would take much memory.
		e.paired = 1
	}
	if e.Algorithm.Name == plan.CollNet { // The servers have room for one tile of each piece.
		e.paired = 0
	}
	e.scratchBytes = max(e.scratchBytes, s.Cells*e.cellBytes<<e.paired)

	counts, expected := map[link]int{}, map[int][]conn.Readers{}
	add := func(o plan.Operand, l link, flags uint8) {
		if o.Partial && !l.sends {
			flags |= kernels.Partial
		}
		if o.Forwarded {
			flags |= kernels.EveryChannel
		}
		if o.Place == plan.Peer {
			counts[l]++
			o.Index, e.messages[l] = e.number(l), max(e.messages[l], counts[l])
		}
		e.operands = append(e.operands, kernels.Operand{Index: uint16(o.Index), Place: uint8(o.Place), Flags: flags})
	}
	for _, step := range s.Steps {
		e.steps = append(e.steps, kernels.Step{
			Operands: uint32(len(e.operands)), Like: kernels.Operand{Index: uint16(step.Like.Index), Place: uint8(step.Like.Place)},
			Sources: uint8(len(step.From)), Destinations: uint8(len(step.To)), Action: uint8(step.Action),
		})
		if step.Like.Place == plan.Peer { // The kernel keeps each forwarded block's length.
			e.scratchBytes = max(e.scratchBytes, align.Up(8*(step.Like.Index+1), 128))
		}
		for _, o := range step.From {
			l := link{peer: o.Index}
			if _, known := expected[o.Index]; o.Place == plan.Peer && !known {
				expected[o.Index] = e.arrivals(order, o.Index)
			}
			if next := expected[o.Index]; o.Place == plan.Peer && len(next) > 0 {
				l.readers, expected[o.Index] = next[0], next[1:]
			}
			add(o, l, 0)
		}
		readers := e.readersOf(e.rank, &step)
		for _, o := range step.To {
			l, flags := link{peer: o.Index, sends: true}, uint8(0)
			if o.Place == plan.Peer && slices.Contains(readers, o.Index) {
				l.readers = conn.ReadersOf(readers)
				if o.Index != readers[0] {
					flags = kernels.SharesSlot
				}
			}
			add(o, l, flags)
		}
	}
	e.starts = append(e.starts, uint32(len(e.steps)))
}

func (e *encoder) number(l link) int {
	if _, known := e.numbers[l]; !known {
		e.numbers[l], e.links = len(e.links), append(e.links, l)
	}
	return e.numbers[l]
}

// nameConnections numbers the links anew, with those that send to a proxy first.
func (e *encoder) nameConnections(proxied func(peer int) bool) {
	t, renumbered := e.terms, make([]uint16, len(e.links))
	for _, first := range []bool{true, false} {
		for i, l := range e.links {
			if (l.sends && proxied(l.peer)) != first {
				continue
			}
			depth := max(min(e.depth, e.messages[l])<<e.paired, leastDepth)
			g := kernels.Geometry{Lanes: e.lanes, Depth: 1 << bits.Len(uint(depth-1)), SlotBytes: t.slotBytes, LinesAt: t.linesAt[kernels.LL]}
			if l.peer < len(t.infos) {
				g = g.Covering(t.planner.InFlightBetween(e.rank, l.peer), t.tileBytes[kernels.Simple])
			}
			if l.readers != (conn.Readers{}) { // One reader must not wipe lines that another has yet to read, so it has none.
				g.SlotBytes = g.LinesAt
			}
			renumbered[i], e.keys = uint16(len(e.keys)), append(e.keys, conn.Key{Peer: l.peer, Sends: l.sends, Geometry: g, Readers: l.readers})
		}
		if first {
			e.proxied = len(e.keys)
		}
	}
	for i := range e.operands {
		if o := &e.operands[i]; plan.Place(o.Place) == plan.Peer {
			o.Index = renumbered[o.Index]
		}
	}
}
