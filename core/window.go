package core

import (
	"context"
	"encoding/binary"
	"math"
	"sync"
	"sync/atomic"
	"unsafe"

	"goccl/core/internal/call"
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

// windows is a communicator's. It passes to the one that resumes it.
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
	} else if err := c.admits(); err != nil {
		return nil, err
	}
	w, size := &Window{table: c.windows, start: uintptr(b.addr)}, bytes
	if b.cuda {
		size = ^bytes
	} else {
		w.memory = unsafe.Slice((*byte)(b.addr), bytes)
	}
	w.table.add(w) // first, since a rank that has the sizes may put at once
	notes, err := c.confer(ctx, "window registration", binary.AppendVarint(nil, int64(size)))
	if err != nil {
		w.Deregister()
		return nil, err
	}
	for rank, note := range notes {
		size, _ := binary.Varint(note)
		w.sizes = append(w.sizes, int(max(size, ^size)))
		if size < 0 != b.cuda && err == nil {
			err = fault.New(fault.InvalidArgument, "a window must be CUDA memory on every rank or on none; ranks %d and %d differ", c.rank, rank)
		}
	}
	if sided := c.oneSided.Load(); err == nil && b.cuda {
		w.teamFirst = sided.Team.First
		w.cuda, err = sided.Register(ctx, w.id, cuda.Ptr(uintptr(b.addr)), bytes)
	}
	if err == nil {
		w.deregister, err = c.Register(b)
	}
	if err != nil {
		w.Deregister()
		return nil, c.result(err)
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

func (c *Comm) translateOneSided(in *Call, out *call.Call) error {
	out.CUDA = in.Send.cuda
	switch in.Kind {
	case Signal:
		out.Type = Uint8
		return nil
	case WaitSignal:
		if in.Signals < 0 || in.Signals > math.MaxInt32 {
			return in.invalid("%d is not a number of signals", in.Signals)
		}
		out.Type, out.Count = Uint8, int64(max(in.Signals, 1))
		return nil
	default:
	}
	if err := c.translateBuffers(in, out); err != nil {
		return err
	}
	w, bytes := in.Window, int(out.Count)*out.Type.Size()
	switch {
	case w == nil || w.table != c.windows:
		return in.invalid("the window is not one of this communicator's")
	case w.closed.Load():
		return in.invalid("the window has been deregistered")
	case (w.cuda != nil) != out.CUDA:
		return in.invalid("the send buffer and the window must both be CUDA memory, or both host memory")
	case in.Offset < 0 || in.Offset > w.sizes[in.Root]-bytes:
		return in.invalid("%d bytes at offset %d are outside the window, which has %d bytes on rank %d",
			bytes, in.Offset, w.sizes[in.Root], in.Root)
	case in.Root == c.rank && shifted(uintptr(in.Send.addr), w.start+uintptr(in.Offset), bytes):
		return in.invalid("the send buffer overlaps its target in this rank's own window, but is not at the same place")
	}
	out.Window, out.Offset = w.id, in.Offset
	return nil
}

// shifted reports whether two spans of one length share some of their bytes, but not all.
func shifted(a, b uintptr, bytes int) bool { return a != b && max(a, b)-min(a, b) < uintptr(bytes) }

// knock has a rank take in this one's puts. It does not block.
func (c *Comm) knock(rank int) {
	if _, asking := c.knocks.LoadOrStore(rank, nil); !asking {
		fault.Go(c.fail, func() {
			defer c.knocks.Delete(rank)
			c.ask(c.life, rank, question{Knock: true})
		})
	}
}
