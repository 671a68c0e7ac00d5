package proxy

import (
	"encoding/binary"
	"unsafe"

	"goccl/core/internal/gpu/kernels"
	"goccl/core/internal/host"
)

// Place gives a large tile its slot. Lines are left out, since a kernel may be polling them.
func (p *Proxy) Place(rank int, h host.RawHeader, bytes int) []byte {
	if h.Bytes[0] != tileFrame+uint8(kernels.Simple) {
		return nil
	}
	r, lane := p.peer(rank).incoming[h.Bytes[1]], int(h.Bytes[2])
	if r == nil {
		return nil
	}
	return r.payload(r.Index(lane, r.counts[lane]), kernels.Simple, bytes)
}

// Accept takes a frame. One that names no ring or slot makes it panic, which fails the engine's calls.
func (p *Proxy) Accept(rank int, h host.RawHeader, payload []byte) {
	from, number := p.peer(rank), int(h.Bytes[1])
	switch kind := h.Bytes[0]; kind {
	case helloFrame:
		p.gpus.Store(rank, [16]byte(payload))
	case openFrame:
		if err := p.acceptOpening(from, number, payload); err != nil {
			p.fail(err)
		}
	case creditFrame:
		from.outgoing[number].acceptCredit(payload)
		p.progress.Provided |= 1 << kernels.Room
	default:
		if r := from.incoming[number]; r != nil { // or its opening has failed the communicator
			tile := kernels.Tile{Length: h.Long, Stamp: h.Words[0], Seq: h.Words[1], Protocol: kernels.Protocol(kind - tileFrame), Bytes: len(payload)}
			p.acceptTile(rank, r, int(h.Bytes[2]), tile, payload)
		}
	}
	p.arrivals[rank].Add(1)
}

func (p *Proxy) acceptOpening(from *peer, number int, payload []byte) error {
	for len(from.incoming) <= number {
		from.incoming = append(from.incoming, nil)
	}
	var o opening
	if _, err := binary.Decode(payload, binary.LittleEndian, &o); err != nil {
		return err
	}
	g := kernels.Geometry{Lanes: int(o.Lanes), Depth: int(o.Depth), SlotBytes: int(o.SlotBytes), LinesAt: int(o.LinesAt), ForMessages: o.ForMessages}
	r, err := from.ring(ringKey{Geometry: g})
	if err == nil {
		r.number, from.incoming[number] = uint8(number), r
	}
	return err
}

func (p *Proxy) acceptTile(rank int, r *ring, lane int, tile kernels.Tile, payload []byte) {
	start, index := p.traceClock(), r.Index(lane, r.counts[lane])
	slot := r.payload(index, tile.Protocol, len(payload))
	if tile.Protocol == kernels.LL { // A kernel may be polling these lines, so each word must be stored whole.
		for i, lines := 0, words(slot); i < len(lines); i++ {
			lines[i] = binary.NativeEndian.Uint64(payload[8*i:])
		}
	} else if unsafe.SliceData(slot) != unsafe.SliceData(payload) {
		copy(slot, payload)
	}
	p.trace(r, rank, false, lane, tile, start)
	r.header(index).Write(r.counts[lane], tile)
	r.counts[lane]++
	p.progress.Provided |= 1 << kernels.Data
	p.progress.Streams = p.progress.Streams || len(payload) >= smallFrame
}
