package collnet

import (
	"io"
	"sync"
	"sync/atomic"
	"time"

	"goccl/internal/codec"
)

// heartbeatEvery is how often a server shows that it lives, to a member that waits for it.
const heartbeatEvery = 250 * time.Millisecond

// endWithin is how long a member has to take its last results, once its session has ended.
const endWithin = 30 * time.Second

// session is a server's part in one epoch of one communicator. It ends when any member leaves.
type session struct {
	terms
	members []sessionMember
	present int // the Server's lock guards it
	summed  *atomic.Uint64
	ended   chan struct{}
	end     func()

	mu     sync.Mutex
	inputs map[position]*gathering

	summing sync.RWMutex // is held for reading from a tile's last input until its answers are queued

	packMu      sync.Mutex
	compression codec.Policy
}

type sessionMember struct {
	joined   bool         // the Server's lock guards it
	underWay atomic.Int32 // tiles that have begun to arrive, and whose answers have not begun to leave
	waits    chan struct{}
	answers  chan *frame // packed; it has room for the whole window
}

// gathering is the inputs of one tile.
type gathering struct {
	byMember []*frame
	missing  int
}

func newSession(h hello, summed *atomic.Uint64) *session {
	s := &session{terms: h.terms, members: make([]sessionMember, h.Members), summed: summed, ended: make(chan struct{})}
	s.inputs, s.compression.Mode = map[position]*gathering{}, h.Compression
	s.compression.SetLinkSpeed(h.Speed)
	s.end = sync.OnceFunc(func() {
		s.summing.Lock()
		defer s.summing.Unlock()
		close(s.ended)
	})
	for i := range s.members {
		s.members[i].answers, s.members[i].waits = make(chan *frame, h.Window), make(chan struct{}, 1)
	}
	return s
}

// serve runs a member's connection. It reads to the end, since a socket that is closed with unread bytes loses those that it has yet to
// send.
func (s *session) serve(member int, c *conn) {
	var writing sync.WaitGroup
	writing.Go(func() {
		if s.members[member].write(c, s.ended) != nil {
			c.close()
		}
	})
	read := make(chan struct{})
	writing.Go(func() { // A member that has stopped must not keep the session's memory.
		<-s.ended
		select {
		case <-read:
		case <-time.After(endWithin):
		}
		c.close()
	})
	s.read(member, c)
	s.end()
	_, _ = io.Copy(io.Discard, c)
	close(read)
	writing.Wait()
}

func (s *session) read(member int, c *conn) {
	m := &s.members[member]
	for {
		h, err := c.readHead()
		if err == nil && h.Kind == paceFrame {
			setPace(c.tcp, h.Index)
			continue
		}
		if err != nil || h.Kind != tileFrame || h.bytes() > int(s.TileBytes) || m.underWay.Add(1) > int32(s.Window) {
			return
		}
		notify(m.waits)
		f, err := c.readPayload(h)
		if err != nil || !s.take(member, f) {
			return
		}
	}
}

// take sums a tile once it has every input. It returns false for an input that it has already.
func (s *session) take(member int, f *frame) bool {
	s.summing.RLock()
	defer s.summing.RUnlock()
	all, isNew := s.gather(member, f)
	if all == nil {
		return isNew
	}
	answers := sum(all, int(s.Ranks))
	s.summed.Add(uint64(len(all) * len(f.payload)))
	var packed *frame
	for i, answer := range answers {
		if i == 0 || answer != answers[i-1] {
			s.packMu.Lock()
			packed = pack(answer, &s.compression)
			s.packMu.Unlock()
		}
		s.members[i].answers <- packed
	}
	return true
}

func (s *session) gather(member int, f *frame) (all []*frame, isNew bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	g := s.inputs[f.position]
	if g == nil {
		g = &gathering{make([]*frame, s.Members), int(s.Members)}
		s.inputs[f.position] = g
	}
	if g.byMember[member] != nil {
		return nil, false
	}
	g.byMember[member] = f
	g.missing--
	if g.missing > 0 {
		return nil, true
	}
	delete(s.inputs, f.position)
	return g.byMember, true
}

// write sends every answer that was made before the session ended. A member that has exited may have had its own already.
func (m *sessionMember) write(c *conn, ended <-chan struct{}) (err error) {
	for err == nil {
		var heartbeat <-chan time.Time
		if m.underWay.Load() > 0 {
			heartbeat = time.After(heartbeatEvery)
		}
		waits := m.waits
		if heartbeat != nil { // or a steady flow of inputs would put it off for ever
			waits = nil
		}
		select {
		case answer := <-m.answers:
			m.underWay.Add(-1)
			err = c.writeFrame(answer)
		case <-heartbeat:
			err = c.writeFrame(&frame{head: head{Kind: heartbeatFrame}})
		case <-waits:
		case <-ended:
			if len(m.answers) == 0 {
				return c.writeFrame(&frame{head: head{Kind: endFrame}})
			}
		}
	}
	return err
}

func notify(c chan<- struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}
