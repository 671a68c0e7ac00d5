package core

import (
	"bytes"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"time"
	"unsafe"

	"goccl/core/internal/call"
	"goccl/core/internal/reduce"
	"goccl/core/internal/reduce/reducetest"
)

// trial is one collective with every rank's data and, from a plain model, its results.
type trial struct {
	kind            Kind
	typ             Type
	op              Op
	root            int
	inPlace, uneven bool
	inputs, outputs [][][]byte // by rank and block
	scales          []float64
	place           func(rank int, memory []byte) []byte // may move a rank's buffers elsewhere
}

func (tr *trial) String() string {
	return fmt.Sprintf("%v of %d bytes of %v, op=%v root=%d inPlace=%t uneven=%t",
		tr.kind, len(tr.inputs[0][0]), tr.typ, tr.op, tr.root, tr.inPlace, tr.uneven)
}

func randomTrial(rng *rand.Rand, n, maxBytes int) *trial {
	tr := &trial{kind: Kind(1 + rng.IntN(int(Scatter))), typ: Type(rng.IntN(int(reduce.NumTypes))), root: rng.IntN(n)}
	for tr.op = reduce.NumOps; !reduce.Defined(tr.typ, tr.op); {
		tr.op = Op(rng.IntN(int(reduce.NumOps)))
	}
	split := call.SplitsInput(tr.kind) || call.SplitsOutput(tr.kind)
	if split {
		maxBytes /= n
	}
	tr.uneven = split && rng.IntN(3) == 0
	tr.inPlace = !tr.uneven && rng.IntN(2) == 0
	limit := max(maxBytes>>rng.IntN(4)>>(rng.IntN(2)*rng.IntN(18))/tr.typ.Size(), 2)
	counts := make([]int, n*n)
	for i := range counts {
		counts[i] = counts[0]
		if i == 0 || tr.uneven {
			counts[i] = rng.IntN(limit)
		}
	}
	tr.fill(rng, n, counts)
	return tr
}

func (tr *trial) fill(rng *rand.Rand, n int, counts []int) {
	tr.inputs, tr.scales = make([][][]byte, n), make([]float64, n)
	for from := range n {
		tr.scales[from] = float64(1 + rng.IntN(5))
		switch {
		case tr.kind == AllToAll:
			tr.inputs[from] = tr.random(rng, counts[from*n:][:n])
		case call.SplitsInput(tr.kind):
			tr.inputs[from] = tr.random(rng, counts[:n])
		default:
			tr.inputs[from] = tr.random(rng, counts[from:][:1])
		}
	}
	column := func(block int) (blocks [][]byte) {
		for from := range n {
			blocks = append(blocks, tr.inputs[from][block])
		}
		return blocks
	}
	for to := range n {
		var blocks [][]byte
		switch tr.kind {
		case AllReduce, Reduce:
			blocks = [][]byte{nil}
			if to == 0 {
				blocks[0] = tr.reduce(column(0))
			} else {
				blocks = tr.outputs[0]
			}
		case ReduceScatter:
			blocks = [][]byte{tr.reduce(column(to))}
		case Broadcast:
			blocks = tr.inputs[tr.root]
		case Scatter:
			blocks = tr.inputs[tr.root][to:][:1]
		case AllToAll:
			blocks = column(to)
		default:
			blocks = column(0)
		}
		tr.outputs = append(tr.outputs, blocks)
	}
}

// Blocks repeat with this period, which no tile or piece has, so that the slow reference need only see its start.
const period = 1009

func (tr *trial) repeat(start []byte, size int) []byte {
	return repeated(start, size)
}

func (tr *trial) random(rng *rand.Rand, counts []int) (blocks [][]byte) {
	for _, count := range counts {
		blocks = append(blocks, tr.repeat(reducetest.Random(rng, tr.typ, min(count, period)), count*tr.typ.Size()))
	}
	return blocks
}

func (tr *trial) reduce(inputs [][]byte) []byte {
	scales, size := make([]uint64, len(inputs)), len(inputs[0])
	for i := range inputs {
		inputs[i] = inputs[i][:min(size, period*tr.typ.Size())]
		scales[i], _ = reduce.ScaleBits(tr.typ, Float64, unsafe.Pointer(&tr.scales[i]))
	}
	return tr.repeat(reduce.Reference(tr.typ, tr.op, inputs, scales), size)
}

// prepare returns a rank's call, and a check of all its memory: outputs, inputs, and guard bytes around them.
func (tr *trial) prepare(rank int) (*Call, func() error) {
	made, _, check := tr.lay(rank)
	return made, check
}

