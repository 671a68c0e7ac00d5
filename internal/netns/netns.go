package netns

import (
	"fmt"
	"net/netip"
	"time"

	"github.com/pkg/errors"
)

const (
	MaxHosts = 64

	Interface     = "eth0"  // each host's cable to the bridge
	DeadInterface = "dead0" // see Config.Dead
)

// ErrUnavailable is the cause when this machine, or this user, cannot make namespaces.
var ErrUnavailable = errors.New("network namespaces are not available")

// Config describes a network.
type Config struct {
	Hosts          int
	Rate           float64 // of each cable in each direction, in bytes a second, headers included; 0 is unshaped
	NoIPv4, NoIPv6 bool
	// Dead gives each host a first interface that is up and leads nowhere. It has an address in a subnet that all
	// hosts seem to share, and another that is the same on all of them, as docker0's is.
	Dead bool

	Delay time.Duration // added to the round trip between two hosts
	Loss  float64       // the share of the packets between two hosts that is lost, in each direction
}

func (c Config) relayed() bool { return c.Delay > 0 || c.Loss > 0 }

// A Network is hosts on one switch.
type Network struct {
	Hosts []*Host
	hub   *namespace
}

// A Host has its own name, which does not resolve, and its own interfaces. It shares the machine's files.
type Host struct {
	*namespace
	Name       string
	IPv4, IPv6 netip.Addr // of Interface; not valid if the family is left out

	network *Network
	port    string // the cable's other end
	bridge  string // that port is in
	mac     mac
	blocks  bool
}

// New makes a network, which the caller must close.
func New(c Config) (_ *Network, err error) {
	switch {
	case c.Hosts < 1 || c.Hosts > MaxHosts:
		return nil, errors.Errorf("a simulated network has 1 to %d hosts, not %d", MaxHosts, c.Hosts)
	case c.NoIPv4 && c.NoIPv6:
		return nil, errors.New("a simulated network needs IPv4 or IPv6")
	case c.Delay < 0 || !(c.Loss >= 0 && c.Loss < 1):
		return nil, errors.Errorf("a simulated network cannot have a delay of %v and a loss of %v", c.Delay, c.Loss)
	}
	n := &Network{}
	defer func() {
		if err != nil {
			n.Close()
		}
	}()
	n.hub, err = newNamespace("switch", false)
	if err != nil {
		return nil, err
	}
	for i := range c.Hosts {
		h := &Host{Name: fmt.Sprint("host", i), network: n, port: fmt.Sprint("port", i),
			bridge: "bridge0", mac: mac{2, 5: byte(i + 1)}}
		if c.relayed() {
			h.bridge = fmt.Sprint("bridge", i)
		}
		if !c.NoIPv4 {
			h.IPv4 = netip.AddrFrom4([4]byte{10, 200, 0, byte(i + 1)})
		}
		if !c.NoIPv6 {
			h.IPv6 = netip.AddrFrom16([16]byte{0xfd, 0, 2, 15: byte(i + 1)})
		}
		h.namespace, err = newNamespace(h.Name, !c.NoIPv6)
		if err != nil {
			return nil, err
		}
		n.Hosts = append(n.Hosts, h)
	}
	if err := n.connectHosts(c); err != nil {
		return nil, err
	}
	for i, h := range n.Hosts {
		if err := h.configure(c, i); err != nil {
			return nil, err
		}
	}
	return n, nil
}

// Close kills the processes that were started on the hosts.
func (n *Network) Close() {
	for _, h := range n.Hosts {
		h.close()
	}
	if n.hub != nil {
		n.hub.close()
	}
}

