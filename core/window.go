package core

import (
	"context"
	"encoding/binary"
	"sync"
	"sync/atomic"
	"unsafe"

	"goccl/core/internal/cuda"
	"goccl/core/internal/fault"
	"goccl/core/internal/gpu/rma"
	"goccl/core/internal/host"
	"goccl/core/internal/reduce"
)

// Window is memory on every rank of a communicator, into which any of them can put data while its owner does other work.
type Window struct {
	table      *windows
	id         uint32
	memory     []byte      // this rank's
	start      uintptr     // of this rank's, on the host or the GPU
	sizes      []int       // by rank
	cuda       *rma.Window // nil for host memory
	teamFirst  int
	deregister func() // of CUDA memory, for collectives
	closed     atomic.Bool
}

// windows is the table of a communicator's open windows. It passes to the communicator that resumes that one.
type windows struct {
	mu   sync.Mutex
	host *host.Comm
	last uint32
	open map[*Window]bool
}

// RegisterWindow makes a window of one buffer from each rank: all host memory, or all CUDA memory. Their sizes may differ, and
// may be zero. Every rank must call it, for its windows in the same order.
// The memory must stay until [Window.Deregister] or [Comm.Destroy].
func (c *Comm) RegisterWindow(ctx context.Context, b Buffer) (*Window, error) {
	if b.typ >= reduce.NumTypes {
		return nil, fault.New(fault.InvalidArgument, "%v is not an element type", b.typ)
	}
	bytes := b.count * b.typ.Size()
	if b.list || b.count < 0 || b.count > maxBytes || bytes > maxBytes || b.addr == nil && b.count > 0 {
		return nil, fault.New(fault.InvalidArgument, "a window must be one buffer, which is not NULL and has from 0 to %d bytes", maxBytes)
	}
	if err := c.pause.Admit(); err != nil {
		return nil, err
	}
	w, size := &Window{table: c.spec.windows, start: uintptr(b.addr)}, bytes
	if b.cuda {
		size = ^bytes // a negative size tells the other ranks that this is CUDA memory
	} else {
		w.memory = unsafe.Slice((*byte)(b.addr), bytes)
	}
	w.table.add(w) // first, since a rank that has the sizes may put at once
	notes, err := c.members.AllGather(ctx, "window registration", binary.AppendVarint(nil, int64(size)))
	if err != nil {
		w.Deregister()
		return nil, err
	}
	for rank, note := range notes {
		size, _ := binary.Varint(note)
		w.sizes = append(w.sizes, int(max(size, ^size)))
		if size < 0 != b.cuda && err == nil {
			err = fault.New(fault.InvalidArgument, "a window must be CUDA memory on every rank or on none; ranks %d and %d differ", c.Rank(), rank)
		}
	}
	if gpuWindows := c.gpu.RMA(); err == nil && b.cuda {
		w.teamFirst = gpuWindows.Team.First
		w.cuda, err = gpuWindows.Register(ctx, w.id, cuda.Ptr(uintptr(b.addr)), bytes)
	}
	if err == nil {
		w.deregister, err = c.Register(b)
	}
	if err != nil {
		w.Deregister()
		return nil, c.members.Result(err)
	}
	return w, nil
}

func (t *windows) add(w *Window) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.last++
	w.id, t.open[w] = t.last, true
	t.host.OpenWindow(w.id, w.memory)
}

func (t *windows) moveTo(h *host.Comm) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.host = h
	for w := range t.open {
		h.OpenWindow(w.id, w.memory)
	}
}

// Deregister gives this rank its memory back, and waits for no other. A put that comes later fails the communicator. If one
// has reached the host but not yet CUDA memory, it waits until the GPU has taken that.
func (w *Window) Deregister() {
	if w.cuda != nil {
		w.cuda.Close()
	}
	if w.deregister != nil {
		w.deregister()
	}
	t := w.table
	t.mu.Lock()
	defer t.mu.Unlock()
	w.closed.Store(true)
	delete(t.open, w)
	t.host.CloseWindow(w.id)
}
