package tcp

import (
	"unsafe"

	"github.com/pkg/errors"
	"golang.org/x/sys/unix"

	"goccl/internal/clock"
	"goccl/transport"
)

// stagingSize lets a small frame, or several, arrive in one system call. A large one is read straight into its slot.
const stagingSize = 8<<10 + 2*prefixSize

// receiver is a link's inward half.
type receiver struct {
	in          []*stream
	reading     int // the stream that has the next frame
	place       transport.Placer
	peerEpoch   uint64 // of the latest set of streams
	peerResumes bool
	peerAcked   uint64 // the highest that a frame has had
	connectedAt clock.Time
	failures    failureRun
	receiveErr  error // why streams have ended for good
}

// failureRun is a run of sets of streams that have broken before they brought a frame.
type failureRun struct {
	first, last clock.Time
	cause       error
}

// source is where a stream's bytes come from. It returns 0 and no error if there are none yet.
type source interface {
	read(first, second []byte) (int, error)
}

// stream cuts a connection's bytes into frames.
type stream struct {
	source
	pipe       *pipe
	staging    [stagingSize]byte
	start, end int // of what is unread there

	prefix  prefix
	started bool // prefix is that of a frame whose payload is on its way
	slot    transport.Slot
	placed  bool // the payload goes where the link's user has said
	filled  int
	frames  uint
}

func (l *link) inward() (pipes []*pipe) {
	for _, s := range l.in {
		pipes = append(pipes, s.pipe)
	}
	return pipes
}

func (l *link) dropInward() {
	for _, p := range l.inward() {
		p.reset()
	}
	l.in, l.reading = nil, 0
	l.receiving.Store(false)
}

func (l *link) SetPlacer(place transport.Placer) {
	l.receiveMu.Lock()
	defer l.receiveMu.Unlock()
	l.place = place
}

func (l *link) Receive(f *transport.Frame) bool {
	for l.receiving.Load() {
		got, ok, err := l.read(f)
		switch {
		case err != nil:
			l.inwardBroke(got.epoch, err)
			return false
		case !ok:
			return false
		case got.acked != 0 || got.ackIsDue:
			l.exchangeAcks(got.acked, got.ackIsDue)
		}
		if !got.onlyAcks {
			return true
		}
	}
	return false
}

// receipt is what a frame means for the rest of its link. That is acted on once the lock of the inward half is free.
type receipt struct {
	epoch              uint64
	acked              uint64 // zero unless it has changed
	onlyAcks, ackIsDue bool
}

func (l *link) read(f *transport.Frame) (got receipt, ok bool, err error) {
	l.receiveMu.Lock()
	defer l.receiveMu.Unlock()
	if !l.receiving.Load() {
		return got, false, nil
	}
	s := l.in[l.reading]
	ok, err = s.next(f, len(l.in), l.place)
	if ok && s.prefix.compressed {
		err = decompress(f, l.place)
		ok = err == nil
	}
	if err != nil {
		l.receiving.Store(false)
	}
	if !ok {
		return receipt{epoch: l.peerEpoch}, false, err
	}
	l.reading, l.failures.cause, got.onlyAcks = int(s.prefix.next), nil, s.prefix.onlyAcks
	l.received.Add(1)
	if s.frames%delayAcksEvery == 1 {
		_ = unix.SetsockoptInt(s.pipe.fd, unix.IPPROTO_TCP, unix.TCP_QUICKACK, 0) // only for speed
	}
	if l.resumes && s.prefix.acked > l.peerAcked {
		got.acked, l.peerAcked = s.prefix.acked, s.prefix.acked
	}
	got.ackIsDue = l.peerResumes && l.unacked.Add(int64(max(f.Len, leastFrameBytes))) >= ackBytes
	return got, true, nil
}

// delayAcksEvery is how often, in frames, the kernel is told to delay its acknowledgements. No data goes back to carry them,
// so it would otherwise send a packet for every frame. It forgets the option whenever the connection idles.
const delayAcksEvery = 32

// next fills f if a whole frame has arrived.
func (s *stream) next(f *transport.Frame, streams int, place transport.Placer) (bool, error) {
	if !s.started {
		if ok, err := s.stage(prefixSize); !ok {
			return false, err
		}
		s.start += copy(unsafe.Slice((*byte)(unsafe.Pointer(&s.prefix)), prefixSize), s.staging[s.start:s.end])
		if s.prefix.length > transport.SlotSize || int(s.prefix.next) >= streams {
			return false, errors.Errorf("a frame claims %d bytes, and stream %d of %d", s.prefix.length, s.prefix.next, streams)
		}
		s.started, s.slot, s.placed, s.filled = true, transport.Slot{}, false, 0
	}
	n := int(s.prefix.length)
	if n <= transport.InlineSize {
		if ok, err := s.stage(n); !ok {
			return false, err
		}
		s.start += copy(f.Inline[:n], s.staging[s.start:s.end])
	} else if ok, err := s.fillSlot(n, place); !ok {
		return false, err
	}
	f.Header, f.Len, f.Slot = s.prefix.header, n, s.slot
	s.started, s.slot = false, transport.Slot{}
	s.frames++
	return true, nil
}

// stage reads until staging holds n unread bytes.
func (s *stream) stage(n int) (bool, error) {
	for s.end-s.start < n {
		s.end = copy(s.staging[:], s.staging[s.start:s.end])
		s.start = 0
		got, err := s.read(s.staging[s.end:], nil)
		s.end += got
		if got == 0 {
			return false, err
		}
	}
	return true, nil
}

func (s *stream) fillSlot(n int, place transport.Placer) (bool, error) {
	if place != nil && !s.prefix.compressed && (s.slot.Addr == nil || s.placed) {
		s.slot.Addr = place(s.prefix.header, n)
		s.placed = s.slot.Addr != nil
	}
	if s.slot.Addr == nil {
		s.slot = transport.NewHeapSlot(n)
	}
	payload := unsafe.Slice((*byte)(s.slot.Addr), n)
	staged := copy(payload[s.filled:], s.staging[s.start:s.end])
	s.start += staged
	s.filled += staged
	for s.filled < n {
		got, err := s.read(payload[s.filled:], s.staging[:prefixSize]) // the next frame is probably large too
		if got == 0 {
			return false, err
		}
		s.start, s.end, s.filled = 0, max(s.filled+got-n, 0), min(s.filled+got, n)
	}
	return true, nil
}
