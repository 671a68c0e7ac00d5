package simulate

/*
void* beginBlocks(int entry, unsigned blocks, const void* argument, unsigned size, unsigned seed);
int resumeBlocks(void* begun);
unsigned sizeOfStructure(int i);
*/
import "C"

import (
	"unsafe"

	"goccl/core/internal/cuda"
	"goccl/core/internal/cuda/cudatest"
	"goccl/core/internal/gpu/kernels"
	"goccl/internal/random"
)

// addPeerKernels adds those of peer.cu. They check the memory that their arguments name, though not what peers offer.
func addPeerKernels(all map[string]cudatest.Kernel) {
	for entry, name := range kernels.PeerNames {
		all[name] = func(grid cuda.Grid, argument []byte, reachable func(cuda.Ptr, uint64) bool) func() cudatest.Progress {
			raw := unsafe.Pointer(&argument[0])
			begun := C.beginBlocks(C.int(entry), C.uint(grid.X), raw, C.uint(len(argument)), C.uint(random.Uint64()))
			if begun == nil {
				panic("packages kernels and peer.cu disagree on the argument of " + name)
			}
			check := checker{reachable: reachable, ok: true}
			check.argument(kernels.PeerKernel(entry), raw)
			return func() cudatest.Progress {
				if !check.stillReachable() {
					return cudatest.Ended
				}
				return cudatest.Progress(C.resumeBlocks(begun))
			}
		}
	}
}

func sizeOfStructure(i int) uintptr { return uintptr(C.sizeOfStructure(C.int(i))) }

// checker finds memory that a kernel could not reach.
type checker struct {
	reachable func(cuda.Ptr, uint64) bool
	ok        bool
	kept      []cuda.Ptr // goccl's own memory, which must stay for as long as the kernel runs
}

func (c *checker) keep(addrs ...cuda.Ptr) {
	for _, addr := range addrs {
		if addr != 0 {
			c.kept = append(c.kept, addr)
		}
	}
}

func (c *checker) stillReachable() bool {
	for _, addr := range c.kept {
		c.ok = c.ok && c.reachable(addr, 4)
	}
	return c.ok
}

func (c *checker) buffer(addr cuda.Ptr, bytes uint64) {
	c.ok = c.ok && (addr == 0 || bytes == 0 || c.reachable(addr, bytes))
}

// elements returns nil unless they can be reached.
func elements[T any](c *checker, addr cuda.Ptr, count uint32) []T {
	c.buffer(addr, uint64(count)*uint64(unsafe.Sizeof(*new(T))))
	if !c.ok || addr == 0 {
		return nil
	}
	return unsafe.Slice((*T)(unsafe.Pointer(uintptr(addr))), count)
}

func (c *checker) argument(kernel kernels.PeerKernel, raw unsafe.Pointer) {
	switch kernel {
	case kernels.RunChannels:
		c.channels((*kernels.Call)(raw))
	case kernels.RunOneShot:
		call := (*kernels.OneShotCall)(raw)
		c.keep(call.Status, call.Runs, call.Hold.State, call.Table)
		c.buffer(call.In, call.Bytes)
		c.buffer(call.Out, call.Bytes)
		c.connections(call.Connections[:])
	default:
		call := (*kernels.MessageCall)(raw)
		c.keep(call.Tally, call.Ended, call.Hold.State, call.Round.Wake, call.Table)
		c.messages(call.Messages[:min(call.Count, kernels.InlineMessages)])
		c.messages(elements[kernels.Message](c, call.Spilled, call.Count))
	}
}

func (c *checker) channels(call *kernels.Call) {
	c.keep(call.Status, call.Runs, call.Durations, call.Hold.State, call.Scratch, call.Spilled, call.Table)
	for _, side := range call.Sides {
		c.buffer(side.First.Addr, side.Bytes)
		for _, b := range elements[kernels.Block](c, side.List, call.Ranks) {
			c.buffer(b.Addr, b.Bytes)
		}
	}
	count := call.StepsAt / uint32(unsafe.Sizeof(kernels.Connection{}))
	if call.Spilled == 0 {
		c.connections(unsafe.Slice((*kernels.Connection)(unsafe.Pointer(&call.Program)), count))
	}
	c.connections(elements[kernels.Connection](c, call.Spilled, count))
	c.messages(elements[kernels.Message](c, call.Messages, call.MessageCount))
}

func (c *checker) connections(all []kernels.Connection) {
	for _, end := range all {
		c.keep(end.Headers, end.Credit, end.Places, end.Bell)
	}
}

// messages leaves out the buffers of started ones, which another launch may have finished.
func (c *checker) messages(all []kernels.Message) {
	for _, m := range all {
		c.connections([]kernels.Connection{m.Connection})
		c.keep(m.Status, m.State, m.Report)
		if !m.Started {
			c.buffer(m.Addr, m.Bytes)
		}
	}
}