func (n *Network) connectHosts(c Config) error {
	var links, queues, taps []string
	var behind [][]mac
	for i, h := range n.Hosts {
		if i == 0 || c.relayed() {
			links = append(links, "link add name "+h.bridge+" up type bridge mcast_snooping 0")
		}
		if c.relayed() {
			taps, behind = append(taps, "tap"+h.port), append(behind, []mac{h.mac})
			links = append(links, fmt.Sprintf("link set tap%s up txqueuelen 10000 master %s", h.port, h.bridge))
		}
		if c.Dead {
			links = append(links, fmt.Sprintf("link add name no%s up type veth peer name %s netns %d",
				h.port, DeadInterface, h.thread))
		}
		links = append(links, fmt.Sprintf("link add name %s up master %s type veth peer name %s address %s netns %d",
			h.port, h.bridge, Interface, h.mac, h.thread))
		queues = append(queues, shaping(h.port, c.Rate)...)
	}
	if c.relayed() {
		if err := newRelay(c.Delay, c.Loss).start(n.hub, taps, behind); err != nil {
			return err
		}
	}
	if err := n.hub.batch("ip", links...); err != nil {
		return err
	}
	return n.hub.batch("tc", queues...)
}

func (h *Host) configure(c Config, index int) error {
	lines := []string{"link set lo up", "link set " + Interface + " up"}
	if c.Dead {
		lines = append(lines, "link set "+DeadInterface+" up")
	}
	if !c.NoIPv4 {
		lines = append(lines, fmt.Sprintf("address add %v/24 dev %s", h.IPv4, Interface))
		if c.Dead {
			lines = append(lines, fmt.Sprintf("address add 10.100.0.%d/24 dev %s", index+1, DeadInterface),
				"address add 172.17.0.1/16 dev "+DeadInterface)
		}
	} else {
		lines = append(lines, "address del 127.0.0.1/8 dev lo")
	}
	if !c.NoIPv6 {
		lines = append(lines, fmt.Sprintf("address add %v/64 dev %s nodad", h.IPv6, Interface))
		if c.Dead {
			lines = append(lines, fmt.Sprintf("address add fd00:100::%x/64 dev %s nodad", index+1, DeadInterface))
		}
	}
	// All namespaces share one small table of learnt neighbours. Permanent entries do not count against it.
	for _, peer := range h.network.Hosts {
		for _, address := range []netip.Addr{peer.IPv4, peer.IPv6} {
			if peer != h && address.IsValid() {
				lines = append(lines, fmt.Sprintf("neighbour add %v lladdr %s dev %s", address, peer.mac, Interface))
			}
		}
	}
	if err := h.batch("ip", lines...); err != nil {
		return err
	}
	return h.batch("tc", shaping(Interface, c.Rate)...)
}

// shaping limits what leaves a device. An idle cable saves up one burst, which passes at once: a millisecond's worth,
// or two of the 64 KiB packets that the kernel would otherwise have to split. The queue holds 20 ms.
func shaping(device string, rate float64) []string {
	if rate == 0 {
		return nil
	}
	return []string{fmt.Sprintf("qdisc add dev %s root tbf rate %.0fbit burst %.0f latency 20ms",
		device, 8*rate, max(rate/1000, 136<<10))}
}

// Cut silently drops everything to and from the host, which sees no change in its interface.
func (h *Host) Cut() error { return h.network.hub.batch("ip", "link set "+h.port+" nomaster") }

// Restore undoes Cut.
func (h *Host) Restore() error {
	return h.network.hub.batch("ip", "link set "+h.port+" master "+h.bridge)
}

// Block drops what other hosts send to these TCP ports of the host, as a firewall does.
func (h *Host) Block(first, last int) error {
	for family, address := range map[string]netip.Addr{"-4": h.IPv4, "-6": h.IPv6} {
		if !address.IsValid() {
			continue
		}
		// The rule for local addresses comes first, and must make way.
		rules := fmt.Sprintf("rule add pref 1 iif %s ipproto 6 dport %d-%d blackhole\n", Interface, first, last)
		if !h.blocks {
			rules += "rule add pref 2 table local\nrule del pref 0\n"
		}
		if _, err := h.run(rules, "ip", family, "-batch", "-"); err != nil {
			return err
		}
	}
	h.blocks = true
	return nil
}
