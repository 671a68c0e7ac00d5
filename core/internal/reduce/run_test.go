package reduce_test

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"math/big"
	"math/rand/v2"
	"runtime"
	"slices"
	"testing"
	"unsafe"

	"goccl/core/internal/reduce"
	"goccl/core/internal/reduce/reducetest"
)

var instructionSets = reduce.EachKernels()

// escaped makes buffers live on the heap, where their addresses do not change.
var escaped []byte

func address(data []byte) uintptr {
	escaped = data
	return uintptr(unsafe.Pointer(unsafe.SliceData(data)))
}

// problem is a reduction of one input a rank, all with the same scale.
type problem struct {
	t      reduce.Type
	op     reduce.Op
	inputs [][]byte
	scale  uint64
}

func randomProblem(rng *rand.Rand, t reduce.Type, op reduce.Op, ranks, count int) problem {
	p := problem{t: t, op: op}
	for range ranks {
		p.inputs = append(p.inputs, reducetest.Random(rng, t, count))
	}
	if op == reduce.PreMulSum {
		p.scale = word(reducetest.Random(rng, reduce.Accumulator(t), 1))
	}
	return p
}

func (p problem) String() string {
	return fmt.Sprintf("%v %v of %d ranks, count %d", p.t, p.op, len(p.inputs), p.count())
}

func (p problem) count() int { return len(p.inputs[0]) / p.t.Size() }

func (p problem) want() []byte {
	return reduce.Reference(p.t, p.op, p.inputs, slices.Repeat([]uint64{p.scale}, len(p.inputs)))
}

func (p problem) job(sources, destinations [][]byte) *reduce.Job {
	job := &reduce.Job{Type: p.t, Op: p.op, Final: true, Count: p.count(), Ranks: len(p.inputs), Scale: p.scale}
	for _, source := range sources {
		job.Sources = append(job.Sources, reduce.Source{Addr: address(source)})
	}
	for _, destination := range destinations {
		job.Destinations = append(job.Destinations, address(destination))
	}
	return job
}

func (p problem) compare(t *testing.T, how string, got, want []byte) {
	t.Helper()
	if bytes.Equal(got, want) {
		return
	}
	size := p.t.Size()
	for at := 0; at < len(want); at += size {
		if !bytes.Equal(got[at:at+size], want[at:at+size]) {
			var operands []uint64
			for _, input := range p.inputs[:min(len(p.inputs), 10)] {
				operands = append(operands, word(input[at:at+size]))
			}
			t.Fatalf("%v, %s: element %d is %#x, want %#x; operands %#x, scale %#x",
				p, how, at/size, word(got[at:at+size]), word(want[at:at+size]), operands, p.scale)
		}
	}
}

// check runs p as one job with every instruction set.
func (p problem) check(t *testing.T) {
	t.Helper()
	want := p.want()
	for _, set := range instructionSets {
		got := bytes.Repeat([]byte{0xa5}, len(want))
		set.Run(p.job(p.inputs, [][]byte{got}))
		p.compare(t, set.Name, got, want)
	}
}

func word(data []byte) uint64 {
	var padded [8]byte
	copy(padded[:], data)
	return binary.LittleEndian.Uint64(padded[:])
}

func pack(t reduce.Type, values ...uint64) []byte {
	data := make([]byte, 0, len(values)*t.Size()+8)
	for _, value := range values {
		data = binary.LittleEndian.AppendUint64(data, value)[:len(data)+t.Size()]
	}
	return data
}

func eachDefined(f func(*rand.Rand, reduce.Type, reduce.Op)) {
	for t := range reduce.NumTypes {
		for op := range reduce.NumOps {
			if reduce.Defined(t, op) {
				f(rand.New(rand.NewPCG(uint64(t), uint64(op))), t, op)
			}
		}
	}
}

// ragged is a count that takes whole vectors of every width, and then a tail.
func ragged(t reduce.Type) int { return (3*64 + 32 + 16 + 15) / t.Size() }

func TestRankCounts(t *testing.T) {
	eachDefined(func(rng *rand.Rand, typ reduce.Type, op reduce.Op) {
		for ranks := 1; ranks <= 33; ranks++ {
			randomProblem(rng, typ, op, ranks, ragged(typ)).check(t)
		}
	})
}

