package shm

// This file makes a link a transport.Direct.

import (
	"math/bits"
	"sync/atomic"
	"time"
	"unsafe"

	"goccl/internal/sharedmem"
	"goccl/transport"
)

var _ transport.Direct = (*link)(nil)

// The ids of slots that are references. A cell carries the sender's.
const (
	references        = 64
	sentReference     = 64
	receivedReference = sentReference + references

	noAnswer = -1
)

// The states of a reference. Only its sender leaves the first, and only its receiver goes back to that.
const (
	unused = iota
	offered
	answering // the receiver may be writing to the sender's memory
	recalled
)

// reference is in its sender's outbox, and has offsets in the sender's heap.
type reference struct {
	state        atomic.Uint32
	from, answer int64
	_            [lineSize - 24]byte
}

// referenceState is one end's own part of a link's references.
type referenceState struct {
	peerHeap *sharedmem.View // nil on a link from an endpoint to itself
	// heapUsers keeps peerHeap mapped. It counts the received references, and one more until the peer has gone.
	heapUsers atomic.Int32
	peerGone  atomic.Bool
	unread    uint64 // bit i marks a received reference that came too late, when the heap was unmapped

	asked   int64  // the last value seen of in.heapWanted
	held    uint64 // bit i is set from Refer until reference i is returned or recalled
	answers [references][]byte
}

func (l *link) Refer(from, answer unsafe.Pointer, n int) (transport.Slot, bool) {
	fromAt, ok := l.locate(from, n)
	if !ok || !l.hasCell() {
		return transport.Slot{}, false
	}
	for free := ^l.held; free != 0; free &= free - 1 {
		i := bits.TrailingZeros64(free)
		r := &l.out.references[i]
		if r.state.Load() != unused { // it has been recalled, and the peer still has it
			continue
		}
		r.from, r.answer, l.answers[i] = fromAt, noAnswer, nil
		if at, ok := l.locate(answer, n); ok {
			r.answer, l.answers[i] = at, unsafe.Slice((*byte)(answer), n)
		}
		l.held |= 1 << i
		return transport.Slot{Addr: from, ID: sentReference + i}, true
	}
	return transport.Slot{}, false
}

// locate finds memory in the part of this process's heap that the peer has mapped. If it lies further on, locate asks the peer for
// more. So a peer that cannot map it fails nothing.
func (l *link) locate(addr unsafe.Pointer, n int) (offset int64, ok bool) {
	if addr == nil || l.peerHeap == nil {
		return 0, false
	}
	at, ok := sharedmem.Locate(addr, n)
	if end := int64(at + n); ok && end > l.in.heapMapped.Load() {
		l.out.heapWanted.Store(max(end, l.out.heapWanted.Load()))
		return 0, false
	}
	return int64(at), ok
}

// mapWanted maps as much of the peer's heap as the peer has asked for.
func (l *link) mapWanted() {
	if wanted := l.in.heapWanted.Load(); wanted != l.asked && l.holdHeap() {
		defer l.releaseHeap()
		l.asked = wanted
		l.peerHeap.Grow(int(wanted))
		l.out.heapMapped.Store(int64(l.peerHeap.Size()))
	}
}

func (l *link) holdHeap() bool {
	for users := l.heapUsers.Load(); users > 0; users = l.heapUsers.Load() {
		if l.heapUsers.CompareAndSwap(users, users+1) {
			return true
		}
	}
	return false
}

func (l *link) releaseHeap() {
	if l.heapUsers.Add(-1) == 0 {
		l.peerHeap.Close()
	}
}

// forgetHeap unmaps the heap of a peer that has gone, as soon as nothing reads it. Any mapping would keep all of its pages alive. Any
// goroutine may call it.
func (l *link) forgetHeap() {
	if l.peerHeap != nil && !l.peerGone.Swap(true) {
		l.releaseHeap()
	}
}

func (l *link) Returned(s transport.Slot) bool {
	i := s.ID - sentReference
	if l.out.references[i].state.Load() != unused {
		return false
	}
	l.held &^= 1 << i
	return true
}

func (l *link) Recall(s transport.Slot) {
	i := s.ID - sentReference
	l.held &^= 1 << i
	state, answer := &l.out.references[i].state, l.answers[i]
	if state.CompareAndSwap(offered, recalled) || !state.CompareAndSwap(answering, recalled) {
		return
	}
	// The peer may be stopped in the middle of its answer, and go on at any later time. Waiting for it is the last resort.
	for sharedmem.Detach(unsafe.Pointer(&answer[0]), len(answer)) != nil && state.Load() != unused && !l.Dead() {
		time.Sleep(retryAfter)
	}
}

func (l *link) IsReference(s transport.Slot) bool { return s.ID >= sentReference && s.ID != noSlot }

// receiveReference takes the id that the peer has sent.
func (l *link) receiveReference(id int) transport.Slot {
	i := id - sentReference
	if !l.holdHeap() { // It counts as recalled, and needs only some memory that can be read.
		l.unread |= 1 << i
		return transport.Slot{Addr: unsafe.Pointer(&l.segment.large[0]), ID: receivedReference + i}
	}
	return transport.Slot{Addr: l.peerHeap.At(int(l.in.references[i].from)), ID: receivedReference + i}
}

func (l *link) WantsAnswer(s transport.Slot) bool {
	return l.in.references[s.ID-receivedReference].answer != noAnswer
}

func (l *link) BeginAnswer(s transport.Slot) unsafe.Pointer {
	i := s.ID - receivedReference
	r := &l.in.references[i]
	if l.unread>>i&1 != 0 || !r.state.CompareAndSwap(offered, answering) {
		return nil
	}
	return l.peerHeap.At(int(r.answer))
}

func (l *link) Return(s transport.Slot) (intact bool) {
	i := s.ID - receivedReference
	if l.unread>>i&1 != 0 {
		return false
	}
	intact = l.in.references[i].state.Swap(unused) != recalled
	l.releaseHeap()
	l.peer.doorbell.Ring()
	return intact
}

// releaseReference gives up one that was received, or one that was never sent.
func (l *link) releaseReference(s transport.Slot) {
	if s.ID >= receivedReference {
		l.Return(s)
	} else {
		l.held &^= 1 << (s.ID - sentReference)
	}
}
