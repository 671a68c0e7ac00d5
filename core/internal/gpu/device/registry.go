package device

import (
	"sync"

	"goccl/core/internal/cuda"
)

// Registry is the allocations that a program has registered with a communicator. Only those stay mapped in other processes between
// calls. A mapping keeps freed memory on the GPU, and its process cannot close it while any of its streams waits.
//
// The zero value is empty.
type Registry struct {
	mu     sync.Mutex
	counts map[uint64]int // registrations, by the driver's id of the allocation
}

// Has reports whether an allocation is registered.
func (r *Registry) Has(allocation uint64) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.counts[allocation] > 0
}

func (r *Registry) count(allocation uint64, change int) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.counts == nil {
		r.counts = map[uint64]int{}
	}
	r.counts[allocation] += change
	if r.counts[allocation] == 0 {
		delete(r.counts, allocation)
	}
}

// Register adds the allocation that holds addr to the registry, until deregister is called.
func (c *Comm) Register(addr cuda.Ptr) (deregister func(), err error) {
	driver, err := c.process.Load()
	if err != nil {
		return nil, err
	}
	memory, err := driver.Inspect(addr)
	if err != nil {
		return nil, err
	}
	registry := c.Registry
	registry.count(memory.ID, 1)
	return sync.OnceFunc(func() { registry.count(memory.ID, -1) }), nil
}
