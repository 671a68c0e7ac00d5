package netns

import (
	"fmt"
	"net/netip"
)

// A Cable joins one of a host's interfaces to a switch.
type Cable struct {
	Interface  string     // eth0, eth1 and so on
	IPv4, IPv6 netip.Addr // not valid if the family is left out

	host   *Host
	rate   float64
	mac    mac
	port   string // the other end, in the hub
	bridge string // that port is in
}

func newCable(c Config, h *Host, host, index int) *Cable {
	cable := &Cable{Interface: fmt.Sprint("eth", index), host: h, rate: c.rates()[index],
		mac: mac{2, 4: byte(index), byte(host + 1)}, port: fmt.Sprintf("port%d_%d", index, host),
		bridge: fmt.Sprintf("br%d_%d", index, host/c.hostsPerBridge())}
	if !c.NoIPv4 {
		cable.IPv4 = netip.AddrFrom4([4]byte{10, 200 + byte(index), 0, byte(host + 1)})
	}
	if !c.NoIPv6 {
		cable.IPv6 = netip.AddrFrom16([16]byte{0xfd, 0, 2, byte(index), 15: byte(host + 1)})
	}
	return cable
}

// configure brings up the host's end. sameSwitch lists all the cables of its subnet.
func (c *Cable) configure(sameSwitch []*Cable) error {
	lines := []string{"link set " + c.Interface + " up"}
	if c.IPv4.IsValid() {
		lines = append(lines, fmt.Sprintf("address add %v/24 dev %s", c.IPv4, c.Interface))
	}
	if c.IPv6.IsValid() {
		lines = append(lines, fmt.Sprintf("address add %v/64 dev %s nodad", c.IPv6, c.Interface))
	}
	// All namespaces share one small table of learnt neighbours. Permanent entries do not count against it.
	for _, peer := range sameSwitch {
		for _, address := range []netip.Addr{peer.IPv4, peer.IPv6} {
			if peer != c && address.IsValid() {
				lines = append(lines, fmt.Sprintf("neighbour add %v lladdr %s dev %s", address, peer.mac, c.Interface))
			}
		}
	}
	if err := c.host.batch("ip", lines...); err != nil {
		return err
	}
	return c.host.batch("tc", shaping(c.Interface, c.rate)...)
}

// Cut silently drops everything on the cable. The host sees no change in its interface.
func (c *Cable) Cut() error { return c.host.network.hub.batch("ip", "link set "+c.port+" nomaster") }

// Restore undoes Cut.
func (c *Cable) Restore() error {
	return c.host.network.hub.batch("ip", "link set "+c.port+" master "+c.bridge)
}
