package sched

// A call in place has each rank read and write all ranks' own buffers, for its share of the result. The host that launches
// it does not know where the others' are, so the kernels tell each other. A rank can offer an allocation only when every
// other process has mapped it. It asks them to, for registered memory only, and they do so at their next call.

import (
	"goccl/core/internal/call"
	"goccl/core/internal/cuda"
	"goccl/core/internal/gpu/device"
	"goccl/core/internal/gpu/kernels"
	"goccl/core/internal/reduce"
	"goccl/internal/align"
)

// canShare reports whether a call can run in place. That rules out the collectives in which not every rank knows whether the
// counts are even.
func canShare(s *call.Signature) bool {
	return s.Kind <= call.ReduceScatter && s.Count > 0 && s.Op != reduce.PreMulSum
}

func (c *endpoint) shareBytes(made *call.Call) uint64 {
	bytes := uint64(made.Count) * uint64(made.Type.Size())
	if made.Kind == call.AllGather || made.Kind == call.ReduceScatter {
		return bytes
	}
	return pieceBytes(bytes, c.size)
}

// divide sets this rank's share of a call in place, and returns the channels that all ranks use.
func (c *endpoint) divide(made *call.Call) int {
	c.argument.OneShot = false
	each, everyone := c.shareBytes(made), uint16(1<<c.size-1)
	channels, offset := c.channelsFor(each, costs[kernels.Simple].grain), each*uint64(c.Rank)
	s := kernels.Share{Bytes: each, Stride: align.Up(align.Units(each, channels), 128), From: everyone, To: everyone,
		Reduces: call.Reduces(made.Kind), Handshake: true}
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
func (c *endpoint) offer(made *call.Call, in, out device.Block) {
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

// addressFor returns where a rank finds one of this rank's buffers. If that rank has not mapped it, it asks it to, and fails.
func (c *endpoint) addressFor(rank int, b call.Block, e device.Block) (cuda.Ptr, bool) {
	addr := cuda.Ptr(uintptr(b.Addr))
	switch {
	case b.Count == 0:
		return 0, true
	case c.isLocal(rank):
		return addr, e.Export >= 0 || c.GPUs[rank] == c.GPUs[c.Rank]
	case e.Export < 0 || e.Unregistered:
		return 0, false
	}
	w := &c.own.requests[e.Export]
	requested := w.allocation.Swap(e.Allocation)
	if requested != e.Allocation {
		c.own.requestsUsed.Store(max(c.own.requestsUsed.Load(), uint32(e.Export+1)))
		c.own.requestsMade.Add(1)
	}
	if m := &w.mappings[rank]; m.allocation.Load() == e.Allocation {
		return addr + m.shift, true
	}
	return 0, false
}

// mapRequested maps what other processes have asked for. What it cannot map is never offered.
func (c *endpoint) mapRequested() {
	for rank, s := range c.ranks {
		made := s.requestsMade.Load()
		if made == c.requestsSeen[rank] || c.isLocal(rank) {
			continue
		}
		c.requestsSeen[rank] = made
		for index := range int(s.requestsUsed.Load()) {
			allocation, m := s.requests[index].allocation.Load(), &s.requests[index].mappings[c.Rank]
			if allocation == m.allocation.Load() {
				continue
			}
			if shift, err := c.Map(rank, device.Block{Export: index, Allocation: allocation}); err == nil {
				m.shift = shift
				m.allocation.Store(allocation)
			}
		}
	}
}
