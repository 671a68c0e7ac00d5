package shm

import (
	"math/bits"
	"sync/atomic"
	"unsafe"

	"goccl/internal/cpu"
	"goccl/transport"
)

// A link's slots are not tied to a direction. An end keeps the slots that it receives, and sends in them next. So their cache
// lines move between cores once a message, not twice, and two ends that exchange messages never have to hand a slot back. Only
// an end that has more than its share does that.
const (
	lineSize = 128 // two cache lines, which Intel cores fetch together

	smallSize  = 8 << 10
	smallShare = 11
	largeShare = 2*transport.MayHold + 1 // an end has a slot unless the two hold more than MayHold each
	smallSlots = 2 * smallShare
	slots      = smallSlots + 2*largeShare

	cells       = 128
	inlineCells = cells - slots // the rest are kept for frames with slots, so that Send always has a cell
	ackEvery    = 32            // a receiver publishes its count once in so many frames

	noSlot    = 0xff
	firstLine = 32

	// Receive prefetches this much of a payload, which then crosses from the sender's cache while the frame is matched to its
	// call.
	prefetchBytes = 1024
)

// cell is one entry of the ring of frames, and fills a pair of cache lines. A payload of up to firstLine bytes fits the first.
type cell struct {
	sequence atomic.Uint32 // the frame's number from 1, written last
	info     uint32        // length<<8 | slot
	header   transport.Header
	inline   [transport.InlineSize]byte
}

// outbox is everything that one end writes, apart from the slots.
type outbox struct {
	cells    [cells]cell
	received atomic.Uint32 // frames taken from the other end's outbox, rounded down to ackEvery
	returned atomic.Uint32 // bit i flips each time slot i is handed back
	_        [lineSize - 8]byte

	heapWanted atomic.Int64 // how much of this end's heap the other should map
	heapMapped atomic.Int64 // how much of the other end's heap this one has mapped
	_          [lineSize - 16]byte
	references [references]reference // the other end writes their states too
}

// segment is the memory that a link's two ends share.
type segment struct {
	outboxes [2]outbox
	small    [smallSlots][smallSize]byte
	large    [slots - smallSlots][transport.SlotSize]byte
}

const segmentSize = int(unsafe.Sizeof(segment{}))

// freeList is one end's free slots of one size, most recently used last.
type freeList struct {
	ids   [smallSlots]uint8
	count int
	share int
}

func (s *freeList) push(id int) {
	s.ids[s.count] = uint8(id)
	s.count++
}

// take removes the nth most recently used slot, counting from 1.
func (s *freeList) take(nth int) int {
	at := s.count - nth
	id := s.ids[at]
	s.count--
	for ; at < s.count; at++ {
		s.ids[at] = s.ids[at+1]
	}
	return int(id)
}

// link implements transport.Link.
type link struct {
	segment  *segment
	out, in  *outbox
	peer     *endpointPage
	sent     uint32
	acked    uint32 // the last value seen of in.received
	received uint32
	returned uint32 // the last value seen of in.returned
	small    freeList
	large    freeList
	rotation rotation
	staging  [transport.InlineSize]byte // where an inline payload is built; the peer polls the next cell, so that cell is written all at once
	referenceState

	endpoint      *Endpoint
	mappings      []Memory
	users         int  // guarded by endpoint.mu
	deathReported bool // guarded by endpoint.mu
}

// loopback is the side of a link from an endpoint to itself. The two ends of any other link are sides 0 and 1.
const loopback = -1

func newLink(e *Endpoint, shared Memory, side int, peer *endpointPage) *link {
	l := &link{segment: (*segment)(shared.addr()), peer: peer, endpoint: e, mappings: []Memory{shared}}
	if side == loopback {
		l.out, l.in = &l.segment.outboxes[0], &l.segment.outboxes[0]
	} else {
		l.out, l.in = &l.segment.outboxes[side], &l.segment.outboxes[1-side]
	}
	for id := range slots {
		if side == loopback || id%2 == side {
			l.freeListOf(id).push(id)
		}
	}
	l.small.share, l.large.share = l.small.count, l.large.count
	return l
}

func (l *link) freeListOf(id int) *freeList {
	if id < smallSlots {
		return &l.small
	}
	return &l.large
}

