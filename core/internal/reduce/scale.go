package reduce

import (
	"math"
	"math/bits"
	"unsafe"

	"goccl/core/internal/fault"
)

// ScaleBits returns PreMulSum's factor for elements of type t, as the bits of one Accumulator(t). Value points to one
// host element of type from, which is t or Float64. The thread's floating-point mode does not affect the result.
func ScaleBits(t Type, from Type, value unsafe.Pointer) (uint64, error) {
	switch {
	case !Defined(t, PreMulSum):
		return 0, fault.New(fault.InvalidArgument, "premulsum is not defined for %v", t)
	case from != t && from != Float64:
		return 0, fault.New(fault.InvalidArgument,
			"the scale is %v, but must be float64 or have the elements' type, %v", from, t)
	case value == nil:
		return 0, fault.New(fault.InvalidArgument, "the scale is a null pointer")
	}
	raw := element(unsafe.Slice((*byte)(value), from.Size()), 0, from.Size())
	if formats[t] != nil {
		return convert(raw, from, Accumulator(t)), nil
	}
	if from == t {
		return raw, nil
	}
	whole, ok := wholeNumber(raw, t)
	if !ok {
		return 0, fault.New(fault.InvalidArgument,
			"the scale is %v, but must be a whole number that fits %v", math.Float64frombits(raw), t)
	}
	return whole, nil
}

// wholeNumber converts a float64's bits to integer type t, if that is exact.
func wholeNumber(value uint64, t Type) (uint64, bool) {
	f := formats[Float64]
	negative := value&f.signBit() != 0
	magnitude, power := f.split(value &^ f.signBit())
	if magnitude == 0 {
		return 0, true
	}
	// Infinities and NaNs split into numbers of more than 64 bits.
	if power+bits.TrailingZeros64(magnitude) < 0 || power+bits.Len64(magnitude) > 64 {
		return 0, false
	}
	magnitude = magnitude << max(power, 0) >> max(-power, 0)
	largest := allOnes(t)
	if signed(t) {
		largest /= 2
	}
	if negative {
		return -magnitude & allOnes(t), signed(t) && magnitude <= largest+1
	}
	return magnitude, magnitude <= largest
}
