package quantize

/*
// ISO mode is how GCC is told never to fuse a multiply and an add: cgo refuses -ffp-contract=off.
#cgo CFLAGS: -O3 -std=c11
#cgo nocallback goccl_quantize
#cgo nocallback goccl_dequantize
#include "block.h"
#include "quantize.h"
*/
import "C"

import (
	"iter"
	"slices"
	"unsafe"

	"goccl/core/internal/reduce"
)

// BlockLen is how many values share a scale.
const BlockLen = C.BLOCK_LEN

// chunkLen is how many values a Job works on at once. They stay in the first cache.
const chunkLen = 16 * BlockLen

// Bytes is the size of so many values, once they are encoded.
func Bytes(count, bits int) int { return (count + BlockLen - 1) / BlockLen * (4 + BlockLen*bits/8) }

// Job is one rank's part in a quantized reduction. The caller keeps all memory alive, and off goroutine stacks. A feedback is float32, or
// 0 if there is none.
type Job struct {
	Bits  int
	Type  reduce.Type // Float32, Float16 or BFloat16
	Op    reduce.Op   // Sum, Average or PreMulSum
	Ranks int
	Scale uint64 // as in a reduce.Job

	values       []float32 // a chunk for each source
	sources      []reduce.Source
	destinations [1]uintptr
}

// chunk is a part of a run of values. Its fields are offsets in bytes.
type chunk struct {
	count                       int
	elements, feedback, encoded uintptr
}

func (j *Job) chunks(count int) iter.Seq[chunk] {
	return func(yield func(chunk) bool) {
		for at := 0; at < count; at += chunkLen {
			if !yield(chunk{min(count-at, chunkLen), uintptr(at * j.Type.Size()), uintptr(4 * at), uintptr(Bytes(at, j.Bits))}) {
				return
			}
		}
	}
}

// Encode is the first step.
func (j *Job) Encode(to, input, feedback uintptr, count int) {
	j.makeRoom(1)
	for c := range j.chunks(count) {
		j.sources[0] = reduce.Source{Addr: input + c.elements}
		j.reduce(j.valuesOf(0), c, false)
		j.encode(to, feedback, c, false)
	}
}

// SumAndEncode is the second step of an all-reduce. It takes every rank's encoding, in the order of the ranks. to may be one of them.
func (j *Job) SumAndEncode(to uintptr, encoded []uintptr, feedback uintptr, count int) {
	j.makeRoom(len(encoded))
	for c := range j.chunks(count) {
		j.decode(encoded, c)
		j.reduce(j.valuesOf(0), c, false)
		j.encode(to, feedback, c, true)
	}
}

// Finish makes elements of the sum of some encodings. That is the second step of a reduce-scatter and, with one encoding, the last step
// of an all-reduce.
func (j *Job) Finish(output uintptr, encoded []uintptr, count int) {
	j.makeRoom(len(encoded))
	for c := range j.chunks(count) {
		j.decode(encoded, c)
		j.reduce(output+c.elements, c, true)
	}
}

func (j *Job) makeRoom(sources int) {
	j.values = slices.Grow(j.values[:0], sources*chunkLen)[:sources*chunkLen]
	j.sources = slices.Grow(j.sources[:0], sources)[:sources]
}

func (j *Job) valuesOf(source int) uintptr {
	return uintptr(unsafe.Pointer(&j.values[source*chunkLen]))
}

func (j *Job) reduce(to uintptr, c chunk, final bool) {
	j.destinations[0] = to
	job := reduce.Job{
		Type: j.Type, Op: j.Op, Final: final, Count: c.count, Ranks: j.Ranks, Scale: j.Scale, Sources: j.sources, Destinations: j.destinations[:],
	}
	job.Run()
}

func (j *Job) encode(to, feedback uintptr, c chunk, isSum bool) {
	if feedback != 0 {
		feedback += c.feedback
	}
	C.goccl_quantize(C.uintptr_t(j.valuesOf(0)), C.size_t(c.count), C.uintptr_t(feedback), C.bool(isSum), C.uintptr_t(to+c.encoded), C.int(j.Bits))
}

func (j *Job) decode(encoded []uintptr, c chunk) {
	for i, blocks := range encoded {
		j.sources[i] = reduce.Source{Addr: j.valuesOf(i), Partial: true}
		C.goccl_dequantize(C.uintptr_t(blocks+c.encoded), C.uintptr_t(j.valuesOf(i)), C.size_t(c.count), C.int(j.Bits))
	}
}
