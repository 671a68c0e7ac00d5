package reduce

/*
// ISO mode is how GCC is told never to fuse a multiply and an add: cgo refuses -ffp-contract=off.
#cgo CFLAGS: -O3 -std=c11
#cgo noescape goccl_reduce
#cgo nocallback goccl_reduce
#cgo nocallback goccl_reduce_copy
#include "job.h"
*/
import "C"

import "unsafe"

// instructionSet selects kernels. A CPU that has one has all the earlier ones.
type instructionSet uint8

var widest = instructionSet(C.goccl_reduce_widest())

func (s instructionSet) String() string { return C.GoString(C.goccl_reduce_name(C.uint8_t(s))) }

// Run does the job on the calling thread, in one cgo call and without allocating. The thread's floating-point mode
// does not affect the result, and is kept. Callers check that there is a source and that Op is Defined for Type:
// otherwise nothing is written.
func (j *Job) Run() { j.run(widest) }

func (j *Job) run(set instructionSet) {
	if j.Count <= 0 || len(j.Sources) == 0 || len(j.Destinations) == 0 || !Defined(j.Type, j.Op) {
		return
	}
	// No argument points to a pointer, so cgo has nothing to check at run time.
	C.goccl_reduce(C.uint8_t(set), C.uint8_t(j.Type), C.uint8_t(j.Op), C.bool(j.Final),
		C.size_t(j.Count*j.Type.Size()), C.int64_t(j.Ranks), C.uint64_t(j.Scale),
		(*C.struct_source)(unsafe.Pointer(unsafe.SliceData(j.Sources))), C.size_t(len(j.Sources)),
		(*C.uintptr_t)(unsafe.Pointer(unsafe.SliceData(j.Destinations))), C.size_t(len(j.Destinations)))
}

// Copy moves n bytes between places that do not overlap, and leaves this core owning the cache lines of both. Between
// cores that beats the built-in copy. The caller keeps the memory alive, and off goroutine stacks.
func Copy(to, from unsafe.Pointer, n int) { widest.copy(to, from, n) }

func (s instructionSet) copy(to, from unsafe.Pointer, n int) {
	const worthACall = 2048
	if n < worthACall {
		copy(unsafe.Slice((*byte)(to), n), unsafe.Slice((*byte)(from), n))
		return
	}
	C.goccl_reduce_copy(C.uint8_t(s), C.uintptr_t(uintptr(to)), C.uintptr_t(uintptr(from)), C.size_t(n))
}
