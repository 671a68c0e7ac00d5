package core

import (
	"goccl/core/internal/cuda"
	"goccl/core/internal/fault"
)

// Register lets other processes keep a buffer's whole CUDA allocation mapped between calls, which makes large calls on it faster.
// The price is that once the allocation is freed, its memory comes back only when those processes have no call waiting.
//
// It waits for no other rank, and does nothing for host memory. The registration ends when deregister is called, or with the
// communicator.
func (c *Comm) Register(b Buffer) (deregister func(), err error) {
	if b.list {
		return nil, fault.New(fault.InvalidArgument, "a list of blocks cannot be registered; register each of them")
	}
	if !b.cuda || b.count == 0 {
		return func() {}, nil
	}
	return c.gpu.Register(cuda.Ptr(uintptr(b.addr)))
}
