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

	// MaxStrangers is how many connections that have proved nothing a Gate holds. To make room it drops the oldest, but
	// not before StrangerGrace, so that a rush of real ranks only queues.
	MaxStrangers  = 64
	StrangerGrace = 250 * time.Millisecond

	// MaxNamed is the bound for connections that have named an accepted secret, and have yet to prove it. They are nearly
	// always ranks, which need a few round trips more. But a name can be overheard, so the oldest of these is dropped too.
	MaxNamed = 4096
)

// Gate is a listener that bounds the connections which are still in their handshake. Forked children close its sockets.
type Gate struct {
	net.Listener
	disown func()
	room   chan struct{} // has a token after a stranger has gone

	mu              sync.Mutex
	unauthenticated []*Visitor // oldest first
	named           []*Visitor // likewise
	closed          bool
}

// Visitor is a connection from a Gate.
type Visitor struct {
	net.Conn
	Socket  net.Conn // as the listener gave it; close the Visitor, not this
	gate    *Gate
	arrived clock.Time
	unread  []byte
}

// Rewind puts back bytes that were read to see what kind of connection it is.
func (v *Visitor) Rewind(read []byte) { v.unread = read }

func (v *Visitor) Read(b []byte) (int, error) {
	if n := copy(b, v.unread); n > 0 {
		v.unread = v.unread[n:]
		return n, nil
	}
	return v.Conn.Read(b)
}

// NewGate takes over l.
func NewGate(l net.Listener) *Gate {
	return &Gate{Listener: l, disown: fork.OwnSocket(l), room: make(chan struct{}, 1)}
}

// Accept returns a *Visitor, for which Dismiss must follow.
func (g *Gate) Accept() (net.Conn, error) {
	for {
		raw, err := g.Listener.Accept()
		if err != nil {
			return nil, err // unwrapped: servers ask it whether to try again
		}
		v := &Visitor{Conn: fork.Conn(raw), Socket: raw, gate: g, arrived: clock.Now()}
		if g.admit(v) {
			return v, nil
		}
		_ = v.Close()
	}
}

// Serve answers each visitor on a goroutine of its own and then hangs up, until the gate is closed.
func (g *Gate) Serve(answer func(*Visitor)) {
	for {
		switch conn, err := g.Accept(); {
		case errors.Is(err, net.ErrClosed):
			return
		case err != nil: // out of descriptors, for now
			time.Sleep(5 * time.Millisecond)
		default:
			go func() {
				defer func() {
					_ = recover() // the visitor sees the connection close, and reports that
					Dismiss(conn)
					_ = conn.Close()
				}()
				answer(conn.(*Visitor))
			}()
		}
	}
}

func (g *Gate) admit(v *Visitor) bool {
	g.mu.Lock()
	defer g.mu.Unlock()
	for len(g.unauthenticated) >= MaxStrangers {
		wait := StrangerGrace - clock.Since(g.unauthenticated[0].arrived)
		if wait <= 0 {
			_ = g.unauthenticated[0].Close()
			g.unauthenticated = slices.Delete(g.unauthenticated, 0, 1)
			break
		}
		g.mu.Unlock()
		select {
		case <-g.room:
		case <-time.After(wait):
		}
		g.mu.Lock()
	}
	if !g.closed {
		g.unauthenticated = append(g.unauthenticated, v)
	}
	return !g.closed
}

// visitorOf returns the Visitor that conn is or wraps, or nil. A wrapper has a NetConn method, as tls.Conn does.
func visitorOf(conn any) *Visitor {
	if wrapper, ok := conn.(interface{ NetConn() net.Conn }); ok {
		return visitorOf(wrapper.NetConn())
	}
	v, _ := conn.(*Visitor)
	return v
}

// promote records that a stranger has named an accepted secret.
func (g *Gate) promote(v *Visitor) {
	g.mu.Lock()
	defer g.mu.Unlock()
	i := slices.Index(g.unauthenticated, v)
	if i < 0 {
		return // it has been dropped
	}
	g.unauthenticated = slices.Delete(g.unauthenticated, i, i+1)
	g.makeRoom()
	if len(g.named) >= MaxNamed {
		_ = g.named[0].Close()
		g.named = slices.Delete(g.named, 0, 1)
	}
	g.named = append(g.named, v)
}

// Dismiss says that the handshake of a connection from a Gate is over, for better or worse.
func Dismiss(conn net.Conn) {
	v := visitorOf(conn)
	if v == nil {
		return
	}
	g := v.gate
	g.mu.Lock()
	defer g.mu.Unlock()
	same := func(other *Visitor) bool { return other == v }
	g.unauthenticated = slices.DeleteFunc(g.unauthenticated, same)
	g.named = slices.DeleteFunc(g.named, same)
	g.makeRoom()
}

func (g *Gate) makeRoom() {
	select {
	case g.room <- struct{}{}:
	default:
	}
}

// Close also drops those who are still in their handshake, for whom a server that stops would wait.
func (g *Gate) Close() error {
	g.mu.Lock()
	defer g.mu.Unlock()
	for _, v := range slices.Concat(g.unauthenticated, g.named) {
		_ = v.Close()
	}
	g.unauthenticated, g.named, g.closed = nil, nil, true
	g.makeRoom()
	g.disown()
	return g.Listener.Close()
}
