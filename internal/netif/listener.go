package netif

import (
	"cmp"
	"context"
	"net"
	"net/netip"
	"os"
	"slices"
	"strconv"
	"sync"
	"syscall"
	"time"

	"github.com/pkg/errors"
)

// Listener is a TCP port that answers on loopback and at the allowed addresses.
type Listener struct {
	*net.TCPListener
	allowed     []netip.Addr // nil allows all
	stopSharing func()       // of a forwarded port; nil if there is none

	mu       sync.Mutex
	injected []net.Conn
	closed   bool
}

// Listen opens a port. The Address has a Network even if it fails.
func (c Choice) Listen() (*Listener, Address, error) {
	none, ports := Address{Network: LocalNetwork()}, c.Ports
	if c.Advertised.Port != 0 { // The range is then for the forwarded ports.
		ports = Ports{}
	}
	socket, err := listenInRange(ports)
	if err != nil && ports != (Ports{}) {
		err = errors.Wrapf(err, "no port of GOCCL_PORT_RANGE, %d-%d, is free", ports.First, ports.Last)
	}
	if err != nil {
		return nil, none, err
	}
	l, ips := &Listener{TCPListener: socket}, addresses(c.Offers())
	if c.Interfaces != (Names{}) || c.Family != AnyFamily {
		l.allowed = append([]netip.Addr{}, ips...)
	}
	address := MakeAddress(none.Network, portOf(socket), ips...)
	if c.Advertised != (Advertised{}) {
		if address.Forwarded, err = c.advertise(l); err != nil {
			_ = l.Close()
			return nil, none, err
		}
	}
	return l, address, nil
}

func (c Choice) advertise(l *Listener) (netip.AddrPort, error) {
	ip, err := c.resolveAdvertised()
	if err != nil || c.Advertised.Port == 0 {
		return netip.AddrPortFrom(ip, 0), err
	}
	ports := c.forwardedPorts()
	port, stop, err := share(ports, l)
	if err == nil {
		l.stopSharing = sync.OnceFunc(stop)
	}
	return netip.AddrPortFrom(ip, c.Advertised.Port+port-ports.First), err
}

func portOf(socket *net.TCPListener) uint16 { return socket.Addr().(*net.TCPAddr).AddrPort().Port() }

func listenInRange(ports Ports) (socket *net.TCPListener, err error) {
	for port := int(ports.First); port <= int(ports.Last); port++ {
		var l net.Listener
		if l, err = listenOnBoth(port); err == nil {
			return l.(*net.TCPListener), nil
		}
		if !errors.Is(err, syscall.EADDRINUSE) && !errors.Is(err, syscall.EACCES) {
			break
		}
	}
	return nil, errors.WithStack(err)
}

// listenOnBoth takes IPv4 and IPv6 on one socket. Left to itself, Go would take only IPv4 on a host without 127.0.0.1.
func listenOnBoth(port int) (net.Listener, error) {
	dual := net.ListenConfig{Control: func(_, _ string, raw syscall.RawConn) (err error) {
		closed := raw.Control(func(fd uintptr) { err = syscall.SetsockoptInt(int(fd), syscall.IPPROTO_IPV6, syscall.IPV6_V6ONLY, 0) })
		return cmp.Or(closed, err)
	}}
	l, err := dual.Listen(context.Background(), "tcp6", ":"+strconv.Itoa(port))
	if err != nil && !errors.Is(err, syscall.EADDRINUSE) {
		return new(net.ListenConfig).Listen(context.Background(), "tcp4", ":"+strconv.Itoa(port))
	}
	return l, err
}

// Inject has Accept return a connection that has come another way.
func (l *Listener) Inject(conn net.Conn) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.closed {
		_ = conn.Close()
		return
	}
	l.injected = append(l.injected, conn)
	_ = l.SetDeadline(time.Unix(1, 0)) // It interrupts Accept, and fails only after Close.
}

func (l *Listener) takeInjected() (conn net.Conn) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if len(l.injected) == 0 {
		_ = l.SetDeadline(time.Time{})
		return nil
	}
	conn, l.injected = l.injected[0], l.injected[1:]
	return conn
}

// Accept closes connections that arrive at an address which the user ruled out. So one socket can serve many addresses.
func (l *Listener) Accept() (net.Conn, error) {
	for {
		if conn := l.takeInjected(); conn != nil {
			return conn, nil
		}
		conn, err := l.TCPListener.Accept()
		if errors.Is(err, os.ErrDeadlineExceeded) {
			continue
		}
		if err != nil {
			return nil, err // unwrapped: servers ask it whether to try again
		}
		if ip := conn.LocalAddr().(*net.TCPAddr).AddrPort().Addr().Unmap(); l.allowed == nil || ip.IsLoopback() || slices.Contains(l.allowed, ip) {
			return conn, nil
		}
		_ = conn.Close()
	}
}

// Close also closes the injected connections that have not been accepted.
func (l *Listener) Close() error {
	if l.stopSharing != nil {
		l.stopSharing()
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, conn := range l.injected {
		_ = conn.Close()
	}
	l.injected, l.closed = nil, true
	return l.TCPListener.Close()
}
