package handshake

import (
	"net"
	"slices"
	"sync"
	"time"

	"github.com/pkg/errors"

	"goccl/internal/fork"
)

const (
	// Timeout is how long a connection may take to prove a secret.
	Timeout = 10 * time.Second

	// MaxStrangers is how many connections that have proved nothing a Gate holds. To make room it drops the oldest, but
	// not before StrangerGrace, so that a rush of real ranks only queues.
	MaxStrangers  = 64
	StrangerGrace = 250 * time.Millisecond
)

// Gate is a listener that bounds the connections which are still in their handshake. Forked children close its sockets.
type Gate struct {
	net.Listener
	disown func()
	room   chan struct{} // has a token after a stranger has gone

	mu        sync.Mutex
	strangers []*Visitor // oldest first
	closed    bool
}

// Visitor is a connection from a Gate.
type Visitor struct {
	net.Conn
	Socket  net.Conn // as the listener gave it; close the Visitor, not this
	gate    *Gate
	arrived time.Time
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
		v := &Visitor{Conn: fork.Conn(raw), Socket: raw, gate: g, arrived: time.Now()}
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
	for len(g.strangers) >= MaxStrangers {
		wait := StrangerGrace - time.Since(g.strangers[0].arrived)
		if wait <= 0 {
			_ = g.strangers[0].Close()
			g.strangers = slices.Delete(g.strangers, 0, 1)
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
		g.strangers = append(g.strangers, v)
	}
	return !g.closed
}

// Dismiss says that the handshake of a connection from a Gate is over, for better or worse.
func Dismiss(conn net.Conn) {
	if v, ok := conn.(*Visitor); ok {
		v.gate.mu.Lock()
		defer v.gate.mu.Unlock()
		v.gate.strangers = slices.DeleteFunc(v.gate.strangers, func(other *Visitor) bool { return other == v })
		v.gate.makeRoom()
	}
}

func (g *Gate) makeRoom() {
	select {
	case g.room <- struct{}{}:
	default:
	}
}

// Close also drops the strangers, for whom a server that stops would wait.
func (g *Gate) Close() error {
	g.mu.Lock()
	defer g.mu.Unlock()
	for _, v := range g.strangers {
		_ = v.Close()
	}
	g.strangers, g.closed = nil, true
	g.makeRoom()
	g.disown()
	return g.Listener.Close()
}
