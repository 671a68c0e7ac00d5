package tcp

import (
	"io"
	"unsafe"

	"github.com/pkg/errors"
	"golang.org/x/sys/unix"

	"goccl/transport"
)

// stagingSize lets a small frame, or several, arrive in one system call. A large one is read straight into its slot.
const stagingSize = 8<<10 + 2*prefixSize

// receiver is a link's inward half.
type receiver struct {
	in         []*stream
	attempt    uint64 // the dialer's number for the set of streams in in
	reading    int    // the stream that has the next frame
	receiveErr error  // why the streams ended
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

// takesStream reports whether a hello continues the present set of streams, or begins a later one in place of an unused
// set. The hello of an attempt that the dialer has given up may arrive after that of the next.
func (l *link) takesStream(h hello) bool {
	if h.Index == 0 {
		return len(l.in) == 0 || h.Attempt > l.attempt && (!l.receiving.Load() || l.in[0].frames == 0)
	}
	return h.Attempt == l.attempt && int(h.Index) == len(l.in)
}

// addStream takes over p, and tells the dialer to send; or it reports false. The dialer's frames count as delivered from
// then on, so everything that can fail comes before that answer. The lock keeps Inbound from saying no in between.
func (l *link) addStream(p *pipe, h hello) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.receiveMu.Lock()
	defer l.receiveMu.Unlock()
	if l.closed || !l.takesStream(h) {
		return false
	}
	if err := l.network.poller.addInward(p.fd); err != nil {
		l.receiveErr = errors.Wrapf(err, "cannot watch the connection from %v", l.address.IPs())
		return false
	}
	if n, err := p.write([][]byte{{agreed}}); n == 0 || err != nil {
		return false
	}
	if h.Index == 0 {
		l.dropStreams()
	}
	l.in = append(l.in, &stream{source: p, pipe: p})
	l.attempt = h.Attempt
	l.receiveErr = nil
	l.receiving.Store(len(l.in) == int(h.Streams))
	l.network.doorbell.Ring()
	return true
}

func (l *link) dropStreams() {
	closeAll(l.inward())
	l.receiver = receiver{}
	l.receiving.Store(false)
}

func (l *link) SetPlacer(place transport.Placer) {
	l.receiveMu.Lock()
	defer l.receiveMu.Unlock()
	l.place = place
}

func (l *link) Receive(f *transport.Frame) bool {
	if !l.receiving.Load() {
		return false
	}
	l.receiveMu.Lock()
	defer l.receiveMu.Unlock()
	if !l.receiving.Load() {
		return false
	}
	s := l.in[l.reading]
	ok, err := s.next(f, len(l.in), l.place)
	if err != nil {
		l.receiving.Store(false)
		if s.frames > 0 || !errors.Is(err, io.EOF) { // else the dialer is trying again
			l.receiveErr = errors.Wrapf(err, "the connection from %v ended", l.address.IPs())
		}
	} else if ok {
		l.reading = int(s.prefix.next)
		if s.frames%delayAcksEvery == 1 {
			_ = unix.SetsockoptInt(s.pipe.fd, unix.IPPROTO_TCP, unix.TCP_QUICKACK, 0) // only for speed
		}
	}
	return ok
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
		if s.prefix.length > transport.SlotSize || s.prefix.next >= uint32(streams) {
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
	if place != nil && (s.slot.Addr == nil || s.placed) {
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
