package tcp

import (
	"cmp"
	"context"
	"net"
	"slices"
	"time"

	"github.com/pkg/errors"

	"goccl/internal/clock"
	"goccl/internal/handshake"
)

func (n *Network) serve() {
	for n.ctx.Err() == nil {
		conn, err := n.listener.Accept()
		if errors.Is(err, net.ErrClosed) {
			return
		}
		if err != nil { // out of descriptors, for now
			time.Sleep(10 * time.Millisecond)
			continue
		}
		n.spawn(func() { n.accept(conn.(*handshake.Conn)) })
	}
}

// accept takes one connection. After any failure, including a wrong secret, it just closes it, and the dialer tries again.
func (n *Network) accept(accepted *handshake.Conn) {
	ctx, cancel := clock.WithTimeout(n.ctx, handshake.Timeout)
	defer cancel()
	c := &connection{wire: &wire{Conn: accepted}, socket: accepted.Socket}
	var l *link
	err := set{c}.during(ctx, func() (err error) {
		var name handshake.Name
		c.Conn, name, err = n.keys.AcceptRemote(c.wire, n.TLS)
		handshake.Done(accepted)
		if err == nil {
			l, err = n.answerHello(c, name)
		}
		return err
	})
	if err != nil {
		return
	}
	if whole := l.collect(ctx, c); whole != nil {
		_ = l.use(whole, c.Role.opposite()) // The dialer sees any failure too.
	}
}

// answerHello returns the link that a dialer wants, once the connection has its assignment.
func (n *Network) answerHello(c *connection, proved handshake.Name) (*link, error) {
	var h hello
	if err := c.receive(&h); err != nil {
		return nil, err
	}
	if h.Version != version || h.To != n.id {
		return nil, errors.New("the hello is not for this endpoint")
	}
	n.mu.Lock()
	l := n.links[h.From]
	n.mu.Unlock()
	// Without the second check, a rank of any other job in this process could pose as the peer.
	if l == nil || !slices.Contains(l.secretNames(), proved) {
		return nil, cmp.Or(c.send(notYet), errNotExpected)
	}
	if err := c.ask(agreed, &c.assignment); err != nil {
		return nil, err
	}
	if c.Role >= roles || c.Index >= c.Streams || c.Streams > MaxStreams || c.Path >= MaxStreams {
		return nil, errors.New("the assignment is not valid")
	}
	return l, nil
}

// partialSet is one whose connections are still arriving.
type partialSet struct {
	set
	complete chan struct{}
}

// collect returns the whole set for the last of its connections. For the others it returns nil, once that has come or ctx has ended.
func (l *link) collect(ctx context.Context, c *connection) set {
	key := assignment{Set: c.Set, Role: c.Role, Streams: c.Streams}
	l.mu.Lock()
	defer l.mu.Unlock()
	p := l.partial[key]
	if p == nil {
		p = &partialSet{make(set, c.Streams), make(chan struct{})}
	}
	if p.set[c.Index] != nil {
		c.abort()
		return nil
	}
	p.set[c.Index] = c
	if !slices.Contains(p.set, nil) {
		delete(l.partial, key)
		close(p.complete)
		return p.set
	}
	if l.partial == nil {
		l.partial = map[assignment]*partialSet{}
	}
	l.partial[key] = p
	l.mu.Unlock()
	select {
	case <-p.complete:
	case <-ctx.Done():
	}
	l.mu.Lock()
	if slices.Contains(p.set, nil) {
		delete(l.partial, key)
		c.abort()
	}
	return nil
}
