package relay

import (
	"context"
	"io"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"github.com/pkg/errors"
	"golang.org/x/sys/unix"

	"goccl/internal/clock"
	"goccl/internal/handshake"
)

// waitLimit is how long a connection waits for its other side.
const waitLimit = 30 * time.Second

// Switch is the server's side. It is safe for concurrent use.
type Switch struct {
	keys        handshake.Keyring
	pairs, sent atomic.Int64

	mu      sync.Mutex
	waiting map[request]chan *net.TCPConn
}

// NewSwitch admits those who prove the key.
func NewSwitch(key handshake.Secret) *Switch {
	s := &Switch{waiting: map[request]chan *net.TCPConn{}}
	s.keys.Add(key)
	return s
}

// Stats returns the pairs of connections that are joined now, and the bytes that have ever been copied.
func (s *Switch) Stats() (pairs, bytes int64) { return s.pairs.Load(), s.sent.Load() }

// Serve takes over a connection that has begun with Magic. It may return before the connection ends. All end with ctx.
func (s *Switch) Serve(ctx context.Context, accepted *handshake.Conn) {
	r, err := s.admit(accepted)
	if err != nil {
		_ = accepted.Close()
		return
	}
	own := accepted.Detach().(*net.TCPConn)
	if other := s.pair(ctx, r, own); other != nil {
		s.join(ctx, own, other)
	}
}

func (s *Switch) admit(conn *handshake.Conn) (r request, err error) {
	defer handshake.Done(conn)
	defer clock.LimitIO(conn, handshake.Timeout)()
	var text [len(PairID{}) + 1]byte
	if _, err := io.ReadFull(conn, text[:len(Magic)]); err != nil {
		return r, errors.WithStack(err)
	}
	if _, err := s.keys.Accept(conn); err != nil {
		return r, err
	}
	_, err = io.ReadFull(conn, text[:])
	return request{PairID(text[:]), Side(text[len(PairID{})] & 1)}, errors.WithStack(err)
}

// pair returns the other side's connection to the first of the two that came. Otherwise it has passed own on, or closed it.
func (s *Switch) pair(ctx context.Context, r request, own *net.TCPConn) (other *net.TCPConn) {
	arrival, theirs := make(chan *net.TCPConn, 1), request{r.id, 1 - r.side}
	s.mu.Lock()
	if waiter := s.waiting[theirs]; waiter != nil {
		delete(s.waiting, theirs)
		waiter <- own
		s.mu.Unlock()
		return nil
	}
	if earlier := s.waiting[r]; earlier != nil { // Its process has given up on it.
		close(earlier)
	}
	s.waiting[r] = arrival
	s.mu.Unlock()

	ctx, cancel := context.WithTimeout(ctx, waitLimit)
	defer cancel()
	context.AfterFunc(ctx, func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		if s.waiting[r] == arrival {
			delete(s.waiting, r)
			close(arrival)
		}
	})
	other = <-arrival
	if other == nil {
		reset(own)
	}
	return other
}

func (s *Switch) join(ctx context.Context, a, b *net.TCPConn) {
	s.pairs.Add(1)
	defer s.pairs.Add(-1)
	defer context.AfterFunc(ctx, func() { reset(a, b) })()
	var copying sync.WaitGroup
	copying.Go(func() { s.copy(a, b) })
	s.copy(b, a)
	copying.Wait()
	_, _ = a.Close(), b.Close()
}

// copy passes on an orderly end as one, and anything else as a reset.
func (s *Switch) copy(to, from *net.TCPConn) {
	const countEvery = 256 << 10
	resetIfStuck(to)
	_, err := to.Write([]byte{1}) // The other side has come.
	for err == nil {
		var n int64
		n, err = io.CopyN(to, from, countEvery)
		s.sent.Add(n)
	}
	if errors.Is(err, io.EOF) {
		_ = to.CloseWrite() // If that fails, so does the other direction.
	} else {
		reset(to, from)
	}
}

// resetIfStuck makes a write fail once it has gone unacknowledged for long. The sender cannot see that, since this host's kernel goes on
// answering it. The reset has it connect again.
func resetIfStuck(conn *net.TCPConn) {
	const milliseconds = 15_000
	if raw, err := conn.SyscallConn(); err == nil { // If this fails, the socket is closed already.
		_ = raw.Control(func(fd uintptr) {
			_ = unix.SetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_USER_TIMEOUT, milliseconds)
		})
	}
}

func reset(conns ...*net.TCPConn) {
	for _, conn := range conns {
		_, _ = conn.SetLinger(0), conn.Close() // They fail only if it is closed already.
	}
}
