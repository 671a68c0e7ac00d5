package gpu

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"unsafe"

	"goccl/core/internal/call"
	"goccl/core/internal/gpu/device"
	"goccl/core/internal/reduce"
	"goccl/core/internal/reduce/reducetest"
	"goccl/internal/align"
)

// trial is a collective with random data. Each rank's buffers lie in one allocation, all of which is checked.
type trial struct {
	name          string
	calls         []*call.Call
	memory        [][]byte
	before, after [][]byte
}

type shape struct {
	call.Signature
	uneven, inPlace bool
	privateOdds     int // out of 2
}

func randomShape(rng *rand.Rand, ranks, longest int) shape {
	s := shape{uneven: rng.IntN(2) == 0, inPlace: rng.IntN(2) == 0, privateOdds: rng.IntN(3)}
	s.Kind, s.Type = call.Kind(1+rng.IntN(int(call.Barrier))), reduce.Type(rng.IntN(int(reduce.NumTypes)))
	s.Count = int64(rng.IntN(1 + longest>>rng.IntN(8)/s.Type.Size()))
	if s.Kind == call.Barrier {
		s.Count = 0
	}
	if call.Rooted(s.Kind) {
		s.Root = int32(rng.IntN(ranks))
	}
	for call.Reduces(s.Kind) {
		s.Op = reduce.Op(rng.IntN(int(reduce.NumOps)))
		if reduce.Defined(s.Type, s.Op) {
			break
		}
	}
	return s
}

// span is where a block lies in its rank's allocation.
type span struct{ at, bytes int }

// layout returns the blocks of a rank's input and output, given the length of what one rank has for another.
func (s shape) layout(rng *rand.Rand, rank, ranks int, length func(from, to int) int) (in, out []span, end int) {
	gap := func() int { return 16 + []int{0, s.Type.Size(), rng.IntN(16)}[rng.IntN(3)] }
	side := func(has, split bool, length func(peer int) int) (blocks []span) {
		for peer := 0; has && (peer == 0 || split && peer < ranks); peer++ {
			if peer == 0 || s.uneven {
				end = align.Up(end, 16) + gap()
			}
			blocks = append(blocks, span{end, length(peer)})
			end += length(peer)
		}
		return blocks
	}
	isRoot := rank == int(s.Root)
	in = side(call.HasInput(s.Kind, isRoot), call.SplitsInput(s.Kind), func(to int) int { return length(rank, to) })
	out = side(call.HasOutput(s.Kind, isRoot), call.SplitsOutput(s.Kind),
		func(from int) int { return length(from, rank) })
	switch {
	case !s.inPlace || in == nil || out == nil || rng.IntN(4) == 0:
	case len(in) == len(out):
		out = in
	case len(in) == 1:
		in = out[rank : rank+1]
	default:
		out = in[rank : rank+1]
	}
	return in, out, end + 16
}

func (s shape) lengths(rng *rand.Rand, ranks int) func(from, to int) int {
	counts := make([]int, ranks*ranks)
	for i := range counts {
		counts[i] = int(s.Count)
		if s.uneven {
			counts[i] = rng.IntN(counts[i]+1) * min(rng.IntN(5), 1)
		}
	}
	return func(from, to int) int {
		switch {
		case !call.SplitsInput(s.Kind) && !call.SplitsOutput(s.Kind):
			from, to = 0, 0
		case !call.SplitsInput(s.Kind):
			to = 0
		case !call.SplitsOutput(s.Kind):
			from = 0
		case s.inPlace:
			from, to = min(from, to), max(from, to)
		}
		return counts[from*ranks+to] * s.Type.Size()
	}
}

