package device

import (
	"math/bits"
	"os"
	"unsafe"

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

// At returns the structure that starts some pinned memory.
func At[T any](p Pinned) *T { return (*T)(unsafe.Pointer(&p.Memory[0])) }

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

// TakePinned returns at least so many bytes of zeroed pinned memory, which last until ReturnPinned or until the communicator is
// freed. It needs a Session.
func (c *Comm) TakePinned(bytes int) (Pinned, error) {
	const least, atOnce = 64, 32 << 10
	size := 1 << bits.Len(uint(max(bytes, least)-1))
	if len(c.sparePins[size]) == 0 {
		slab, err := c.pins.Add(c.Device().Context, max(size, atOnce))
		if err != nil {
			return Pinned{}, err
		}
		for offset := 0; offset < len(slab.Memory); offset += size {
			c.ReturnPinned(slab.Cut(offset, size))
		}
	}
	spare := c.sparePins[size]
	p := spare[len(spare)-1]
	c.sparePins[size] = spare[:len(spare)-1]
	clear(p.Memory)
	return p, nil
}

// ReturnPinned takes back what no kernel uses any more. It ignores the zero value, and needs the device's lock.
func (c *Comm) ReturnPinned(p Pinned) {
	if c.sparePins == nil {
		c.sparePins = map[int][]Pinned{}
	}
	if size := len(p.Memory); size > 0 {
		c.sparePins[size] = append(c.sparePins[size], p)
	}
}

// CopyToPinned is TakePinned for a copy of a list, which is how a kernel gets one that is too long for its argument.
func CopyToPinned[T any](c *Comm, list []T) (Pinned, error) {
	p, err := c.TakePinned(len(list) * int(unsafe.Sizeof(list[0])))
	if err == nil {
		copy(unsafe.Slice(At[T](p), len(list)), list)
	}
	return p, err
}
