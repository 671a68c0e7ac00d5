package shared

import (
	"maps"
	"slices"
	"unsafe"

	"goccl/core/internal/call"
	"goccl/core/internal/cuda"
	"goccl/core/internal/fault"
)

func address(p unsafe.Pointer) cuda.Ptr { return cuda.Ptr(uintptr(p)) }

// describeCall checks a call's memory, and exports what it can.
func (c *Comm) describeCall(d *device, it *item) error {
	size := c.params.Size
	var err error
	describe := func(what string, b call.Block, blocks int) (described block) {
		if err != nil || b.Count == 0 {
			return block{}
		}
		described, err = c.describe(d, what, address(b.Addr), b.Count*blocks*it.Type.Size(), it.capture.ID != 0)
		described.count = b.Count
		it.staged = it.staged || c.outOfReach(described) != 0
		return described
	}
	side := func(what string, s *call.Side, split bool, list int) block {
		switch {
		case s.List != nil:
			for i, b := range s.List {
				it.lists[list+i] = describe(what, b, 1)
			}
			return block{}
		case split:
			return describe(what, s.First, size)
		default:
			return describe(what, s.First, 1)
		}
	}
	it.listsIn, it.listsOut = it.In.List != nil, it.Out.List != nil
	it.in = side("the send buffer", &it.In, call.SplitsInput(it.Kind), 0)
	it.out = side("the receive buffer", &it.Out, call.SplitsOutput(it.Kind), size)
	if it.ScaleAddr != nil {
		it.scale = describe("the scale", call.Block{Addr: it.ScaleAddr, Count: 1}, 1)
	}
	return err
}

func (d *device) inspect(what string, addr cuda.Ptr, bytes int, capturing bool) (cuda.Memory, error) {
	memory, err := d.driver.Inspect(addr)
	switch {
	case err != nil:
		return memory, err
	case !memory.Known && capturing: // A graph's own allocations have no memory until it runs.
		return memory, nil
	case !memory.Known:
		return memory, fault.New(fault.InvalidArgument, "%s, at %#x, is not CUDA memory", what, addr)
	case memory.Resident && memory.Device != d.ordinal:
		return memory, fault.New(fault.InvalidArgument, "%s is on GPU %d, but this communicator uses GPU %d",
			what, memory.Device, d.ordinal)
	}
	if end := addr + cuda.Ptr(bytes); end > memory.Base+cuda.Ptr(memory.Size) {
		// Virtual memory may be mapped in several pieces.
		last, err := d.driver.Inspect(end - 1)
		if err != nil {
			return memory, err
		}
		if memory.Exportable || !last.Known {
			return memory, fault.New(fault.InvalidArgument, "%s, %d bytes at %#x, runs past the end of its allocation",
				what, bytes, addr)
		}
	}
	return memory, nil
}

func (c *Comm) describe(d *device, what string, addr cuda.Ptr, bytes int, capturing bool) (block, error) {
	b := block{addr: addr, export: private}
	memory, err := d.inspect(what, addr, bytes, capturing)
	if err != nil {
		return b, err
	}
	if memory.Exportable && c.near != c.everyone {
		b.allocation, b.export = memory.ID, c.exports.add(c, d, memory)
		b.unregistered = b.export != private && !c.params.RegisterAll && !c.params.Registry.has(memory.ID)
	}
	return b, nil
}

// describeOwn exports an allocation of goccl's, which other processes may keep mapped.
func (c *Comm) describeOwn(d *device, addr cuda.Ptr) (block, error) {
	memory, err := d.driver.Inspect(addr)
	if err != nil {
		return block{}, err
	}
	b := block{addr: addr, allocation: memory.ID, export: c.exports.add(c, d, memory)}
	if b.export == private {
		return block{}, fault.New(fault.CUDA, "this process cannot share CUDA memory with other ranks' processes")
	}
	return b, nil
}

// staysMapped reports whether another process can map the block, and keep it mapped.
func (b block) staysMapped() bool { return b.export != private && !b.unregistered }

// outOfReach has a bit for each rank that could not use such a block of this rank's where it is, nor this rank one of theirs.
func (c *Comm) outOfReach(b block) uint64 {
	switch {
	case b.export == private:
		return c.everyone &^ c.near
	case b.unregistered:
		return c.everyone &^ c.local
	default:
		return 0
	}
}

// exports are this rank's allocations that peers may have mapped.
type exports struct {
	index map[uint64]int // by allocation
	free  []int
}

