package reduce_test

import (
	"math"
	"math/rand/v2"
	"runtime/debug"
	"testing"
	"unsafe"

	"goccl/core/internal/reduce"
	"goccl/core/internal/reduce/reducetest"
)

// withoutCollector keeps the runtime's own floating-point arithmetic off a thread that traps.
func withoutCollector(t *testing.T) {
	percent := debug.SetGCPercent(-1)
	t.Cleanup(func() { debug.SetGCPercent(percent) })
}

func TestRunIgnoresAndKeepsTheThreadsMode(t *testing.T) {
	withoutCollector(t)
	eachDefined(func(rng *rand.Rand, typ reduce.Type, op reduce.Op) {
		p := randomProblem(rng, typ, op, 3, 4*ragged(typ)+1)
		for _, input := range p.inputs {
			for i := range len(input) / 2 {
				if i%typ.Size() >= typ.Size()/2 {
					input[i] = 0 // half of the elements are tiny
				}
			}
		}
		want, got := p.want(), make([]byte, len(p.inputs[0]))
		job := p.job(p.inputs, [][]byte{got})
		for name, mode := range reducetest.HostileModes() {
			for _, set := range instructionSets {
				clear(got)
				if !reducetest.InMode(mode, func() { set.Run(job) }) {
					t.Fatalf("%v, %s: mode %q was changed", p, set.Name, name)
				}
				p.compare(t, set.Name+" in mode "+name, got, want)
			}
		}
	})
}

func TestScaleBitsIgnoresTheThreadsMode(t *testing.T) {
	withoutCollector(t)
	for _, value := range []float64{0.1, 0.7, -0.1, 1e-40, 1e300} {
		for name, mode := range reducetest.HostileModes() {
			var got uint64
			var err error
			reducetest.InMode(mode, func() {
				got, err = reduce.ScaleBits(reduce.Float32, reduce.Float64, unsafe.Pointer(&value))
			})
			if want := uint64(math.Float32bits(float32(value))); got != want || err != nil {
				t.Errorf("scale %v in mode %q is %#x, %v; want %#x", value, name, got, err, want)
			}
		}
	}
}
