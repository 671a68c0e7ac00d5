package cuda

// Memory that is allocated for the application, and belongs to no communicator.

// #include "shim.h"
import "C"

import (
	"sync"

	"goccl/core/internal/fault"
)

// allocationContexts has the context that each such allocation retains, by its address.
var allocationContexts sync.Map

// CurrentDevice is the GPU of the calling thread's context, or else the first.
func CurrentDevice() (int, error) {
	if err := initialize(); err != nil {
		return 0, err
	}
	return driver{}.DeviceOf(0)
}

// Allocate returns memory on the current GPU: virtual memory, or plain where the driver has none to share.
func Allocate(bytes int) (Ptr, error) {
	ordinal, err := CurrentDevice()
	if err != nil {
		return 0, err
	}
	c, err := driver{}.Open(ordinal)
	if err != nil {
		return 0, err
	}
	var at Ptr
	if err = c.Enter(false); err == nil {
		if at, err = c.AllocVirtual(bytes); err != nil {
			at, err = c.Alloc(bytes)
		}
		c.Leave()
	}
	if err != nil {
		c.Close()
		return 0, err
	}
	allocationContexts.Store(at, c)
	return at, nil
}

// Release waits for the process's work on that GPU, as cudaFree does, and frees what Allocate returned.
func Release(at Ptr) error {
	found, ok := allocationContexts.LoadAndDelete(at)
	if !ok {
		return fault.New(fault.InvalidArgument, "%#x is not memory that goccl has allocated, or it has been freed", at)
	}
	c := found.(Context)
	defer c.Close()
	if err := c.Enter(false); err != nil {
		return err
	}
	defer c.Leave()
	C.gocclCtxSynchronize() // if the context is lost, nothing runs
	return c.Free(at)
}
