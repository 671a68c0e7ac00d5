package netif

import (
	"cmp"
	"context"
	"net"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"syscall"

	"github.com/pkg/errors"
)

// Offer is an interface at which other hosts might reach this one.
type Offer struct {
	Name  string
	IPs   []netip.Addr
	Speed float64 // bytes a second; 0 if unknown
}

// virtual names the interfaces that usually lead only to this host's own containers and guests.
var virtual = []string{"docker", "virbr", "br-", "cni", "flannel", "lxc", "podman"}

func (o Offer) isVirtual() int {
	if slices.ContainsFunc(virtual, func(prefix string) bool { return strings.HasPrefix(o.Name, prefix) }) {
		return 1
	}
	return 0
}

// Offers lists the allowed interfaces that are up, the fastest first.
func (c Choice) Offers() (offers []Offer) {
	interfaces, _ := net.Interfaces() // a sandbox may refuse; ranks on this host need no address
	for _, i := range interfaces {
		if i.Flags&net.FlagUp == 0 || i.Flags&net.FlagLoopback != 0 || !c.Interfaces.Has(i.Name) {
			continue
		}
		offer := Offer{Name: i.Name}
		addresses, _ := i.Addrs()
		for _, address := range addresses {
			prefix, err := netip.ParsePrefix(address.String())
			if ip := prefix.Addr(); err == nil && usable(ip) && c.Family.has(ip) {
				offer.IPs = append(offer.IPs, ip)
			}
		}
		if offer.IPs != nil {
			offer.Speed = speedOf(i)
			offers = append(offers, offer)
		}
	}
	slices.SortStableFunc(offers, func(a, b Offer) int {
		return cmp.Or(a.isVirtual()-b.isVirtual(), cmp.Compare(b.Speed, a.Speed))
	})
	return offers
}

// usable leaves out IPv6's link-local addresses, which mean nothing without the dialer's own interface.
func usable(ip netip.Addr) bool { return ip.IsGlobalUnicast() || ip.Is4() && ip.IsLinkLocalUnicast() }

func (f Family) has(ip netip.Addr) bool { return f == AnyFamily || (f == IPv4) == ip.Is4() }

// addresses lists the IP addresses of the interfaces. It takes the first of each family from every interface before any second
// one, so that a list which is cut short still covers every interface.
func addresses(offers []Offer) (ips []netip.Addr) {
	var spares []netip.Addr
	for _, offer := range offers {
		seen := map[bool]bool{}
		for _, ip := range offer.IPs {
			if seen[ip.Is4()] || ip.IsLinkLocalUnicast() {
				spares = append(spares, ip)
			} else {
				ips = append(ips, ip)
				seen[ip.Is4()] = true
			}
		}
	}
	return append(ips, spares...)
}

// Listen opens a TCP port that answers on loopback and at the allowed addresses. The Address has a Network even if it
// fails.
func (c Choice) Listen() (net.Listener, Address, error) {
	network := LocalNetwork()
	var err error
	for port := int(c.Ports.First); port <= int(c.Ports.Last); port++ {
		var l net.Listener
		l, err = listenOnBoth(port)
		if err == nil {
			socket, ips := l.(*net.TCPListener), addresses(c.Offers())
			if c.Interfaces != (Names{}) || c.Family != AnyFamily {
				l = filteredListener{socket, ips}
			}
			return l, MakeAddress(network, socket.Addr().(*net.TCPAddr).AddrPort().Port(), ips...), nil
		}
		if !errors.Is(err, syscall.EADDRINUSE) && !errors.Is(err, syscall.EACCES) {
			break
		}
	}
	if c.Ports != (Ports{}) {
		err = errors.Wrapf(err, "no port of GOCCL_PORT_RANGE, %d-%d, is free", c.Ports.First, c.Ports.Last)
	}
	return nil, Address{Network: network}, errors.WithStack(err)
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

// filteredListener closes connections that arrive at an address which the user ruled out. So one socket can serve many
// addresses.
type filteredListener struct {
	*net.TCPListener
	allowed []netip.Addr
}

func (l filteredListener) Accept() (net.Conn, error) {
	for {
		conn, err := l.TCPListener.Accept()
		if err != nil {
			return nil, err // unwrapped: servers ask it whether to try again
		}
		if ip := conn.LocalAddr().(*net.TCPAddr).AddrPort().Addr().Unmap(); ip.IsLoopback() || slices.Contains(l.allowed, ip) {
			return conn, nil
		}
		_ = conn.Close()
	}
}
