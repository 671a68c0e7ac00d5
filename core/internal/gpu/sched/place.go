package sched

// A call in place has each rank read and write all ranks' own buffers, for its share of the result. The host that launches
// it does not know where the others' are, so the kernels tell each other. A rank can offer an allocation only when every
// other process has mapped it. They do that at their next call once it has been wished for, which only registered memory is.

import (
	"goccl/core/internal/call"
	"goccl/core/internal/cuda"
	"goccl/core/internal/gpu/kernels"
	"goccl/core/internal/reduce"
	"goccl/internal/align"
)

// Export names an allocation that other processes can map.
type Export struct {
	Index        int // below MaxExports; negative if the memory cannot be exported
	Allocation   uint64
	Unregistered bool // so no other process may keep it mapped
}

// canShare is false for the collectives in which not every rank knows whether the counts are even.
func canShare(s *call.Signature) bool {
	return s.Kind <= call.ReduceScatter && s.Count > 0 && s.Op != reduce.PreMulSum
}

func (c *Comm) shareBytes(made *call.Call) uint64 {
	bytes := uint64(made.Count) * uint64(made.Type.Size())
	if made.Kind == call.AllGather || made.Kind == call.ReduceScatter {
		return bytes
	}
	return pieceBytes(bytes, c.size)
}

// divide sets this rank's share, and returns the channels that all ranks use.
func (c *Comm) divide(made *call.Call) int {
	c.argument.OneShot = false
	each, everyone := c.shareBytes(made), uint16(1<<c.size-1)
	channels, offset := c.channelsFor(each, costs[kernels.Simple].grain), each*uint64(c.Rank)
	s := kernels.Share{Bytes: each, Stride: align.Up(align.Units(each, channels), 128), From: everyone, To: everyone,
		Reduces: call.Reduces(made.Kind), Greets: true}
	switch made.Kind {
	case call.AllGather:
		s.From, s.OutOffset = 1<<c.Rank, offset
	case call.ReduceScatter:
		s.To, s.InOffset = 1<<c.Rank, offset
	default:
		whole := uint64(made.Count) * uint64(made.Type.Size())
		s.InOffset, s.OutOffset, s.Bytes = offset, offset, min(each, whole-min(offset, whole))
		if made.Kind == call.Broadcast {
			s.From = 1 << made.Root
		} else if made.Kind == call.Reduce {
			s.To = 1 << made.Root
		}
	}
	c.argument.Share = s
	return int(channels)
}

// offer fills in the offers if it can make one to every rank.
func (c *Comm) offer(made *call.Call, in, out Export) {
	a := &c.argument
	ok := made.In.List == nil && made.Out.List == nil
	for rank := range c.size {
		var found [2]bool
		a.Offers[rank].In, found[0] = c.addressFor(rank, made.In.First, in)
		a.Offers[rank].Out, found[1] = c.addressFor(rank, made.Out.First, out)
		ok = ok && found[0] && found[1]
	}
	a.Share.Offers = ok
	if !ok {
		clear(a.Offers[:])
	}
}

func (c *Comm) addressFor(rank int, b call.Block, e Export) (cuda.Ptr, bool) {
	addr := cuda.Ptr(uintptr(b.Addr))
	switch {
	case b.Count == 0:
		return 0, true
	case c.isLocal(rank):
		return addr, e.Index >= 0 || c.GPUs[rank] == c.GPUs[c.Rank]
	case e.Index < 0 || e.Unregistered:
		return 0, false
	}
	w := &c.own.wishes[e.Index]
	if w.allocation.Swap(e.Allocation) != e.Allocation {
		c.own.wishesUsed.Store(max(c.own.wishesUsed.Load(), uint32(e.Index+1)))
		c.own.wishesMade.Add(1)
	}
	if m := &w.mappings[rank]; m.allocation.Load() == e.Allocation {
		return addr + m.shift, true
	}
	return 0, false
}

// grantWishes maps what other processes have asked for. What it cannot map is never offered.
func (c *Comm) grantWishes() {
	for rank, s := range c.seats {
		made := s.wishesMade.Load()
		if made == c.wishesSeen[rank] || c.isLocal(rank) {
			continue
		}
		c.wishesSeen[rank] = made
		for index := range int(s.wishesUsed.Load()) {
			allocation, m := s.wishes[index].allocation.Load(), &s.wishes[index].mappings[c.Rank]
			if allocation == m.allocation.Load() {
				continue
			}
			if shift, err := c.Map(rank, Export{Index: index, Allocation: allocation}); err == nil {
				m.shift = shift
				m.allocation.Store(allocation)
			}
		}
	}
}
