package bench

import (
	"encoding/binary"
	"fmt"
	"math"
	"math/bits"
	"strconv"
	"strings"
)

// An element is a type of data. The benchmark's values are small whole numbers of the type's unit, which is 1 for an
// integer and the smallest normal number for a float. So their sums are exact in any order, are never subnormal, and
// have the most room to grow.
type element struct {
	name     string // torch's
	aliases  string
	width    int64 // bytes
	exponent int   // bits; 0 for an integer
}

var float32Element = element{"float32", "float f32 fp32", 4, 8}

var elements = []element{
	{"int8", "i8", 1, 0}, {"uint8", "u8", 1, 0}, {"int32", "int i32", 4, 0}, {"uint32", "u32", 4, 0},
	{"int64", "i64", 8, 0}, {"uint64", "u64", 8, 0},
	{"float16", "half f16 fp16", 2, 5}, float32Element, {"float64", "double f64 fp64", 8, 11},
	{"bfloat16", "bf16", 2, 8}, {"float8_e4m3fn", "float8e4m3 f8e4m3 e4m3", 1, 4}, {"float8_e5m2", "f8e5m2 e5m2", 1, 5},
}

func (e element) names() []string { return append([]string{e.name}, strings.Fields(e.aliases)...) }

func (e element) isFloat() bool { return e.exponent > 0 }

// precision is the number of significant bits.
func (e element) precision() int {
	if e.isFloat() {
		return int(8*e.width) - e.exponent
	}
	return int(8*e.width) - 2
}

// limitBits bounds the sum of all ranks' inputs, at 1<<limitBits units.
func (e element) limitBits() int { return min(e.precision(), 10) }

// headroom is how often a sum can double before a float overflows, or an integer's low bits are shifted out.
func (e element) headroom() int {
	if e.isFloat() {
		return 1<<e.exponent - 3 - e.limitBits()
	}
	return e.precision()
}

// append encodes units<<doublings, which the type must hold exactly.
func (e element) append(data []byte, units uint64, doublings int) []byte {
	encoded := units << doublings
	if e.isFloat() && units != 0 {
		fraction, top := e.precision()-1, bits.Len64(units)-1
		encoded = uint64(1+top+doublings)<<fraction | (units-1<<top)<<fraction>>top
	}
	return binary.LittleEndian.AppendUint64(data, encoded)[:len(data)+int(e.width)]
}

// format shows the element at the start of data.
func (e element) format(data []byte) string {
	var word [8]byte
	copy(word[:e.width], data)
	encoded := binary.LittleEndian.Uint64(word[:])
	if encoded == math.MaxUint64>>(64-8*e.width) {
		return "unwritten"
	}
	if !e.isFloat() {
		return strconv.FormatUint(encoded, 10)
	}
	fraction := e.precision() - 1
	exponent := int(encoded >> fraction & (1<<e.exponent - 1))
	units := math.Ldexp(float64(encoded&(1<<fraction-1)), -fraction)
	if exponent > 0 {
		units = math.Ldexp(1+units, exponent-1)
	}
	if encoded>>(8*e.width-1) != 0 {
		units = -units
	}
	return fmt.Sprintf("%v*2^%d", units, 2-1<<(e.exponent-1))
}
