package tcp

import (
	"cmp"
	"context"
	"encoding/binary"
	"fmt"
	"io"
	"net"
	"net/netip"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/pkg/errors"

	"goccl/internal/clock"
	"goccl/internal/fork"
	"goccl/internal/handshake"
	"goccl/internal/netif"
)

// hello is what a dialer sends after the handshake. The listener answers whether it is ready. The dialer then confirms, since
// it may have been answered at several addresses and uses only one. The listener's last byte says that it now reads frames.
type hello struct {
	Version        uint8
	From, To       endpointID
	Attempt        uint64 // the same for the streams of one set; a later set replaces an unfinished one
	Index, Streams uint8
}

const (
	version = 1

	// refusalGrace is how long every address must refuse connections before the link fails. The peer may only be a step
	// behind.
	refusalGrace = 5 * time.Second
)

const notYet, agreed = 0, 1

var (
	errHungUp      = errors.New("another process listens there")
	errNotExpected = errors.New("the listener does not expect this rank")
)

// dial connects the link's outward streams, and tries until it has or the link is gone.
func (l *link) dial() {
	n := l.network
	routes := l.address.Routes(n.address)
	var transientAt clock.Time // when a route last failed in a way that may not last
	for pause := time.Millisecond; ; pause = min(2*pause, time.Second) {
		l.mu.Lock()
		secrets, closed := slices.Clone(l.secrets), l.closed
		l.mu.Unlock()
		if closed {
			return
		}
		greeting := hello{version, n.id, l.peer, n.attempts.Add(1), 0, uint8(n.streamsTo(l.address))}
		pipes, failures := n.dialSet(routes, secrets, greeting)
		if pipes != nil {
			l.connected(pipes)
			return
		}
		if slices.ContainsFunc(failures, isTransient) {
			transientAt = clock.Now()
		}
		l.mu.Lock()
		l.dialErr = describeFailures(routes, failures)
		if clock.Since(l.dialingSince) > refusalGrace && clock.Since(transientAt) > refusalGrace {
			l.failure = l.dialErr
		}
		l.mu.Unlock()
		select {
		case <-time.After(pause):
		case <-n.ctx.Done():
			return
		}
	}
}

// isTransient is false for the errors which say that nobody listens at an address.
func isTransient(err error) bool {
	return !errors.Is(err, syscall.ECONNREFUSED) && !errors.Is(err, syscall.EADDRNOTAVAIL)
}

func describeFailures(routes []netip.AddrPort, failures []error) error {
	if len(routes) == 0 {
		return errors.New("it offers no address that leads there; see NCCL_SOCKET_IFNAME and NCCL_SOCKET_FAMILY")
	}
	tried := make([]string, len(routes))
	for i, route := range routes {
		var errno syscall.Errno
		var timeout net.Error
		switch err := failures[i]; {
		case errors.As(err, &errno):
			tried[i] = fmt.Sprintf("%v (%v)", route, errno)
		case err == nil || errors.As(err, &timeout):
			tried[i] = fmt.Sprintf("%v (no answer)", route)
		default:
			tried[i] = fmt.Sprintf("%v (%v)", route, err)
		}
	}
	return errors.Errorf("tried %s", strings.Join(tried, ", "))
}

// connection is a stream that is not yet a pipe.
type connection struct {
	net.Conn // wire, under the layers that the handshake agreed on
	wire     *wire
	socket   net.Conn       // as package net made it
	route    netip.AddrPort // if this end dialed
}

// abort closes the socket. It sends no TLS alert, so it cannot block.
func (c *connection) abort() { _ = c.wire.Close() }

// during runs a step that blocks on the connection, and closes the connection if the step fails or ctx ends first.
func (c *connection) during(ctx context.Context, step func() error) error {
	stop := context.AfterFunc(ctx, c.abort)
	err := step()
	if stillOpen := stop(); !stillOpen && err == nil {
		err = errors.WithStack(ctx.Err())
	}
	if err != nil {
		c.abort()
	}
	return err
}