// lay is prepare, and returns that memory too.
func (tr *trial) lay(rank int) (*Call, []byte, func() error) {
	const guard = 3 // also misaligns the buffers
	// Under the race detector each pass over the data costs more than the call does, so blocks are not joined first.
	length := func(blocks [][]byte) (n int) {
		for _, block := range blocks {
			n += len(block)
		}
		return n
	}
	write := func(to []byte, blocks [][]byte) {
		for _, block := range blocks {
			to = to[copy(to, block):]
		}
	}
	input, output := length(tr.inputs[rank]), length(tr.outputs[rank])
	inAt, outAt := guard, 2*guard+input
	if tr.inPlace {
		outAt = guard
		if input > output {
			outAt += rank * output
		} else if output > input {
			inAt += rank * input
		}
	}
	memory := repeated([]byte{0xa5}, 3*guard+input+output)
	write(memory[inAt:], tr.inputs[rank])
	if tr.place != nil {
		memory = tr.place(rank, memory)
	}
	want := slices.Clone(memory)
	if call.HasOutput(tr.kind, rank == tr.root) {
		write(want[outAt:], tr.outputs[rank])
	}
	buffer := func(at int, blocks [][]byte, split bool) Buffer {
		start, list := at, []Buffer{}
		for _, block := range blocks {
			list, at = append(list, typed(memory[at:][:len(block)], tr.typ)), at+len(block)
		}
		if split && tr.uneven {
			return Blocks(list...)
		}
		return typed(memory[start:at], tr.typ)
	}
	return &Call{
			Kind: tr.kind, Op: tr.op, Root: tr.root, Scale: Slice(tr.scales[rank:][:1]),
			Send: buffer(inAt, tr.inputs[rank], call.SplitsInput(tr.kind)),
			Recv: buffer(outAt, tr.outputs[rank], call.SplitsOutput(tr.kind)),
		}, memory, func() error {
			if !bytes.Equal(memory, want) {
				return fmt.Errorf("wrong memory after %v", tr)
			}
			return nil
		}
}

func (tr *trial) do(c *Comm) error {
	made, check := tr.prepare(c.Rank())
	if err := c.Do(ctx, made); err != nil {
		return fmt.Errorf("%v: %w", tr, err)
	}
	return check()
}

func TestRandomCollectivesMatchTheModel(t *testing.T) {
	for n, trials := range map[int]int{1: 60, 2: 200, 3: 120, 4: 60, 5: 60, 8: 40, 9: 40, 17: 30} {
		t.Run(fmt.Sprint(n, " ranks"), func(t *testing.T) {
			comms, rng := connect(t, n), rand.New(rand.NewPCG(uint64(n), 1))
			for range trials {
				each(t, comms, randomTrial(rng, n, 4<<20/max(n, 4)).shareSome(t, rng).do)
			}
			each(t, comms, (*Comm).Destroy)
		})
	}
}

// Each rank starts calls on several communicators in an order of its own, so their frames meet on shared links.
func TestCommunicatorsShareLinksInAnyOrder(t *testing.T) {
	const n, groups, depth = 3, 4, 3
	var comms [groups][]*Comm
	for g := range comms {
		comms[g] = connect(t, n)
	}
	rng := rand.New(rand.NewPCG(2, 2))
	for round := range 4 {
		var trials [groups][depth]*trial
		for g := range groups {
			for i := range depth {
				trials[g][i] = randomTrial(rng, n, 3<<20).shareSome(t, rng)
			}
		}
		each(t, comms[0], func(c *Comm) error {
			rng := rand.New(rand.NewPCG(uint64(round), uint64(c.Rank())))
			var finishes []func() error
			var next [groups]int
			for _, pick := range rng.Perm(groups * depth) {
				g := pick % groups
				made, check := trials[g][next[g]].prepare(c.Rank())
				next[g]++
				work, err := comms[g][c.Rank()].Start(made)
				if err != nil {
					return err
				}
				finishes = append(finishes, func() error { return work.Wait(ctx) }, check)
				time.Sleep(time.Duration(rng.IntN(2000)) * time.Microsecond)
			}
			for _, finish := range finishes {
				if err := finish(); err != nil {
					return err
				}
			}
			return nil
		})
	}
}

