package plan

import (
	"fmt"
	"slices"
	"strings"

	"github.com/pkg/errors"

	"goccl/core/internal/call"
	"goccl/core/internal/reduce"
)

// Check runs every rank's schedule on symbols, out of place and in place. It proves that each output is right and
// equal on all ranks, that only a rank scales its own input, and that nothing deadlocks when a link holds only the
// schedule's Depth of messages. It reports whether the fixed order of reduction is kept.
//
// If the algorithm uses reducing servers, their schedule follows the ranks'.
//
// One run is a proof for all timings, since a step's result never depends on when it runs; and for all counts, since
// links are empty after each tile and both ends of a message agree on its length.
func Check(shape Shape, schedules []*Schedule) (ordered bool, err error) {
	for _, s := range schedules {
		if s.Pieces != schedules[0].Pieces || s.Wide != schedules[0].Wide || s.Width != schedules[0].Width ||
			s.Depth != schedules[0].Depth {
			return false, errors.New("ranks cut their buffers differently")
		}
	}
	ordered = true
	for _, inPlace := range []bool{false, true} {
		sim := newSimulation(shape, schedules, inPlace)
		if err := sim.run(); err != nil {
			return false, err
		}
		kept, err := sim.verify()
		if err != nil {
			return false, errors.Wrapf(err, "in place: %t", inPlace)
		}
		ordered = ordered && kept
	}
	return ordered, nil
}

// value stands for the contents of a block: which inputs it holds, and how they were combined.
type value struct {
	part    part
	ranks   []int  // whose inputs it holds, sorted
	formula string // and how they were combined, such as "((0+1)+2)"
	madeBy  Action // Copy for an input as it was given

	forwarded bool // as a message, it is for its receiver to pass on
}

// part identifies data of one length: a piece, or a block from one rank or to one rank. An unused field is -1.
type part struct{ from, to int }

type location struct {
	rank  int
	place Place
	index int
}

// simulation runs every rank's schedule on symbolic values.
type simulation struct {
	Shape
	kind      call.Kind
	ranks     int // the parties that have buffers
	schedules []*Schedule
	inPlace   bool
	memory    map[location]value
	links     map[[2]int][]value // by sender and receiver
}

func newSimulation(shape Shape, schedules []*Schedule, inPlace bool) *simulation {
	sim := &simulation{Shape: shape, kind: shape.Algorithm.Kind, schedules: schedules, inPlace: inPlace,
		memory: map[location]value{}, links: map[[2]int][]value{}}
	sim.ranks = len(schedules)
	if shape.Algorithm.usesReducers() {
		sim.ranks--
	}
	for rank := range schedules {
		for block := range sim.blocks(rank, Input) {
			sim.memory[sim.locate(rank, in(block))] = leaf(rank, sim.partOf(rank, in(block)))
		}
	}
	return sim
}

func leaf(rank int, p part) value {
	return value{part: p, ranks: []int{rank}, formula: fmt.Sprint(rank)}
}

// blocks is how many blocks a rank's input or output has.
func (sim *simulation) blocks(rank int, place Place) int {
	switch {
	case rank >= sim.ranks, place == Input && !call.HasInput(sim.kind, rank == int(sim.Root)),
		place == Output && !call.HasOutput(sim.kind, rank == int(sim.Root)):
		return 0
	case place == Input && call.SplitsInput(sim.kind), place == Output && call.SplitsOutput(sim.kind):
		return len(sim.schedules)
	default:
		return max(sim.schedules[rank].Pieces, 1)
	}
}

func (sim *simulation) partOf(rank int, o Operand) part {
	from, to := rank, o.Index
	if o.Place == Output {
		from, to = o.Index, rank
	}
	switch splitsIn, splitsOut := call.SplitsInput(sim.kind), call.SplitsOutput(sim.kind); {
	case splitsIn && splitsOut:
		return part{from, to}
	case splitsIn:
		return part{-1, to}
	case splitsOut:
		return part{from, -1}
	default:
		return part{-1, o.Index}
	}
}

