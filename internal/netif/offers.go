package netif

import (
	"cmp"
	"net"
	"net/netip"
	"slices"
	"strings"
)

// Offer is an interface at which other hosts might reach this one.
type Offer struct {
	Name  string
	IPs   []netip.Addr
	Speed float64 // bytes a second; 0 if unknown
}

// IsFarSlowerThan is false if either speed is unknown.
func (o Offer) IsFarSlowerThan(other Offer) bool { return o.Speed > 0 && o.Speed < other.Speed/8 }

// OfferAt returns the interface that has an address. It reports false if that is none of the offers.
func OfferAt(offers []Offer, ip netip.Addr) (Offer, bool) {
	for _, offer := range offers {
		if slices.Contains(offer.IPs, ip.Unmap()) {
			return offer, true
		}
	}
	return Offer{}, false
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
