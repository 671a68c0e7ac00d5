package device

import (
	"sync/atomic"

	"goccl/core/internal/cuda"
)

// MaxExports is the most allocations of one rank that its peers can map. Any others count as Private.
const MaxExports = 1 << 12

// Export is an entry of the control block with which other processes can map an allocation.
type Export struct {
	allocation atomic.Uint64 // zero once freed
	base       cuda.Ptr
	bytes      uint64
	handle     cuda.Handle
}

// exports are this rank's allocations that peers may have mapped.
type exports struct {
	index map[uint64]int // by allocation
	free  []int
}

func (c *Comm) exportOf(rank, index int) *Export { return &c.Exports[rank*MaxExports+index] }

// AllocationBytes is the size of the whole allocation in which a rank's exported block lies.
func (c *Comm) AllocationBytes(rank int, b Block) uint64 { return c.exportOf(rank, b.Export).bytes }

// export returns the allocation's index in the control block, or Private.
func (c *Comm) export(d *Device, memory cuda.Memory) int {
	x := &c.exports
	if index, ok := x.index[memory.ID]; ok {
		return index
	}
	for _, other := range d.comms { // A new allocation often replaces one that was freed.
		other.retractFreed(d)
	}
	index := len(x.index)
	if len(x.free) == 0 && index == MaxExports {
		return Private
	}
	handle, err := d.Export(memory.Base)
	if err != nil { // as for memory that the application has itself imported from another process
		return Private
	}
	if last := len(x.free) - 1; last >= 0 {
		index, x.free = x.free[last], x.free[:last]
	}
	e := c.exportOf(c.Rank, index)
	e.base, e.bytes, e.handle = memory.Base, memory.Size, handle
	e.allocation.Store(memory.ID)
	x.index[memory.ID] = index
	return index
}

// retractFreed tells peers of allocations that the application has freed: their memory is held until all have unmapped it.
func (c *Comm) retractFreed(d *Device) {
	for allocation, index := range c.exports.index {
		memory, err := d.Driver.Inspect(c.exportOf(c.Rank, index).base)
		if err != nil || !memory.Known || memory.ID != allocation {
			c.retract(allocation)
		}
	}
}

func (c *Comm) retract(allocation uint64) {
	x := &c.exports
	index := x.index[allocation]
	c.exportOf(c.Rank, index).allocation.Store(0)
	c.Header.Retracted.Add(1)
	delete(x.index, allocation)
	x.free = append(x.free, index)
}