// locate lays the output over the input, as NCCL's in-place forms do.
func (sim *simulation) locate(rank int, o Operand) location {
	if !sim.inPlace || o.Place == Scratch {
		return location{rank, o.Place, o.Index}
	}
	splitsIn, splitsOut := call.SplitsInput(sim.kind), call.SplitsOutput(sim.kind)
	if o.Place == Input && splitsOut && !splitsIn || o.Place == Output && splitsIn && !splitsOut {
		return location{rank, Input, rank}
	}
	return location{rank, Input, o.Index}
}

func (sim *simulation) run() error {
	next := make([]int, len(sim.schedules))
	for moved := true; moved; {
		moved = false
		for rank, s := range sim.schedules {
			for ; next[rank] < len(s.Steps) && sim.ready(rank, s.Steps[next[rank]]); next[rank]++ {
				if err := sim.perform(rank, s.Steps[next[rank]]); err != nil {
					return errors.Wrapf(err, "rank %d, step %q", rank, s.Steps[next[rank]])
				}
				moved = true
			}
		}
	}
	var stuck []string
	for rank, s := range sim.schedules {
		if next[rank] < len(s.Steps) {
			stuck = append(stuck, fmt.Sprintf("rank %d waits at %q", rank, s.Steps[next[rank]]))
		}
	}
	if stuck != nil {
		return errors.Errorf("deadlock: %s", strings.Join(stuck, "; "))
	}
	for ends, queue := range sim.links {
		if len(queue) > 0 {
			return errors.Errorf("rank %d never receives a message from rank %d", ends[1], ends[0])
		}
	}
	return nil
}

func (sim *simulation) ready(rank int, step Step) bool {
	empty := func(o Operand) bool { return o.Place == Peer && len(sim.links[[2]int{o.Index, rank}]) == 0 }
	full := func(o Operand) bool {
		return o.Place == Peer && len(sim.links[[2]int{rank, o.Index}]) == sim.schedules[rank].Depth
	}
	return !slices.ContainsFunc(step.From, empty) && !slices.ContainsFunc(step.To, full)
}

// repeatsPeer reports whether a step needs two messages of one link at once.
func repeatsPeer(operands []Operand) bool {
	seen := map[int]bool{}
	for _, o := range operands {
		if o.Place == Peer {
			if seen[o.Index] {
				return true
			}
			seen[o.Index] = true
		}
	}
	return false
}

func (sim *simulation) exists(rank int, o Operand) bool {
	return o.Place <= Output && o.Index >= 0 && o.Index < sim.blocks(rank, o.Place)
}

func (sim *simulation) perform(rank int, step Step) error {
	if len(step.From) == 0 || step.Action == Copy && len(step.From) > 1 || repeatsPeer(step.From) || repeatsPeer(step.To) {
		return errors.New("malformed step")
	}
	forwards := step.Like.Place == Peer
	if forwards != step.From[0].Forwarded || forwards && step.Action != Copy || !forwards && !sim.exists(rank%sim.ranks, step.Like) {
		return errors.New("the step's length is not known")
	}
	sources := make([]value, len(step.From))
	for i, o := range step.From {
		v, err := sim.read(rank, o, step.Action)
		if err != nil {
			return err
		}
		if !forwards && v.part != sim.partOf(rank, step.Like) {
			return errors.Errorf("%v is another part of the buffer than %v", o, step.Like)
		}
		sources[i] = v
	}
	result := combine(sources)
	if step.Action != Copy {
		result.madeBy = step.Action
	}
	for _, o := range step.To {
		if err := sim.write(rank, o, result); err != nil {
			return err
		}
	}
	return nil
}