// Rank 0 fills the link for a call that rank 1 makes only after another, which needs the same link.
func TestAnUnmatchedCallDoesNotBlockTheLink(t *testing.T) {
	first, second := connect(t, 2), connect(t, 2)
	each(t, first, func(c *Comm) error {
		early, late := slices.Repeat([]int32{int32(7 - c.Rank())}, 2<<20), slices.Repeat([]int32{1}, 1<<20)
		var err error
		if c.Rank() == 0 {
			work, _ := c.Start(broadcast(Slice(early), 0))
			time.Sleep(20 * time.Millisecond)
			if err = second[0].Do(ctx, sum(Slice(late))); err == nil {
				err = work.Wait(ctx)
			}
		} else if err = second[1].Do(ctx, sum(Slice(late))); err == nil {
			err = c.Do(ctx, broadcast(Slice(early), 0))
		}
		if err == nil && (slices.Min(early) != 7 || slices.Min(late) != 2 || slices.Max(late) != 2) {
			return fmt.Errorf("got %d and %d", slices.Min(early), slices.Min(late))
		}
		return err
	})
}

func TestStartedCallsAdvanceWithNobodyWaiting(t *testing.T) {
	each(t, connect(t, 2), func(c *Comm) error {
		data := slices.Repeat([]float32{1}, 1<<20)
		work, err := c.Start(sum(Slice(data)))
		if err != nil {
			return err
		}
		for !work.Done() {
			time.Sleep(time.Millisecond)
		}
		if slices.Min(data) != 2 {
			return fmt.Errorf("got %v", slices.Min(data))
		}
		return nil
	})
}

func TestOneGoroutineStandsForEveryRank(t *testing.T) {
	comms, data := connect(t, 3), make([][]int64, 3)
	var g Group
	for rank, c := range comms {
		data[rank] = slices.Repeat([]int64{int64(rank + 1)}, 100_000)
		if err := g.Add(c, sum(Slice(data[rank]))); err != nil {
			t.Fatal(err)
		}
	}
	if err := g.Do(ctx); err != nil {
		t.Fatal(err)
	}
	if all := slices.Concat(data...); slices.Min(all) != 6 || slices.Max(all) != 6 {
		t.Errorf("got values from %d to %d", slices.Min(all), slices.Max(all))
	}
}

func TestBarrierHoldsEveryRank(t *testing.T) {
	for _, n := range []int{2, 11} {
		arrived := make(chan int, n)
		each(t, connect(t, n), func(c *Comm) error {
			time.Sleep(time.Duration(c.Rank()) * 3 * time.Millisecond)
			arrived <- c.Rank()
			if err := c.Do(ctx, &Call{Kind: Barrier}); err != nil || len(arrived) == n {
				return err
			}
			return fmt.Errorf("passed with %d ranks there", len(arrived))
		})
	}
}

func TestBitsDependOnlyOnTheElement(t *testing.T) {
	const n, offset, count = 5, 1001, 40
	rng := rand.New(rand.NewPCG(3, 3))
	for _, typ := range []Type{Float32, BFloat16} {
		values := (&trial{typ: typ}).random(rng, slices.Repeat([]int{count}, n))
		each(t, connect(t, n), func(c *Comm) error {
			alone, within := slices.Clone(values[c.Rank()]), make([]byte, 8<<20)
			copy(within[offset*typ.Size():], alone)
			err := doAll(c, sum(typed(alone, typ)), sum(typed(within, typ)))
			if err == nil && !bytes.HasPrefix(within[offset*typ.Size():], alone) {
				return fmt.Errorf("%v differs", typ)
			}
			return err
		})
	}
}

func TestARingReducesOnlyIfAnyOrderIsAllowed(t *testing.T) {
	values := []float32{1e8, 1, -1e8, 1}
	for _, settings := range [][2]string{{"", "1"}, {"Ring,Direct", "1"}, {"NVLS", "1"}, {"Ring", "1"}, {"Ring", "0"}} {
		algo, fixedOrder := settings[0], settings[1] == "1"
		t.Setenv("NCCL_ALGO", algo)
		t.Setenv("GOCCL_REPRODUCIBLE", settings[1])
		results := make([][]float32, len(values))
		each(t, connect(t, len(values)), func(c *Comm) error {
			results[c.Rank()] = slices.Repeat(values[c.Rank():][:1], 300_001)
			return c.Do(ctx, sum(Slice(results[c.Rank()])))
		})
		for _, result := range results {
			if allZero := slices.Max(result) == 0; allZero != fixedOrder || !slices.Equal(result, results[0]) ||
				slices.Min(result) < 0 || slices.Max(result) > 2 {
				t.Fatalf("NCCL_ALGO=%q: sums from %v to %v", algo, slices.Min(result), slices.Max(result))
			}
		}
	}
}
