package rma

import (
	"sync/atomic"
	"unsafe"

	"goccl/core/internal/cuda"
	"goccl/core/internal/fault"
	"goccl/core/internal/gpu/device"
	"goccl/core/internal/gpu/kernels"
	"goccl/internal/align"
	"goccl/internal/fdpass"
	"goccl/internal/fork"
	"goccl/internal/memfile"
)

const (
	// Tags is the number of kinds of signal.
	Tags       = 256
	maxTeam    = 64
	maxWindows = 4096
	// A put's kernel writes only if a gate holds the key that it expects. Signals have the gate numbered presence, which holds the
	// key present until the rank stops.
	presence, present = 0, 1
)

// onGPU translates the address of something in pinned memory.
func onGPU[T any](p device.Pinned, field *T) cuda.Ptr {
	return p.Addr + cuda.Ptr(uintptr(unsafe.Pointer(field))-uintptr(unsafe.Pointer(&p.Memory[0])))
}

func pin(g cuda.Context, fd, bytes int) (device.Pinned, error) {
	return device.Pin(g, fd, wholePages(bytes))
}

func wholePages(bytes int) int { return align.Up(bytes, device.PageSize) }

// page is a rank's pinned memory, which its team shares.
type page struct {
	device.Pinned
	*head
	counters []peerCounters // by rank
	file     fork.File      // only in this rank's own page
}

type head struct {
	status kernels.RankStatus
	gates  [maxWindows]atomic.Uint64 // the id of the open window in each slot
	active [maxTeam]atomic.Uint64    // the number of that member's put, while it may be past a gate
	upload [descriptorBytes]byte
}

// peerCounters are a rank's counts of the puts and signals between it and one other. They only grow, until the rank stops.
type peerCounters struct {
	copied, sent atomic.Uint64 // the last of its own puts to finish: directly, and through the host
	signals      [Tags]struct {
		arrived atomic.Uint64
		issued  atomic.Uint64 // enqueued, by a member of the team
	}
}

func (c *Comm) pageBytes() int {
	return int(unsafe.Sizeof(head{})) + c.Size*int(unsafe.Sizeof(peerCounters{}))
}

func (c *Comm) mapPage(g cuda.Context, file fork.File) (*page, error) {
	memory, err := pin(g, file.FD, c.pageBytes())
	if err != nil {
		return nil, err
	}
	c.keep(memory.Free)
	return &page{Pinned: memory, head: (*head)(unsafe.Pointer(&memory.Memory[0])),
		counters: unsafe.Slice((*peerCounters)(unsafe.Pointer(&memory.Memory[unsafe.Sizeof(head{})])), c.Size)}, nil
}

func (c *Comm) newPage(g cuda.Context) (*page, error) {
	file, err := memfile.Create("goccl-signals", wholePages(c.pageBytes()))
	if err != nil {
		return nil, fault.Wrap(fault.System, err, "cannot make shared memory for signals")
	}
	c.keep(func(cuda.Context) { file.Close() })
	p, err := c.mapPage(g, file)
	if err != nil {
		return nil, err
	}
	p.file = file
	return p, nil
}

// attach maps the page of a member of the team, if need be.
func (c *Comm) attach(g cuda.Context, member int, handle fdpass.Handle) error {
	if c.pages[member] != nil {
		return nil
	}
	file, err := fdpass.Import(handle)
	if err != nil {
		return fault.Wrap(fault.System, err, "cannot share memory with rank %d", c.Team.First+member)
	}
	defer file.Close()
	p, err := c.mapPage(g, file)
	c.mu.Lock()
	defer c.mu.Unlock()
	c.pages[member] = p
	return err
}
