package core

import (
	"bytes"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"unsafe"

	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"

	"goccl/core/internal/call"
	"goccl/core/internal/reduce"
	"goccl/core/internal/reduce/reducetest"
)

// roundToBits is the manual's format, one value at a time. It returns what a receiver sees, and what is left out.
func roundToBits(x []float32, bits int) (seen, rest []float32) {
	isFinite := func(v float32) bool { return math.Abs(float64(v)) <= math.MaxFloat32 }
	for block := range slices.Chunk(x, 64) {
		largest, levels, finite := float32(0), float32(int(1)<<(bits-1)-1), true
		for _, v := range block {
			if isFinite(v) {
				largest = max(largest, v, -v)
			} else if finite {
				finite, levels = false, levels-1
			}
		}
		for _, v := range block {
			y := float32(0)
			if !isFinite(v) {
				y = v
			} else if largest > 0 && bits == 4 {
				y = nearestSquare(v, largest, levels)
			} else if largest > 0 {
				y = float32(int(math.RoundToEven(float64(float32(v/largest*levels))))) / levels * largest
			}
			seen, rest = append(seen, y), append(rest, 0)
			if finite {
				rest[len(rest)-1] = v - float32(y)
			}
		}
	}
	return seen, rest
}

// nearestSquare takes the lower of two that are equally near.
func nearestSquare(v, largest, levels float32) float32 {
	scaled, best := float64(float32(max(v, -v)/largest*(levels*levels))), 0.0
	for code := 1.0; code <= float64(levels); code++ {
		if math.Abs(code*code-scaled) < math.Abs(best-scaled) {
			best = code * code
		}
	}
	if v < 0 && best > 0 {
		best = -best
	}
	return float32(best) / (levels * levels) * largest
}

func bytesOf(x []float32) []byte {
	return unsafe.Slice((*byte)(unsafe.Pointer(unsafe.SliceData(x))), 4*len(x))
}

// convert runs one operand through package reduce, whose own tests cover that.
func convert(job reduce.Job, to, from []byte, partial bool) {
	job.Sources = []reduce.Source{{Addr: uintptr(unsafe.Pointer(unsafe.SliceData(from))), Partial: partial}}
	job.Destinations = []uintptr{uintptr(unsafe.Pointer(unsafe.SliceData(to)))}
	job.Run()
	keep = [2][]byte{to, from}
}

var keep [2][]byte // so that they do not lie on a stack

func sumInOrder(terms [][]float32) []float32 {
	if len(terms) == 1 {
		return slices.Clone(terms[0])
	}
	split := reduce.Split(len(terms))
	left, right := sumInOrder(terms[:split]), sumInOrder(terms[split:])
	for i := range left {
		left[i] += right[i]
	}
	return left
}

// quantizedModel returns each rank's output, and updates its feedback.
func quantizedModel(c Call, typ Type, inputs [][]byte, feedback [][]float32) (outputs [][]byte) {
	n, count := len(inputs), len(feedback[0])
	job := reduce.Job{Type: typ, Op: c.Op, Ranks: n, Count: count, Scale: uint64(math.Float32bits(0.3))}
	piece := count / n
	if c.Kind == AllReduce {
		piece = ((count+n-1)/n + 63) / 64 * 64
	}
	seen := make([][]float32, n)
	for rank := range n {
		x := make([]float32, count)
		convert(job, bytesOf(x), inputs[rank], false)
		for i := range x {
			x[i] += feedback[rank][i]
		}
		feedback[rank] = feedback[rank][:0]
		for part := range slices.Chunk(x, max(piece, 1)) {
			y, rest := roundToBits(part, c.Bits)
			seen[rank], feedback[rank] = append(seen[rank], y...), append(feedback[rank], rest...)
		}
	}
	total := sumInOrder(seen)
	for at := 0; c.Kind == AllReduce && at < count; at += 64 {
		block, own := total[at:min(at+64, count)], feedback[at/piece][at:]
		y, rest := roundToBits(block, c.Bits)
		finite := !slices.ContainsFunc(block, func(v float32) bool { return v-v != 0 })
		for i := range block {
			block[i], own[i] = y[i], own[i]+rest[i]
			if !finite {
				own[i] = 0
			}
		}
	}
	all := make([]byte, count*typ.Size())
	job.Final = true
	convert(job, all, bytesOf(total), true)
	for rank := range n {
		if c.Kind == AllReduce {
			outputs = append(outputs, all)
		} else {
			outputs = append(outputs, all[rank*piece*typ.Size():(rank+1)*piece*typ.Size()])
		}
	}
	return outputs
}

