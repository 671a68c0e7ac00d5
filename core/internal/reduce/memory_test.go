package reduce_test

import (
	"bytes"
	"math/rand/v2"
	"os"
	"slices"
	"testing"

	"golang.org/x/sys/unix"

	"goccl/core/internal/reduce"
)

const filler = 0xa5

// fencedPage returns a page between two that fault when touched.
func fencedPage(t *testing.T) []byte {
	size := os.Getpagesize()
	mapping, err := unix.Mmap(-1, 0, 3*size, unix.PROT_NONE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = unix.Munmap(mapping) })
	page := mapping[size : 2*size]
	if err := unix.Mprotect(page, unix.PROT_READ|unix.PROT_WRITE); err != nil {
		t.Fatal(err)
	}
	return page
}

// placed is a buffer near the end of a fenced page, with filler on both sides.
type placed struct{ before, data, after []byte }

var fillers = bytes.Repeat([]byte{filler}, 64)

func place(page []byte, gap, size int) placed {
	end := len(page) - gap
	p := placed{page[end-size-len(fillers) : end-size], page[end-size : end], page[end:]}
	copy(p.before, fillers)
	copy(p.after, fillers)
	return p
}

func (p placed) intact() bool {
	return bytes.Equal(p.before, fillers) && bytes.Equal(p.after, fillers[:len(p.after)])
}

// Each length runs against the fence, where reading too far faults, and then at random alignments. Two inputs become a
// partial result, which a third finishes; then all three are reduced in place.
func TestEveryLengthStaysInBounds(t *testing.T) {
	var pages [5][]byte
	for i := range pages {
		pages[i] = fencedPage(t)
	}
	eachDefined(func(rng *rand.Rand, typ reduce.Type, op reduce.Op) {
		for count := 0; count*typ.Size() <= 2*64+16; count++ {
			p := randomProblem(rng, typ, op, 3, count)
			want := p.want()
			for _, set := range instructionSets {
				for _, gaps := range []int{1, 64} {
					var buffers [len(pages)]placed
					for i, size := range []int{len(want), len(want), len(want), len(want),
						count * reduce.Accumulator(typ).Size()} {
						buffers[i] = place(pages[i], rng.IntN(gaps), size)
					}
					inputs := [][]byte{buffers[0].data, buffers[1].data, buffers[2].data}
					result, partial := buffers[3].data, buffers[4].data
					for i, input := range inputs {
						copy(input, p.inputs[i])
					}

					job := p.job(inputs[:2], [][]byte{partial})
					job.Final = false
					set.Run(job)
					job = p.job([][]byte{partial, inputs[2]}, [][]byte{result})
					job.Sources[0].Partial = true
					set.Run(job)
					p.compare(t, set.Name+" through a partial result", result, want)
					if !slices.EqualFunc(inputs, p.inputs, bytes.Equal) {
						t.Fatalf("%v, %s: a source changed", p, set.Name)
					}

					outputs := inputs[rng.IntN(len(inputs)):]
					set.Run(p.job(inputs, outputs))
					for _, output := range outputs {
						p.compare(t, set.Name+" in place", output, want)
					}
					if i := slices.IndexFunc(buffers[:], func(b placed) bool { return !b.intact() }); i >= 0 {
						t.Fatalf("%v, %s: wrote outside buffer %d", p, set.Name, i)
					}
				}
			}
		}
	})
}

func TestAccumulatingInPlace(t *testing.T) {
	eachDefined(func(rng *rand.Rand, typ reduce.Type, op reduce.Op) {
		p := randomProblem(rng, typ, op, 3, ragged(typ))
		for _, set := range instructionSets {
			accumulator := make([]byte, p.count()*reduce.Accumulator(typ).Size())
			spare, got := make([]byte, len(accumulator)), make([]byte, len(p.inputs[0]))
			job := p.job(p.inputs[:1], [][]byte{accumulator})
			job.Final = false
			set.Run(job)

			job = p.job([][]byte{accumulator, p.inputs[1]}, [][]byte{accumulator, spare})
			job.Final, job.Sources[0].Partial = false, true
			set.Run(job)
			if !bytes.Equal(spare, accumulator) {
				t.Fatalf("%v, %s: two destinations got different partial results", p, set.Name)
			}

			job = p.job([][]byte{accumulator, p.inputs[2]}, [][]byte{got})
			job.Sources[0].Partial = true
			set.Run(job)
			p.compare(t, set.Name, got, p.want())
			escaped = accumulator
		}
	})
}

// Kernels differ by their numbers of sources and destinations, and by the kind of divisor.
func TestEveryShapeInPlace(t *testing.T) {
	eachDefined(func(rng *rand.Rand, typ reduce.Type, op reduce.Op) {
		for ranks := 1; ranks <= 9; ranks++ {
			for _, count := range []int{1 + rng.IntN(16/typ.Size()), max(8/typ.Size(), 1), ragged(typ)} {
				p := randomProblem(rng, typ, op, ranks, count)
				want := p.want()
				for _, set := range instructionSets {
					for _, outputs := range []int{1, 2, 3, ranks} {
						buffers := make([][]byte, max(ranks, outputs))
						for i := range buffers {
							buffers[i] = slices.Clone(p.inputs[i%ranks])
						}
						set.Run(p.job(buffers[:ranks], buffers[:outputs]))
						for _, got := range buffers[:outputs] {
							p.compare(t, set.Name, got, want)
						}
					}
				}
			}
		}
	})
}
