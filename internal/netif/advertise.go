package netif

// This file serves GOCCL_ADVERTISE. A process has several listeners, and a user should have to forward only one port to it. So they share
// a socket on that port, and a dialer's first two bytes name the listener that it wants, by that listener's own port.

import (
	"context"
	"encoding/binary"
	"io"
	"net"
	"net/netip"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/pkg/errors"

	"goccl/internal/clock"
	"goccl/internal/fork"
)

// Advertised is an address that is forwarded to this host. The zero value is none.
type Advertised struct {
	Host string
	Port uint16 // 0 if every port is forwarded as it is
}

// Parse reads the user's text.
func (a *Advertised) Parse(text string) error {
	host, port, err := net.SplitHostPort(text)
	if err != nil {
		host, port = strings.Trim(text, "[]"), ""
	}
	number, err := strconv.ParseUint(port, 10, 16)
	_, notIP := netip.ParseAddr(host)
	if host == "" || port != "" && (err != nil || number == 0) || notIP != nil && strings.ContainsAny(host, ":/ \t") {
		return errors.New("expected a host, or a host and a port from 1 to 65535, such as 203.0.113.7:29600")
	}
	*a = Advertised{host, uint16(number)}
	return nil
}

func (c Choice) resolveAdvertised() (netip.Addr, error) {
	network := map[Family]string{AnyFamily: "ip", IPv4: "ip4", IPv6: "ip6"}[c.Family]
	ips, err := net.DefaultResolver.LookupNetIP(context.Background(), network, c.Advertised.Host)
	if err != nil {
		return netip.Addr{}, errors.Wrapf(err, "cannot find the address of GOCCL_ADVERTISE's host, %q", c.Advertised.Host)
	}
	return ips[0].Unmap(), nil
}

// forwardedPorts are this host's. The first is where the advertised port leads, and further processes take the next ones.
func (c Choice) forwardedPorts() Ports {
	const most = 64
	if c.Ports != (Ports{}) {
		return c.Ports
	}
	return Ports{c.Advertised.Port, uint16(min(int(c.Advertised.Port)+most-1, 65535))}
}

// sharedPort is a process's socket on a forwarded port.
type sharedPort struct {
	socket    *net.TCPListener
	disown    func()
	listeners map[uint16]*Listener // by their own ports; sharedPorts.mu guards it
}

var sharedPorts = struct {
	mu      sync.Mutex
	byRange map[Ports]*sharedPort
}{byRange: map[Ports]*sharedPort{}}

// share has l get its connections through one of the ports too. It returns that port.
func share(ports Ports, l *Listener) (port uint16, stop func(), err error) {
	sharedPorts.mu.Lock()
	defer sharedPorts.mu.Unlock()
	shared := sharedPorts.byRange[ports]
	if shared == nil {
		socket, err := listenInRange(ports)
		if err != nil {
			return 0, nil, errors.Wrapf(err, "no forwarded port, %d-%d, is free; see GOCCL_ADVERTISE", ports.First, ports.Last)
		}
		shared = &sharedPort{socket, fork.OwnSocket(socket), map[uint16]*Listener{}}
		sharedPorts.byRange[ports] = shared
		go shared.serve()
	}
	own := portOf(l.TCPListener)
	shared.listeners[own] = l
	return portOf(shared.socket), func() {
		sharedPorts.mu.Lock()
		defer sharedPorts.mu.Unlock()
		delete(shared.listeners, own)
		if len(shared.listeners) == 0 {
			delete(sharedPorts.byRange, ports)
			shared.disown()
			_ = shared.socket.Close()
		}
	}, nil
}

func (s *sharedPort) serve() {
	const mostUnnamed = 256
	unnamed := make(chan struct{}, mostUnnamed)
	for {
		switch conn, err := s.socket.AcceptTCP(); {
		case errors.Is(err, net.ErrClosed):
			return
		case err != nil: // out of descriptors, for now
			time.Sleep(10 * time.Millisecond)
		default:
			unnamed <- struct{}{}
			go func() {
				s.pass(conn)
				<-unnamed
			}()
		}
	}
}

// pass gives a connection to the listener that it names.
func (s *sharedPort) pass(conn *net.TCPConn) {
	const patience = 3 * time.Second // The name follows the dialer's last packet of TCP's handshake at once.
	var name [2]byte
	disown, lift := fork.OwnSocket(conn), clock.LimitIO(conn, patience)
	_, err := io.ReadFull(conn, name[:])
	lift()
	disown()
	sharedPorts.mu.Lock()
	l := s.listeners[binary.BigEndian.Uint16(name[:])]
	sharedPorts.mu.Unlock()
	if err != nil || l == nil {
		_ = conn.Close()
		return
	}
	l.Inject(conn)
}
