package tcp

import (
	"unsafe"

	"github.com/pkg/errors"

	"goccl/transport"
)

const (
	// Reserve refuses once this much is queued for the kernel.
	queueBytes, queueFrames = 2 * transport.SlotSize, 256

	// Lend refuses once so many lent frames are queued. They take no memory of the link's.
	lentFrames = 8

	batchBytes = 32 << 10 // this much is worth a system call without waiting for Flush
	batchParts = 64       // the most frames in one system call
	turnBytes  = 64 << 10 // a stream takes frames until it has had this much, and then another one does
)

// outgoing is a frame that a sender has.
type outgoing struct {
	slot transport.Slot
	lent []byte // the payload, if the slot has only the prefix
}

func (f outgoing) size() int { return prefixSize + int(prefixOf(f.slot).length) }

// weight is about the memory that it takes.
func (f outgoing) weight() int { return max(f.size(), leastFrameBytes) }

// sender is a link's outward half. Frames leave strictly in order, and each names the stream of the next.
type sender struct {
	out   []*pipe
	epoch uint64 // of the latest set of streams; zero before the first

	frames []outgoing
	first  uint64 // the number of frames[0]
	acked  uint64 // the peer has the frames below this number
	kept   int    // the weight of all frames

	// These count from the start of frames.
	left    int // have been written whole, on some set of streams
	sent    int // have been written whole on this one
	stamped int // have their prefixes complete for this one

	queued  int  // bytes in the slots of the frames that have not left
	lent    int  // how many of those frames are lent
	written int  // bytes of the first unsent frame that the kernel has taken
	blocked bool // the socket is full, and the poller resumes sending when it has room
	parts   [][]byte

	handedOver bool // to the network's writer

	writing  int // the stream of the first unsent frame
	filling  int // the stream of the first frame that is not stamped
	turnUsed int // the bytes that this stream has had in its turn
}

func (l *link) Reserve(n int) (transport.Slot, bool) {
	if (l.resumes || l.pending.Load() > 0) && l.full() {
		return transport.Slot{}, false
	}
	return transport.NewHeapSlot(n), true
}

func (l *link) full() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	if len(l.frames)-l.left >= queueFrames {
		l.flush()
	}
	return l.queued >= queueBytes || l.hasTooManyFrames()
}

func (l *link) hasTooManyFrames() bool {
	return len(l.frames)-l.left >= queueFrames || l.kept >= keptBytes
}

func (l *link) Send(h transport.Header, s transport.Slot, n int) {
	if l.compression.Wants(n) && l.sendCompressed(h, s.Addr, n) {
		transport.FreeHeapSlot(s)
		return
	}
	l.queue(prefix{header: h, length: uint32(n)}, s)
}

func (l *link) queue(p prefix, s transport.Slot) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.enqueue(p, outgoing{slot: s})
	if l.queued >= batchBytes {
		l.flush()
	}
}

func (l *link) SendFrom(h transport.Header, s transport.Slot, from unsafe.Pointer, n int) {
	if l.compression.Wants(n) && l.sendCompressed(h, from, n) {
		transport.FreeHeapSlot(s)
		return
	}
	payload, head := unsafe.Slice((*byte)(from), n), prefix{header: h, length: uint32(n)}
	if l.resumes || n < batchBytes {
		copy(unsafe.Slice((*byte)(s.Addr), n), payload)
		l.queue(head, s)
		return
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.flush()
	l.enqueue(head, outgoing{slot: s})
	frame, taken := onWire(s), 0
	if len(l.frames) == 1 && l.canWrite() && !l.handedOver {
		l.stamp()
		l.parts = append(l.parts[:0], frame[:prefixSize], payload)
		taken, _ = l.out[l.writing].write(l.parts) // An error comes again at the next write.
		clear(l.parts)
	}
	rest := max(taken-prefixSize, 0)
	copy(frame[prefixSize+rest:], payload[rest:])
	l.advance(taken)
	l.flush()
}

func (l *link) enqueue(p prefix, frame outgoing) {
	*prefixOf(frame.slot) = p
	l.frames, l.kept = append(l.frames, frame), l.kept+frame.weight()
	l.count(frame, +1)
}

// count adds a frame to those that have not left, or takes it away.
func (l *link) count(frame outgoing, change int) {
	l.queued += change * (frame.size() - len(frame.lent))
	if frame.lent != nil {
		l.lent += change
	}
	if !prefixOf(frame.slot).onlyAcks {
		l.pending.Add(int32(change))
	}
}

// countAsLeft makes l.left at least so many.
func (l *link) countAsLeft(frames int) {
	for ; l.left < frames; l.left++ {
		l.count(l.frames[l.left], -1)
		l.sentBytes += uint64(l.frames[l.left].size())
	}
}

func (l *link) Flush() {
	if l.pending.Load() > 0 {
		l.mu.Lock()
		defer l.mu.Unlock()
		l.flush()
	}
}

// socketChanged is called by the poller when an outward socket has room again, or has ended.
func (l *link) socketChanged(fd int) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, p := range l.out {
		if p.fd != fd {
			continue
		}
		l.blocked = false
		if l.resumes && p.hungUp() {
			l.outwardBroke(errHungUp)
			return
		}
		if l.resumes {
			l.watchSocket(p, false)
		}
	}
	l.flush()
}

