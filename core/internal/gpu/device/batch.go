package device

import (
	"goccl/core/internal/cuda"
	"goccl/core/internal/gpu/kernels"
	"goccl/internal/random"
)

// Batch packs jobs, such as copies and reductions, into as few launches as it can. A launch takes jobs of one shape.
type Batch struct {
	Work kernels.Work
	Room int // words of Work's table that jobs may use

	device     *Device
	stream     cuda.Stream
	err        error
	kernel     kernels.Kernel
	jobs, used int
	longest    uint64
}

// Start begins a batch, whose kernels do nothing if the gate is closed when they run.
func (b *Batch) Start(s cuda.Stream, gate Gate) {
	b.stream, b.Room, b.err = s, kernels.TableWords, nil
	b.Work.Decision, b.Work.Refusal, b.Work.FactorIsAddress, b.Work.SingleBlock.Count = gate.Decision, gate.Refusal, 0, 0
}

// Add appends a job on so many bytes of each address. The first addresses are its sources, and the rest its destinations.
func (b *Batch) Add(kernel kernels.Kernel, bytes uint64, sources int, addrs ...cuda.Ptr) {
	w, destinations := &b.Work, len(addrs)-sources
	if kernel != b.kernel || sources != int(w.Sources) || destinations != int(w.Destinations) ||
		b.used+1+len(addrs) > b.Room {
		_ = b.Flush() // the caller's own Flush returns the error
		b.kernel, w.Sources, w.Destinations = kernel, uint8(sources), uint8(destinations)
	}
	w.Table[b.used] = bytes
	for i, addr := range addrs {
		w.Table[b.used+1+i] = uint64(addr)
	}
	b.jobs, b.used, b.longest = b.jobs+1, b.used+1+len(addrs), max(b.longest, bytes)
}

// Flush launches the jobs so far, and returns the first error since Start.
func (b *Batch) Flush() error {
	const (
		blockBytes = 16 * kernels.Threads
		waves      = 24 // blocks for a multiprocessor: a multiple of the 3, 4 or 8 that one holds at a time
	)
	if d := b.device; b.jobs > 0 && b.err == nil {
		limit := d.Multiprocessors * max(waves/b.jobs, 3)
		if b.Work.SingleBlock.Count > 0 {
			limit = 1
		}
		blocks := min((b.longest+blockBytes-1)/blockBytes, uint64(limit))
		grid := cuda.Grid{X: int(blocks), Y: b.jobs, Threads: kernels.Threads}
		b.err = d.Launch(b.stream, d.functions[b.kernel], grid, kernels.Bytes(&b.Work))
	}
	b.jobs, b.used, b.longest = 0, 0, 0
	return b.err
}

// Gate keeps a batch's kernels from running after a failure. A kernel of one thread reads the failure flag in host memory and, if
// that is set, stores Refusal at Decision. The batch's many blocks then need to read only GPU memory.
type Gate struct {
	Decision cuda.Ptr // two words on the GPU; see Second
	Refusal  uint64
}

// Allocate does nothing the second time.
func (g *Gate) Allocate(d *Device) (err error) {
	if g.Decision == 0 {
		g.Decision, err = d.Alloc(16)
		g.Refusal = random.Uint64() // It is unlike whatever the new words hold, so they need no clearing.
	}
	return err
}

// Second is a gate that opens and closes independently of g.
func (g Gate) Second() Gate { return Gate{g.Decision + 8, g.Refusal} }

// Free may wait for the whole GPU.
func (g Gate) Free(d *Device) {
	if g.Decision != 0 {
		_ = d.Free(g.Decision) // It fails only if the context is lost.
	}
}
