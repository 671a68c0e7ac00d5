package reduce

import "math"

// Reference reduces one input a rank, slowly and plainly. It defines the bits that every kernel must produce. Only
// PreMulSum reads scales: one a rank, as bits of Accumulator(t). Op must be Defined for t.
func Reference(t Type, op Op, inputs [][]byte, scales []uint64) []byte {
	switch t {
	case Complex64:
		t = Float32
	case Complex128:
		t = Float64
	default:
	}
	size := t.Size()
	result := make([]byte, len(inputs[0]))
	operands := make([]uint64, len(inputs))
	for i := range len(result) / size {
		for rank, input := range inputs {
			operands[rank] = widen(t, element(input, i, size))
			if op == PreMulSum {
				operands[rank] = combine(t, Product, operands[rank], scales[rank])
			}
		}
		setElement(result, i, size, finish(t, op, fold(t, op, operands), len(inputs)))
	}
	return result
}

// widen turns an element into an accumulator.
func widen(t Type, value uint64) uint64 {
	switch {
	case t == Bool:
		return min(value, 1)
	case t != Accumulator(t):
		return convert(value, t, Accumulator(t))
	default:
		return value
	}
}

// fold combines the operands in the fixed order.
func fold(t Type, op Op, operands []uint64) uint64 {
	if len(operands) == 1 {
		return operands[0]
	}
	left := Split(len(operands))
	return combine(t, op, fold(t, op, operands[:left]), fold(t, op, operands[left:]))
}

// combine applies op to two accumulators. Operands travel as bits, so no compiler can fuse two steps.
func combine(t Type, op Op, a, b uint64) uint64 {
	switch accumulator := Accumulator(t); {
	case accumulator == Float32:
		x, y := math.Float32frombits(uint32(a)), math.Float32frombits(uint32(b))
		return uint64(math.Float32bits(arithmetic(op, x, y)))
	case accumulator == Float64:
		return math.Float64bits(arithmetic(op, math.Float64frombits(a), math.Float64frombits(b)))
	case op == BitAnd:
		return a & b
	case op == BitOr, t == Bool && op == Sum:
		return a | b
	case op == BitXor:
		return a ^ b
	case signed(t):
		return uint64(arithmetic(op, signExtend(t, a), signExtend(t, b))) & allOnes(t)
	default:
		return arithmetic(op, a, b) & allOnes(t)
	}
}

// arithmetic relies on Go's min and max, which propagate NaN and put -0 below +0.
func arithmetic[T float32 | float64 | int64 | uint64](op Op, a, b T) T {
	switch op {
	case Product:
		return a * b
	case Max:
		return max(a, b)
	case Min:
		return min(a, b)
	default:
		return a + b
	}
}

// finish turns the last accumulator into an element.
func finish(t Type, op Op, value uint64, ranks int) uint64 {
	if op == Average {
		value = divide(Accumulator(t), value, ranks)
	}
	if formats[t] != nil {
		return convert(value, Accumulator(t), t)
	}
	return value
}

func divide(t Type, sum uint64, ranks int) uint64 {
	switch {
	case t == Float32:
		return uint64(math.Float32bits(math.Float32frombits(uint32(sum)) / float32(ranks)))
	case t == Float64:
		return math.Float64bits(math.Float64frombits(sum) / float64(ranks))
	case signed(t):
		return uint64(signExtend(t, sum) / int64(ranks))
	default:
		return sum / uint64(ranks)
	}
}

func signExtend(t Type, value uint64) int64 {
	unused := 64 - 8*t.Size()
	return int64(value<<unused) >> unused
}