// add returns the allocation's index, or private.
func (x *exports) add(c *Comm, d *device, memory cuda.Memory) int {
	if index, ok := x.index[memory.ID]; ok {
		return index
	}
	for _, other := range d.comms { // A new allocation often replaces one that was freed.
		other.exports.retractFreed(other, d)
	}
	index := len(x.index)
	if len(x.free) == 0 && index == maxExports {
		return private
	}
	handle, err := d.Export(memory.Base)
	if err != nil { // It is another process's, for one.
		return private
	}
	if last := len(x.free) - 1; last >= 0 {
		index, x.free = x.free[last], x.free[:last]
	}
	e := c.board.export(c.params.Rank, index)
	e.base, e.bytes, e.handle = memory.Base, uint64(memory.Size), handle
	e.allocation.Store(memory.ID)
	x.index[memory.ID] = index
	return index
}

// retractFreed tells peers of allocations that the application has freed: their memory is held until all unmap it.
func (x *exports) retractFreed(c *Comm, d *device) {
	for allocation, index := range x.index {
		memory, err := d.driver.Inspect(c.board.export(c.params.Rank, index).base)
		if err != nil || !memory.Known || memory.ID != allocation {
			x.retract(c, allocation)
		}
	}
}

func (x *exports) retract(c *Comm, allocation uint64) {
	index := x.index[allocation]
	c.board.export(c.params.Rank, index).allocation.Store(0)
	c.board.header().retracted.Add(1)
	delete(x.index, allocation)
	x.free = append(x.free, index)
}

// imports are the peers' allocations that this rank has mapped.
type imports struct {
	open      map[importKey]*mapping
	stale     []*mapping  // retracted, and to be closed when the GPU is calm
	transient []importKey // those of open that last only for the present call
	retracted uint64      // the board's count at the last sweep
}

type importKey struct {
	rank, export int
	allocation   uint64
}

type mapping struct {
	addr, base cuda.Ptr // here, and in the owner's process
	graphs     int      // those that use it
}

// sweep finds mappings that are of no more use, and returns how many could be closed.
func (m *imports) sweep(c *Comm) (closable int) {
	if c.params.Board == nil {
		return 0
	}
	released := c.released.Load() && c.peers == nil // whose later replays could still be offered them
	if now := c.board.header().retracted.Load(); now != m.retracted || released {
		m.retracted = now
		maps.DeleteFunc(m.open, func(key importKey, mapped *mapping) bool {
			gone := released || c.board.export(key.rank, key.export).allocation.Load() != key.allocation
			if gone {
				m.stale = append(m.stale, mapped)
			}
			return gone
		})
	}
	for _, mapped := range m.stale {
		if mapped.graphs == 0 {
			closable++
		}
	}
	return closable
}

// closeStale waits for all of the process's GPU work.
func (m *imports) closeStale(d *device) {
	m.stale = slices.DeleteFunc(m.stale, func(mapped *mapping) bool {
		if mapped.graphs == 0 {
			_ = d.Unimport(mapped.addr) // It fails only if the context is lost.
		}
		return mapped.graphs == 0
	})
}

// reach returns the address in this process of a rank's block, which is not private to another process.
func (c *Comm) reach(d *device, rank int, b block, graph *capture) (addr cuda.Ptr, err error) {
	switch {
	case b.export == mail:
		if c.mailAddrs[rank] == 0 {
			c.mailAddrs[rank], err = d.Pin(c.board.mailboxes(rank))
		}
		return c.mailAddrs[rank] + b.addr, err
	case c.isLocal(rank):
		return b.addr, nil
	}
	key := importKey{rank, b.export, b.allocation}
	mapped := c.imports.open[key]
	if mapped == nil {
		e := c.board.export(rank, b.export)
		base, handle := e.base, e.handle
		if e.allocation.Load() != b.allocation {
			return 0, fault.New(fault.CUDA, "it was freed before the call ran")
		}
		if addr, err = d.Import(&handle); err != nil {
			return 0, err
		}
		mapped = &mapping{addr: addr, base: base}
		c.imports.open[key] = mapped
		if b.unregistered {
			c.imports.transient = append(c.imports.transient, key)
		}
	}
	if graph != nil && !graph.mappings[mapped] {
		graph.mappings[mapped] = true
		mapped.graphs++
	}
	return mapped.addr + b.addr - mapped.base, nil
}
