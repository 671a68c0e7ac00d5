package tcp

import (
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

	"goccl/internal/fork"
	"goccl/internal/handshake"
	"goccl/internal/netif"
)

// After the handshake a dialer sends a hello. The listener answers whether it is ready, and the dialer confirms, since it
// may have been answered at several addresses. The listener's last byte says that it now reads frames.
type hello struct {
	Version        uint8
	From, To       endpointID
	Attempt        uint64 // the same for the streams of one set; a later set replaces an unfinished one
	Index, Streams uint8
}

const (
	version = 1

	// refusalGrace is how long every address must refuse before that counts: the peer may only be a step behind.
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
	var doubted time.Time // when a route last failed in a way that may pass
	for attempt, pause := uint64(1), time.Millisecond; ; attempt, pause = attempt+1, min(2*pause, time.Second) {
		l.mu.Lock()
		secrets, closed := slices.Clone(l.secrets), l.closed
		l.mu.Unlock()
		if closed {
			return
		}
		greeting := hello{version, n.id, l.peer, attempt, 0, uint8(n.streamsTo(l.address))}
		pipes, failures := n.dialSet(routes, secrets, greeting)
		if pipes != nil {
			l.connected(pipes)
			return
		}
		if slices.ContainsFunc(failures, mayPass) {
			doubted = time.Now()
		}
		l.mu.Lock()
		l.trouble = describeFailures(routes, failures)
		if time.Since(l.dialingSince) > refusalGrace && time.Since(doubted) > refusalGrace {
			l.failure = l.trouble
		}
		l.mu.Unlock()
		select {
		case <-time.After(pause):
		case <-n.ctx.Done():
			return
		}
	}
}

func mayPass(err error) bool {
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

// call is a connection whose hello has been answered.
type call struct {
	net.Conn          // perhaps through TLS
	owned    net.Conn // closing this says nothing to the peer's TLS
	socket   net.Conn
	route    netip.AddrPort
}

func (c *call) hangUp() { _ = c.owned.Close() }

// dialSet returns all of a direction's streams, or none and a failure for each route.
func (n *Network) dialSet(routes []netip.AddrPort, secrets []handshake.Name, greeting hello) (pipes []*pipe, _ []error) {
	ctx, cancel := context.WithTimeout(n.ctx, handshake.Timeout)
	defer cancel()
	try := func(ctx context.Context, route netip.AddrPort) (c *call, err error) {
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
	c, failures := netif.Race(ctx, routes, try, (*call).hangUp)
	for c != nil {
		route := c.route
		p, err := c.confirm(ctx)
		if err == nil {
			if pipes = append(pipes, p); len(pipes) == int(greeting.Streams) {
				return pipes, nil
			}
			greeting.Index++
			c, err = try(ctx, route)
		}
		if failures[slices.Index(routes, route)] = err; err != nil {
			break
		}
	}
	closeAll(pipes)
	return nil, failures
}

func (n *Network) dialRoute(ctx context.Context, route netip.AddrPort, secret handshake.Secret, h hello) (*call, error) {
	socket, err := new(net.Dialer).DialContext(ctx, "tcp", route.String())
	if err != nil {
		return nil, errors.WithStack(err)
	}
	c := &call{owned: fork.Conn(socket), socket: socket, route: route}
	defer context.AfterFunc(ctx, c.hangUp)()
	if c.Conn, err = handshake.DialRemote(&ciphertext{Conn: socket}, secret, n.TLS); err == nil {
		message, _ := binary.Append(nil, binary.LittleEndian, h)
		err = converse(c, message)
	}
	if err != nil {
		c.hangUp()
		return nil, err
	}
	return c, nil
}

// converse sends a message, and waits for the byte that answers it.
func converse(conn net.Conn, message []byte) error {
	_, err := conn.Write(message)
	answer := make([]byte, 1)
	if err == nil {
		_, err = io.ReadFull(conn, answer)
	}
	if errors.Is(err, io.EOF) {
		return errHungUp
	} else if err == nil && answer[0] != agreed {
		return errNotExpected
	}
	return errors.WithStack(err)
}

func (c *call) confirm(ctx context.Context) (*pipe, error) {
	defer c.hangUp()
	defer context.AfterFunc(ctx, c.hangUp)()
	if err := converse(c, []byte{agreed}); err != nil {
		return nil, err
	}
	return newPipe(c.Conn, c.socket)
}

// accept takes one stream. A stranger, or any failure, just gets the connection closed.
func (n *Network) accept(v *handshake.Visitor) {
	defer v.Close()
	defer context.AfterFunc(n.ctx, func() { _ = v.Close() })()
	_ = v.SetDeadline(time.Now().Add(handshake.Timeout))
	conn, name, err := n.keys.AcceptRemote(&ciphertext{Conn: v.Socket}, n.TLS)
	handshake.Dismiss(v)
	var h hello
	if err != nil || binary.Read(conn, binary.LittleEndian, &h) != nil || h.Version != version || h.To != n.id ||
		h.Index >= h.Streams || h.Streams > MaxStreams {
		return
	}
	n.mu.Lock()
	l := n.links[h.From]
	n.mu.Unlock()
	if l == nil || !l.expects(name) {
		_, _ = conn.Write([]byte{notYet})
		return
	} else if converse(conn, []byte{agreed}) != nil {
		return
	}
	// The answer is written under the link's lock: frames may follow it at once, and then the peer's end.
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.closed || !l.takesStream(h) {
		return
	}
	if _, err := conn.Write([]byte{agreed}); err != nil {
		return
	}
	if p, err := newPipe(conn, v.Socket); err == nil {
		l.addStream(p, h)
	}
}

// expects reports whether the link's peer should know the secret. Else any rank of any job here could pose as it.
func (l *link) expects(name handshake.Name) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return slices.Contains(l.secrets, name)
}
