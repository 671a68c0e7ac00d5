package simulate

/*
void* beginChannels(unsigned blocks, const void* argument, unsigned size, unsigned seed);
int resumeChannels(void* begun);
*/
import "C"

import (
	"unsafe"

	"goccl/core/internal/cuda"
	"goccl/core/internal/cuda/cudatest"
	"goccl/core/internal/gpu/kernels"
)

// channels is peer.cu's kernel. It checks the memory that its argument names, though not what peers offer.
func channels(grid cuda.Grid, argument []byte, reachable func(cuda.Ptr, uint64) bool) (resume func() cudatest.Progress) {
	c := (*kernels.Call)(unsafe.Pointer(&argument[0]))
	ok := reachable(c.Status, uint64(unsafe.Sizeof(kernels.Status{})))
	for _, b := range c.Blocks {
		ok = ok && (b.Addr == 0 || b.Bytes == 0 || reachable(b.Addr, b.Bytes))
	}
	arenasStay := func() bool {
		for _, arena := range c.Arenas[:c.Ranks] {
			ok = ok && reachable(arena, uint64(c.QueuesAt)+uint64(grid.X)*uint64(c.Ranks-1)*uint64(c.QueueBytes))
		}
		return ok
	}
	begun := C.beginChannels(C.uint(grid.X), unsafe.Pointer(c), C.uint(len(argument)), C.uint(c.Seq<<4)+C.uint(c.Rank))
	if begun == nil {
		panic("peer.go and peer.cu disagree on the size of a Call")
	}
	return func() cudatest.Progress {
		if !arenasStay() || c.Hold.State != 0 && !reachable(c.Hold.State, 4) {
			return cudatest.Ended
		}
		return cudatest.Progress(C.resumeChannels(begun))
	}
}
