package device

// This file checks a call's memory, and describes it for other ranks.

import (
	"unsafe"

	"goccl/core/internal/call"
	"goccl/core/internal/cuda"
	"goccl/core/internal/fault"
)

// Address converts a call's pointer to CUDA memory.
func Address(p unsafe.Pointer) cuda.Ptr { return cuda.Ptr(uintptr(p)) }

// Block is a run of elements, as its owner describes it. It holds no pointer, so it may lie in the control block.
type Block struct {
	Addr       cuda.Ptr // in the owner's process
	Count      int
	Allocation uint64 // the driver's id, which tells this allocation from earlier ones that had the same Export
	Export     int    // an index in the owner's exports, or Private

	Unregistered bool // it is exported, but another process may map it only while a call lasts
}

// Private is the Export of memory that only its owner's process can reach.
const Private = -1

// StaysMapped reports whether another process can map the block, and keep it mapped.
func (b Block) StaysMapped() bool { return b.Export != Private && !b.Unregistered }

// Buffers are the memory of a call.
type Buffers struct {
	In, Out, Scale    Block // of a side with equal blocks, the first
	ListsIn, ListsOut bool  // that side has a list of blocks instead
}

// CheckMemory checks the call's memory, exports what it can, and fills in Buffers, Lists and PeerCannotMap.
func (c *Call) CheckMemory() error {
	comm, d := c.Comm, c.Comm.Device()
	if c.In.List != nil || c.Out.List != nil {
		c.Lists = c.Group.newLists(2 * comm.Size)
	}
	if err := c.describeBuffers(d); err != nil {
		return err
	}
	if !c.Captured() && comm.imports.sweep(comm) > 0 {
		d.ifQuiescent(func() { comm.imports.closeStale(d) })
	}
	return nil
}

func (c *Call) describeBuffers(d *Device) error {
	size := c.Comm.Size
	var err error
	describe := func(what string, b call.Block, blocks int) (described Block) {
		if err != nil || b.Count == 0 {
			return Block{}
		}
		described, err = c.describe(d, what, Address(b.Addr), b.Count*blocks*c.Type.Size())
		described.Count = b.Count
		c.PeerCannotMap = c.PeerCannotMap || c.Comm.OutOfReach(described) != 0
		return described
	}
	side := func(what string, s *call.Side, split bool, list int) Block {
		switch {
		case s.List != nil:
			for i, b := range s.List {
				c.Lists[list+i] = describe(what, b, 1)
			}
			return Block{}
		case split:
			return describe(what, s.First, size)
		default:
			return describe(what, s.First, 1)
		}
	}
	b := &c.Buffers
	b.ListsIn, b.ListsOut = c.In.List != nil, c.Out.List != nil
	b.In = side("the send buffer", &c.In, call.SplitsInput(c.Kind), 0)
	b.Out = side("the receive buffer", &c.Out, call.SplitsOutput(c.Kind), size)
	if c.ScaleAddr != nil {
		b.Scale = describe("the scale", call.Block{Addr: c.ScaleAddr, Count: 1}, 1)
	}
	return err
}

// Inspect checks that a buffer is CUDA memory that this GPU can use. An error calls the buffer what. It needs no Session.
func (d *Device) Inspect(what string, addr cuda.Ptr, bytes int, capturing bool) (cuda.Memory, error) {
	memory, err := d.Driver.Inspect(addr)
	switch {
	case err != nil:
		return memory, err
	case !memory.Known && capturing: // A graph's own allocations have no memory until it runs.
		return memory, nil
	case !memory.Known:
		return memory, fault.New(fault.InvalidArgument, "%s, at %#x, is not CUDA memory", what, addr)
	case memory.Resident && memory.Device != d.Ordinal:
		return memory, fault.New(fault.InvalidArgument, "%s is on GPU %d, but this communicator uses GPU %d",
			what, memory.Device, d.Ordinal)
	}
	if end := addr + cuda.Ptr(bytes); end > memory.Base+cuda.Ptr(memory.Size) {
		// Virtual memory may be mapped in several pieces.
		last, err := d.Driver.Inspect(end - 1)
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

// Inspect is the device's, for one of the call's buffers.
func (c *Call) Inspect(what string, addr cuda.Ptr, bytes int) (cuda.Memory, error) {
	d, seen := c.Comm.Device(), &c.Group.seen
	for _, m := range seen {
		if m.Exportable && m.Device == d.Ordinal && m.Base <= addr && addr+cuda.Ptr(bytes) <= m.Base+cuda.Ptr(m.Size) {
			return m, nil
		}
	}
	memory, err := d.Inspect(what, addr, bytes, c.Captured())
	seen[0], seen[1] = memory, seen[0]
	return memory, err
}

func (c *Call) describe(d *Device, what string, addr cuda.Ptr, bytes int) (Block, error) {
	b, comm := Block{Addr: addr, Export: Private}, c.Comm
	memory, err := c.Inspect(what, addr, bytes)
	if err != nil {
		return b, err
	}
	if memory.Exportable && comm.NearRanks != comm.Everyone {
		b.Allocation, b.Export = memory.ID, comm.export(d, memory)
		b.Unregistered = b.Export != Private && !comm.RegisterAll && !comm.Registry.Has(memory.ID)
	}
	return b, nil
}

// DescribeOwn exports an allocation of goccl's, which other processes may keep mapped. It needs a Session.
func (c *Comm) DescribeOwn(addr cuda.Ptr) (Block, error) {
	d := c.Device()
	memory, err := d.Driver.Inspect(addr)
	if err != nil {
		return Block{}, err
	}
	b := Block{Addr: addr, Allocation: memory.ID, Export: c.export(d, memory)}
	if b.Export == Private {
		return Block{}, fault.New(fault.CUDA, "this process cannot share CUDA memory with other ranks' processes")
	}
	return b, nil
}

// OutOfReach has a bit for each rank that could not use such a block of this rank's where it lies. This rank could not use such
// a block of theirs either.
func (c *Comm) OutOfReach(b Block) uint64 {
	switch {
	case b.Export == Private:
		return c.Everyone &^ c.NearRanks
	case b.Unregistered:
		return c.Everyone &^ c.LocalRanks
	default:
		return 0
	}
}

// IsLocal reports whether a rank is in this process. It needs a control block.
func (c *Comm) IsLocal(rank int) bool { return c.LocalRanks>>rank&1 != 0 }
