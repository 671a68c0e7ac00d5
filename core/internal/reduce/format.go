package reduce

import (
	"math"
	"math/bits"
)

// format describes a binary floating-point type. Its methods use integers alone, because they may run on a thread
// whose floating-point mode belongs to the application.
type format struct {
	exponent, fraction int    // field widths
	largest            uint64 // the largest finite magnitude
	infinity           uint64 // zero if there is none
	nan                uint64 // the one NaN that goccl produces
	saturates          bool   // what is too large, infinity included, becomes largest
}

var formats = [NumTypes]*format{
	Float64:    {11, 52, 0x7fefffffffffffff, 0x7ff0000000000000, 0x7ff8000000000000, false},
	Float32:    {8, 23, 0x7f7fffff, 0x7f800000, 0x7fc00000, false},
	Float16:    {5, 10, 0x7bff, 0x7c00, 0x7e00, false},
	BFloat16:   {8, 7, 0x7f7f, 0x7f80, 0x7fc0, false},
	Float8E4M3: {4, 3, 0x7e, 0, 0x7f, true},
	Float8E5M2: {5, 2, 0x7b, 0x7c, 0x7e, true},
}

func (f *format) signBit() uint64 { return 1 << (f.exponent + f.fraction) }

// leastPower is the base-2 logarithm of the smallest subnormal.
func (f *format) leastPower() int { return 2 - 1<<(f.exponent-1) - f.fraction }

func (f *format) overflow() uint64 {
	if f.saturates {
		return f.largest
	}
	return f.infinity
}

// split writes a finite magnitude as significand × 2^power.
func (f *format) split(magnitude uint64) (significand uint64, power int) {
	binade := max(magnitude>>f.fraction, 1) - 1
	return magnitude - binade<<f.fraction, f.leastPower() + int(binade)
}

// round returns the magnitude nearest to significand × 2^power, ties to even.
func (f *format) round(significand uint64, power int) uint64 {
	if significand == 0 {
		return 0
	}
	unit := max(power+bits.Len64(significand)-1-f.fraction, f.leastPower()) // the power of the last place kept
	if dropped := unit - power; dropped <= 0 {
		significand <<= -dropped
	} else {
		dropped = min(dropped, 63)
		significand = (significand + (1<<(dropped-1) - 1) + significand>>dropped&1) >> dropped
	}
	// The leading bit, and any carry out of the fraction, add themselves to the exponent field.
	magnitude := uint64(unit-f.leastPower())<<f.fraction + significand
	if magnitude > f.largest {
		return f.overflow()
	}
	return magnitude
}

// convert rounds the bits of one floating-point type to another's, to nearest even.
func convert(value uint64, source, target Type) uint64 {
	from, to := formats[source], formats[target]
	var sign uint64
	if value&from.signBit() != 0 {
		sign = to.signBit()
	}
	switch magnitude := value &^ from.signBit(); {
	case magnitude <= from.largest:
		return sign | to.round(from.split(magnitude))
	case magnitude == from.infinity:
		return sign | to.overflow()
	default:
		return to.nan
	}
}

func signed(t Type) bool { return t == Int8 || t == Int16 || t == Int32 || t == Int64 }

// allOnes is the mask of one element's bits.
func allOnes(t Type) uint64 { return math.MaxUint64 >> (64 - 8*t.Size()) }

// element reads the i-th little-endian value of size bytes.
func element(data []byte, i, size int) (value uint64) {
	for k, b := range data[i*size:][:size] {
		value |= uint64(b) << (8 * k)
	}
	return value
}

func setElement(data []byte, i, size int, value uint64) {
	for k := range size {
		data[i*size+k] = byte(value >> (8 * k))
	}
}
