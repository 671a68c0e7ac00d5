package reduce_test

import (
	"bytes"
	"encoding/binary"
	"fmt"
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
