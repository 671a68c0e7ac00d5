package shm

import (
	"os"
	"unsafe"

	"github.com/pkg/errors"
	"golang.org/x/sys/unix"

	"goccl/internal/fork"
	"goccl/internal/memfile"
)

// Memory is a mapping of a memfd. It has no name in any file system, so it cannot outlive its processes, and its pages
// cost nothing until they are touched.
type Memory []byte

// Unmap frees this process's view.
func (m Memory) Unmap() { _ = unix.Munmap(m) }

func (m Memory) addr() unsafe.Pointer { return unsafe.Pointer(&m[0]) }

// create makes zeroed memory. The caller closes the descriptor once its peers have it.
func create(name string, size int) (Memory, fork.File, error) {
	file, err := memfile.Create(name, size)
	if err != nil {
		return nil, fork.File{}, err
	}
	memory, err := attach(file, size)
	if err != nil {
		file.Close()
	}
	return memory, file, err
}

// createUnshared makes zeroed memory for this process alone. It is no file, so no limit on a file's size applies.
func createUnshared(size int) (Memory, error) {
	memory, err := unix.Mmap(-1, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err != nil {
		return nil, errors.Wrap(err, "mapping memory")
	}
	_ = unix.Madvise(memory, unix.MADV_DONTFORK) // at worst a forked child keeps the pages alive
	return memory, nil
}

// attach maps a file that must hold at least size bytes: touching a page past its end would kill the process.
func attach(file fork.File, size int) (Memory, error) {
	var stat unix.Stat_t
	if err := unix.Fstat(file.FD, &stat); err != nil {
		return nil, os.NewSyscallError("fstat", err)
	}
	if stat.Size < int64(size) {
		return nil, errors.Errorf("a peer's shared memory has %d bytes, not %d", stat.Size, size)
	}
	memory, err := unix.Mmap(file.FD, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	if err != nil {
		return nil, errors.Wrap(err, "mapping shared memory")
	}
	_ = unix.Madvise(memory, unix.MADV_DONTFORK) // at worst a forked child keeps the pages alive
	return memory, nil
}
