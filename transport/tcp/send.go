package tcp

import (
	"slices"
	"unsafe"

	"github.com/pkg/errors"

	"goccl/internal/clock"
	"goccl/transport"
)

const (
	// Reserve refuses once this much is queued for the kernel.
	queueBytes, queueFrames = 2 * transport.SlotSize, 256

	// Lend refuses once so many lent frames are queued. They take no memory of the link's.
	lentFrames = 8

	batchBytes = 32 << 10 // this much is worth a system call without waiting for Flush
	batchParts = 64       // the most frames in one system call
	turnBytes  = 64 << 10 // a stream takes frames until it has had this much, and then the next one does
)

// outgoing is a queued frame.
type outgoing struct {
	slot transport.Slot
	lent []byte // the payload, if the slot has only the prefix
}

func (f outgoing) size() int { return prefixSize + int(prefixOf(f.slot).length) }

// sender is a link's outward half. Frames leave strictly in order, and each names the stream of the next.
type sender struct {
	out     []*pipe
	queue   []outgoing
	queued  int  // bytes in slots
	written int  // bytes of the first frame that the kernel has taken
	blocked bool // the socket is full, and the poller resumes sending when it has room
	parts   [][]byte

	lent       int  // frames in the queue
	handedOver bool // to the network's writer

	writing  int // the stream of the first frame
	filling  int // the stream of the next frame to be queued
	turnUsed int // the bytes that this stream has had in its turn

	dialing      bool
	dialingSince clock.Time
	dialErr      error // why the last attempt failed

	acknowledged uint64
	answeredAt   clock.Time
}

func (l *link) Reserve(n int) (transport.Slot, bool) {
	if l.pending.Load() > 0 && l.full() {
		return transport.Slot{}, false
	}
	return transport.NewHeapSlot(n), true
}

func (l *link) full() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	if len(l.queue) >= queueFrames {
		l.flush()
	}
	return l.queued >= queueBytes || len(l.queue) >= queueFrames
}

func (l *link) Send(h transport.Header, s transport.Slot, n int) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.enqueue(h, outgoing{slot: s}, n)
	if l.queued >= batchBytes {
		l.flush()
	}
}

func (l *link) SendFrom(h transport.Header, s transport.Slot, from unsafe.Pointer, n int) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if n >= batchBytes {
		l.flush()
	}
	l.enqueue(h, outgoing{slot: s}, n)
	frame, payload := onWire(s), unsafe.Slice((*byte)(from), n)
	taken, needed := 0, true
	if n >= batchBytes && len(l.queue) == 1 && l.canWrite() && !l.handedOver {
		p := l.out[l.writing]
		l.parts = append(l.parts[:0], frame[:prefixSize], payload)
		var err error
		taken, err = p.write(l.parts)
		l.failIf(err)
		needed = !p.holdsUnsent()
		clear(l.parts)
	}
	if needed {
		rest := max(taken-prefixSize, 0)
		copy(frame[prefixSize+rest:], payload[rest:])
	}
	l.advance(taken)
	if l.queued >= batchBytes {
		l.flush()
	}
}

func (l *link) enqueue(h transport.Header, frame outgoing, n int) {
	l.turnUsed += n
	if l.turnUsed >= turnBytes {
		l.filling, l.turnUsed = (l.filling+1)%l.network.streamsTo(l.address), 0
	}
	*prefixOf(frame.slot) = prefix{h, uint32(n), uint32(l.filling)}
	l.queue = append(l.queue, frame)
	l.queued += frame.size() - len(frame.lent)
	if frame.lent != nil {
		l.lent++
	}
	l.pending.Add(1)
}

func (l *link) Flush() {
	if l.pending.Load() > 0 {
		l.mu.Lock()
		defer l.mu.Unlock()
		l.flush()
	}
}

// resume is called by the poller when a full socket has room.
func (l *link) resume() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.blocked = false
	l.flush()
}

func (l *link) connected(pipes []*pipe) {
	defer l.network.doorbell.Ring()
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.closed {
		closeAll(pipes)
		return
	}
	l.out = pipes
	l.dialing = false
	l.failure = nil
	l.answeredAt = clock.Now()
	l.flush()
}

// flush writes queued frames until the socket is full. The first flush starts to dial.
func (l *link) flush() {
	if l.out == nil && !l.dialing && !l.closed {
		l.dialing, l.dialingSince = true, clock.Now()
		l.network.spawn(l.dial)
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
	return l.out != nil && len(l.queue) > 0 && !l.blocked && l.failure == nil
}

// wrote takes the result of writing a batch.
func (l *link) wrote(p *pipe, taken int, err error) {
	clear(l.parts)
	l.failIf(err)
	l.advance(taken)
	if taken == 0 && l.canWrite() {
		l.blocked = true
		l.failure = errors.Wrap(l.network.poller.watchRoom(p.fd, l), "cannot watch the connection")
	}
}

func (l *link) failIf(err error) {
	if err != nil {
		l.failure = errors.Wrapf(err, "the connection to %v broke", l.address.IPs())
	}
}

// batch returns the unwritten bytes of the first frames, as far as they go to one stream.
func (l *link) batch() [][]byte {
	l.parts = l.parts[:0]
	skip, bytes := l.written, 0
	for _, frame := range l.queue[:min(len(l.queue), batchParts)] {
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

// advance records that the kernel has taken n more bytes, and frees the frames that are now complete.
func (l *link) advance(n int) {
	left := 0
	l.written += n
	for ; left < len(l.queue) && l.written >= l.queue[left].size(); left++ {
		frame := l.queue[left]
		l.written -= frame.size()
		l.queued -= frame.size() - len(frame.lent)
		if frame.lent != nil {
			l.lent--
		}
		l.writing = int(prefixOf(frame.slot).next)
		transport.FreeHeapSlot(frame.slot)
	}
	l.queue = slices.Delete(l.queue, 0, left)
	l.pending.Add(int32(-left))
}
