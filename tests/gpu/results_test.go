//go:build gpu

package gpu

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"testing"
	"unsafe"

	"goccl/core"
)

func TestNumbers(t *testing.T) {
	single := func(values ...float32) (bits []uint32) {
		for _, value := range values {
			bits = append(bits, math.Float32bits(value))
		}
		return bits
	}
	const one, nan = 0x3f800000, 0x7fc00000
	cases := []struct {
		t      core.Type
		op     core.Op
		inputs []uint32
		want   uint32
	}{
		{core.Int32, core.Sum, []uint32{1, 5, 9, 3}, 18},
		{core.BFloat16, core.Sum, append([]uint32{0x4380}, slices.Repeat([]uint32{0x3f80}, 7)...), 0x4384}, // 264
		{core.Float16, core.Sum, []uint32{0x6800, 0x3c00, 0x3c00, 0x3c00}, 0x6802},                         // 2052
		{core.Float16, core.Average, []uint32{0x7b53, 0x7b53}, 0x7b53},                                     // 60000
		{core.Float32, core.Sum, single(1e8, 1, -1e8, 1), 0},
		{core.Float32, core.Sum, single(1e8, 1, -1e8, 1, 1), one},
		{core.Float32, core.Sum, []uint32{1, 1}, 2}, // subnormals
		{core.Int32, core.Average, []uint32{1<<32 - 3, 0}, 1<<32 - 1},
		{core.Float32, core.Min, []uint32{one, 0xffc00001, 0, one}, nan},
		{core.Float32, core.Max, []uint32{0x7f800001, one}, nan},
		{core.Float32, core.Min, []uint32{0, 1 << 31}, 1 << 31},
		{core.Float8E4M3, core.Sum, []uint32{0x7e, 0x7e}, 0x7e},
		{core.Bool, core.Sum, []uint32{0, 2, 0, 1}, 1},
		{core.Bool, core.Product, []uint32{1, 0}, 0},
		{core.Uint16, core.Sum, []uint32{0xffff, 2}, 1},
	}
	for _, n := range []int{2, 4, 5, 8} {
		t.Run(fmt.Sprint(n), func(t *testing.T) {
			job{processes: n}.run(t, func(r *rank) {
				addr, _ := r.allocate(plain, 4)
				for _, c := range cases {
					if len(c.inputs) == n {
						r.upload(addr, binary.LittleEndian.AppendUint32(nil, c.inputs[r.rank]))
						value := onGPU(addr, 1, c.t)
						r.do(&core.Call{Kind: core.AllReduce, Op: c.op, Send: value, Recv: value})
						if got := binary.LittleEndian.Uint32(r.download(addr, 4)); got != c.want {
							t.Errorf("%v of %v %#x is %#x, want %#x", c.op, c.t, c.inputs, got, c.want)
						}
					}
				}
			})
		})
	}
}

// mirrored is the same bytes on the host and on the GPU. The host path, which is tested against the plain reference, says
// what a call must do to them.
type mirrored struct {
	r      *rank
	host   []byte
	addr   uintptr
	random *rand.ChaCha8
}

func (r *rank) mirrored(m memory, bytes int) *mirrored {
	addr, _ := r.allocate(m, bytes)
	return &mirrored{r, make([]byte, bytes), addr, rand.NewChaCha8([32]byte{byte(r.rank), byte(m)})}
}

// scramble gives every bit pattern a chance. If tame, it clears the high bits of floating-point exponents, so that
// magnitudes are close and the order of a sum shows.
func (w *mirrored) scramble(bytes int, tame bool) {
	data := w.host[:bytes]
	_, _ = w.random.Read(data)
	for i := 0; tame && i < bytes; i++ {
		data[i] = data[i]&0x83 | 0x3c
	}
}

type view func(at, count int, t core.Type) core.Buffer

// compare runs a call on both, and reports whether the host path knows it.
func (w *mirrored) compare(size int, build func(view) *core.Call) bool {
	r := w.r
	r.upload(w.addr, w.host[:size])
	model := build(func(at, count int, t core.Type) core.Buffer {
		return core.HostMemory(unsafe.Pointer(&w.host[at]), count, t)
	})
	err := r.control.Do(r.Context(), model)
	if errors.Is(err, core.ErrInvalidArgument) && model.Op != core.Sum {
		return false
	}
	r.must(err)
	r.doTogether(build(func(at, count int, t core.Type) core.Buffer { return onGPU(w.addr+uintptr(at), count, t) }))
	if got := r.download(w.addr, size); !bytes.Equal(got, w.host[:size]) {
		at := 0
		for got[at] == w.host[at] {
			at++
		}
		r.Errorf("rank %d, %+v: byte %d is %#x on the GPU and %#x on the host", r.rank, *model, at, got[at], w.host[at])
	}
	return true
}

func TestEveryTypeAndOperator(t *testing.T) {
	for _, n := range []int{1, 2, 7} {
		t.Run(fmt.Sprint(n), func(t *testing.T) {
			job{processes: n}.run(t, func(r *rank) {
				const count, scaleAt = 70_001, 3 << 19
				w, known := r.mirrored(plain, 2<<20), 0
				for typ := range core.Complex128 + 1 {
					for op := range core.PreMulSum + 1 {
						for _, tame := range []bool{false, true} {
							w.scramble(scaleAt+16, tame)
							if w.compare(scaleAt+16, func(v view) *core.Call {
								data, scale := v(0, count, typ), v(scaleAt, 1, typ)
								return &core.Call{Kind: core.AllReduce, Op: op, Send: data, Recv: data, Scale: scale}
							}) {
								known++
							}
						}
					}
				}
				if known != 2*(8*9+6*6+7+2*2) {
					t.Errorf("%d pairs of type and operator are defined", known/2)
				}
			})
		})
	}
}

