package relay

import (
	"goccl/core/internal/call"
	"goccl/core/internal/cuda"
	"goccl/core/internal/gpu/device"
	"goccl/core/internal/gpu/kernels"
)

// move is a copy on the GPU, or a reduction if it has several sources.
type move struct {
	bytes   int        // of each source
	addrs   []cuda.Ptr // sources, and then destinations
	sources int
	rounded bool // a reduction gives elements, not accumulators
}

func copying(bytes int, addrs ...cuda.Ptr) move { return move{bytes: bytes, addrs: addrs, sources: 1} }

// launchMoves runs moves that do not depend on each other.
func (c *Comm) launchMoves(d *device.Device, stream cuda.Stream, of *call.Signature, moves []move) error {
	b := &d.Batch
	b.Start(stream, c.gate)
	for i, m := range moves {
		if i > 0 && m.rounded != moves[i-1].rounded { // A launch has one widening.
			_ = b.Flush()
		}
		kernel := kernels.Copy
		if m.sources > 1 {
			kernel = b.Work.Accumulation(of.Type, of.Op)
			if m.rounded {
				b.Work.Widening = 0
			}
		}
		b.Add(kernel, uint64(m.bytes), m.sources, m.addrs...)
	}
	return b.Flush()
}
