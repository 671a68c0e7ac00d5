package sharedmem

import (
	"math/bits"
	"unsafe"

	"github.com/pkg/errors"
	"golang.org/x/sys/unix"

	"goccl/internal/fork"
)

// View is a mapping of the start of another process's heap. It holds no descriptor. One goroutine at a time may use it.
type View struct {
	// Each is at least twice as long as the one before. They all stay, so that an address from At stays valid.
	mappings [][]byte
}

// NewView maps one page of a heap's file, which the caller may then close.
func NewView(file fork.File) (*View, error) {
	addr, err := unix.MmapPtr(file.FD, 0, nil, uintptr(pageSize), readWrite, unix.MAP_SHARED)
	if err != nil {
		return nil, errors.Wrap(err, "mapping shared memory")
	}
	first := unsafe.Slice((*byte)(addr), pageSize)
	// The later mappings inherit these. Dumping core would fill the file's holes.
	_ = unix.Madvise(first, unix.MADV_DONTFORK)
	_ = unix.Madvise(first, unix.MADV_DONTDUMP)
	return &View{[][]byte{first}}, nil
}

func (v *View) longest() []byte { return v.mappings[len(v.mappings)-1] }

// Size is how much of the file is mapped.
func (v *View) Size() int { return len(v.longest()) }

// At returns the address of an offset below Size.
func (v *View) At(offset int) unsafe.Pointer { return unsafe.Pointer(&v.longest()[offset]) }

// Grow tries to map at least so many bytes. It does not if the process's address space is limited, since the program may need all of it.
func (v *View) Grow(size int) {
	var limit unix.Rlimit
	if size <= v.Size() || unix.Getrlimit(unix.RLIMIT_AS, &limit) != nil || limit.Cur != unix.RLIM_INFINITY {
		return
	}
	size = 1 << bits.Len(uint(size-1))
	// With an old size of zero, mremap makes a second mapping of the same file.
	addr, _, errno := unix.Syscall6(unix.SYS_MREMAP, uintptr(v.At(0)), 0, uintptr(size), unix.MREMAP_MAYMOVE, 0, 0)
	if errno == 0 {
		v.mappings = append(v.mappings, unsafe.Slice(*(**byte)(unsafe.Pointer(&addr)), size))
	}
}

// Close ends every address that At has returned.
func (v *View) Close() {
	for _, m := range v.mappings {
		_ = unix.MunmapPtr(unsafe.Pointer(&m[0]), uintptr(len(m)))
	}
}
