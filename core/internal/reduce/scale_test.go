package reduce_test

import (
	"errors"
	"math"
	"math/big"
	"strings"
	"testing"
	"unsafe"

	"goccl/core/internal/fault"
	"goccl/core/internal/reduce"
)

func TestScaleBits(t *testing.T) {
	for _, c := range []struct {
		t, from     reduce.Type
		value, want uint64
	}{
		{reduce.Float16, reduce.Float16, 0x3800, 0x3f000000},
		{reduce.BFloat16, reduce.BFloat16, 0xc040, 0xc0400000},
		{reduce.Float8E4M3, reduce.Float8E4M3, 0x7e, 0x43e00000},
		{reduce.Float32, reduce.Float32, 1, 1},
		{reduce.BFloat16, reduce.Float64, math.Float64bits(0.1), 0x3dcccccd},
		{reduce.Float64, reduce.Float64, math.Float64bits(0.1), math.Float64bits(0.1)},
		{reduce.Int8, reduce.Int8, 0xfd, 0xfd},
		{reduce.Uint64, reduce.Uint64, math.MaxUint64, math.MaxUint64},
	} {
		got, err := reduce.ScaleBits(c.t, c.from, unsafe.Pointer(&pack(c.from, c.value)[0]))
		if got != c.want || err != nil {
			t.Errorf("%v %#x as a scale of %v is %#x, %v; want %#x", c.from, c.value, c.t, got, err, c.want)
		}
	}
}

func TestIntegerScalesMustBeExact(t *testing.T) {
	values := []float64{0, math.SmallestNonzeroFloat64, math.MaxFloat64, math.Inf(1), math.NaN()}
	for power := -2; power <= 66; power++ {
		edge := math.Ldexp(1, power)
		values = append(values, edge, edge-1, edge+1, edge+0.5, math.Nextafter(edge, 0))
	}
	for _, typ := range integers {
		for _, magnitude := range values {
			for _, value := range []float64{magnitude, -magnitude} {
				var want uint64
				fits := !math.IsNaN(value) && big.NewFloat(value).IsInt()
				if fits {
					whole, _ := big.NewFloat(value).Int(nil)
					want = integerBits(typ, whole)
					fits = integerValue(typ, want).Cmp(whole) == 0
				}
				got, err := reduce.ScaleBits(typ, reduce.Float64, unsafe.Pointer(&value))
				if fits && (got != want || err != nil) || !fits && !errors.Is(err, fault.InvalidArgument) {
					t.Errorf("%v as a scale of %v is %#x, %v", value, typ, got, err)
				}
			}
		}
	}
}

func TestScaleBitsRefusals(t *testing.T) {
	value := unsafe.Pointer(new(complex128))
	for _, c := range []struct {
		t, from reduce.Type
		value   unsafe.Pointer
		names   string
	}{
		{reduce.Float16, reduce.Float32, value, "float32"},
		{reduce.Float16, 200, value, "type 200"},
		{200, reduce.Float64, value, "type 200"},
		{reduce.Bool, reduce.Bool, value, "bool"},
		{reduce.Complex64, reduce.Float64, value, "complex64"},
		{reduce.Float32, reduce.Float32, nil, "null"},
	} {
		_, err := reduce.ScaleBits(c.t, c.from, c.value)
		if !errors.Is(err, fault.InvalidArgument) || !strings.Contains(err.Error(), c.names) {
			t.Errorf("a %v scale of %v: %v; want a refusal that names %q", c.from, c.t, err, c.names)
		}
	}
}
