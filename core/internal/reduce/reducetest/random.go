package reducetest

import (
	"encoding/binary"
	"math/rand/v2"

	"goccl/core/internal/reduce"
)

// specialOdds keeps most results finite even when dozens of ranks each contribute an element.
const specialOdds = 64

// Random returns count elements of type t. Floating-point magnitudes vary enough that the order of a sum shows in its
// result. A few elements are special: zeros, subnormals, extremes, infinities and NaNs.
func Random(rng *rand.Rand, t reduce.Type, count int) []byte {
	switch t {
	case reduce.Complex64:
		t, count = reduce.Float32, 2*count
	case reduce.Complex128:
		t, count = reduce.Float64, 2*count
	default:
	}
	size, specials := t.Size(), Specials(t)
	data := make([]byte, count*size+8) // each write is 8 bytes, and the next overwrites the excess
	for i := range count {
		value := ordinary(rng, t)
		if rng.IntN(specialOdds) == 0 {
			value = specials[rng.IntN(len(specials))]
		}
		binary.LittleEndian.PutUint64(data[i*size:], value)
	}
	return data[: count*size : count*size]
}

// Specials returns the bits of the values at the edges of t, which is not a complex type.
func Specials(t reduce.Type) []uint64 {
	sign := uint64(1) << (8*t.Size() - 1)
	magnitudes := []uint64{0, 1, 2, sign - 2, sign - 1}
	if fraction := fractionBits[t]; fraction != 0 {
		normal := uint64(1) << fraction
		one, infinity := sign/2-normal, sign-normal
		magnitudes = append(magnitudes, normal-1, normal, one-1, one, one+1, infinity-1, infinity, infinity+1)
	}
	values := make([]uint64, 0, 2*len(magnitudes))
	for _, magnitude := range magnitudes {
		values = append(values, magnitude, sign|magnitude)
	}
	return values
}

var fractionBits = [reduce.NumTypes]int{
	reduce.Float64: 52, reduce.Float32: 23, reduce.Float16: 10, reduce.BFloat16: 7,
	reduce.Float8E4M3: 3, reduce.Float8E5M2: 2,
}

func ordinary(rng *rand.Rand, t reduce.Type) uint64 {
	fraction := fractionBits[t]
	switch {
	case t == reduce.Bool:
		return rng.Uint64N(2) * (1 + rng.Uint64N(255))
	case fraction == 0:
		return rng.Uint64()
	}
	sign := uint64(1) << (8*t.Size() - 1)
	bias := sign>>(fraction+1) - 1
	spread := min(bias, 12)
	exponent := bias - spread + rng.Uint64N(2*spread+1)
	return rng.Uint64()&(sign|(1<<fraction-1)) | exponent<<fraction
}
