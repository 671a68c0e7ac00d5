package proxy

import (
	"encoding/binary"
	"slices"
	"sync/atomic"
	"unsafe"

	"goccl/core/internal/gpu/kernels"
	"goccl/core/internal/host"
)

// opening is the payload of an openFrame.
type opening struct {
	Lanes, Depth, SlotBytes, LinesAt int32
	ForMessages                      bool
}

// sentTile is one that may still be in this process.
type sentTile struct {
	frame uint64
	ring  *ring
	lane  int
	count uint32 // of the lane's tiles, with this one
}

// smallFrame is a size below which a link keeps a frame until it is flushed.
const smallFrame = 32 << 10

// sendTiles sends the small tiles that the kernel has put in a ring, and up to so many large ones. It reports whether any was small.
func (p *Proxy) sendTiles(links host.RawLinks, to *peer, r *ring, most int) (sentSmall bool) {
	if !r.opened && !p.open(links, to.rank, r) {
		return false
	}
	if r.ForMessages { // There may be thousands of these, so their kernels say when to look.
		r.due = r.credit.ProxyBell.Answer() != 0 || r.due
		if !r.due {
			return false
		}
	}
	for empty := 0; empty < len(r.counts); {
		lane := r.nextLane
		tile, payload, filled := r.nextTile(lane)
		if filled && (most == 0 || !p.sendTile(links, to, r, lane, tile, payload)) {
			return sentSmall
		}
		r.nextLane, empty = (lane+1)%len(r.counts), empty+1
		if filled && len(payload) < smallFrame {
			sentSmall, empty = true, 0
		} else if filled {
			most, empty = most-1, 0
		}
	}
	r.due = false
	return sentSmall
}

func (p *Proxy) open(links host.RawLinks, rank int, r *ring) bool {
	o := opening{int32(r.Lanes), int32(r.Depth), int32(r.SlotBytes), int32(r.LinesAt), r.ForMessages}
	payload, _ := binary.Append(nil, binary.LittleEndian, o) // its size is fixed
	_, r.opened = links.Send(rank, host.RawHeader{Bytes: [3]uint8{openFrame, r.number}}, payload)
	return r.opened
}

// nextTile returns a lane's, if the kernel has written all of it.
func (r *ring) nextTile(lane int) (tile kernels.Tile, payload []byte, filled bool) {
	index := r.Index(lane, r.counts[lane])
	tile, filled = r.header(index).Read(r.counts[lane])
	if !filled {
		return tile, nil, false
	}
	payload = r.payload(index, tile.Protocol, tile.Bytes)
	if tile.Protocol == kernels.LL { // No fence orders its lines before the header. Those that have been sent are cleared.
		lines := words(payload)
		for i := range lines {
			filled = filled && atomic.LoadUint64(&lines[i])>>63 != 0
		}
	}
	return tile, payload, filled
}

func words(memory []byte) []uint64 {
	return unsafe.Slice((*uint64)(unsafe.Pointer(unsafe.SliceData(memory))), len(memory)/8)
}

func (p *Proxy) sendTile(links host.RawLinks, to *peer, r *ring, lane int, tile kernels.Tile, payload []byte) bool {
	start, send := p.traceClock(), host.RawLinks.Lend // The slot stays as it is until the receiver's credit comes.
	if tile.Protocol == kernels.LL {
		send = host.RawLinks.Send
	}
	frame, sent := send(links, to.rank, host.RawHeader{
		Long: tile.Length, Words: [2]uint32{tile.Stamp, tile.Seq}, Bytes: [3]uint8{tileFrame + uint8(tile.Protocol), r.number, uint8(lane)},
	}, payload)
	if !sent {
		return false
	}
	if tile.Protocol == kernels.LL {
		clear(payload)
	}
	r.counts[lane]++
	to.leaving = append(to.leaving, sentTile{frame, r, lane, r.counts[lane]})
	p.progress.Moved = true
	p.trace(r, to.rank, true, lane, tile, start)
	return true
}

// countFlushed tells the kernels which of their tiles have left this process.
func (p *Proxy) countFlushed(links host.RawLinks, to *peer) {
	left := 0
	for ; left < len(to.leaving) && links.HasLeft(to.rank, to.leaving[left].frame); left++ {
		t := &to.leaving[left]
		t.ring.credit.Flushed[t.lane].Store(t.count)
	}
	if left > 0 {
		to.leaving = slices.Delete(to.leaving, 0, left)
		p.progress.Moved = true
		p.progress.Provided |= 1 << kernels.Room
	}
}
