package device

import (
	"os"

	"golang.org/x/sys/unix"

	"goccl/core/internal/cuda"
	"goccl/core/internal/fault"
)

// PageSize is the host's.
var PageSize = os.Getpagesize()

// Pinned is host memory, and its address on the GPU.
type Pinned struct {
	Memory []byte
	Addr   cuda.Ptr
}

// NoFile asks Pin for new memory.
const NoFile = -1

// Pin maps the start of a file, or new zeroed memory, and lets the GPU reach it.
func Pin(gpu cuda.Context, fd, bytes int) (Pinned, error) {
	sharing := unix.MAP_SHARED
	if fd == NoFile {
		sharing = unix.MAP_PRIVATE | unix.MAP_ANONYMOUS
	}
	memory, err := unix.Mmap(fd, 0, bytes, unix.PROT_READ|unix.PROT_WRITE, sharing)
	if err != nil {
		return Pinned{}, fault.Wrap(fault.System, err, "cannot map %d bytes for the GPU to use", bytes)
	}
	_ = unix.Madvise(memory, unix.MADV_DONTFORK) // or a fork could move the pages from under the GPU
	addr, err := gpu.Pin(memory)
	if err != nil {
		_ = unix.Munmap(memory)
		return Pinned{}, err
	}
	return Pinned{memory, addr}, nil
}

// Free undoes Pin. It may wait for the whole GPU.
func (p Pinned) Free(gpu cuda.Context) {
	_ = gpu.Unpin(p.Memory) // It fails only if the context is lost.
	_ = unix.Munmap(p.Memory)
}

// Cut returns a part of the memory.
func (p Pinned) Cut(offset, bytes int) Pinned {
	return Pinned{p.Memory[offset:][:bytes], p.Addr + cuda.Ptr(offset)}
}

// Pins is pinned memory that is freed all at once.
type Pins []Pinned

// Add pins new zeroed memory.
func (all *Pins) Add(gpu cuda.Context, bytes int) (Pinned, error) {
	p, err := Pin(gpu, NoFile, bytes)
	if err == nil {
		*all = append(*all, p)
	}
	return p, err
}

// Free may wait for the whole GPU.
func (all Pins) Free(gpu cuda.Context) {
	for _, p := range all {
		p.Free(gpu)
	}
}