func newTrial(rng *rand.Rand, ranks []*rank, s shape) *trial {
	n, size := len(ranks), s.Type.Size()
	t := &trial{name: fmt.Sprintf("%v, uneven=%v, inPlace=%v", s.Signature, s.uneven, s.inPlace)}
	length := s.lengths(rng, n)
	ins, outs, scales := make([][]span, n), make([][]span, n), make([]uint64, n)
	for i, r := range ranks {
		var end int
		ins[i], outs[i], end = s.layout(rng, i, n, length)
		memory, image := r.Malloc(end+size, rng.IntN(2) < s.privateOdds), bytes.Repeat([]byte{0xa5}, end+size)
		for _, b := range ins[i] {
			copy(image[b.at:], reducetest.Random(rng, s.Type, b.bytes/size))
		}
		side := func(blocks []span, split bool) (side call.Side) {
			for _, b := range blocks {
				side.List = append(side.List, call.Block{Addr: unsafe.Pointer(&memory[b.at]), Count: b.bytes / size})
			}
			if blocks != nil && (!split || !s.uneven) {
				return call.Side{First: side.List[0]}
			}
			return side
		}
		c := &call.Call{Signature: s.Signature, In: side(ins[i], call.SplitsInput(s.Kind)),
			Out: side(outs[i], call.SplitsOutput(s.Kind))}
		c.Count = int64(length(i, i) / size)
		if c.In.List != nil || c.Out.List != nil {
			c.Count = call.Uneven
		}
		if s.Op == reduce.PreMulSum {
			copy(image[end:], reducetest.Random(rng, s.Type, 1))
			scales[i], _ = reduce.ScaleBits(s.Type, s.Type, unsafe.Pointer(&image[end]))
			c.Scale = scales[i]
			if rng.IntN(2) == 0 {
				c.Scale, c.ScaleAddr = 0, unsafe.Pointer(&memory[end])
			}
		}
		t.calls, t.memory, t.before = append(t.calls, c), append(t.memory, memory), append(t.before, image)
	}
	var reduced []byte
	for to := range ranks {
		given := func(from int) []byte {
			b := ins[from][to%len(ins[from])]
			return t.before[from][b.at:][:b.bytes]
		}
		image := slices.Clone(t.before[to])
		for from, b := range outs[to] {
			switch {
			case call.Reduces(s.Kind):
				inputs := make([][]byte, n)
				for from := range n {
					inputs[from] = given(from)
				}
				if reduced == nil || s.Kind == call.ReduceScatter {
					reduced = reduce.Reference(s.Type, s.Op, inputs, scales)
				}
				copy(image[b.at:], reduced)
			case call.SplitsOutput(s.Kind):
				copy(image[b.at:], given(from))
			default:
				copy(image[b.at:], given(int(s.Root)))
			}
		}
		t.after = append(t.after, image)
	}
	return t
}

// load and check are kernels on the rank's stream, so a call that is out of order with that stream fails.
func (t *trial) load(r *rank) { r.Do(r.stream, func() { copy(t.memory[r.rank], t.before[r.rank]) }) }

func (t *trial) check(r *rank) {
	r.Do(r.stream, func() {
		got, want := t.memory[r.rank], t.after[r.rank]
		if !bytes.Equal(got, want) {
			at := 0
			for got[at] == want[at] {
				at++
			}
			r.w.Errorf("%s: rank %d has %#x at byte %d, want %#x", t.name, r.rank, got[at], at, want[at])
		}
		clear(got)
	})
}

// play makes the calls in batches: one by one, started before any is joined, or as a group.
func play(r *rank, trials []*trial, rng *rand.Rand) {
	for batch := range slices.Chunk(trials, 3) {
		var calls []*call.Call
		for _, t := range batch {
			t.load(r)
			calls = append(calls, t.calls[r.rank])
		}
		switch rng.IntN(3) {
		case 0:
			for _, c := range calls {
				r.run(c)
			}
		case 1:
			var started []*ops
			for _, c := range calls {
				started = append(started, r.start(c))
			}
			slices.Reverse(started)
			r.join(started...)
		default:
			r.run(calls...)
		}
		for _, t := range batch {
			t.check(r)
		}
	}
}

func (w *world) playAll(ranks []*rank, trials []*trial) {
	w.each(ranks, func(r *rank) {
		play(r, trials, rand.New(rand.NewPCG(uint64(r.rank), 1)))
		r.Finish(r.stream)
	})
	for _, t := range trials {
		for i, r := range ranks {
			r.Release(t.memory[i])
		}
	}
}

func randomTrials(seed uint64, ranks []*rank, count, longest int) (trials []*trial) {
	rng := rand.New(rand.NewPCG(seed, 0))
	for range count {
		trials = append(trials, newTrial(rng, ranks, randomShape(rng, len(ranks), longest)))
	}
	return trials
}