// randomCollective makes a call that all ranks agree on through shared; own decides what is private to this rank.
func (w *mirrored) randomCollective(shared, own *rand.Rand, longest int) {
	r := w.r
	kind, typ := core.Kind(1+shared.IntN(int(core.Scatter))), core.Type(shared.IntN(int(core.Complex128)+1))
	op, root := []core.Op{core.Sum, core.Max, core.Average, core.PreMulSum}[shared.IntN(4)], shared.IntN(r.size)
	uneven, inPlace := shared.IntN(2) == 0, shared.IntN(2) == 0
	most := shared.IntN(1 + longest>>shared.IntN(10)/typ.Size())
	splitsIn := kind == core.ReduceScatter || kind == core.AllToAll || kind == core.Scatter
	splitsOut := kind == core.AllGather || kind == core.AllToAll || kind == core.Gather
	seed := shared.Uint64()
	count := func(from, to int) int {
		switch {
		case !uneven || !splitsIn && !splitsOut:
			return most
		case !splitsIn:
			to = 0
		case !splitsOut:
			from = 0
		case inPlace:
			from, to = min(from, to), max(from, to)
		}
		return max(0, rand.New(rand.NewPCG(seed, uint64(from*r.size+to))).IntN(most+most/4+1)-most/4)
	}
	type span struct{ at, count int }
	end := 16
	side := func(split bool, count func(peer int) int) (spans []span) {
		end = (end+31)/16*16 + []int{0, typ.Size(), own.IntN(16)}[own.IntN(3)]
		for peer := 0; peer == 0 || split && peer < r.size; peer++ {
			spans = append(spans, span{end, count(peer)})
			end += count(peer) * typ.Size()
		}
		return spans
	}
	in := side(splitsIn, func(to int) int { return count(r.rank, to) })
	out := side(splitsOut, func(from int) int { return count(from, r.rank) })
	switch {
	case !inPlace:
	case splitsIn == splitsOut:
		out = in
	case splitsIn:
		out = in[r.rank : r.rank+1]
	default:
		in = out[r.rank : r.rank+1]
	}
	w.scramble(end+16, shared.IntN(4) != 0)
	w.compare(end+16, func(v view) *core.Call {
		buffer := func(spans []span, split bool) core.Buffer {
			if !split || !uneven {
				return v(spans[0].at, len(spans)*spans[0].count, typ)
			}
			var blocks []core.Buffer
			for _, s := range spans {
				blocks = append(blocks, v(s.at, s.count, typ))
			}
			return core.Blocks(blocks...)
		}
		return &core.Call{Kind: kind, Op: op, Root: root, Send: buffer(in, splitsIn), Recv: buffer(out, splitsOut),
			Scale: v(0, 1, typ)}
	})
}

func TestRandomCollectives(t *testing.T) {
	for _, c := range []struct {
		job
		trials, longest int
	}{
		{job{processes: 1}, 50, 1 << 20}, {job{processes: 2}, 300, 1 << 20}, {job{processes: 3}, 25, 40 << 20},
		{job{processes: 5, oneQueue: true}, 150, 1 << 20}, {job{processes: 1, threads: 40}, 40, 1 << 16},
		{job{processes: 2, threads: 3, oneQueue: true}, 100, 1 << 20},
	} {
		t.Run(fmt.Sprintf("%dx%d", c.processes, max(c.threads, 1)), func(t *testing.T) {
			c.run(t, func(r *rank) {
				var mirrors []*mirrored
				for m := range memories {
					mirrors = append(mirrors, r.mirrored(m, 2*r.size*c.longest+256))
				}
				shared, own := rand.New(rand.NewPCG(1, uint64(r.size))), rand.New(rand.NewPCG(2, uint64(r.rank)))
				for range c.trials {
					mirrors[shared.IntN(2)*own.IntN(len(mirrors))].randomCollective(shared, own, c.longest)
					r.do(&core.Call{Kind: core.Barrier, Send: onGPU(0, 0, core.Uint8)})
				}
			})
		})
	}
}

func TestMoreThanFourGiB(t *testing.T) {
	job{processes: 2}.run(t, func(r *rank) {
		const count = 1<<32 + 5
		for _, m := range mappedAndStaged {
			addr, free := r.allocate(m, count+1)
			all := onGPU(addr, count, core.Uint8)
			check := func(want byte) {
				for _, at := range []uintptr{0, 1 << 31, count - 5} {
					if got := r.download(addr+at, 5); !bytes.Equal(got, bytes.Repeat([]byte{want}, 5)) {
						t.Errorf("%v memory has %v at %d, want %d", m, got, at, want)
					}
				}
			}
			cu("cuMemsetD8Async", addr, uintptr(r.rank+1), count+1, r.handle)
			r.do(&core.Call{Kind: core.AllReduce, Send: all, Recv: all})
			check(3)
			cu("cuMemsetD8Async", addr, uintptr(7*r.rank), count, r.handle)
			r.do(&core.Call{Kind: core.Broadcast, Root: 1, Send: all, Recv: all})
			check(7)
			if after := r.download(addr+count, 1)[0]; after != byte(r.rank+1) {
				t.Errorf("the byte after the buffer became %d", after)
			}
			free()
		}
	})
}
