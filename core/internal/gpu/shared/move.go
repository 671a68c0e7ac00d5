package shared

import (
	"goccl/core/internal/call"
	"goccl/core/internal/cuda"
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
func (c *Comm) launchMoves(d *device, stream cuda.Stream, of *call.Signature, moves []move) error {
	b := &d.batch
	b.start(d, c, stream)
	for i, m := range moves {
		if i > 0 && m.rounded != moves[i-1].rounded { // A launch has one widening.
			_ = b.flush()
		}
		kernel := kernels.Copy
		if m.sources > 1 {
			kernel = b.work.Accumulation(of.Type, of.Op)
			if m.rounded {
				b.work.Widening = 0
			}
		}
		b.add(kernel, uint64(m.bytes), m.sources, m.addrs...)
	}
	return b.flush()
}
