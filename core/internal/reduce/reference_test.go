package reduce_test

import (
	"bytes"
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"goccl/core/internal/reduce"
)

// encode writes values, which must be exact, as elements of t. A complex element takes two.
func encode(t reduce.Type, values ...float64) []byte {
	switch t {
	case reduce.Complex64:
		t = reduce.Float32
	case reduce.Complex128:
		t = reduce.Float64
	default:
	}
	var bits []uint64
	for _, value := range values {
		if t == reduce.Bool || slices.Contains(integers, t) {
			bits = append(bits, uint64(int64(value)))
		} else {
			bits = append(bits, reduce.Convert(math.Float64bits(value), reduce.Float64, t))
		}
	}
	return pack(t, bits...)
}

func TestKnownAnswers(t *testing.T) {
	nan, inf, negativeZero := math.NaN(), math.Inf(1), math.Copysign(0, -1)
	for _, c := range []struct {
		t     reduce.Type
		op    reduce.Op
		ranks []float64
		want  float64
	}{
		{reduce.BFloat16, reduce.Sum, []float64{256, 1, 1, 1, 1, 1, 1, 1}, 264},
		{reduce.Float16, reduce.Sum, []float64{2048, 1, 1, 1}, 2052},
		{reduce.Float16, reduce.Average, []float64{60000, 60000}, 60000},
		{reduce.Float16, reduce.Sum, []float64{60000, 60000}, inf},
		{reduce.Float32, reduce.Sum, []float64{1e8, 1, -1e8, 1}, 0},
		{reduce.Float32, reduce.Sum, []float64{1e8, 1, -1e8, 1, 1}, 1},
		{reduce.Float32, reduce.Sum, []float64{1e8, 0, 0, 0, -1e8, 0, 1}, 0},
		{reduce.Float32, reduce.Sum, []float64{0x1p-149, 0x1p-149}, 0x1p-148},
		{reduce.Float32, reduce.Sum, []float64{inf, -inf}, nan},
		{reduce.Float32, reduce.Sum, []float64{negativeZero}, negativeZero},
		{reduce.Float32, reduce.Average, []float64{5, 0, 0}, 0x1.aaaaaap0}, // times a third gives 0x1.aaaaacp0
		{reduce.Float32, reduce.Min, []float64{0, negativeZero, 0}, negativeZero},
		{reduce.Float64, reduce.Max, []float64{negativeZero, 0, negativeZero}, 0},
		{reduce.Float8E4M3, reduce.Sum, []float64{448, 448}, 448},
		{reduce.Float8E5M2, reduce.Product, []float64{-1024, 1024}, -57344},
		{reduce.Int32, reduce.Average, []float64{-3, 0}, -1},
		{reduce.Int8, reduce.Average, []float64{100, 100}, -28},
		{reduce.Int8, reduce.Average, append(make([]float64, 127), -128), -1},
		{reduce.Uint8, reduce.Average, append(make([]float64, 256), 255), 0},
		{reduce.Int8, reduce.Max, []float64{-1, 1}, 1},
		{reduce.Uint8, reduce.Max, []float64{255, 1}, 255},
		{reduce.Int64, reduce.Min, []float64{1, -1}, -1},
		{reduce.Int16, reduce.Sum, []float64{32767, 1}, -32768},
		{reduce.Uint16, reduce.Sum, []float64{65535, 2}, 1},
		{reduce.Uint32, reduce.Sum, []float64{1<<32 - 1, 2}, 1},
		{reduce.Uint64, reduce.Sum, []float64{1 << 62, 1 << 62, 1 << 62, 1 << 62, 7}, 7},
		{reduce.Uint8, reduce.Product, []float64{17, 16}, 16},
		{reduce.Int32, reduce.BitAnd, []float64{12, 10}, 8},
		{reduce.Int32, reduce.BitOr, []float64{12, 10}, 14},
		{reduce.Int32, reduce.BitXor, []float64{12, 10}, 6},
		{reduce.Bool, reduce.Sum, []float64{128, 0, 128}, 1},
		{reduce.Bool, reduce.Sum, []float64{0, 0}, 0},
		{reduce.Bool, reduce.Sum, []float64{7}, 1},
		{reduce.Bool, reduce.Product, []float64{16, 16}, 1},
		{reduce.Bool, reduce.Product, []float64{1, 0}, 0},
		{reduce.Bool, reduce.BitAnd, []float64{1, 2}, 1},
		{reduce.Bool, reduce.BitXor, []float64{1, 2}, 0},
		{reduce.Bool, reduce.BitXor, []float64{1, 2, 4}, 1},
	} {
		p := problem{t: c.t, op: c.op}
		for _, value := range c.ranks {
			p.inputs = append(p.inputs, bytes.Repeat(encode(c.t, value), ragged(c.t)))
		}
		p.compare(t, "reference", p.want(), bytes.Repeat(encode(c.t, c.want), ragged(c.t)))
		p.check(t)
	}
}

