package cudatest

import (
	"encoding/binary"
	"unsafe"

	"github.com/pkg/errors"
	"golang.org/x/sys/unix"

	"goccl/core/internal/cuda"
)

// MallocVirtual is Malloc, of memory that can be exported.
func (p *Process) MallocVirtual(bytes int) []byte {
	defer p.gpu.lock()()
	return p.allocateVirtual(bytes)[:bytes]
}

func (p *Process) allocateVirtual(bytes int) []byte {
	memory := p.allocate((bytes+cuda.Granule-1)/cuda.Granule*cuda.Granule, false)
	p.find(Addr(memory)).allocation.virtual = true
	return memory
}

func (p *Process) AllocVirtual(bytes int) (cuda.Ptr, error) {
	defer p.call(1)()
	return Addr(p.allocateVirtual(bytes)), nil
}

func (p *Process) ExportVirtual(addr cuda.Ptr) (l cuda.VirtualExport, err error) {
	defer p.call(0)()
	r := p.find(addr)
	if r == nil || r.allocation == nil || !r.allocation.virtual {
		return l, errors.New("invalid argument")
	}
	l.Base, l.Size = Addr(r.memory), uint64(len(r.memory))
	binary.LittleEndian.PutUint64(l.Handle[:], p.gpu.nextID())
	p.gpu.exported[l.Handle] = r.allocation
	p.objects++
	return l, nil
}

func (p *Process) Unexport(l *cuda.VirtualExport) {
	defer p.call(-1)()
	delete(p.gpu.exported, l.Handle)
}

// mapAt maps a file, or with -1 nothing that can be touched.
func mapAt(at cuda.Ptr, bytes, fd int) error {
	protection, flags := unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED
	if fd < 0 {
		protection, flags = unix.PROT_NONE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS|unix.MAP_NORESERVE
	}
	_, err := unix.MmapPtr(fd, 0, unsafe.Pointer(uintptr(at)), uintptr(bytes), protection, flags|unix.MAP_FIXED)
	return err
}

func (p *Process) Reserve(bytes uint64) (cuda.Ptr, error) {
	defer p.call(1)()
	at := must(unix.MmapPtr(-1, 0, nil, uintptr(bytes), unix.PROT_NONE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS|unix.MAP_NORESERVE))
	p.reserved[cuda.Ptr(uintptr(at))] = bytes
	return cuda.Ptr(uintptr(at)), nil
}

// overlaps reports whether anything is mapped in a range.
func (p *Process) overlaps(at cuda.Ptr, bytes uint64) bool {
	i := p.position(at)
	return i < len(p.regions) && Addr(p.regions[i].memory) < at+cuda.Ptr(bytes)
}

func (p *Process) Unreserve(at cuda.Ptr, bytes uint64) error {
	defer p.release()()
	if p.reserved[at] != bytes || p.overlaps(at, bytes) {
		return p.gpu.complain("%#x is not a whole reservation that is empty", at)
	}
	delete(p.reserved, at)
	return unix.MunmapPtr(unsafe.Pointer(uintptr(at)), uintptr(bytes))
}

func (p *Process) Map(at cuda.Ptr, l *cuda.VirtualExport) error {
	defer p.call(0)()
	a := p.gpu.exported[l.Handle]
	if a == nil || p.MapsNothing && a.owner != p {
		return errors.New("invalid handle")
	}
	fits := false
	for start, bytes := range p.reserved {
		fits = fits || at >= start && uint64(at-start)+l.Size <= bytes && (at-start)%cuda.Granule == 0
	}
	if !fits || p.overlaps(at, l.Size) {
		return p.gpu.complain("%#x is not a free, aligned place in a reservation", at)
	}
	must(0, mapAt(at, a.bytes, a.fd))
	p.add(&region{memory: unsafe.Slice((*byte)(unsafe.Pointer(uintptr(at))), a.bytes), allocation: a, placed: true})
	a.mappings++
	p.objects++
	return nil
}

func (p *Process) Unmap(at cuda.Ptr, _ uint64) error { return p.Free(at) }
