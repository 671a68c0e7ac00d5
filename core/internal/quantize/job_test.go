package quantize

import (
	"math/rand/v2"
	"slices"
	"testing"
	"unsafe"

	"goccl/core/internal/reduce"
	"goccl/core/internal/reduce/reducetest"
)

func address[T any](s []T) uintptr { return uintptr(unsafe.Pointer(&s[0])) }

// These lie outside any stack, as a Job needs.
var input, feedback, output, encoded = make([]float32, 5000), make([]float32, 5000), make([]float32, 5000), make([]byte, 6000)

func step(j *Job, all []uintptr) {
	j.Encode(all[0], address(input), address(feedback), len(input))
	j.SumAndEncode(all[0], all, address(feedback), len(input))
	j.Finish(address(output), all, len(input))
}

func fill(scale float64) {
	rng := rand.New(rand.NewPCG(1, 2))
	for i := range input {
		input[i], feedback[i] = float32(scale*rng.NormFloat64()), 0
	}
}

func TestTheThreadsModeChangesNothing(t *testing.T) {
	j, all := &Job{Bits: 4, Type: reduce.Float32, Ranks: 1}, []uintptr{address(encoded)}
	fill(1e-38) // so that many values are subnormal
	step(j, all)
	want := slices.Concat(output, feedback)
	for name, mode := range reducetest.HostileModes() {
		clear(feedback)
		if kept := reducetest.InMode(mode, func() { step(j, all) }); !kept || !slices.Equal(slices.Concat(output, feedback), want) {
			t.Errorf("%s changes the result, or is not kept", name)
		}
	}
}

func BenchmarkThreeSteps(b *testing.B) {
	j, all := &Job{Bits: 8, Type: reduce.Float32, Ranks: 1}, []uintptr{address(encoded)}
	fill(1)
	b.SetBytes(int64(4 * len(input)))
	for b.Loop() {
		step(j, all)
	}
}
