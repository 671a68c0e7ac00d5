package sched

import (
	"slices"
	"unsafe"

	"goccl/core/internal/gpu/conn"
	"goccl/core/internal/gpu/device"
	"goccl/core/internal/gpu/kernels"
	"goccl/core/internal/plan"
	"goccl/core/internal/reduce"
)

// program is this rank's schedule of one shape, as the kernel takes it. A ring or a tree has a version for each order of the ranks, and
// the channels take those in turn.
type program struct {
	plan.Load
	multicast bool // a tile for several ranks over host memory is written once
	lanes     int
	paired    int // 1 if a channel takes two tiles at a time

	starts   []uint32 // of each version's steps, and their end
	steps    []kernels.Step
	operands []kernels.Operand
	keys     []conn.Key // of the connections that the operands name

	cellBytes, scratchBytes int // of a channel

	// These are set once the connections exist.
	connections []kernels.Connection
	proxied     int    // the first so many send to a proxy
	needsProxy  bool   // in either direction
	rings       bool   // some peer's bell
	image       []byte // the connections, the steps and the operands
	spilled     device.Region

	logged uint8 // a bit for each protocol that it has run in
}

type programKey struct {
	plan.Shape
	widening  uint8
	multicast bool
}

func (c *Comm) programFor(l *plan.Load, t reduce.Type, multicast bool) *program {
	key := programKey{l.Shape, kernels.Widening(t), multicast}
	if c.programs[key] == nil {
		c.programs[key] = c.terms.encode(l, multicast, c.Rank, func(peer int) bool {
			path, _ := c.connections.PathTo(peer) // All were chosen at the start.
			return path == conn.Proxy
		})
	}
	return c.programs[key]
}

// prepare reports whether the program can run, and otherwise goes on making what it needs. It needs a Session.
func (c *Comm) prepare(d *device.Device, p *program) (ready bool, err error) {
	if p.image == nil {
		if !c.findConnections(p) {
			if err := c.connections.Advance(); err != nil || !c.findConnections(p) {
				return false, err
			}
		}
		if err := c.link(d, p); err != nil {
			return false, err
		}
	}
	if need := p.lanes * p.scratchBytes; need > c.scratched { // Earlier calls and graphs keep what they have.
		c.scratched = max(need, 2*c.scratched)
		if c.scratch, err = c.connections.Pool.Take(d, c.scratched); err != nil {
			return false, err
		}
	}
	if ready, err := c.scratch.Ready(d); !ready {
		return false, err
	}
	return p.spilled.Ready(d)
}

// findConnections reports whether they all exist, and begins to make those that do not.
func (c *Comm) findConnections(p *program) bool {
	p.connections = p.connections[:0]
	for _, key := range p.keys {
		if found := c.connections.Connection(key); found != nil {
			p.connections = append(p.connections, *found)
		}
	}
	return len(p.connections) == len(p.keys)
}

// link makes the image. One that is too long for the kernel's argument goes to the GPU's memory.
func (c *Comm) link(d *device.Device, p *program) (err error) {
	for i := range p.connections {
		end := &p.connections[i]
		if !end.Proxied && !c.terms.sleeps[end.Peer] {
			end.Bell = 0
		}
		p.rings, p.needsProxy = p.rings || end.Bell != 0, p.needsProxy || end.Proxied
	}
	p.image = slices.Concat(bytesOf(p.connections), bytesOf(p.steps), bytesOf(p.operands))
	if len(p.image) <= kernels.InlineBytes {
		return nil
	}
	pinned, err := device.CopyToPinned(c.Comm, p.image)
	if err != nil {
		return err
	}
	if p.spilled, err = c.connections.Pool.Take(d, len(p.image)); err != nil {
		return err
	}
	return p.spilled.Fill(d, pinned, len(p.image))
}

func bytesOf[T any](list []T) []byte {
	return unsafe.Slice((*byte)(unsafe.Pointer(unsafe.SliceData(list))), len(list)*int(unsafe.Sizeof(list[0])))
}
