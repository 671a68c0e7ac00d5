package shared

import (
	"golang.org/x/sys/unix"

	"goccl/core/internal/cuda"
	"goccl/core/internal/fault"
)

// pinned is host memory, and its address on the GPU.
type pinned struct {
	memory []byte
	addr   cuda.Ptr
}

func (p pinned) cut(offset, bytes int) pinned {
	return pinned{p.memory[offset:][:bytes], p.addr + cuda.Ptr(offset)}
}

// pins is pinned memory that is freed all at once.
type pins []pinned

func (all *pins) add(d *device, bytes int) (pinned, error) {
	memory, err := unix.Mmap(-1, 0, bytes, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err != nil {
		return pinned{}, fault.Wrap(fault.System, err, "cannot map %d bytes for the GPU to use", bytes)
	}
	_ = unix.Madvise(memory, unix.MADV_DONTFORK) // or a fork could move the pages from under the GPU
	addr, err := d.Pin(memory)
	if err != nil {
		_ = unix.Munmap(memory)
		return pinned{}, err
	}
	*all = append(*all, pinned{memory, addr})
	return pinned{memory, addr}, nil
}

func (all pins) free(d *device) {
	for _, p := range all {
		_ = d.Unpin(p.memory)
		_ = unix.Munmap(p.memory)
	}
}
