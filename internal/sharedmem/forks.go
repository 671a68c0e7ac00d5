package sharedmem

// A forked child inherits the allocations, and may use one after this process has freed it. So each is mapped through an open file of
// its own, with a lock on its range. The kernel drops that lock with the last mapping, in whichever process. Only then is the range free.

import (
	"fmt"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"goccl/internal/fork"
)

// lookAgainAfter is how long a range outlasts the last child that had it, at most.
const lookAgainAfter = time.Second

func (a *allocation) lock(kind int16) *unix.Flock_t {
	return &unix.Flock_t{Type: kind, Start: int64(a.offset), Len: int64(a.size)}
}

// mapLocked puts the allocation's range of the file in place of its pages.
func (a *allocation) mapLocked() error {
	fd, err := unix.Open(fmt.Sprint("/proc/self/fd/", heap.file.FD), unix.O_RDWR|unix.O_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer fork.Adopt(fd).Close()
	if err := unix.FcntlFlock(uintptr(fd), unix.F_OFD_SETLK, a.lock(unix.F_RDLCK)); err != nil {
		return err
	}
	return mapFile(fd, a.addr, a.offset, a.size, unix.MAP_SHARED)
}

func (a *allocation) isMappedAnywhere() bool {
	lock := a.lock(unix.F_WRLCK)
	return unix.FcntlFlock(uintptr(heap.file.FD), unix.F_OFD_GETLK, lock) == nil && lock.Type != unix.F_UNLCK
}

// releaseUnlessMapped gives back the range of an allocation that this process has unmapped, and reports whether it could.
func (a *allocation) releaseUnlessMapped() bool {
	if a.isMappedAnywhere() {
		return false
	}
	// This fails only for a sealed file.
	_ = unix.Fallocate(heap.file.FD, unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, int64(a.offset), int64(a.size))
	if a.detached == nil {
		heap.ranges.give(a.offset, a.size)
	}
	letGo()
	return true
}

// releaseLater needs the heap's lock.
func (a *allocation) releaseLater() {
	heap.inherited = append(heap.inherited, a)
	if len(heap.inherited) == 1 {
		time.AfterFunc(lookAgainAfter, releaseInherited)
	}
}

func releaseInherited() {
	heap.mu.Lock()
	defer heap.mu.Unlock()
	heap.inherited = slices.DeleteFunc(heap.inherited, (*allocation).releaseUnlessMapped)
	if len(heap.inherited) > 0 {
		time.AfterFunc(lookAgainAfter, releaseInherited)
	}
}
