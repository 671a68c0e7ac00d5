package sched

// This file fills in the kernels' arguments.

import (
	"cmp"
	"slices"

	"goccl/core/internal/call"
	"goccl/core/internal/gpu/device"
	"goccl/core/internal/gpu/kernels"
	"goccl/core/internal/gpu/proxy"
	"goccl/core/internal/plan"
	"goccl/internal/align"
)

// arguments are kept from call to call, since most of them stay the same.
type arguments struct {
	*kernels.Call
	oneShot *kernels.OneShotCall

	loaded, fused *program // whose image, and whose connections, those two have
}

func (a *arguments) setUp(c *Comm) {
	t := c.terms
	a.Call, a.oneShot = &kernels.Call{StagingCell: uint32(t.stagingCell)}, new(kernels.OneShotCall)
	a.Collective = kernels.Collective{
		Status: c.connections.StatusAddr, Runs: c.runs.Addr, Lap: 1<<cmp.Or(t.infos[0].flagBits, 16) - 1, Rank: uint32(c.Rank), Ranks: uint32(c.Size),
	}
	for protocol, at := range t.linesAt {
		a.LinesAt[protocol] = uint32(at)
	}
	for rank := 0; t.inPlace && rank < c.Size; rank++ {
		a.Share.Handshakes[rank] = c.connections.Pair(rank).Handshakes
	}
}

func (a *arguments) load(p *program) {
	a.loaded, a.Channels, a.Versions, a.Proxied = p, uint8(p.lanes), uint8(len(p.starts)-1), uint32(p.proxied)
	a.ScratchBytes, a.ScratchCell, a.Spilled = uint32(p.scratchBytes), uint32(p.cellBytes), p.spilled.Addr
	a.Paired = uint32(p.paired)
	a.StepsAt = uint32(len(bytesOf(p.connections)))
	a.OperandsAt = a.StepsAt + uint32(len(bytesOf(p.steps)))
	copy(a.Starts[:], p.starts)
	copy(a.Program[:], p.image)
}

// stampOf hashes what all ranks must agree on. Each tile also bears the length of its block.
func stampOf(s *call.Signature, seq uint64, p *program) uint32 {
	var count, hash uint64
	if s.Kind <= call.ReduceScatter {
		count = uint64(s.Count)
	}
	what := uint64(s.Kind) | uint64(s.Type)<<8 | uint64(s.Op)<<16 | uint64(p.Number())<<24 | uint64(s.Root)<<32
	whole := uint64(s.Bits) | uint64(s.Of.Kind)<<8 | uint64(s.Of.Type)<<16 | uint64(s.Of.Op)<<24 | uint64(s.Tag)<<32
	for _, word := range [...]uint64{seq, what, count, whole} {
		hash = (hash ^ word) * 0x9e3779b97f4a7c15
		hash ^= hash >> 32
	}
	if p.Algorithm.Name == plan.CollNet {
		return proxy.StampForServers(uint32(hash), s.Type, s.Op)
	}
	return uint32(hash)
}

// fill describes a call, all but its round and the started messages. It needs a Session.
func (o *op) fill(made *device.Call) error {
	c, p := o.comm, o.decision.program
	a := &c.arguments
	if a.loaded != p {
		a.load(p)
	}
	a.SetReduction(made.Type, made.Op)
	a.Seq, a.Stamp, a.Eager, a.Hold = o.seq, stampOf(&made.Signature, o.seq, p), o.graph == nil, c.Holds.Argument(o.number, o.graph != nil)
	a.Durations = 0
	if a.Eager {
		a.Durations = c.durations.Addr
	}
	a.Widening, a.Scratch, a.Stamps, a.Tiles = kernels.Widening(made.Type), c.scratch.Addr, 0, 1
	a.Scale, a.ScaleIsAddress = made.Scale, made.ScaleAddr != nil
	if a.ScaleIsAddress {
		a.Scale = uint64(device.Address(made.ScaleAddr))
	}
	if p.Algorithm.Name == plan.PXN { // Any channel may have a tile to forward.
		a.Tiles = uint32(p.lanes)
	}
	err := cmp.Or(o.fillSide(made, plan.Input, &made.In, call.SplitsInput(made.Kind)),
		o.fillSide(made, plan.Output, &made.Out, call.SplitsOutput(made.Kind)))
	a.Blocks, a.Share.Handshake, a.Share.OffersBuffers = uint8(min(a.Tiles, uint32(p.lanes))), o.decision.inPlace, false
	if o.decision.inPlace {
		a.Blocks = max(a.Blocks, c.divide(&made.Signature))
	}
	return err
}

func (o *op) fillSide(made *device.Call, place plan.Place, side *call.Side, split bool) error {
	c, p := o.comm, o.decision.program
	a, size := &c.arguments, uint64(made.Type.Size())
	describe := func(b call.Block, bytes uint64) kernels.Block {
		cut := o.decision.cut
		if !countIsAgreed(&made.Signature) {
			cut = c.terms.cutFor(&p.Load, made.Type, bytes)
		}
		a.Tiles = max(a.Tiles, uint32(align.Units(bytes, cut.tile)))
		if b.Count == 0 {
			b.Addr = nil
		}
		return kernels.Block{Addr: device.Address(b.Addr), Bytes: bytes, Cut: cut.word()}
	}
	to := &a.Sides[place]
	switch {
	case p.Pieces > 0: // A rank needs the lengths of pieces even on a side for which it has no memory.
		whole := uint64(made.Count) * size
		*to = kernels.Side{First: describe(side.First, pieceBytes(whole, p.Pieces)), Bytes: whole}
	case side.List == nil:
		*to = kernels.Side{First: describe(side.First, uint64(side.First.Count)*size), Bytes: uint64(side.First.Count) * size}
		if split {
			to.Bytes *= uint64(c.Size)
		}
	default:
		blocks := make([]kernels.Block, len(side.List))
		for i, b := range side.List {
			blocks[i] = describe(b, uint64(b.Count)*size)
		}
		pinned, err := device.CopyToPinned(c.Comm, blocks)
		o.pinned, *to = append(o.pinned, pinned), kernels.Side{First: kernels.Block{Cut: blocks[0].Cut}, List: pinned.Addr}
		return err
	}
	return nil
}

// fuse returns the one-shot kernel's argument for the call that has been filled in.
func (a *arguments) fuse() *kernels.OneShotCall {
	f, p := a.oneShot, a.loaded
	if a.fused != p {
		a.fused, f.Connections, f.Fills = p, [len(f.Connections)]kernels.Connection{}, 0
		for i, key := range p.keys {
			if key.Sends {
				if !slices.ContainsFunc(f.Connections[:], func(other kernels.Connection) bool { return other.Headers == p.connections[i].Headers }) {
					f.Fills |= 1 << key.Peer
				}
				f.Connections[key.Peer] = p.connections[i]
			} else {
				f.Connections[kernels.MostHeld+key.Peer] = p.connections[i]
			}
		}
	}
	in := &a.Sides[plan.Input]
	f.Collective, f.In, f.Out = a.Collective, in.First.Addr, a.Sides[plan.Output].First.Addr
	f.Bytes, f.TileBytes, f.Protocol = in.Bytes, uint32(in.First.Cut&^15), uint16(in.First.Cut%16)
	return f
}