func (l *link) slot(id int) transport.Slot {
	if id < smallSlots {
		return transport.Slot{Addr: unsafe.Pointer(&l.segment.small[id]), ID: id}
	}
	return transport.Slot{Addr: unsafe.Pointer(&l.segment.large[id-smallSlots]), ID: id}
}

func (l *link) Reserve(n int) (transport.Slot, bool) {
	if n <= transport.InlineSize {
		return transport.Slot{Addr: unsafe.Pointer(&l.staging), ID: noSlot}, l.hasCell()
	}
	free := &l.small
	if n > smallSize {
		free = &l.large
	}
	if free.count == 0 {
		l.collectReturned()
		if free.count == 0 {
			return transport.Slot{}, false
		}
	}
	if n <= smallSize {
		return l.slot(free.take(1)), true
	}
	return l.slot(free.take(min(l.rotation.next(n, &l.endpoint.reservedBytes), free.count))), true
}

// hasCell reports whether there is room for a frame that takes no slot.
func (l *link) hasCell() bool {
	if l.sent-l.acked >= inlineCells {
		l.acked = l.in.received.Load()
	}
	return l.sent-l.acked < inlineCells
}

// collectReturned collects the slots that the peer has handed back.
func (l *link) collectReturned() {
	now := l.in.returned.Load()
	flipped := now ^ l.returned
	l.returned = now
	for ; flipped != 0; flipped &= flipped - 1 {
		l.keepOrReturn(bits.TrailingZeros32(flipped))
	}
}

func (l *link) Send(h transport.Header, s transport.Slot, n int) {
	c := &l.out.cells[l.sent%cells]
	l.sent++
	c.info, c.header = uint32(n<<8|s.ID), h
	if s.ID == noSlot {
		copyInline(&c.inline, &l.staging, n)
	} else if s.ID >= sentReference {
		l.out.references[s.ID-sentReference].state.Store(offered)
	}
	c.sequence.Store(l.sent)
	l.peer.doorbell.Ring()
	cpu.Prefetch(unsafe.Pointer(&l.out.cells[l.sent%cells]), 1) // so that the next frame need not wait for it
}

func copyInline(to, from *[transport.InlineSize]byte, n int) {
	if n <= firstLine {
		*(*[firstLine]byte)(to[:]) = [firstLine]byte(from[:])
	} else {
		*to = *from
	}
}

func (l *link) Receive(f *transport.Frame) bool {
	c := &l.in.cells[l.received%cells]
	if c.sequence.Load() != l.received+1 {
		return false
	}
	f.Header, f.Len = c.header, int(c.info>>8)
	if id := int(c.info & 0xff); id == noSlot {
		f.Slot = transport.Slot{ID: noSlot}
		copyInline(&f.Inline, &c.inline, f.Len)
	} else if id >= sentReference {
		f.Slot = l.receiveReference(id)
	} else {
		f.Slot = l.slot(id)
		cpu.Prefetch(f.Slot.Addr, min(f.Len, prefetchBytes))
	}
	if f.Len > smallSize {
		l.rotation.count(f.Len)
		l.mapWanted() // Only such a frame can be a reference.
	}
	l.received++
	if l.received%ackEvery == 0 {
		l.out.received.Store(l.received)
		l.peer.doorbell.Ring()
	}
	return true
}

func (l *link) Release(s transport.Slot) {
	if s.ID < slots {
		l.collectReturned() // returned slots count towards the share; otherwise this end could come to own every slot
		l.keepOrReturn(s.ID)
	} else if s.ID != noSlot {
		l.releaseReference(s)
	}
}

// keepOrReturn keeps a free slot, or hands it back if this end has its share.
func (l *link) keepOrReturn(id int) {
	if free := l.freeListOf(id); free.count < free.share {
		free.push(id)
		return
	}
	l.out.returned.Store(l.out.returned.Load() ^ 1<<id)
	l.peer.doorbell.Ring()
}

func (l *link) Dead() bool { return l.peer.dead() }

func (l *link) Close() { l.endpoint.release(l) }

func (l *link) unmap() {
	for _, m := range l.mappings {
		m.Unmap()
	}
	l.forgetHeap()
}