// watchSocket asks for a call of socketChanged.
func (l *link) watchSocket(p *pipe, forRoom bool) {
	if err := l.network.poller.watchOutward(p.fd, l, forRoom); err != nil {
		l.failure = errors.Wrap(err, "cannot watch the connection")
	}
}

// flush writes frames until the socket is full. If there are no streams, it has them made.
func (l *link) flush() {
	if l.out == nil && l.left < len(l.frames) {
		l.startSearch(sends, 0)
	}
	for l.canWrite() && !l.handedOver {
		if l.lent > 0 {
			l.handOver()
			return
		}
		p := l.out[l.writing]
		taken, err := p.write(l.batch())
		l.wrote(p, taken, err)
	}
}

func (l *link) canWrite() bool {
	return l.out != nil && l.sent < len(l.frames) && !l.blocked && l.failure == nil
}

// wrote takes the result of writing a batch.
func (l *link) wrote(p *pipe, taken int, err error) {
	clear(l.parts)
	l.advance(taken)
	l.lookSoon()
	switch {
	case err != nil:
		l.outwardBroke(err)
	case taken == 0:
		l.blocked = true
		l.watchSocket(p, true)
	}
}

// stamp completes the next frame's prefix. That is left until it is written, so that it is as recent as can be.
func (l *link) stamp() {
	p := prefixOf(l.frames[l.stamped].slot)
	l.stamped++
	l.turnUsed += int(p.length)
	if l.turnUsed >= turnBytes && len(l.out) > 1 {
		l.filling, l.turnUsed = l.nextStream(int(p.length)), 0
	}
	if l.unacked.Load() != 0 {
		l.unacked.Store(0)
	}
	p.acked, p.next = l.received.Load(), uint8(l.filling)
}

// batch returns the unwritten bytes of the first unsent frames, as far as they go to one stream.
func (l *link) batch() [][]byte {
	l.parts = l.parts[:0]
	skip, bytes := l.written, 0
	for i := l.sent; i < min(len(l.frames), l.sent+batchParts); i++ {
		if i == l.stamped {
			l.stamp()
		}
		frame := l.frames[i]
		own := unsafe.Slice((*byte)(unsafe.Pointer(prefixOf(frame.slot))), frame.size()-len(frame.lent))
		for _, part := range [...][]byte{own, frame.lent} {
			if skip < len(part) {
				l.parts = append(l.parts, part[skip:])
			}
			skip = max(skip-len(part), 0)
		}
		bytes += frame.size()
		if int(prefixOf(frame.slot).next) != l.writing || bytes >= queueBytes {
			break
		}
	}
	return l.parts
}

// advance records that the kernel has taken n more bytes.
func (l *link) advance(n int) {
	l.written += n
	for ; l.sent < len(l.frames) && l.written >= l.frames[l.sent].size(); l.sent++ {
		frame := l.frames[l.sent]
		l.written -= frame.size()
		l.writing = int(prefixOf(frame.slot).next)
	}
	l.countAsLeft(l.sent)
	if !l.resumes {
		l.acknowledge(l.first + uint64(l.sent))
	} else if l.acked > l.first {
		l.acknowledge(l.acked)
	}
}