func (sim *simulation) read(rank int, o Operand, action Action) (value, error) {
	var v value
	var ok bool
	if o.Place == Peer {
		ends := [2]int{o.Index, rank}
		v, ok = sim.links[ends][0], true
		sim.links[ends] = sim.links[ends][1:]
	} else {
		v, ok = sim.memory[sim.locate(rank, o)]
	}
	switch {
	case !ok:
		return v, errors.Errorf("%v holds nothing", o)
	case o.Place == Peer && o.Forwarded != v.forwarded:
		return v, errors.Errorf("the two ends of %v disagree on whether it is passed on", o)
	case o.Partial != (v.madeBy == Accumulate) || o.Partial && action == Copy:
		return v, errors.Errorf("%v is read as the wrong type", o)
	case action != Copy && v.madeBy == Finish && !sim.Rounded:
		return v, errors.Errorf("%v was rounded already", o)
	case action != Copy && v.madeBy == Finish:
		v.formula = "round" + v.formula
	case action != Copy && v.madeBy == Copy && sim.Prescaled && v.ranks[0] != rank:
		return v, errors.Errorf("%v would be scaled by another rank's factor", o)
	}
	return v, nil
}

func (sim *simulation) write(rank int, o Operand, v value) error {
	switch o.Place {
	case Peer:
		if o.Index == rank || o.Index < 0 || o.Index >= len(sim.schedules) {
			return errors.Errorf("cannot send to %v", o)
		}
		ends := [2]int{rank, o.Index}
		v.forwarded = o.Forwarded
		sim.links[ends] = append(sim.links[ends], v)
	case Scratch:
		if o.Index < 0 || o.Index >= sim.schedules[rank].Cells {
			return errors.Errorf("there is no %v", o)
		}
		sim.memory[location{rank, Scratch, o.Index}] = v
	default:
		if o.Place == Input || !sim.exists(rank, o) || v.madeBy == Accumulate || v.part != sim.partOf(rank, o) {
			return errors.Errorf("cannot write this to %v", o)
		}
		sim.memory[sim.locate(rank, o)] = v
	}
	if v.madeBy == Accumulate && !sim.schedules[rank].Wide {
		return errors.New("accumulators in a schedule that is not Wide")
	}
	return nil
}

// combine applies the fixed order.
func combine(values []value) value {
	if len(values) == 1 {
		return values[0]
	}
	split := reduce.Split(len(values))
	left, right := combine(values[:split]), combine(values[split:])
	ranks := slices.Concat(left.ranks, right.ranks)
	slices.Sort(ranks)
	// Operators commute exactly, so a formula is written with its lowest rank first.
	if right.ranks[0] < left.ranks[0] {
		left, right = right, left
	}
	return value{part: left.part, ranks: ranks, formula: "(" + left.formula + "+" + right.formula + ")"}
}

func (sim *simulation) verify() (ordered bool, err error) {
	ordered = true
	seen := map[part]string{}
	for rank := range sim.schedules {
		for block := range sim.blocks(rank, Output) {
			p := sim.partOf(rank, out(block))
			got, want := sim.memory[sim.locate(rank, out(block))], sim.expected(p)
			if got.part != p || got.madeBy != want.madeBy || !slices.Equal(got.ranks, want.ranks) {
				return false, errors.Errorf("wrong result: rank %d has %q in %v, not %q",
					rank, got.formula, out(block), want.formula)
			}
			if other, ok := seen[p]; ok && other != got.formula {
				return false, errors.Errorf("unequal bits: rank %d has %q where another has %q", rank, got.formula, other)
			}
			seen[p] = got.formula
			ordered = ordered && got.formula == want.formula
		}
	}
	return ordered, nil
}

func (sim *simulation) expected(p part) value {
	switch {
	case call.Reduces(sim.kind):
		inputs := make([]value, sim.ranks)
		for rank := range inputs {
			inputs[rank] = leaf(rank, p)
		}
		sum := combine(inputs)
		sum.madeBy = Finish
		return sum
	case p.from >= 0:
		return leaf(p.from, p)
	default:
		return leaf(int(sim.Root), p)
	}
}
