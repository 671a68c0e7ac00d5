package device

import (
	"cmp"
	"maps"
	"slices"

	"goccl/core/internal/cuda"
	"goccl/core/internal/fault"
)

// imports are the peers' exports that this rank has mapped.
type imports struct {
	open      map[importKey]*imported
	stale     []*imported // retracted, and to be closed when the GPU is quiescent
	transient []importKey // those of open that last only for the present call
	retracted uint64      // the control block's count at the last sweep
}

type importKey struct {
	rank, export int
	allocation   uint64
}

type imported struct {
	Mapping
	base   cuda.Ptr // in the owner's process
	graphs int      // those that use it
}

// Reach returns the address in this process of a rank's block, which must not be private to another process. The mapping stays
// open until its owner frees the memory and the graph, if there is one, is destroyed. That of an unregistered block must be closed
// with CloseTransient. It needs a Session.
func (c *Comm) Reach(rank int, b Block, graph *Graph) (cuda.Ptr, error) {
	if c.IsLocal(rank) {
		return b.Addr, nil
	}
	key := importKey{rank, b.Export, b.Allocation}
	mapped := c.imports.open[key]
	if mapped == nil {
		e := c.exportOf(rank, b.Export)
		base, handle := e.base, e.handle
		if e.allocation.Load() != b.Allocation {
			return 0, fault.New(fault.CUDA, "it was freed before the call ran")
		}
		mapping, err := Map(c.Device().Context, PeerMemory{Handle: handle})
		if err != nil {
			return 0, err
		}
		mapped = &imported{Mapping: mapping, base: base}
		c.imports.open[key] = mapped
		if b.Unregistered {
			c.imports.transient = append(c.imports.transient, key)
		}
	}
	if graph != nil && !graph.imports[mapped] {
		graph.imports[mapped] = true
		mapped.graphs++
	}
	return mapped.Addr + b.Addr - mapped.base, nil
}

// CloseTransient closes the mappings of unregistered memory. It needs a Session, and waits for all of the process's GPU work.
func (c *Comm) CloseTransient() (err error) {
	m := &c.imports
	for _, key := range m.transient {
		err = cmp.Or(m.open[key].Close(c.Device().Context), err)
		delete(m.open, key)
	}
	m.transient = m.transient[:0]
	return err
}

// Imports counts the peers' exports that this rank keeps mapped. It needs the device's lock.
func (c *Comm) Imports() int { return len(c.imports.open) }

// sweep finds mappings that are of no more use, and returns how many could be closed.
func (m *imports) sweep(c *Comm) (closable int) {
	if !c.HasControlBlock() {
		return 0
	}
	// After an abort no kernel touches the peers' memory, except that a replayed peer kernel could still be offered it.
	dropAll := c.AbortFinished() && !c.OffersBuffers.Load()
	if now := c.Header.Retracted.Load(); now != m.retracted || dropAll {
		m.retracted = now
		maps.DeleteFunc(m.open, func(key importKey, mapped *imported) bool {
			gone := dropAll || c.exportOf(key.rank, key.export).allocation.Load() != key.allocation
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
func (m *imports) closeStale(d *Device) {
	m.stale = slices.DeleteFunc(m.stale, func(mapped *imported) bool {
		if mapped.graphs == 0 {
			_ = mapped.Close(d.Context)
		}
		return mapped.graphs == 0
	})
}