// dialSet returns all of a direction's streams, or none and a failure for each route.
func (n *Network) dialSet(routes []netip.AddrPort, secrets []handshake.Name, greeting hello) (pipes []*pipe, _ []error) {
	ctx, cancel := clock.WithTimeout(n.ctx, handshake.Timeout)
	defer cancel()
	try := func(ctx context.Context, route netip.AddrPort) (c *connection, err error) {
		err = errNotExpected
		for _, name := range slices.Backward(secrets) { // the peer may be done with some
			if secret, ok := n.keys.Find(name); ok {
				c, err = n.dialRoute(ctx, route, secret, greeting)
				if !errors.Is(err, handshake.ErrRefused) && !errors.Is(err, errNotExpected) {
					break
				}
			}
		}
		if errors.Is(err, errNotExpected) { // the route works, and a worse one must not win while the peer gets ready
			cancel()
		}
		return c, err
	}
	c, failures := netif.Race(ctx, routes, try, (*connection).abort)
	for c != nil {
		route := c.route
		p, err := c.confirm(ctx)
		if err == nil {
			pipes = append(pipes, p)
			if len(pipes) == int(greeting.Streams) {
				return pipes, nil
			}
			greeting.Index++
			c, err = try(ctx, route)
		}
		failures[slices.Index(routes, route)] = err
		if err != nil {
			break
		}
	}
	closeAll(pipes)
	return nil, failures
}

// dialRoute returns a connection whose hello has been answered.
func (n *Network) dialRoute(ctx context.Context, route netip.AddrPort, secret handshake.Secret, h hello) (*connection, error) {
	socket, err := new(net.Dialer).DialContext(ctx, "tcp", route.String())
	if err != nil {
		return nil, errors.WithStack(err)
	}
	c := &connection{wire: &wire{Conn: fork.Conn(socket)}, socket: socket, route: route}
	err = c.during(ctx, func() (err error) {
		c.Conn, err = handshake.DialRemote(c.wire, secret, n.TLS)
		if err != nil {
			return err
		}
		message, _ := binary.Append(nil, binary.LittleEndian, h) // its size is fixed
		return request(c, message)
	})
	if err != nil {
		return nil, err
	}
	return c, nil
}

// request sends a message, and waits for the byte that answers it.
func request(conn net.Conn, message []byte) error {
	_, err := conn.Write(message)
	answer := make([]byte, 1)
	if err == nil {
		_, err = io.ReadFull(conn, answer)
	}
	if errors.Is(err, io.EOF) {
		return errHungUp
	}
	if err == nil && answer[0] != agreed {
		return errNotExpected
	}
	return errors.WithStack(err)
}

// confirm tells the listener that this connection is the one to use, and turns it into a pipe.
func (c *connection) confirm(ctx context.Context) (*pipe, error) {
	if err := c.during(ctx, func() error { return request(c, []byte{agreed}) }); err != nil {
		return nil, err
	}
	return newPipe(c)
}

// accept takes one stream. After any failure, including a wrong secret, it just closes the connection. The dialer has sent no
// frame by then, and tries again.
func (n *Network) accept(accepted *handshake.Conn) {
	ctx, cancel := clock.WithTimeout(n.ctx, handshake.Timeout)
	defer cancel()
	c := &connection{wire: &wire{Conn: accepted}, socket: accepted.Socket}
	var l *link
	var h hello
	err := c.during(ctx, func() (err error) {
		var name handshake.Name
		c.Conn, name, err = n.keys.AcceptRemote(c.wire, n.TLS)
		handshake.Done(accepted)
		if err == nil {
			l, h, err = n.answerHello(c, name)
		}
		return err
	})
	if err != nil {
		return
	}
	p, err := newPipe(c)
	if err == nil && !l.addStream(p, h) {
		p.close()
	}
}

// answerHello returns the link that a dialer wants, once the dialer has confirmed that it will use this connection.
func (n *Network) answerHello(conn net.Conn, proved handshake.Name) (*link, hello, error) {
	var h hello
	if err := binary.Read(conn, binary.LittleEndian, &h); err != nil {
		return nil, h, errors.WithStack(err)
	}
	if h.Version != version || h.To != n.id || h.Index >= h.Streams || h.Streams > MaxStreams {
		return nil, h, errors.New("the hello is not for this endpoint")
	}
	n.mu.Lock()
	l := n.links[h.From]
	n.mu.Unlock()
	if l == nil || !l.expects(proved) {
		_, err := conn.Write([]byte{notYet})
		return nil, h, cmp.Or(err, errNotExpected)
	}
	return l, h, request(conn, []byte{agreed})
}

// expects reports whether the link's peer is meant to know the secret. Without this check, a rank of any other job in this
// process could pose as the peer.
func (l *link) expects(name handshake.Name) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return slices.Contains(l.secrets, name)
}
