package reduce_test

import (
	"math"
	"math/big"
	"math/rand/v2"
	"slices"
	"testing"

	"goccl/core/internal/reduce"
)

var (
	narrowFloats = []reduce.Type{reduce.Float16, reduce.BFloat16, reduce.Float8E4M3, reduce.Float8E5M2}
	integers     = []reduce.Type{
		reduce.Int8, reduce.Int16, reduce.Int32, reduce.Int64,
		reduce.Uint8, reduce.Uint16, reduce.Uint32, reduce.Uint64,
	}
)

// published restates each narrow format, sharing nothing with the package's table.
var published = map[reduce.Type]struct {
	fraction, bias int
	largest        float64
	nan            uint64
}{
	reduce.Float16:    {10, 15, 65504, 0x7e00},
	reduce.BFloat16:   {7, 127, 0x1.fep127, 0x7fc0},
	reduce.Float8E4M3: {3, 7, 448, 0x7f},
	reduce.Float8E5M2: {2, 15, 57344, 0x7e},
}

// magnitudeValue is the textbook value of a magnitude's bits, as if there were no infinity or NaN.
func magnitudeValue(t reduce.Type, bits uint64) *big.Float {
	f := published[t]
	exponent, fraction := int(bits>>f.fraction), bits%(1<<f.fraction)
	if exponent > 0 {
		fraction += 1 << f.fraction
	}
	value := new(big.Float).SetUint64(fraction)
	return value.SetMantExp(value, max(exponent, 1)-f.bias-f.fraction)
}

// Walks up each format: every value must convert both ways, and every midpoint must divide its two neighbours.
func TestNarrowConversions(t *testing.T) {
	for _, typ := range narrowFloats {
		f, sign := published[typ], uint64(1)<<(8*typ.Size()-1)
		rounds := func(value float32, want uint64) {
			t.Helper()
			bits := uint64(math.Float32bits(value))
			got, negated := reduce.Convert(bits, reduce.Float32, typ), reduce.Convert(bits|1<<31, reduce.Float32, typ)
			if got != want || negated != sign|want {
				t.Fatalf("±%g rounds to %v %#x and %#x, want magnitude %#x", value, typ, got, negated, want)
			}
		}
		widens := func(bits uint64, want float32) {
			t.Helper()
			for bits, want := range map[uint64]float32{bits: want, sign | bits: -want} {
				if got := reduce.Convert(bits, typ, reduce.Float32); got != uint64(math.Float32bits(want)) {
					t.Fatalf("%v %#x widens to %#x, want %g", typ, bits, got, want)
				}
			}
		}
		infinity := float32(math.Inf(1))
		var bits uint64
		for last := false; !last; bits++ {
			exact := magnitudeValue(typ, bits)
			value, _ := exact.Float32()
			last = float64(value) == f.largest
			widens(bits, value)
			rounds(value, bits)

			next := bits + 1
			if last && typ.Size() == 1 {
				next = bits
			}
			sum := new(big.Float).Add(exact, magnitudeValue(typ, bits+1))
			midpoint, _ := sum.SetMantExp(sum, -1).Float32()
			rounds(math.Nextafter32(midpoint, 0), bits)
			rounds(midpoint, min(bits+bits%2, next))
			rounds(math.Nextafter32(midpoint, infinity), next)
			if last {
				rounds(math.MaxFloat32, next)
				rounds(infinity, next)
			}
		}
		if typ != reduce.Float8E4M3 {
			widens(bits, infinity)
			bits++
		}
		for ; bits < sign; bits++ {
			if got := reduce.Convert(sign|bits, typ, reduce.Float32); got != 0x7fc00000 {
				t.Fatalf("%v NaN %#x widens to %#x", typ, sign|bits, got)
			}
		}
		for _, nan := range []uint64{0x7f800001, 0x7fc00000, 0xffffffff} {
			if got := reduce.Convert(nan, reduce.Float32, typ); got != f.nan {
				t.Errorf("NaN %#x becomes %v %#x, want %#x", nan, typ, got, f.nan)
			}
		}
	}
}

func TestFloat64RoundsToFloat32(t *testing.T) {
	rng := rand.New(rand.NewPCG(1, 2))
	for range 100_000 {
		// Clearing low bits makes ties common.
		fraction := rng.Uint64() >> 12 &^ (1<<rng.IntN(52) - 1)
		value := math.Ldexp(math.Float64frombits(0x3ff<<52|fraction), rng.IntN(320)-170)
		want, _ := big.NewFloat(value).Float32()
		got := reduce.Convert(math.Float64bits(value), reduce.Float64, reduce.Float32)
		if got != uint64(math.Float32bits(want)) {
			t.Fatalf("%x rounds to %#x, want %x", value, got, want)
		}
	}
}

func modulus(t reduce.Type) *big.Int { return new(big.Int).Lsh(big.NewInt(1), uint(8*t.Size())) }

func integerValue(t reduce.Type, bits uint64) *big.Int {
	value := new(big.Int).SetUint64(bits)
	if slices.Contains(integers[:4], t) && value.Bit(8*t.Size()-1) == 1 {
		value.Sub(value, modulus(t))
	}
	return value
}

func integerBits(t reduce.Type, value *big.Int) uint64 {
	return new(big.Int).Mod(value, modulus(t)).Uint64()
}