func TestQuantizedCallsMatchTheModel(t *testing.T) {
	for seed, hosts := range [][]int{{0}, {0, 0, 0}, {0, 1}, {0, 0, 1, 2, 2}} {
		place(t, func(rank int) int { return hosts[rank] })
		comms, rng := connect(t, len(hosts)), rand.New(rand.NewPCG(uint64(seed), 7))
		for range 16 {
			checkQuantizedSteps(t, comms, rng, rng.IntN(300_000>>rng.IntN(16)), func(c *Comm, call *Call, _ []byte) error { return c.Do(ctx, call) })
		}
	}
}

func TestQuantizedCUDACallsMatchTheModel(t *testing.T) {
	for seed, hosts := range [][]int{{0, 0, 0}, {0, 1}, {0, 0, 1, 1, 2}} {
		t.Run(fmt.Sprint(hosts), func(t *testing.T) {
			gpuRanks, rng := connectGPURanks(t, hosts...), rand.New(rand.NewPCG(uint64(seed), 8))
			var comms []*Comm
			for _, c := range gpuRanks {
				comms = append(comms, c.Comm)
			}
			for i := range 12 {
				checkQuantizedSteps(t, comms, rng, rng.IntN(50_000>>rng.IntN(14)), func(c *Comm, call *Call, memory []byte) error {
					return gpuRanks[c.Rank()].moveToGPU(call, memory, (i+c.Rank())%3 == 0)
				})
			}
		})
	}
}

// Values that are equal within each block lose nothing, so this needs no model.
func TestAQuantizedCUDACallOfSeveralSegments(t *testing.T) {
	const count = 8_400_000
	eachGPURank(t, connectGPURanks(t, 0, 0), func(c gpuRank) error {
		data := make([]float32, count)
		for block := 0; block < count; block += 128 * 1000 {
			copy(data[block:], slices.Repeat([]float32{float32(block + c.Rank())}, 128))
		}
		call := sum(Slice(data))
		call.Bits = 8
		err := c.moveToGPU(call, bytesOf(data), false)
		for block := 0; block < count; block += 128 * 100 {
			if want := float32(2*block + 1); block%128_000 == 0 && data[block+127] != want || data[block+128] != 0 {
				return fmt.Errorf("the block at %d ends with %v", block, data[block+127])
			}
		}
		return err
	})
}

func TestRanksThatDisagreeOnAQuantizedCUDACall(t *testing.T) {
	for _, hosts := range [][]int{{0, 0}, {0, 1}} {
		gpuRanks := connectGPURanks(t, hosts...)
		for _, err := range parallel(2, func(rank int) error {
			c := gpuRanks[rank]
			call := sum(CUDAMemory(unsafe.Pointer(&c.Malloc(400, true)[0]), 99+rank, Float32))
			call.Bits = 4
			_ = c.Comm.Do(ctx, c.on(call))
			return c.heldFailure()
		}) {
			wantError(t, err, ErrMismatch, "the count", "AllReduce(count=99, type=float32, op=sum, bits=4, memory=cuda)")
		}
	}
}

