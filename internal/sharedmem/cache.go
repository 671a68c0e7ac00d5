package sharedmem

// FSDP2 allocates and frees its buffers for every layer, and new pages would cost each process a fault. So a freed allocation is kept
// for a moment, for the next of its size.

import (
	"slices"
	"time"

	"goccl/internal/fork"
)

const keptFor, mostKept = time.Second, 64

// keep reports whether it has taken a freed allocation. A forked child may still use one that it has inherited.
func (a *allocation) keep() bool {
	if !a.inHeap || a.detached != nil || a.forks != fork.Count() || len(heap.kept) == mostKept {
		return false
	}
	heap.kept = append(heap.kept, a)
	var expiry *time.Timer
	expiry = time.AfterFunc(keptFor, func() {
		heap.mu.Lock()
		defer heap.mu.Unlock()
		if i := slices.Index(heap.kept, a); i >= 0 && a.expiry == expiry {
			heap.kept = slices.Delete(heap.kept, i, i+1)
			a.unmap()
		}
	})
	a.expiry = expiry
	return true
}

// takeKept returns an allocation of the size, or nil. In that case it frees as much as is about to be allocated, so that keeping never
// raises the process's peak.
func takeKept(size int) *allocation {
	for i, a := range slices.Backward(heap.kept) {
		if a.size == size {
			heap.kept = slices.Delete(heap.kept, i, i+1)
			a.expiry.Stop()
			return a
		}
	}
	for freed := 0; freed < size && len(heap.kept) > 0; heap.kept = slices.Delete(heap.kept, 0, 1) {
		freed += heap.kept[0].size
		heap.kept[0].unmap()
	}
	return nil
}
