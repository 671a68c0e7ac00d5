package plan

import (
	"fmt"
	"strings"
)

// Place is where an operand lies.
type Place uint8

// The places.
const (
	Input   Place = iota // block Index of the call's input
	Output               // block Index of its output
	Scratch              // cell Index of this rank's own memory, which holds one tile
	Peer                 // the next message from, or to, rank Index
)

// Operand is a slice that a step reads or writes.
type Operand struct {
	Place   Place
	Partial bool // as a source, it holds accumulators and not elements
	Index   int

	// Forwarded marks, at both of its ends, a message that its receiver only passes on. That rank does not know its length.
	Forwarded bool
}

var scratch = Operand{Place: Scratch}

func in(block int) Operand  { return Operand{Place: Input, Index: block} }
func out(block int) Operand { return Operand{Place: Output, Index: block} }
func peer(rank int) Operand { return Operand{Place: Peer, Index: rank} }

func (o Operand) partial() Operand {
	o.Partial = true
	return o
}

func (o Operand) String() string {
	name := fmt.Sprint([]string{"in", "out", "scratch", "rank"}[o.Place], o.Index)
	if o.Partial {
		return name + "'"
	}
	return name
}

// Action is what a step makes of its sources.
type Action uint8

// The actions. A reduction combines its sources in the fixed order of package reduce.
const (
	Copy       Action = iota // one source of elements, unchanged
	Accumulate               // reduce to accumulators
	Finish                   // reduce to elements
)

// Step waits until all its sources have arrived and all its destinations have room, then gives each destination the
// result. It names a peer at most once on each side.
type Step struct {
	Action   Action
	From, To []Operand

	// Like is an Input or Output block that is as long as the operands. In a step whose source is Forwarded, its Place is Peer,
	// and its Index counts such steps.
	Like Operand
}

func (s Step) String() string {
	list := func(operands []Operand) string { return strings.Trim(fmt.Sprint(operands), "[]") }
	return fmt.Sprintf("%s %s -> %s", []string{"copy", "accumulate", "finish"}[s.Action], list(s.From), list(s.To))
}

// Schedule is one rank's part in a collective.
type Schedule struct {
	Steps []Step

	// Pieces is the number of blocks into which the buffers of an all-reduce, a reduce or a broadcast are cut. It is
	// zero for other collectives, whose blocks are the caller's.
	Pieces int

	// Wide says that some rank sends accumulators, so that every rank must size its tiles for them.
	Wide bool

	Width int // about how many messages a rank has in flight for each tile; TileBytes follows from it
	Depth int // how many unread messages from one rank to another the runner must allow
	Cells int // of scratch memory; unlike the rest, it differs between ranks

	// Hops and LocalHops count the messages on the longest path: those that may cross hosts, and those that never do.
	Hops, LocalHops int

	countStep func(Step) // if set, it gets each step in place of Steps; see member.countStep
}

const leastDepth = 2

// addHops counts one trip up or down a tree, or round a ring. A hierarchical trip also has a hop inside a host.
func (s *Schedule) addHops(hops int, hierarchical bool) {
	s.Hops += hops
	if hierarchical {
		s.LocalHops++
	}
}

func (s *Schedule) String() string {
	var text strings.Builder
	for _, step := range s.Steps {
		fmt.Fprintln(&text, step)
	}
	return text.String()
}

func (s *Schedule) add(action Action, like Operand, from []Operand, to ...Operand) {
	if step := (Step{Action: action, From: from, To: to, Like: like}); s.countStep != nil {
		s.countStep(step)
	} else {
		s.Steps = append(s.Steps, step)
	}
}

// send copies one of this rank's blocks.
func (s *Schedule) send(block Operand, to ...Operand) { s.add(Copy, block, []Operand{block}, to...) }

// receive copies a message into an output block.
func (s *Schedule) receive(from int, block Operand) { s.add(Copy, block, []Operand{peer(from)}, block) }

// prescale rewrites a reduction for PreMulSum. Each rank knows only its own factor, so it scales its input before sending it,
// and sends accumulators.
func (s *Schedule) prescale() {
	s.Wide = true
	for i := range s.Steps {
		step := &s.Steps[i]
		if step.Action == Copy {
			if step.From[0].Place == Input {
				step.Action = Accumulate
			}
			continue
		}
		for j, source := range step.From {
			step.From[j].Partial = source.Place != Input
		}
	}
}

// round rewrites a reduction so that each partial result is rounded to an element.
func (s *Schedule) round() {
	s.Wide = false
	for i := range s.Steps {
		step := &s.Steps[i]
		if step.Action == Accumulate {
			step.Action = Finish
		}
		for j := range step.From {
			step.From[j].Partial = false
		}
	}
}
