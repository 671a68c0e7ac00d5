package reduce_test

import (
	"fmt"
	"math/rand/v2"
	"testing"

	"golang.org/x/sys/unix"

	"goccl/core/internal/reduce"
)

var trainingTypes = []reduce.Type{reduce.Float32, reduce.BFloat16, reduce.Float16}

// zeros returns touched, page-aligned memory. Zeros stay the same however often they are reduced in place.
func zeros(b *testing.B, size int) []byte {
	data, err := unix.Mmap(-1, 0, size, unix.PROT_READ|unix.PROT_WRITE,
		unix.MAP_PRIVATE|unix.MAP_ANONYMOUS|unix.MAP_POPULATE)
	if err != nil {
		b.Fatal(err)
	}
	b.Cleanup(func() { _ = unix.Munmap(data) })
	return data
}

// inPlace is a job whose first few sources are its destinations. Rates count the bytes of one source.
func inPlace(b *testing.B, t reduce.Type, op reduce.Op, sources, destinations, size int) *reduce.Job {
	p := problem{t: t, op: op}
	for range sources {
		p.inputs = append(p.inputs, zeros(b, size))
	}
	b.SetBytes(int64(size))
	return p.job(p.inputs, p.inputs[:destinations])
}

func benchmark(b *testing.B, name string, set reduce.Kernels, t reduce.Type, op reduce.Op, in, out, size int) {
	b.Run(name, func(b *testing.B) {
		job := inPlace(b, t, op, in, out, size)
		for b.Loop() {
			set.Run(job)
		}
	})
}

var widest = instructionSets[len(instructionSets)-1]

func BenchmarkSmall(b *testing.B) {
	for _, t := range trainingTypes {
		for _, size := range []int{8, 64, 1000, 4096} {
			benchmark(b, fmt.Sprintf("%v/%dB", t, size), widest, t, reduce.Sum, 2, 1, size)
		}
	}
}

func BenchmarkCached(b *testing.B) {
	for _, set := range instructionSets {
		for _, t := range trainingTypes {
			for _, shape := range [][2]int{{2, 1}, {2, 2}, {3, 3}, {4, 4}, {8, 8}, {12, 12}} {
				for _, op := range []reduce.Op{reduce.Sum, reduce.Average} {
					name := fmt.Sprintf("%s/%v/%v/%dto%d", set.Name, t, op, shape[0], shape[1])
					benchmark(b, name, set, t, op, shape[0], shape[1], 64<<10)
				}
			}
		}
	}
}

func BenchmarkEveryOperator(b *testing.B) {
	eachDefined(func(_ *rand.Rand, t reduce.Type, op reduce.Op) {
		benchmark(b, fmt.Sprintf("%v/%v", t, op), widest, t, op, 2, 2, 64<<10)
	})
}

// A tensor too large for any cache passes, chunk by chunk, by one slot.
func BenchmarkStreaming(b *testing.B) {
	const chunk = 64 << 10
	tensor := zeros(b, 256<<20)
	for _, set := range instructionSets {
		for _, t := range trainingTypes {
			b.Run(fmt.Sprintf("%s/%v", set.Name, t), func(b *testing.B) {
				job := inPlace(b, t, reduce.Sum, 2, 2, chunk)
				for at := 0; b.Loop(); at = (at + chunk) % len(tensor) {
					job.Sources[0].Addr = address(tensor[at:])
					job.Destinations[0] = job.Sources[0].Addr
					set.Run(job)
				}
			})
		}
	}
}

// Rates count the bytes of all sources, so that the shapes can be compared. Every shape has as many, so they lie in the same cache.
func BenchmarkSums(b *testing.B) {
	for _, t := range []reduce.Type{reduce.Float32, reduce.BFloat16, reduce.Float8E4M3, reduce.Float8E5M2} {
		for _, sources := range []int{2, 8, 12, 40} {
			b.Run(fmt.Sprintf("%v/%d", t, sources), func(b *testing.B) {
				const total = 480 << 10
				job := inPlace(b, t, reduce.Sum, sources, 1, total/sources)
				b.SetBytes(total)
				for b.Loop() {
					job.Run()
				}
			})
		}
	}
}
