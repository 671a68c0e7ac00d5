package shared

import (
	"goccl/core/internal/cuda"
	"goccl/core/internal/gpu/kernels"
)

// batch packs jobs of one shape into as few launches as it can.
type batch struct {
	device *device
	stream cuda.Stream
	work   kernels.Work
	room   int // words of the table that jobs may use
	err    error

	kernel     kernels.Kernel
	jobs, used int
	longest    uint64
	addrs      []cuda.Ptr // scratch space for add's callers
}

func (b *batch) start(d *device, c *Comm, s cuda.Stream) {
	b.device, b.stream, b.room, b.err = d, s, kernels.TableWords, nil
	b.work.Verdict, b.work.Refusal, b.work.FactorIsAddress, b.work.Solo.Count = c.verdict, c.refusal, 0, 0
}

func (b *batch) add(kernel kernels.Kernel, bytes uint64, sources int, addrs ...cuda.Ptr) {
	w, destinations := &b.work, len(addrs)-sources
	if kernel != b.kernel || sources != int(w.Sources) || destinations != int(w.Destinations) ||
		b.used+1+len(addrs) > b.room {
		_ = b.flush()
		b.kernel, w.Sources, w.Destinations = kernel, uint8(sources), uint8(destinations)
	}
	w.Table[b.used] = bytes
	for i, addr := range addrs {
		w.Table[b.used+1+i] = uint64(addr)
	}
	b.jobs, b.used, b.longest = b.jobs+1, b.used+1+len(addrs), max(b.longest, bytes)
}

// flush launches the jobs so far, and returns the first error since start.
func (b *batch) flush() error {
	const (
		blockBytes = 16 * kernels.Threads
		waves      = 24 // blocks for a multiprocessor: a multiple of the 3, 4 or 8 that one holds at a time
	)
	if d := b.device; b.jobs > 0 && b.err == nil {
		limit := d.properties.Multiprocessors * max(waves/b.jobs, 3)
		if b.work.Solo.Count > 0 {
			limit = 1
		}
		blocks := min((b.longest+blockBytes-1)/blockBytes, uint64(limit))
		grid := cuda.Grid{X: int(blocks), Y: b.jobs, Threads: kernels.Threads}
		b.err = d.Launch(b.stream, d.functions[b.kernel], grid, kernels.Bytes(&b.work))
	}
	b.jobs, b.used, b.longest = 0, 0, 0
	return b.err
}
