package device

import (
	"math/bits"
	"sync/atomic"

	"goccl/core/internal/gpu/kernels"
	"goccl/core/internal/gpu/poll"
)

// MaxRanks is the most ranks that can share a control block.
const MaxRanks = kernels.MaxRanks

// Directory is the part of a communicator's control block that every executor uses. The control block is host memory that all of
// the ranks share. Ranks on several hosts have none, and their Directory is zero.
type Directory struct {
	Header  *Header
	Exports []Export // MaxExports for each rank
}

// Header is the start of the control block.
type Header struct {
	Retracted atomic.Uint64 // counts exports that were freed
	Choice    atomic.Uint32 // the executor that package gpu has chosen for all ranks, or zero
	Doorbell  poll.Doorbell // rings when a call finds its match, and at an abort
	bound     atomic.Uint64 // a bit for each rank that has written its GPU
	Ranks     [MaxRanks]struct {
		GPU   [16]byte
		Slots atomic.Uint32 // the highest of package shared's slots that it has used
	}
}

// HasControlBlock reports whether the ranks share memory on the host.
func (c *Comm) HasControlBlock() bool { return c.Header != nil }

// Placement needs a control block, and a Comm that is bound.
func (c *Comm) Placement() Placement {
	bound, gpus := c.Header.bound.Load(), map[[16]byte]bool{}
	for _, rank := range RanksIn(bound) {
		gpus[c.Header.Ranks[rank].GPU] = true
	}
	return Placement{Ranks: c.Size, Known: bits.OnesCount64(bound), GPUs: len(gpus),
		OnlyOneGPU: !c.ViewsDiffer && c.Device().Driver.Count() == 1}
}

// Unbound lists the ranks whose GPU is not yet known. It needs a control block.
func (c *Comm) Unbound() []int { return RanksIn(c.Everyone &^ c.Header.bound.Load()) }

// RanksIn lists a set that has a bit for each rank.
func RanksIn(set uint64) (ranks []int) {
	for ; set != 0; set &= set - 1 {
		ranks = append(ranks, bits.TrailingZeros64(set))
	}
	return ranks
}
