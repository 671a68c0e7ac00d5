//go:build gpu

package gpu

import (
	"unsafe"

	"goccl/core"
)

// Stream lets other packages' tests play a CUDA application. Its methods panic if the driver fails.
type Stream struct{ stream }

// NewStream makes the first GPU current on this thread, to which the goroutine must be locked.
func NewStream() Stream { return Stream{newStream()} }

// Handle is the stream as a call takes it.
func (s Stream) Handle() uintptr { return s.handle }

// Mirror copies values to new memory on the GPU, as the bits of type t. Fetch waits for the stream, and copies them back.
func (s Stream) Mirror(values []int32, t core.Type, exportable bool) (buffer core.Buffer, fetch func()) {
	if len(values) == 0 {
		return core.CUDAMemory(nil, 0, t), s.finish
	}
	bytes := unsafe.Slice((*byte)(unsafe.Pointer(&values[0])), 4*len(values))
	addr, _ := s.allocate(map[bool]memory{true: plain, false: virtual}[exportable], len(bytes))
	s.upload(addr, bytes)
	return core.CUDAMemory(unsafe.Pointer(addr), len(values), t), func() { copy(bytes, s.download(addr, len(bytes))) }
}

// Idle reports whether the stream has no work left, or the context has faulted.
func (s Stream) Idle() bool {
	const notReady = 600
	return try("cuStreamQuery", s.handle) != notReady
}

// Faulted reports whether a kernel has trapped.
func (s Stream) Faulted() bool { return try("cuStreamQuery", s.handle) == illegalAddress }
