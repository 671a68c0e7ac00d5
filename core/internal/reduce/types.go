package reduce

import "fmt"

// Type is an element type. The first twelve have NCCL's values.
type Type uint8

// The element types.
const (
	Int8 Type = iota
	Uint8
	Int32
	Uint32
	Int64
	Uint64
	Float16
	Float32
	Float64
	BFloat16
	Float8E4M3
	Float8E5M2
	Int16
	Uint16
	Bool
	Complex64
	Complex128
	NumTypes
)

var types = [NumTypes]struct {
	name string
	size int
}{
	{"int8", 1}, {"uint8", 1}, {"int32", 4}, {"uint32", 4}, {"int64", 8}, {"uint64", 8},
	{"float16", 2}, {"float32", 4}, {"float64", 8}, {"bfloat16", 2}, {"float8_e4m3", 1}, {"float8_e5m2", 1},
	{"int16", 2}, {"uint16", 2}, {"bool", 1}, {"complex64", 8}, {"complex128", 16},
}

// Size is the number of bytes in one element.
func (t Type) Size() int { return types[t].size }

func (t Type) String() string {
	if t >= NumTypes {
		return fmt.Sprintf("type %d", uint8(t))
	}
	return types[t].name
}

// Accumulator is the type in which partial results of t are kept.
func Accumulator(t Type) Type {
	switch t {
	case Float16, BFloat16, Float8E4M3, Float8E5M2:
		return Float32
	default:
		return t
	}
}

// Op is a reduction operator. The first five have NCCL's values.
type Op uint8

// The operators.
const (
	Sum Op = iota
	Product
	Max
	Min
	Average
	BitAnd
	BitOr
	BitXor
	PreMulSum
	NumOps
)

var opNames = [NumOps]string{"sum", "product", "max", "min", "average", "and", "or", "xor", "premulsum"}

func (o Op) String() string {
	if o >= NumOps {
		return fmt.Sprintf("operator %d", uint8(o))
	}
	return opNames[o]
}

// Defined reports whether op has a meaning for t.
func Defined(t Type, op Op) bool {
	if t >= NumTypes || op >= NumOps {
		return false
	}
	switch t {
	case Complex64, Complex128:
		return op == Sum || op == Average
	case Bool:
		return op != Average && op != PreMulSum
	case Float16, Float32, Float64, BFloat16, Float8E4M3, Float8E5M2:
		return op <= Average || op == PreMulSum
	default:
		return true
	}
}

// Split is the number of operands, out of n > 1, in the left subtree of the fixed order: the largest power of two
// below n.
func Split(n int) int {
	p := 1
	for 2*p < n {
		p *= 2
	}
	return p
}

// Source is one operand of a Job.
type Source struct {
	Addr    uintptr
	Partial bool // it holds accumulators from an earlier Job, not a rank's input
}

// Job is one elementwise reduction of host memory. The caller keeps that memory alive, and off goroutine stacks.
type Job struct {
	Type  Type
	Op    Op
	Final bool   // finish the result (divide, round, fix NaNs) and store it as Type; otherwise store accumulators
	Count int    // elements in each source and destination
	Ranks int    // the divisor of Average
	Scale uint64 // PreMulSum's factor, as the bits of one Accumulator(Type); it scales each source that is not Partial

	// Sources are combined in the fixed order. Each destination gets the whole result, and may be the very memory of
	// a source of the same element size. Addresses need no alignment.
	Sources      []Source
	Destinations []uintptr
}