// Long jobs are walked in several streams, or in runs. In place, an element that was visited twice would show.
func TestLongJobsInPlace(t *testing.T) {
	rng := rand.New(rand.NewPCG(4, 4))
	for _, typ := range []reduce.Type{reduce.Float32, reduce.BFloat16, reduce.Float16, reduce.Float8E4M3, reduce.Int64} {
		for _, ranks := range []int{2, 3, 4, 5, 6, 7, 8, 9, 16, 25, 40} {
			p := randomProblem(rng, typ, reduce.Sum, ranks, (32<<10+rng.IntN(40_000)*(ranks%4))/typ.Size())
			if ranks > 9 {
				keepMostlyFinite(rng, p)
			}
			want := p.want()
			for _, set := range instructionSets {
				own := slices.Clone(p.inputs[0])
				set.Run(p.job(append([][]byte{own}, p.inputs[1:]...), [][]byte{own}))
				p.compare(t, set.Name, own, want)
			}
		}
	}
}

// partial computes the subtree of inputs through a random chain of jobs.
func (p problem) partial(rng *rand.Rand, set reduce.Kernels, inputs [][]byte, final bool) []byte {
	// Blocks of any one power of two are subtrees, and combining them in the fixed order completes the tree.
	block := 1
	for 2*block < len(inputs) && rng.IntN(2) == 0 {
		block *= 2
	}
	var sources [][]byte
	var partials []int
	for subtree := range slices.Chunk(inputs, block) {
		if len(subtree) == 1 && rng.IntN(3) != 0 {
			sources = append(sources, subtree[0])
			continue
		}
		partials = append(partials, len(sources))
		sources = append(sources, p.partial(rng, set, subtree, false))
	}
	size := reduce.Accumulator(p.t).Size()
	if final {
		size = p.t.Size()
	}
	result := make([]byte, p.count()*size)
	job := p.job(sources, [][]byte{result})
	job.Final = final
	for _, i := range partials {
		job.Sources[i].Partial = true
	}
	set.Run(job)
	runtime.KeepAlive(sources)
	return result
}

func TestChainedPartialResults(t *testing.T) {
	eachDefined(func(rng *rand.Rand, typ reduce.Type, op reduce.Op) {
		for ranks := 1; ranks <= 20; ranks++ {
			p := randomProblem(rng, typ, op, ranks, 1+rng.IntN(ragged(typ)))
			want := p.want()
			for _, set := range instructionSets {
				p.compare(t, set.Name, p.partial(rng, set, p.inputs, true), want)
			}
		}
	})
}

func TestManySourcesAndDestinations(t *testing.T) {
	eachDefined(func(rng *rand.Rand, typ reduce.Type, op reduce.Op) {
		// No count fits an 8-bit type, which an average must not mind.
		for _, ranks := range []int{256, 257, 1027} {
			p := randomProblem(rng, typ, op, ranks, (64+32+7)/typ.Size())
			keepMostlyFinite(rng, p)
			want := p.want()
			for _, set := range instructionSets {
				buffers := make([][]byte, ranks)
				for rank, input := range p.inputs {
					buffers[rank] = slices.Clone(input)
				}
				set.Run(p.job(buffers, buffers))
				for _, got := range buffers {
					p.compare(t, set.Name, got, want)
				}
			}
		}
	})
}

// keepMostlyFinite clears a high bit of most bytes. Among a thousand ranks, every element would otherwise meet a NaN.
func keepMostlyFinite(rng *rand.Rand, p problem) {
	for _, input := range p.inputs {
		for i := range input {
			if rng.IntN(100) != 0 {
				input[i] &^= 0x10
			}
		}
	}
}

func TestEveryPairOfBytes(t *testing.T) {
	left, right := make([]byte, 1<<16), make([]byte, 1<<16)
	for i := range left {
		left[i], right[i] = byte(i), byte(i>>8)
	}
	eachDefined(func(rng *rand.Rand, typ reduce.Type, op reduce.Op) {
		if typ.Size() == 1 {
			p := randomProblem(rng, typ, op, 0, 0)
			p.inputs = [][]byte{left, right}
			p.check(t)
		}
	})
}

func TestEvery16BitValue(t *testing.T) {
	var all []byte
	for i := range 1 << 16 {
		all = binary.LittleEndian.AppendUint16(all, uint16(i))
	}
	neighbours := append(slices.Clone(all[2:]), all[:2]...) // their sums are ties
	eachDefined(func(rng *rand.Rand, typ reduce.Type, op reduce.Op) {
		if typ.Size() != 2 {
			return
		}
		p := randomProblem(rng, typ, op, 1, 1<<16)
		random := p.inputs[0]
		for _, p.inputs = range [][][]byte{{all}, {all, neighbours}, {random, all}, {all, all, neighbours}} {
			p.check(t)
		}
	})
}

