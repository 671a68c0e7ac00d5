package netns

import (
	"fmt"
	"net/netip"
)

const routerLAN = "lan0"

// NAT puts a host behind a router of its own. The host has a private IPv4 address and no IPv6. It can dial out, and then
// seems to be at its Public address. What others dial, at either address, gets no answer.
type NAT struct {
	Host int
	// If these are set, the router forwards TCP from PublicPort of the Public address to Port of the host.
	PublicPort, Port uint16
}

// addRouter puts a router between the host and its switch. It comes before the cable is made.
func (h *Host) addRouter(nat NAT) (err error) {
	h.router, err = newNamespace(h.Name+"-router", false)
	if err != nil {
		return err
	}
	gateway := netip.AddrFrom4([4]byte{192, 168, byte(nat.Host), 1})
	h.IPv4, h.IPv6 = gateway.Next(), netip.Addr{}
	if err := h.router.batch("ip",
		fmt.Sprintf("link add name %s up type veth peer name %s netns %d", routerLAN, Interface, h.thread),
		fmt.Sprintf("address add %v/24 dev %s", gateway, routerLAN)); err != nil {
		return err
	}
	if err := h.batch("ip", "link set "+Interface+" up", fmt.Sprintf("address add %v/24 dev %s", h.IPv4, Interface),
		fmt.Sprint("route add default via ", gateway)); err != nil {
		return err
	}
	if err := h.router.setSysctl("net/ipv4/ip_forward", "1"); err != nil {
		return err
	}
	forward := ""
	if nat.Port != 0 {
		forward = fmt.Sprintf("iifname %s tcp dport %d dnat to %v:%d;", Interface, nat.PublicPort, h.IPv4, nat.Port)
	}
	return h.router.nft(fmt.Sprintf(`table ip router {
		chain prerouting { type nat hook prerouting priority -100; %s }
		chain postrouting { type nat hook postrouting priority 100; oifname %s masquerade; }
		chain input { type filter hook input priority 0; policy drop; }
		chain forward {
			type filter hook forward priority 0; policy drop;
			ct state established,related accept
			ct status dnat accept
			iifname %s ct state new accept
		}
	}`, forward, Interface, routerLAN))
}

// routeToNowhere adds a default route that loses everything. As on the Internet, dialling another's private address then
// times out. With no route it would fail at once, which is the easier case.
func (c *Cable) routeToNowhere() error {
	const gateway = "10.200.0.254"
	return c.onSwitch().batch("ip", fmt.Sprintf("neighbour add %s lladdr %v dev %s", gateway, mac{2, 5: 254}, c.Interface),
		"route add default via "+gateway)
}