func TestRandomCollectives(t *testing.T) {
	for _, c := range []struct{ ranks, processes, trials, longest int }{
		{1, 1, 40, 4000}, {2, 2, 150, 90_000}, {3, 3, 120, 40_000}, {4, 1, 40, 4000}, {5, 2, 90, 20_000},
		{8, 8, 45, 8000}, {40, 40, 6, 600}, {64, 3, 9, 300},
	} {
		for _, oneQueue := range []bool{false, true} {
			if c.ranks > 8 && !oneQueue {
				continue
			}
			memory := "registered"
			if oneQueue == (c.ranks%2 == 0) {
				memory = "unregistered"
			}
			t.Run(fmt.Sprintf("%d in %d, oneQueue=%v, %s", c.ranks, c.processes, oneQueue, memory), func(t *testing.T) {
				w := newWorld(t, c.processes, oneQueue)
				processes := make([]int, c.ranks)
				for i := range processes {
					processes[i] = i % c.processes
				}
				ranks := w.connect(processes...)
				w.playAll(ranks, randomTrials(uint64(len(t.Name())+c.ranks), ranks, c.trials, c.longest))
			})
		}
	}
}

func TestEveryTypeAndOperator(t *testing.T) {
	for _, n := range []int{1, 2, 7} {
		w := newWorld(t, 1, false)
		ranks := w.connect(make([]int, n)...)
		rng := rand.New(rand.NewPCG(uint64(n), 0))
		var trials []*trial
		for typ := range reduce.NumTypes {
			for op := range reduce.NumOps {
				if reduce.Defined(typ, op) {
					s := shape{Signature: call.Signature{Kind: call.AllReduce, Type: typ, Op: op, Count: 701}}
					trials = append(trials, newTrial(rng, ranks, s))
				}
			}
		}
		w.playAll(ranks, trials)
	}
}

func TestOrderAtEveryRankCount(t *testing.T) {
	rng := rand.New(rand.NewPCG(1, 0))
	for n := 1; n <= device.MaxRanks; n++ {
		t.Run(fmt.Sprint(n), func(t *testing.T) {
			w := newWorld(t, 1, false)
			ranks := w.connect(make([]int, n)...)
			s := shape{Signature: call.Signature{Kind: call.AllReduce, Type: reduce.Float32, Count: 200}}
			trial := newTrial(rng, ranks, s)
			var group []groupCall // One thread drives all.
			for i, r := range ranks {
				trial.load(r)
				group = append(group, r.requests(trial.calls[i:i+1])...)
			}
			w.must(runGroup(t.Context(), group))
			for _, r := range ranks {
				trial.check(r)
			}
			w.apps[0].Synchronize()
		})
	}
}

// Every pair of float8 values, and every 16-bit value with some other.
func TestNarrowFloatsExhaustively(t *testing.T) {
	w := newWorld(t, 2, false)
	ranks := w.connect()
	var trials []*trial
	for _, typ := range []reduce.Type{reduce.Float8E4M3, reduce.Float8E5M2, reduce.Float16, reduce.BFloat16} {
		for _, op := range []reduce.Op{reduce.Sum, reduce.Product, reduce.Min, reduce.Average} {
			const count = 1 << 16
			size := typ.Size()
			trial := &trial{name: fmt.Sprint(typ, op)}
			for _, r := range ranks {
				input := make([]byte, count*size+1)
				for i := range count {
					binary.LittleEndian.PutUint16(input[i*size:], uint16([]int{i, i>>8 + i*40503<<8}[r.rank]))
				}
				memory := r.Malloc(count*size, false)
				side := call.Side{First: call.Block{Addr: unsafe.Pointer(&memory[0]), Count: count}}
				trial.calls = append(trial.calls, &call.Call{In: side, Out: side,
					Signature: call.Signature{Kind: call.AllReduce, Type: typ, Op: op, Count: count}})
				trial.memory, trial.before = append(trial.memory, memory), append(trial.before, input[:count*size])
			}
			want := reduce.Reference(typ, op, trial.before, nil)
			trial.after = [][]byte{want, want}
			trials = append(trials, trial)
		}
	}
	w.playAll(ranks, trials)
}

func TestRandomCollectivesInAGraph(t *testing.T) {
	for _, oneQueue := range []bool{false, true} {
		w := newWorld(t, 3, oneQueue)
		ranks := w.connect()
		captured, eager := randomTrials(1, ranks, 30, 40_000), randomTrials(2, ranks, 9, 40_000)
		w.each(ranks, func(r *rank) {
			rng := rand.New(rand.NewPCG(uint64(r.rank), 0))
			graph := r.capture(func() { play(r, captured, rng) })
			defer graph.Destroy()
			for range 4 {
				graph.Replay(r.stream)
				graph.Replay(r.stream)
				play(r, eager, rng)
			}
			r.Finish(r.stream)
		})
	}
}
