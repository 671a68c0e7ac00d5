package collnet

import (
	"context"
	"io"
	"sync"
	"sync/atomic"
	"time"

	"goccl/core/internal/config"
	"goccl/core/internal/host"
	"goccl/core/internal/plan"
	"goccl/internal/clock"
	"goccl/internal/codec"
	"goccl/internal/handshake"
	"goccl/internal/random"
	"goccl/transport"
)

// MemoryLimit bounds the tiles that a server holds for all of its jobs. A session reserves the most that it can need as it begins, so one
// that has been admitted never waits for another.
const MemoryLimit = 2 * plan.ReducerMemory

// Server is a reducing server. It is safe for concurrent use.
type Server struct {
	credentials
	keys    handshake.Keyring
	id      uint32
	reduces bool
	summed  atomic.Uint64

	mu       sync.Mutex
	sessions map[sessionID]*session
	free     int // of the limit on memory
}

// NewServer admits the holders of the settings' token. Unless it reduces, it only tells them that it does not.
func NewServer(settings *config.Settings, reduces bool) *Server {
	s := &Server{
		credentials: credentialsOf(settings), id: uint32(random.Uint64()) | 1, reduces: reduces,
		sessions: map[sessionID]*session{}, free: MemoryLimit,
	}
	s.keys.Add(s.key)
	return s
}

// Stats returns the communicators that it serves now, and the bytes of input that it has ever summed.
func (s *Server) Stats() (communicators int, bytes uint64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return len(s.sessions), s.summed.Load()
}

// Serve takes over a connection that has begun with Magic, and returns when that or ctx has ended.
func (s *Server) Serve(ctx context.Context, accepted *handshake.Conn) {
	defer accepted.Close()
	defer context.AfterFunc(ctx, func() { _ = accepted.Close() })()
	c, h, err := s.accept(accepted)
	if err != nil {
		return
	}
	answer := helloReply{Server: s.id}
	var own *session
	switch {
	case h.Protocol != host.Protocol:
		answer.Admission = otherVersion
	case !s.reduces:
		answer.Admission = doesNotReduce
	case h.MeasureFor == 0:
		own, answer.Admission = s.join(h)
	}
	_ = c.send(answer) // If that fails, so does the next read.
	if own != nil {
		defer s.leave(h.Session, own)
		own.serve(int(h.Member), c)
	} else if answer.Admission == admitted {
		beMeasured(c, time.Duration(h.MeasureFor))
	}
}

func (s *Server) accept(accepted *handshake.Conn) (c *conn, h hello, err error) {
	defer handshake.Done(accepted)
	defer clock.LimitIO(accepted, handshake.Timeout)()
	if _, err := io.CopyN(io.Discard, accepted, int64(len(Magic))); err != nil {
		return nil, h, err
	}
	protected, _, err := s.keys.AcceptRemote(accepted, s.encrypt)
	if err == nil {
		err = s.checkUser(accepted)
	}
	if err != nil {
		return nil, h, err
	}
	c = newConn(accepted, protected)
	c.tcp = accepted.Socket
	return c, h, c.receive(&h)
}

// memory is the most that a session holds: a window of inputs from each member, a window of results, and each connection's buffers.
func (t terms) memory() int {
	const perConnection = 2 * transport.SlotSize
	return int(t.Members+1)*int(t.Window)*int(t.TileBytes) + int(t.Members)*perConnection
}

func (s *Server) join(h hello) (*session, admission) {
	const mostMembers, largestWindow = 1 << 16, 1 << 12 // so that nothing overflows
	if h.Member >= h.Members || h.Members > min(h.Ranks, mostMembers) || h.Window > largestWindow || h.TileBytes > transport.SlotSize {
		return nil, invalid
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	own := s.sessions[h.Session]
	if own == nil {
		if h.memory() > s.free {
			return nil, full
		}
		own = newSession(h, &s.summed)
		s.sessions[h.Session], s.free = own, s.free-h.memory()
	}
	if own.terms != h.terms || own.members[h.Member].joined {
		return nil, invalid
	}
	if h.Compression == codec.Off { // All members get the same frames.
		own.packMu.Lock()
		own.compression.Mode = codec.Off
		own.packMu.Unlock()
	}
	own.members[h.Member].joined = true
	own.present++
	return own, admitted
}

func (s *Server) leave(id sessionID, own *session) {
	s.mu.Lock()
	defer s.mu.Unlock()
	own.present--
	if own.present == 0 {
		delete(s.sessions, id)
		s.free += own.memory()
	}
}
