package netns

import (
	"fmt"
	"net/netip"
	"os"
	"strings"

	"github.com/pkg/errors"
)

// A Cable joins one of a host's interfaces to a switch.
type Cable struct {
	Interface  string     // eth0, eth1 and so on
	IPv4, IPv6 netip.Addr // not valid if the family is left out
	Public     netip.Addr // where other hosts see IPv4; it differs only behind NAT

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
		cable.Public = cable.IPv4
	}
	if !c.NoIPv6 {
		cable.IPv6 = netip.AddrFrom16([16]byte{0xfd, 0, 2, byte(index), 15: byte(host + 1)})
	}
	return cable
}

// onSwitch returns what the switch sees at the cable's end: the host, or its router.
func (c *Cable) onSwitch() *namespace {
	if c.host.router != nil {
		return c.host.router
	}
	return c.host.namespace
}

// configure brings up the end away from the switch. sameSwitch lists all the cables of its subnet.
func (c *Cable) configure(sameSwitch []*Cable) error {
	lines := []string{"link set " + c.Interface + " up"}
	if c.Public.IsValid() {
		lines = append(lines, fmt.Sprintf("address add %v/24 dev %s", c.Public, c.Interface))
	}
	if c.IPv6.IsValid() {
		lines = append(lines, fmt.Sprintf("address add %v/64 dev %s nodad", c.IPv6, c.Interface))
	}
	// All namespaces share one small table of learnt neighbours. Permanent entries do not count against it.
	for _, peer := range sameSwitch {
		for _, address := range []netip.Addr{peer.Public, peer.IPv6} {
			if peer != c && address.IsValid() && (address.Is4() || c.IPv6.IsValid()) {
				lines = append(lines, fmt.Sprintf("neighbour add %v lladdr %s dev %s", address, peer.mac, c.Interface))
			}
		}
	}
	if err := c.onSwitch().batch("ip", lines...); err != nil {
		return err
	}
	return c.onSwitch().batch("tc", shaping(c.Interface, c.rate)...)
}

// Cut silently drops everything on the cable. The host sees no change in its interface.
func (c *Cable) Cut() error { return c.host.network.hub.batch("ip", "link set "+c.port+" nomaster") }

// Restore undoes Cut.
func (c *Cable) Restore() error {
	return c.host.network.hub.batch("ip", "link set "+c.port+" master "+c.bridge)
}

// LimitInward sets the bytes a second that the switch sends to the host, as congestion would. No host's interface shows that rate.
func (c *Cable) LimitInward(rate float64) error {
	return c.host.network.hub.batch("tc", shaping(c.port, rate)...)
}

// Unplug takes the link down. The host's interface loses its carrier, and keeps its addresses and routes.
func (c *Cable) Unplug() error { return c.setFarEnd("down") }

// Plug undoes Unplug.
func (c *Cable) Plug() error { return c.setFarEnd("up") }

func (c *Cable) setFarEnd(state string) error {
	if router := c.host.router; router != nil {
		return router.batch("ip", "link set "+routerLAN+" "+state)
	}
	return c.host.network.hub.batch("ip", "link set "+c.port+" "+state)
}

// Bytes reads the counters of the host's interface. They include headers, but only once for each frame of up to 64 KiB.
func (c *Cable) Bytes() (sent, received int64, err error) {
	var table []byte
	if err := c.host.Do(func() (err error) {
		table, err = os.ReadFile("/proc/thread-self/net/dev")
		return err
	}); err != nil {
		return 0, 0, errors.Wrapf(err, "read the counters of %s", c.Interface)
	}
	for line := range strings.Lines(string(table)) {
		if counters, ok := strings.CutPrefix(strings.TrimSpace(line), c.Interface+":"); ok {
			fields := strings.Fields(counters) // eight for receiving, then eight for sending
			_, err := fmt.Sscan(fields[8]+" "+fields[0], &sent, &received)
			return sent, received, errors.Wrapf(err, "read the counters of %s", c.Interface)
		}
	}
	return 0, 0, errors.Errorf("%s has no interface %s", c.host.Name, c.Interface)
}
