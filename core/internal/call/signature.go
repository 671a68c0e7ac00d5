package call

import (
	"cmp"
	"fmt"
	"math"
	"strings"

	"goccl/core/internal/fault"
	"goccl/core/internal/reduce"
)

// Uneven as a Signature's Count means that its blocks may differ in length. Their counts are compared pair by pair,
// where the data moves.
const Uneven = -1

// Signature is what the ranks in a call must agree on. Fields that its Kind does not take are zero. It holds no
// pointers, so it can lie in shared memory.
type Signature struct {
	Count int64 // elements in one block, or Uneven; the signals of a WaitSignal
	Root  int32 // the root, or the peer of a Send or Recv
	Tag   int32 // of a message
	Kind  Kind
	Type  reduce.Type
	Op    reduce.Op
	CUDA  bool
	Bits  uint8 // in which a quantized reduction sends each value; 0 if it is exact

	// Of is set in the calls by which a GPU runs a quantized reduction. Their Tag is the low bits of its count.
	Of Whole
}

// Whole is the reduction of which a call is a part.
type Whole struct {
	Kind Kind
	Type reduce.Type
	Op   reduce.Op
}

// Part returns the signature of a part of s, all but its type and its count. Ranks that disagree on s disagree on each of its parts.
func (s Signature) Part(kind Kind) Signature {
	return Signature{Kind: kind, CUDA: s.CUDA, Bits: s.Bits, Tag: int32(s.Count & math.MaxInt32), Of: Whole{s.Kind, s.Type, s.Op}}
}

// asMade returns the call as the program made it.
func (s Signature) asMade() Signature {
	if s.Of.Kind == 0 {
		return s
	}
	return Signature{Count: int64(s.Tag), Kind: s.Of.Kind, Type: s.Of.Type, Op: s.Of.Op, CUDA: s.CUDA, Bits: s.Bits}
}

func (s Signature) String() string {
	s = s.asMade()
	var args []string
	add := func(format string, values ...any) { args = append(args, fmt.Sprintf(format, values...)) }
	switch {
	case s.Kind == Barrier || s.Kind == Signal:
	case s.Kind == WaitSignal:
		add("count=%d", s.Count)
	case s.Count == Uneven:
		add("uneven counts, type=%v", s.Type)
	default:
		add("count=%d, type=%v", s.Count, s.Type)
	}
	if Reduces(s.Kind) {
		add("op=%v", s.Op)
	}
	if s.Bits != 0 {
		add("bits=%d", s.Bits)
	}
	switch {
	case Rooted(s.Kind):
		add("root=%d", s.Root)
	case Delivers(s.Kind):
		add("to=%d, tag=%d", s.Root, s.Tag)
	case PointToPoint(s.Kind) && s.Root == AnyRank:
		add("from=any, tag=%d", s.Tag)
	case PointToPoint(s.Kind):
		add("from=%d, tag=%d", s.Root, s.Tag)
	}
	if s.CUDA {
		add("memory=cuda")
	}
	return fmt.Sprintf("%v(%s)", s.Kind, strings.Join(args, ", "))
}

// Difference names the first field on which two ranks' signatures disagree, or is empty. A Send agrees with its Recv.
func Difference(a, b Signature) string {
	if a.Of.Kind != 0 || b.Of.Kind != 0 {
		if field := Difference(a.asMade(), b.asMade()); field != "" {
			return field
		}
	}
	paired := PointToPoint(a.Kind) && PointToPoint(b.Kind)
	switch {
	case !paired && a.Kind != b.Kind:
		return "the operation"
	case a.CUDA != b.CUDA:
		return "the kind of memory"
	case a.Type != b.Type:
		return "the type"
	case a.Count != b.Count && a.Count != Uneven && b.Count != Uneven:
		return "the count"
	case a.Op != b.Op:
		return "the operator"
	case a.Bits != b.Bits:
		return "the bits"
	case !paired && a.Root != b.Root:
		return "the root"
	default:
		return ""
	}
}

// Record is a call that a rank made.
type Record struct {
	Signature
	Rank int
	Seq  uint64 // counts a communicator's collectives on one kind of memory from 1; zero for Send and Recv
}

func (r Record) String() string {
	if r.Seq == 0 {
		return r.Signature.String()
	}
	return fmt.Sprintf("call %d, %v", r.Seq, r.Signature)
}

// Agree reports whether two ranks' calls can be parts of one. In a gather or a scatter, only the root knows the length
// of another rank's block.
func Agree(a, b Record) bool {
	if (a.Kind == Gather || a.Kind == Scatter) && a.Rank != int(a.Root) && b.Rank != int(a.Root) {
		a.Count = Uneven
	}
	return Difference(a.Signature, b.Signature) == ""
}

// Mismatch is the error for two calls that should have agreed. It reads the same on both ranks, and blames neither.
func Mismatch(a, b Record) error {
	if b.Rank < a.Rank {
		a, b = b, a
	}
	where := fmt.Sprintf("at call %d", min(a.Seq, b.Seq))
	if PointToPoint(a.Kind) {
		where = "of a message"
	}
	return fault.New(fault.Mismatch, "ranks disagree on %s %s\n  rank %d: %v\n  rank %d: %v\n"+advice,
		cmp.Or(Difference(a.Signature, b.Signature), "the counts"), where, a.Rank, a.Signature, b.Rank, b.Signature)
}

// Unmatched is the error for a collective for which another rank has no matching call to show. instead says what that rank
// did.
func Unmatched(made Record, other int, instead string) error {
	return fault.New(fault.Mismatch, "ranks disagree at call %d\n  rank %d: %v\n  rank %d: %s\n"+advice,
		made.Seq, made.Rank, made.Signature, other, instead)
}

const advice = "This communicator has failed. Make these calls match on every rank."

// CaptureMismatch is the error for a call that only one of two ranks captured in a CUDA graph.
func CaptureMismatch(captured, eager Record) error {
	return fault.New(fault.Mismatch, "ranks disagree on graph capture\n  rank %d: %v, captured\n"+
		"  rank %d: %v, not captured\nThis communicator has failed. Capture a call on every rank or on none.",
		captured.Rank, captured, eager.Rank, eager)
}