func TestElementsAndComplexPartsAddSeparately(t *testing.T) {
	for _, typ := range []reduce.Type{reduce.Int32, reduce.Float32, reduce.Complex64, reduce.Complex128} {
		p := problem{t: typ, op: reduce.Sum, inputs: [][]byte{
			encode(typ, 1, 2, 3, 4), encode(typ, 5, 6, 7, 8), encode(typ, 9, 0, 1, 2), encode(typ, 3, 4, 5, 6),
		}}
		p.compare(t, "reference", p.want(), encode(typ, 18, 12, 16, 20))
		p.check(t)
	}
}

func TestANaNOnAnyRankGivesTheFixedNaN(t *testing.T) {
	for typ, nan := range map[reduce.Type]uint64{
		reduce.Float64: 0x7ff8000000000000, reduce.Float32: 0x7fc00000, reduce.Float16: 0x7e00,
		reduce.BFloat16: 0x7fc0, reduce.Float8E4M3: 0x7f, reduce.Float8E5M2: 0x7e,
	} {
		for op := range reduce.Average + 1 {
			for rank := range 5 {
				p := problem{t: typ, op: op, inputs: slices.Repeat([][]byte{encode(typ, 2)}, 5)}
				p.inputs[rank] = pack(typ, math.MaxUint64)
				p.compare(t, "reference", p.want(), pack(typ, nan))
				p.check(t)
			}
		}
	}
}

// The square of 1+ε needs more bits than the type has. Fused with the addition, they would survive.
func TestPreMulSumRoundsEachProduct(t *testing.T) {
	for typ, factor := range map[reduce.Type]float64{reduce.Float32: 1 + 0x1p-13, reduce.Float64: 1 + 0x1p-30} {
		p := problem{t: typ, op: reduce.PreMulSum, scale: word(encode(typ, factor))}
		for _, value := range []float64{factor, -factor} {
			p.inputs = append(p.inputs, bytes.Repeat(encode(typ, value), ragged(typ)))
		}
		p.compare(t, "reference", p.want(), make([]byte, len(p.inputs[0])))
		p.check(t)
	}
}

func TestEachRankHasItsOwnScale(t *testing.T) {
	typ := reduce.BFloat16
	p := problem{t: typ, op: reduce.PreMulSum, inputs: [][]byte{encode(typ, 3), encode(typ, 10)}}
	scales := []uint64{word(encode(reduce.Float32, 2)), word(encode(reduce.Float32, 0.5))}
	p.compare(t, "reference", reduce.Reference(typ, p.op, p.inputs, scales), encode(typ, 11))
}

func TestOffsetDoesNotMatter(t *testing.T) {
	const offset, count = 1001, 37
	eachDefined(func(rng *rand.Rand, typ reduce.Type, op reduce.Op) {
		whole := randomProblem(rng, typ, op, 3, 4*offset)
		part := problem{t: typ, op: op, scale: whole.scale}
		window := func(data []byte) []byte { return data[offset*typ.Size():][:count*typ.Size()] }
		for _, input := range whole.inputs {
			part.inputs = append(part.inputs, window(input))
		}
		long, short := make([]byte, len(whole.inputs[0])), make([]byte, len(part.inputs[0]))
		whole.job(whole.inputs, [][]byte{long}).Run()
		part.job(part.inputs, [][]byte{short}).Run()
		part.compare(t, "within a longer job", window(long), short)
		whole.compare(t, "whole", long, whole.want())
	})
}
