package core

import (
	"unsafe"

	"goccl/core/internal/fault"
	"goccl/internal/sharedmem"
)

// AllocHost returns host memory that the ranks of this host can read and write directly, which speeds up a large all-reduce. It starts
// at a page, and its contents are unspecified. A forked child shares it with its parent, and gets no copy.
func AllocHost(bytes int) (unsafe.Pointer, error) {
	if bytes < 1 || bytes > maxBytes {
		return nil, fault.New(fault.InvalidArgument, "cannot allocate %d bytes", bytes)
	}
	addr, err := sharedmem.Alloc(bytes)
	if err != nil {
		return nil, fault.Wrap(fault.System, err, "cannot allocate %d bytes of host memory", bytes)
	}
	return addr, nil
}

// FreeHost frees what [AllocHost] returned. No call may still use it.
func FreeHost(addr unsafe.Pointer) error {
	if !sharedmem.Free(addr) {
		return fault.New(fault.InvalidArgument, "%p is not host memory that goccl has allocated in this process", addr)
	}
	return nil
}
