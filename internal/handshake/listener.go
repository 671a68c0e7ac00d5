package handshake

import (
	"net"
	"slices"
	"sync"
	"time"

	"github.com/pkg/errors"

	"goccl/internal/clock"
	"goccl/internal/fork"
)

const (
	// Timeout is how long a connection may take to prove a secret.
	Timeout = 10 * time.Second

	// MaxUnauthenticated is how many connections that have proved nothing a Listener holds. To make room it drops the oldest,
	// but not before UnauthenticatedGrace has passed, so that a rush of real ranks only queues.
	MaxUnauthenticated   = 64
	UnauthenticatedGrace = 250 * time.Millisecond

	// MaxNamed is the bound for connections that have named an accepted secret, and have yet to prove it. They are nearly
	// always ranks, which need a few round trips more. But a name can be overheard, so the oldest of these is dropped too.
	MaxNamed = 4096
)

// Listener is a net.Listener that bounds the connections which are still in their handshake. Forked children close its
// sockets.
type Listener struct {
	net.Listener
	disown func()
	room   chan struct{} // gets a value when a connection leaves unauthenticated

	mu              sync.Mutex
	unauthenticated []*Conn // oldest first
	named           []*Conn // those that have named an accepted secret, oldest first
	closed          bool
}

// Conn is a connection that a Listener has accepted.
type Conn struct {
	net.Conn
	Socket     net.Conn // as the inner listener gave it; close the Conn, not this
	listener   *Listener
	acceptedAt clock.Time
	unread     []byte
}

// Rewind puts back bytes that were read to see what kind of connection it is.
func (c *Conn) Rewind(read []byte) { c.unread = read }

// Detach returns the socket, which is then the caller's to close. Nothing may be unread, and Done must have been called.
func (c *Conn) Detach() net.Conn {
	fork.Disown(c.Conn)
	return c.Socket
}

func (c *Conn) Read(b []byte) (int, error) {
	if n := copy(b, c.unread); n > 0 {
		c.unread = c.unread[n:]
		return n, nil
	}
	return c.Conn.Read(b)
}

// NewListener takes over inner.
func NewListener(inner net.Listener) *Listener {
	return &Listener{Listener: inner, disown: fork.OwnSocket(inner), room: make(chan struct{}, 1)}
}

// Accept returns a *Conn. The caller must call Done when its handshake is over.
func (l *Listener) Accept() (net.Conn, error) {
	for {
		raw, err := l.Listener.Accept()
		if err != nil {
			return nil, err // unwrapped: servers ask it whether to try again
		}
		c := &Conn{Conn: fork.Conn(raw), Socket: raw, listener: l, acceptedAt: clock.Now()}
		if l.admit(c) {
			return c, nil
		}
		_ = c.Close()
	}
}

// Serve calls answer for each connection, on a goroutine of its own, and then closes it. It returns when the listener is
// closed.
func (l *Listener) Serve(answer func(*Conn)) {
	for {
		switch conn, err := l.Accept(); {
		case errors.Is(err, net.ErrClosed):
			return
		case err != nil: // out of descriptors, for now
			time.Sleep(5 * time.Millisecond)
		default:
			go func() {
				defer func() {
					_ = recover() // the dialer sees the connection close, and reports that
					Done(conn)
					_ = conn.Close()
				}()
				answer(conn.(*Conn))
			}()
		}
	}
}

// admit adds c to the unauthenticated connections once there is room. It reports false if the listener is closed.
func (l *Listener) admit(c *Conn) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	for len(l.unauthenticated) >= MaxUnauthenticated {
		wait := UnauthenticatedGrace - clock.Since(l.unauthenticated[0].acceptedAt)
		if wait <= 0 {
			_ = l.unauthenticated[0].Close()
			l.unauthenticated = slices.Delete(l.unauthenticated, 0, 1)
			break
		}
		l.mu.Unlock()
		select {
		case <-l.room:
		case <-time.After(wait):
		}
		l.mu.Lock()
	}
	if !l.closed {
		l.unauthenticated = append(l.unauthenticated, c)
	}
	return !l.closed
}

// unwrap returns the Conn that conn is or wraps, or nil. A wrapper has a NetConn method, as tls.Conn does.
func unwrap(conn any) *Conn {
	if wrapper, ok := conn.(interface{ NetConn() net.Conn }); ok {
		return unwrap(wrapper.NetConn())
	}
	c, _ := conn.(*Conn)
	return c
}

// promote records that a connection has named an accepted secret.
func (l *Listener) promote(c *Conn) {
	l.mu.Lock()
	defer l.mu.Unlock()
	i := slices.Index(l.unauthenticated, c)
	if i < 0 {
		return // it has been dropped
	}
	l.unauthenticated = slices.Delete(l.unauthenticated, i, i+1)
	l.makeRoom()
	if len(l.named) >= MaxNamed {
		_ = l.named[0].Close()
		l.named = slices.Delete(l.named, 0, 1)
	}
	l.named = append(l.named, c)
}

// Done says that a connection's handshake has ended, well or not, so that its Listener no longer counts it.
func Done(conn net.Conn) {
	c := unwrap(conn)
	if c == nil {
		return
	}
	l := c.listener
	l.mu.Lock()
	defer l.mu.Unlock()
	same := func(other *Conn) bool { return other == c }
	l.unauthenticated = slices.DeleteFunc(l.unauthenticated, same)
	l.named = slices.DeleteFunc(l.named, same)
	l.makeRoom()
}

func (l *Listener) makeRoom() {
	select {
	case l.room <- struct{}{}:
	default:
	}
}

// Close also closes the connections that are still in their handshake, so that a server which is stopping need not wait for
// them.
func (l *Listener) Close() error {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, c := range slices.Concat(l.unauthenticated, l.named) {
		_ = c.Close()
	}
	l.unauthenticated, l.named, l.closed = nil, nil, true
	l.makeRoom()
	l.disown()
	return l.Listener.Close()
}
