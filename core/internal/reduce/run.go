package reduce

/*
// ISO mode is how GCC is told never to fuse a multiply and an add: cgo refuses -ffp-contract=off.
#cgo CFLAGS: -O3 -std=c11
#cgo noescape goccl_reduce
#cgo nocallback goccl_reduce
#cgo nocallback goccl_reduce_copy
#include "job.h"

static void* goccl_reduce_request_address(void) { return (void*)goccl_reduce_request; }
*/
import "C"

import (
	"unsafe"

	"goccl/core/internal/reduce/shortcall"
)

// instructionSet selects kernels. A CPU that has one has all the earlier ones.
type instructionSet uint8

var widest = instructionSet(C.goccl_reduce_widest())

func (s instructionSet) String() string { return C.GoString(C.goccl_reduce_name(C.uint8_t(s))) }

// Run does the job on the calling thread, in one call of C and without allocating. The thread's floating-point mode
// does not affect the result, and is kept. Callers check that there is a source and that Op is Defined for Type:
// otherwise nothing is written.
func (j *Job) Run() { j.run(setFor(j.Count * j.Type.Size())) }

// setFor chooses the instruction set for a job of so many bytes. It keeps small jobs off the wide vector units, which lower
// the core's clock by more than they save.
func setFor(bytes int) instructionSet {
	switch {
	case bytes <= 128:
		return 0
	case bytes <= 4096:
		return min(widest, 1)
	default:
		return widest
	}
}

func (j *Job) run(set instructionSet) {
	if j.Count <= 0 || len(j.Sources) == 0 || len(j.Destinations) == 0 || !Defined(j.Type, j.Op) {
		return
	}
	var r C.struct_request // a literal would be written in pieces and then copied, which stalls
	r.set = C.uint8_t(set)
	r._type = C.uint8_t(j.Type)
	r.op = C.uint8_t(j.Op)
	r.final = C.bool(j.Final)
	r.bytes, r.ranks, r.scale = C.size_t(j.Count*j.Type.Size()), C.int64_t(j.Ranks), C.uint64_t(j.Scale)
	r.sources, r.source_count = (*C.struct_source)(unsafe.Pointer(&j.Sources[0])), C.size_t(len(j.Sources))
	r.destinations, r.destination_count = (*C.uintptr_t)(unsafe.Pointer(&j.Destinations[0])), C.size_t(len(j.Destinations))
	if shortcall.Available && r.bytes*(r.source_count+r.destination_count) <= shortJob {
		shortcall.Call(requestFunction, unsafe.Pointer(&r))
		return
	}
	// No argument points to a pointer, so cgo has nothing to check at run time.
	C.goccl_reduce(r.set, r._type, r.op, r.final, r.bytes, r.ranks, r.scale,
		r.sources, r.source_count, r.destinations, r.destination_count)
}

// shortJob is the most bytes, read and written, that a job may touch without telling Go's scheduler.
const shortJob = 16 << 10

var requestFunction = C.goccl_reduce_request_address()

// Copy moves n bytes between places that do not overlap. It is faster than the built-in copy when another core owns their
// cache lines, as in shared memory. The caller keeps the memory alive, and off goroutine stacks.
func Copy(to, from unsafe.Pointer, n int) { setFor(n).copy(to, from, n, toAnywhere) }

// CopyToCached is Copy for a destination whose lines this core most likely owns already.
func CopyToCached(to, from unsafe.Pointer, n int) { setFor(n).copy(to, from, n, toCached) }

// CopyToMemory is Copy for a part of something too large for the caches, which it bypasses.
func CopyToMemory(to, from unsafe.Pointer, n int) { setFor(n).copy(to, from, n, toMemory) }

// BypassBytes is the size of a whole output from which CopyToMemory beats Copy. It is larger on CPUs whose Copy does not fetch the lines
// that it overwrites.
var BypassBytes = int(C.goccl_reduce_bypass_bytes())

const toAnywhere, toCached, toMemory = C.TO_ANYWHERE, C.TO_CACHED, C.TO_MEMORY

func (s instructionSet) copy(to, from unsafe.Pointer, n int, destination uint8) {
	const worthACall = 2048
	if n < worthACall {
		copy(unsafe.Slice((*byte)(to), n), unsafe.Slice((*byte)(from), n))
		return
	}
	C.goccl_reduce_copy(C.uint8_t(s), C.uintptr_t(uintptr(to)), C.uintptr_t(uintptr(from)), C.size_t(n), C.uint8_t(destination))
}