// checkQuantizedSteps makes a random call twice, so that the second has feedback.
func checkQuantizedSteps(t *testing.T, comms []*Comm, rng *rand.Rand, count int, do func(c *Comm, call *Call, memory []byte) error) {
	n, typ, inPlace := len(comms), []Type{Float32, Float16, BFloat16}[rng.IntN(3)], rng.IntN(2) == 0
	model := Call{
		Kind: []Kind{AllReduce, ReduceScatter}[rng.IntN(2)], Op: []Op{Sum, Average, PreMulSum}[rng.IntN(3)], Bits: 4 << rng.IntN(2),
		Scale: Slice([]float64{0.3}),
	}
	if model.Kind == ReduceScatter {
		count -= count % n
	}
	feedback, expected := make([][]float32, n), make([][]float32, n)
	for rank := range n {
		feedback[rank], expected[rank] = make([]float32, count), make([]float32, count)
	}
	for range 2 {
		inputs := make([][]byte, n)
		for rank := range inputs {
			inputs[rank] = reducetest.Random(rng, typ, count)
			normal := make([]float32, count/2) // The rest has an infinity or a NaN in nearly every block.
			for i := range normal {
				normal[i] = float32(rng.NormFloat64())
			}
			convert(reduce.Job{Type: typ, Count: len(normal), Final: true}, inputs[rank], bytesOf(normal), true)
		}
		want := quantizedModel(model, typ, inputs, expected)
		each(t, comms, func(c *Comm) error {
			call, size, kept := model, len(want[0]), bytesOf(feedback[c.Rank()])
			memory := slices.Concat(kept, inputs[c.Rank()], make([]byte, size+1))
			in, out := memory[len(kept):][:count*typ.Size()], memory[len(memory)-1-size:][:size]
			if inPlace {
				out = in[c.Rank()*size%max(len(in), 1):][:size]
			}
			call.Send, call.Recv, call.Feedback = typed(in, typ), typed(out, typ), typed(memory[:len(kept)], Float32)
			err := do(c, &call, memory)
			copy(kept, memory)
			if !bytes.Equal(out, want[c.Rank()]) || !slices.Equal(feedback[c.Rank()], expected[c.Rank()]) {
				t.Errorf("rank %d of %d differs in %v of %d %v, %v in %d bits", c.Rank(), n, call.Kind, count, typ, call.Op, call.Bits)
			}
			return err
		})
	}
}

func TestRanksThatDisagreeOnTheBits(t *testing.T) {
	for _, bits := range [][2]int{{8, 4}, {0, 8}} {
		comms := connect(t, 2)
		for _, err := range parallel(2, func(rank int) error {
			call := sum(floats(100_000))
			call.Bits = bits[rank]
			return comms[rank].Do(ctx, call)
		}) {
			wantError(t, err, ErrMismatch, "the bits", "bits=8")
		}
	}
}

func TestBadQuantizedCallsAreRefused(t *testing.T) {
	c, data := connect(t, 1)[0], floats(4)
	for words, call := range map[string]Call{
		"bits is 3":       {Kind: AllReduce, Send: data, Bits: 3},
		"needs bits":      {Kind: AllReduce, Send: data, Feedback: floats(4)},
		"only AllReduce":  {Kind: Reduce, Send: data, Bits: 8},
		"not int32":       {Kind: AllReduce, Send: Slice(make([]int32, 4)), Bits: 8},
		"not op=max":      {Kind: AllReduce, Send: data, Op: Max, Bits: 8},
		"has 3 elements":  {Kind: AllReduce, Send: data, Bits: 8, Feedback: floats(3)},
		"run of float32":  {Kind: AllReduce, Send: data, Bits: 8, Feedback: Slice(make([]float64, 4))},
		"buffer overlaps": {Kind: AllReduce, Send: data, Bits: 8, Feedback: data},
	} {
		call.Recv = call.Send
		wantError(t, c.Do(ctx, &call), ErrInvalidArgument, words)
	}
}

func TestAHostOfManyRanksIsWarnedOnce(t *testing.T) {
	core, logged := observer.New(zap.WarnLevel)
	for _, hosts := range [][]int32{{0, 0, 0, 0}, {0, 0, 0, 1}, {0, 0, 0, 0, 1}} {
		c := crowdingOf(hosts, 0, zap.New(core))
		for range 2 {
			c.check(&call.Call{Signature: call.Signature{Type: Float32, Bits: 8}})
		}
	}
	if all := logged.All(); len(all) != 1 || !strings.HasPrefix(all[0].Message, "with 4 ranks") {
		t.Error(all)
	}
}
