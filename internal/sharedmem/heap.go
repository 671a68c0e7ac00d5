package sharedmem

import (
	"cmp"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"time"
	"unsafe"

	"github.com/pkg/errors"
	"golang.org/x/sys/unix"

	"goccl/internal/fork"
	"goccl/internal/memfile"
)

// leastShared is the smallest allocation that is put in the heap. A smaller one would gain nothing, and each takes a mapping.
const leastShared = 16 << 10

const readWrite = unix.PROT_READ | unix.PROT_WRITE

var pageSize = os.Getpagesize()

// allocation is what one Alloc returned.
type allocation struct {
	addr     unsafe.Pointer
	size     int // in whole pages
	offset   int
	inHeap   bool
	forks    uint64       // the process's count of them, when this was given out
	expiry   *time.Timer  // while it is kept
	detached map[int]bool // the offsets of pages that Detach has made private; peers may yet write there, so the range is never reused
}

var heap struct {
	inUse atomic.Int32 // allocations in the heap; Locate reads it without the lock

	mu          sync.RWMutex
	allocations []*allocation // by address
	kept        []*allocation // freed, oldest first; see cache.go
	inherited   []*allocation // freed here, and still mapped by a forked child
	file        fork.File
	holders     int // of the file: allocations in it, and callers of Open
	ranges      ranges
}

// Open returns the heap's file, for sending to peers. It stays open until release is called.
func Open() (file fork.File, release func(), err error) {
	heap.mu.Lock()
	defer heap.mu.Unlock()
	if err := hold(); err != nil {
		return fork.File{}, nil, err
	}
	return heap.file, func() {
		heap.mu.Lock()
		defer heap.mu.Unlock()
		letGo()
	}, nil
}

func hold() (err error) {
	if heap.holders == 0 {
		if heap.file, err = memfile.Create("goccl-heap", 0); err != nil {
			return err
		}
		heap.ranges = ranges{}
	}
	heap.holders++
	return nil
}

func letGo() {
	heap.holders--
	if heap.holders == 0 {
		heap.file.Close()
	}
}

// Alloc returns so many bytes, at the start of a page. If the process's limits leave no room in the heap, they are ordinary memory.
func Alloc(bytes int) (_ unsafe.Pointer, err error) {
	heap.mu.Lock()
	defer heap.mu.Unlock()
	size := (bytes + pageSize - 1) &^ (pageSize - 1)
	a := takeKept(size)
	if a == nil {
		if a, err = newAllocation(size); err != nil {
			return nil, err
		}
	}
	a.forks = fork.Count()
	i, _ := search(a.addr)
	heap.allocations = slices.Insert(heap.allocations, i, a)
	return a.addr, nil
}

func newAllocation(size int) (*allocation, error) {
	a := &allocation{size: size}
	// The kernel refuses an absurd size of private memory, but not of a sparse file.
	if err := a.mapPrivate(0); err != nil || size < leastShared || hold() != nil {
		return a, err
	}
	if err := a.moveToHeap(); err != nil {
		letGo()
		return a, a.mapPrivate(unix.MAP_FIXED) // A mapping that fails may still remove the old one.
	}
	a.inHeap = true
	heap.inUse.Add(1)
	return a, nil
}

func (a *allocation) mapPrivate(flags int) (err error) {
	a.addr, err = unix.MmapPtr(-1, 0, a.addr, uintptr(a.size), readWrite, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS|flags)
	return os.NewSyscallError("mmap", err)
}

// mapFile puts pages of the heap's file in place of those at addr.
func mapFile(fd int, addr unsafe.Pointer, offset, size, flags int) error {
	_, err := unix.MmapPtr(fd, int64(offset), addr, uintptr(size), readWrite, unix.MAP_FIXED|flags)
	return err
}

func (a *allocation) moveToHeap() (err error) {
	if a.offset, err = heap.ranges.take(a.size, growFile); err != nil {
		return err
	}
	if err = a.mapLocked(); err != nil {
		heap.ranges.give(a.offset, a.size)
	}
	return err
}

func growFile(size int) error {
	if err := memfile.Fits(int64(size)); err != nil {
		return err
	}
	return unix.Ftruncate(heap.file.FD, int64(size))
}

// Free gives back what Alloc returned, and reports whether addr was such.
func Free(addr unsafe.Pointer) bool {
	heap.mu.Lock()
	defer heap.mu.Unlock()
	i, found := search(addr)
	if !found {
		return false
	}
	a := heap.allocations[i]
	heap.allocations = slices.Delete(heap.allocations, i, i+1)
	if !a.keep() {
		a.unmap()
	}
	return true
}

func (a *allocation) unmap() {
	_ = unix.MunmapPtr(a.addr, uintptr(a.size))
	if !a.inHeap {
		return
	}
	heap.inUse.Add(-1)
	if !a.releaseUnlessMapped() {
		a.releaseLater()
	}
}

func search(addr unsafe.Pointer) (index int, found bool) {
	return slices.BinarySearchFunc(heap.allocations, uintptr(addr), func(a *allocation, addr uintptr) int {
		return cmp.Compare(uintptr(a.addr), addr)
	})
}

// containing returns the allocation in the heap that holds n bytes at addr, and their offset in the file. It may return nil.
func containing(addr unsafe.Pointer, n int) (a *allocation, offset int) {
	i, found := search(addr)
	if !found {
		i--
	}
	if i < 0 {
		return nil, 0
	}
	a = heap.allocations[i]
	within := int(uintptr(addr) - uintptr(a.addr))
	if !a.inHeap || within > a.size-n {
		return nil, 0
	}
	return a, a.offset + within
}

// InUse reports whether the heap has any allocation. It costs one load.
func InUse() bool { return heap.inUse.Load() > 0 }

// Locate returns the offset at which peers find n bytes, if they can.
func Locate(addr unsafe.Pointer, n int) (offset int, ok bool) {
	heap.mu.RLock()
	defer heap.mu.RUnlock()
	a, offset := containing(addr, n)
	return offset, a != nil && a.detached == nil
}

// Pages returns the addresses at which the pages around n bytes start and end.
func Pages(addr unsafe.Pointer, n int) (start, end uintptr) {
	mask := uintptr(pageSize - 1)
	return uintptr(addr) &^ mask, (uintptr(addr) + uintptr(n) + mask) &^ mask
}

// Detach makes the Pages around n bytes private, with their present contents, so that no peer's write reaches them any more. It waits
// for nobody, and other threads may use the memory meanwhile. Locate no longer finds any part of their allocation.
func Detach(addr unsafe.Pointer, n int) error {
	heap.mu.Lock()
	defer heap.mu.Unlock()
	start, end := Pages(addr, n)
	first, size := unsafe.Add(addr, -int(uintptr(addr)-start)), int(end-start)
	a, offset := containing(first, size)
	if a == nil {
		return nil
	}
	if a.detached == nil {
		a.detached = map[int]bool{}
	}
	for at := 0; at < size; at += pageSize {
		if a.detached[offset+at] { // mapping it again would bring back what the file holds
			continue
		}
		page := unsafe.Add(first, at)
		if err := mapFile(heap.file.FD, page, offset+at, pageSize, unix.MAP_PRIVATE); err != nil {
			return errors.Wrap(err, "making shared memory private")
		}
		atomic.AddUint32((*uint32)(page), 0) // a private page follows the file until it is first written
		a.detached[offset+at] = true
	}
	return nil
}
