package cudatest

import (
	"encoding/binary"
	"slices"
	"sort"
	"unsafe"

	"github.com/pkg/errors"
	"golang.org/x/sys/unix"

	"goccl/core/internal/cuda"
)

// allocation is GPU memory. Each process maps it at an address of its own, which is a real one.
type allocation struct {
	fd, bytes int
	id        uint64
	owner     *Process // nil once freed
	mappings  int
	private   bool
	virtual   bool
}

// region is memory that a process's work can reach.
type region struct {
	memory     []byte
	allocation *allocation // nil for pinned host memory
	opened     int         // imports not yet closed
	gone       bool
	placed     bool // in reserved addresses
}

// Addr is the address on the GPU of memory from Malloc.
func Addr(memory []byte) cuda.Ptr { return cuda.Ptr(uintptr(unsafe.Pointer(unsafe.SliceData(memory)))) }

func (p *Process) find(addr cuda.Ptr) *region {
	if i := p.position(addr); i < len(p.regions) && addr >= Addr(p.regions[i].memory) {
		return p.regions[i]
	}
	return nil
}

// position is the index of the first region that ends after addr.
func (p *Process) position(addr cuda.Ptr) int {
	return sort.Search(len(p.regions), func(i int) bool {
		return addr < Addr(p.regions[i].memory)+cuda.Ptr(len(p.regions[i].memory))
	})
}

func (p *Process) add(r *region) { p.regions = slices.Insert(p.regions, p.position(Addr(r.memory)), r) }

func (p *Process) reachable(addr cuda.Ptr, bytes uint64) bool {
	r := p.find(addr)
	for _, sibling := range p.Siblings {
		if theirs := sibling.find(addr); theirs != nil && theirs.allocation != nil && !theirs.allocation.private &&
			theirs.allocation.owner == sibling && slices.Contains(p.peers, sibling.UUID) {
			r = theirs
		}
	}
	if r != nil && addr+cuda.Ptr(bytes) <= Addr(r.memory)+cuda.Ptr(len(r.memory)) {
		return true
	}
	_ = p.gpu.complain("the GPU touched %d bytes at %#x, which its process cannot reach", bytes, addr)
	return false
}

// Malloc returns GPU memory, which tests may read and write while no work uses it. Private memory cannot be exported.
func (p *Process) Malloc(bytes int, private bool) []byte {
	defer p.gpu.lock()()
	return p.allocate(bytes, private)
}

// Release frees memory from Malloc, after waiting for all of the process's work. The address is often used again.
func (p *Process) Release(memory []byte) {
	defer p.gpu.lock()()
	p.drain()
	_ = p.unmap(Addr(memory))
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func (p *Process) allocate(bytes int, private bool) []byte {
	fd := must(unix.MemfdCreate("gpu", unix.MFD_CLOEXEC))
	must(0, unix.Ftruncate(fd, int64(bytes)))
	a := &allocation{fd: fd, bytes: bytes, id: p.gpu.nextID(), owner: p, private: private}
	p.gpu.living[a] = true
	return p.mapIn(a).memory
}

func (p *Process) mapIn(a *allocation) *region {
	sharing := unix.MAP_SHARED
	if p.LosesStores && a.owner != p {
		sharing = unix.MAP_PRIVATE
	} else if p.ReadsZeros && a.owner != p {
		sharing = unix.MAP_PRIVATE | unix.MAP_ANONYMOUS
	}
	memory := must(unix.Mmap(a.fd, 0, a.bytes, unix.PROT_READ|unix.PROT_WRITE, sharing))
	r := &region{memory: memory, allocation: a}
	a.mappings++
	p.add(r)
	return r
}

func (p *Process) unmap(addr cuda.Ptr) error {
	r := p.find(addr)
	if r == nil || Addr(r.memory) != addr {
		return p.gpu.complain("%#x is not the start of a mapping", addr)
	}
	r.opened--
	if r.opened > 0 {
		return nil
	}
	p.regions = slices.DeleteFunc(p.regions, func(other *region) bool { return other == r })
	r.gone = true
	a := r.allocation
	if a == nil {
		return nil
	}
	if a.owner == p && !r.placed {
		a.owner = nil
	}
	a.mappings--
	if a.mappings == 0 {
		p.gpu.forget(a)
	}
	if r.placed {
		return mapAt(addr, len(r.memory), -1)
	}
	return unix.Munmap(r.memory)
}

func (p *Process) Inspect(addr cuda.Ptr) (cuda.Memory, error) {
	defer p.gpu.lock()()
	r := p.find(addr)
	if r == nil {
		return cuda.Memory{}, nil
	}
	memory := cuda.Memory{Known: true, Base: Addr(r.memory), Size: uint64(len(r.memory))}
	if a := r.allocation; a != nil {
		memory.Resident, memory.Exportable, memory.ID = true, !a.private && !r.placed, a.id
	}
	return memory, nil
}

func (p *Process) Alloc(bytes int) (cuda.Ptr, error) {
	defer p.call(1)()
	return Addr(p.allocate(bytes, false)), nil
}

func (p *Process) Export(base cuda.Ptr) (h cuda.Handle, err error) {
	defer p.call(0)()
	r := p.find(base)
	if r == nil || r.allocation == nil || r.allocation.private || r.allocation.owner != p {
		return h, errors.New("invalid argument")
	}
	binary.LittleEndian.PutUint64(h[:], r.allocation.id)
	p.gpu.exported[h] = r.allocation
	return h, nil
}

func (p *Process) Import(h *cuda.Handle) (cuda.Ptr, error) {
	defer p.call(0)()
	a := p.gpu.exported[*h]
	if a == nil || a.owner == nil || a.owner == p || a.owner.killed || p.MapsNothing || slices.Contains(p.Siblings, a.owner) {
		return 0, errors.New("invalid handle")
	}
	var r *region
	if i := slices.IndexFunc(p.regions, func(r *region) bool { return r.allocation == a && !r.placed }); i >= 0 {
		r = p.regions[i]
	} else {
		r = p.mapIn(a)
	}
	r.opened++
	p.objects++
	return Addr(r.memory), nil
}

func (p *Process) Pin(memory []byte) (cuda.Ptr, error) {
	defer p.call(1)()
	if p.find(Addr(memory)) != nil || int(Addr(memory))%unix.Getpagesize() != 0 {
		return 0, p.gpu.complain("host memory at %#x is pinned already, or not a whole page", Addr(memory))
	}
	p.add(&region{memory: memory})
	return Addr(memory), nil
}

func (p *Process) Free(addr cuda.Ptr) error {
	defer p.release()()
	return p.unmap(addr)
}

func (p *Process) Unimport(addr cuda.Ptr) error { return p.Free(addr) }

// Unpin does not wait for the GPU, as the driver does not promise to.
func (p *Process) Unpin(memory []byte) error {
	defer p.call(-1)()
	return p.unmap(Addr(memory))
}
