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

	batchBytes = 32 << 10 // this much is worth a system call without waiting for Flush
	batchParts = 64       // the most frames in one system call
	turnBytes  = 64 << 10 // a stream takes frames until it has had this much, and then the next one does
)

// sender is a link's outward half. Frames leave strictly in order, and each names the stream of the next.
type sender struct {
	out     []*pipe
	queue   []transport.Slot
	queued  int  // bytes
	written int  // bytes of the first frame that the kernel has taken
	blocked bool // the socket is full, and the poller resumes sending when it has room
	parts   [][]byte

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
	l.enqueue(h, s, n)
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
	l.enqueue(h, s, n)
	frame, payload := onWire(s), unsafe.Slice((*byte)(from), n)
	taken, needed := 0, true
	if n >= batchBytes && len(l.queue) == 1 && l.out != nil && l.failure == nil {
		p := l.out[l.writing]
		l.parts = append(l.parts[:0], frame[:prefixSize], payload)
		taken = l.write(p, l.parts)
		needed = !p.holdsUnsent()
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

func (l *link) enqueue(h transport.Header, s transport.Slot, n int) {
	l.turnUsed += n
	if l.turnUsed >= turnBytes {
		l.filling, l.turnUsed = (l.filling+1)%l.network.streamsTo(l.address), 0
	}
	*prefixOf(s) = prefix{h, uint32(n), uint32(l.filling)}
	l.queue = append(l.queue, s)
	l.queued += prefixSize + n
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
	for l.out != nil && len(l.queue) > 0 && !l.blocked && l.failure == nil {
		p := l.out[l.writing]
		taken := l.write(p, l.batch())
		l.advance(taken)
		if taken == 0 && l.failure == nil {
			l.blocked = true
			l.failure = errors.Wrap(l.network.poller.watchRoom(p.fd, l), "cannot watch the connection")
		}
	}
}

// write returns how many bytes the kernel has taken. An error fails the link.
func (l *link) write(p *pipe, parts [][]byte) int {
	taken, err := p.write(parts)
	if err != nil {
		l.failure = errors.Wrapf(err, "the connection to %v broke", l.address.IPs())
	}
	return taken
}

// batch returns the unwritten bytes of the first frames, as far as they go to one stream.
func (l *link) batch() [][]byte {
	l.parts = l.parts[:0]
	for _, s := range l.queue[:min(len(l.queue), batchParts)] {
		l.parts = append(l.parts, onWire(s))
		if int(prefixOf(s).next) != l.writing {
			break
		}
	}
	l.parts[0] = l.parts[0][l.written:]
	return l.parts
}

// advance records that the kernel has taken n more bytes, and frees the frames that are now complete.
func (l *link) advance(n int) {
	left := 0
	l.written += n
	for ; left < len(l.queue) && l.written >= len(onWire(l.queue[left])); left++ {
		s := l.queue[left]
		l.written -= len(onWire(s))
		l.queued -= len(onWire(s))
		l.writing = int(prefixOf(s).next)
		transport.FreeHeapSlot(s)
	}
	l.queue = slices.Delete(l.queue, 0, left)
	l.pending.Add(int32(-left))
	clear(l.parts)
}