func TestEveryTripleOfSpecialValues(t *testing.T) {
	eachDefined(func(rng *rand.Rand, typ reduce.Type, op reduce.Op) {
		part := typ
		switch typ {
		case reduce.Complex64:
			part = reduce.Float32
		case reduce.Complex128:
			part = reduce.Float64
		default:
		}
		specials := reducetest.Specials(part)
		var a, b, c []uint64
		for i, n := 0, len(specials); i < n*n*n; i++ {
			a = append(a, specials[i%n])
			b = append(b, specials[i/n%n])
			c = append(c, specials[i/n/n])
		}
		p := randomProblem(rng, typ, op, 0, 0)
		for _, values := range [][]uint64{a, b, c} {
			p.inputs = append(p.inputs, pack(part, values...))
			p.check(t)
		}
	})
}

// Every top half of a float32 meets the bottom halves that decide a rounding.
func TestRoundingOfAccumulators(t *testing.T) {
	var values []uint64
	for top := range uint64(1 << 16) {
		for _, bottom := range []uint64{0, 1, 0xfff, 0x1000, 0x1001, 0x3000, 0x7fff, 0x8000, 0x8001, 0xffff} {
			values = append(values, top<<16|bottom)
		}
	}
	accumulators := pack(reduce.Float32, values...)
	for _, typ := range narrowFloats {
		got := make([]byte, len(values)*typ.Size())
		job := problem{t: typ, inputs: [][]byte{got}}.job([][]byte{accumulators}, [][]byte{got})
		job.Sources[0].Partial = true
		for _, set := range instructionSets {
			clear(got)
			set.Run(job)
			for i, value := range values {
				have, want := word(got[i*typ.Size():][:typ.Size()]), reduce.Convert(value, reduce.Float32, typ)
				if have != want {
					t.Fatalf("%s rounds %#x to %v %#x, want %#x", set.Name, value, typ, have, want)
				}
			}
		}
	}
	runtime.KeepAlive(accumulators)
}

// Kernels divide small integers as floats. The quotients at risk are those next to a whole number.
func TestIntegerAverageOfLargeRankCounts(t *testing.T) {
	for _, typ := range integers {
		for _, ranks := range []int{3, 127, 128, 255, 257, 32767, 32768, 65535, 65537, 1<<24 + 1, 1<<31 - 1} {
			sums := reducetest.Specials(typ)
			for _, edge := range reducetest.Specials(typ) {
				multiple := edge / uint64(ranks) * uint64(ranks)
				sums = append(sums, multiple-1, multiple, multiple+1, 1-multiple, -multiple, -multiple-1)
			}
			p := problem{t: typ, op: reduce.Average, inputs: [][]byte{pack(typ, sums...)}}
			var quotients []uint64
			for sum := range slices.Chunk(p.inputs[0], typ.Size()) {
				quotient := new(big.Int).Quo(integerValue(typ, word(sum)), big.NewInt(int64(ranks)))
				quotients = append(quotients, integerBits(typ, quotient))
			}
			for _, set := range instructionSets {
				got := make([]byte, len(p.inputs[0]))
				job := p.job(p.inputs, [][]byte{got})
				job.Ranks = ranks
				set.Run(job)
				p.compare(t, fmt.Sprint(set.Name, " over ", ranks), got, pack(typ, quotients...))
			}
		}
	}
}

func TestRunAllocatesNothing(t *testing.T) {
	data := make([]byte, 8)
	at := address(data)
	allocations := testing.AllocsPerRun(100, func() {
		job := reduce.Job{
			Type: reduce.Float32, Final: true, Count: 2,
			Sources: []reduce.Source{{Addr: at}, {Addr: at}}, Destinations: []uintptr{at},
		}
		job.Run()
	})
	if allocations != 0 {
		t.Errorf("a job on the stack allocates %v times", allocations)
	}
	runtime.KeepAlive(data)
}

func TestCopyMovesExactlyItsBytes(t *testing.T) {
	rng := rand.New(rand.NewPCG(9, 9))
	from := reducetest.Random(rng, reduce.Uint8, 140_000)
	for _, set := range instructionSets {
		for range 500 {
			n, source, target := rng.IntN(139_000>>(4*rng.IntN(2))), rng.IntN(64), rng.IntN(64)
			got, want := make([]byte, len(from)), make([]byte, len(from))
			copy(want[target:], from[source:][:n])
			set.Copy(unsafe.Pointer(&got[target]), unsafe.Pointer(&from[source]), n, uint8(rng.IntN(3)))
			if !bytes.Equal(got, want) {
				t.Fatalf("%s: %d bytes from offset %d to offset %d", set.Name, n, source, target)
			}
		}
	}
}
