package sched

// A call in place has each rank read and write all ranks' own buffers, for its share of the result. The host that launches it does not
// know where the others' are, so the kernels tell each other. A rank can offer an allocation only when every other process has mapped
// it. It asks them to through the control block, for registered memory only, and they do so at their next such call.

import (
	"sync/atomic"
	"unsafe"

	"goccl/core/internal/call"
	"goccl/core/internal/cuda"
	"goccl/core/internal/gpu/conn"
	"goccl/core/internal/gpu/device"
	"goccl/core/internal/gpu/kernels"
	"goccl/core/internal/reduce"
	"goccl/internal/align"
)

// rankRequests is a rank's part of the control block. It is written by that rank, apart from the answers.
type rankRequests struct {
	made, used atomic.Uint32
	byExport   [device.MaxExports]mapRequest
}

// mapRequest asks the other processes to map one of a rank's exports.
type mapRequest struct {
	allocation atomic.Uint64
	answers    [kernels.MaxInPlace]struct {
		allocation atomic.Uint64
		shift      cuda.Ptr // from the owner's addresses to that rank's
	}
}

// ControlBytes is the size of this package's part of the control block. Few of its pages are ever touched.
func ControlBytes(ranks int) int {
	if ranks > kernels.MaxInPlace {
		return 0
	}
	return align.Up(ranks*int(unsafe.Sizeof(rankRequests{})), 64<<10)
}

type requests struct {
	table []byte
	seen  [kernels.MaxInPlace]uint32 // each rank's count, when they were last answered
}

func (r *requests) of(rank int) *rankRequests {
	return (*rankRequests)(unsafe.Pointer(&r.table[rank*int(unsafe.Sizeof(rankRequests{}))]))
}

// canShare reports whether a call can run in place.
func canShare(s *call.Signature) bool {
	return countIsAgreed(s) && s.Count > 0 && s.Op != reduce.PreMulSum
}

func (t *terms) shareBytes(s *call.Signature) uint64 {
	bytes := uint64(s.Count) * uint64(s.Type.Size())
	if s.Kind == call.AllGather || s.Kind == call.ReduceScatter {
		return bytes
	}
	return pieceBytes(bytes, len(t.infos))
}

func (t *terms) shareChannels(s *call.Signature) uint64 {
	return t.channelsFor(t.most, t.shareBytes(s), costs[conn.Peer][kernels.Simple].grain)
}

// divide sets this rank's share of a call in place, with no offers, and returns the channels that all ranks use.
func (c *Comm) divide(made *call.Signature) uint8 {
	s, each, channels := &c.arguments.Share, c.terms.shareBytes(made), c.terms.shareChannels(made)
	everyone, offset := uint16(1<<c.Size-1), each*uint64(c.Rank)
	*s = kernels.Share{Handshakes: s.Handshakes, Bytes: each, Stride: align.Up(align.Units(each, channels), 128), From: everyone, To: everyone,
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
	return uint8(channels)
}

// offer fills in the offers if it can make one to every rank.
func (c *Comm) offer(made *device.Call) {
	s := &c.arguments.Share
	s.OffersBuffers = made.In.List == nil && made.Out.List == nil
	for rank := range c.Size {
		in, hasIn := c.addressFor(rank, made.Buffers.In)
		out, hasOut := c.addressFor(rank, made.Buffers.Out)
		s.Offers[rank], s.OffersBuffers = kernels.Offer{In: in, Out: out}, s.OffersBuffers && hasIn && hasOut
	}
	if !s.OffersBuffers {
		clear(s.Offers[:])
	}
}

// addressFor returns where a rank finds one of this rank's buffers. If that rank has not mapped it, it asks it to, and fails.
func (c *Comm) addressFor(rank int, b device.Block) (cuda.Ptr, bool) {
	switch {
	case b.Count == 0:
		return 0, true
	case c.OutOfReach(b)>>rank&1 != 0:
		return 0, false
	case c.IsLocal(rank):
		return b.Addr, true
	}
	own := c.requests.of(c.Rank)
	request := &own.byExport[b.Export]
	requested := request.allocation.Swap(b.Allocation)
	if requested != b.Allocation {
		own.used.Store(max(own.used.Load(), uint32(b.Export+1)))
		own.made.Add(1)
	}
	if answer := &request.answers[rank]; answer.allocation.Load() == b.Allocation {
		return b.Addr + answer.shift, true
	}
	return 0, false
}

// mapRequested maps what other processes have asked for. What it cannot map is never offered. It needs a Session.
func (c *Comm) mapRequested() {
	for rank := range c.Size {
		theirs := c.requests.of(rank)
		made := theirs.made.Load()
		if made == c.requests.seen[rank] || c.IsLocal(rank) {
			continue
		}
		c.requests.seen[rank] = made
		for index := range int(theirs.used.Load()) {
			allocation, answer := theirs.byExport[index].allocation.Load(), &theirs.byExport[index].answers[c.Rank]
			if allocation == answer.allocation.Load() {
				continue
			}
			if shift, err := c.Reach(rank, device.Block{Export: index, Allocation: allocation}, nil); err == nil {
				answer.shift = shift
				answer.allocation.Store(allocation)
			}
		}
	}
}
