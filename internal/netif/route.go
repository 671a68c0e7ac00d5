package netif

import (
	"context"
	"encoding/binary"
	"net"
	"net/netip"
	"slices"

	"github.com/pkg/errors"
)

// Route is one way to a listener.
type Route struct {
	netip.AddrPort
	Inner uint16 // if the port is a forwarded one that several listeners share, the listener's own port
}

// Dial connects.
func (r Route) Dial(ctx context.Context) (net.Conn, error) {
	conn, err := new(net.Dialer).DialContext(ctx, "tcp", r.String())
	if err != nil || r.Inner == 0 {
		return conn, errors.WithStack(err)
	}
	if _, err := conn.Write(binary.BigEndian.AppendUint16(nil, r.Inner)); err != nil {
		_ = conn.Close()
		return nil, errors.WithStack(err)
	}
	return conn, nil
}

// Through returns the interface by which the route leaves this host. It reports false if that is none of the offers.
func (r Route) Through(offers []Offer) (Offer, bool) {
	probe, err := net.DialUDP("udp", nil, net.UDPAddrFromAddrPort(r.AddrPort)) // It sends nothing.
	if err != nil {
		return Offer{}, false
	}
	defer probe.Close()
	return OfferAt(offers, probe.LocalAddr().(*net.UDPAddr).AddrPort().Addr())
}

// Parallel returns the routes that can carry data beside one that works. Each leaves by an interface of its own. One that is far slower
// than the first is left out, since it would add little and hold up the rest.
func Parallel(working Route, routes []Route, offers []Offer) (others []Route) {
	if len(routes) < 2 || len(offers) < 2 {
		return nil
	}
	first, known := working.Through(offers)
	used := []string{first.Name}
	for _, r := range routes {
		offer, allowed := r.Through(offers)
		if known && allowed && !offer.IsFarSlowerThan(first) && r.Inner == 0 && offer.isVirtual() == 0 && !slices.Contains(used, offer.Name) {
			used, others = append(used, offer.Name), append(others, r)
		}
	}
	return others
}
