package rma

import (
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"

	"goccl/core/internal/cuda"
	"goccl/core/internal/fault"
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
	// Gate number presence holds present until the rank stops. It guards the signals.
	presence, present = 0, 1
)

// pinned is host memory that the GPU can reach.
type pinned struct {
	memory []byte
	addr   cuda.Ptr
}

// onGPU translates the address of something in pinned memory.
func onGPU[T any](p pinned, field *T) cuda.Ptr {
	return p.addr + cuda.Ptr(uintptr(unsafe.Pointer(field))-uintptr(unsafe.Pointer(&p.memory[0])))
}

// pin maps a file, or new memory if fd is -1.
func pin(g cuda.Context, fd, bytes int) (p pinned, err error) {
	sharing := unix.MAP_SHARED
	if fd < 0 {
		sharing = unix.MAP_PRIVATE | unix.MAP_ANONYMOUS
	}
	if p.memory, err = unix.Mmap(fd, 0, wholePages(bytes), unix.PROT_READ|unix.PROT_WRITE, sharing); err != nil {
		return p, fault.Wrap(fault.System, err, "cannot map %d bytes of host memory", bytes)
	}
	_ = unix.Madvise(p.memory, unix.MADV_DONTFORK) // or a fork could move the pages from under the GPU
	if p.addr, err = g.Pin(p.memory); err != nil {
		_ = unix.Munmap(p.memory)
	}
	return p, err
}

func (p pinned) free(g cuda.Context) {
	_ = g.Unpin(p.memory)
	_ = unix.Munmap(p.memory)
}

func wholePages(bytes int) int { return align.Up(bytes, unix.Getpagesize()) }

// page is a rank's pinned memory, which its team shares.
type page struct {
	pinned
	*head
	ledgers []ledger  // by rank
	file    fork.File // of this rank's own
}

type head struct {
	status kernels.RankStatus
	gates  [maxWindows]atomic.Uint64 // the id of the open window in each slot
	active [maxTeam]atomic.Uint64    // the number of that member's put, while it may be past a gate
	upload [descriptorBytes]byte
}

// ledger is a rank's dealings with one other. Counts only grow, until the rank stops.
type ledger struct {
	copied, sent atomic.Uint64 // the last of its own puts to finish: directly, and through the host
	signals      [Tags]struct {
		arrived atomic.Uint64
		issued  atomic.Uint64 // enqueued, by a member of the team
	}
}

func (c *Comm) pageBytes() int {
	return int(unsafe.Sizeof(head{})) + c.Size*int(unsafe.Sizeof(ledger{}))
}

func (c *Comm) mapPage(g cuda.Context, file fork.File) (*page, error) {
	memory, err := pin(g, file.FD, c.pageBytes())
	if err != nil {
		return nil, err
	}
	c.keep(memory.free)
	return &page{pinned: memory, head: (*head)(unsafe.Pointer(&memory.memory[0])),
		ledgers: unsafe.Slice((*ledger)(unsafe.Pointer(&memory.memory[unsafe.Sizeof(head{})])), c.Size)}, nil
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
func (c *Comm) attach(g cuda.Context, member int, ticket fdpass.Handle) error {
	if c.pages[member] != nil {
		return nil
	}
	file, err := fdpass.Import(ticket)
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
