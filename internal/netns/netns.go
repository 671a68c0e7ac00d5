package netns

import (
	"fmt"

	"github.com/pkg/errors"
)

const (
	Interface     = "eth0"  // each host's first cable
	DeadInterface = "dead0" // see Config.Dead
)

// ErrUnavailable is the cause when this machine, or this user, cannot make the network.
var ErrUnavailable = errors.New("network namespaces are not available")

// A Network is hosts and the switches between them.
type Network struct {
	Hosts   []*Host
	hub     *namespace // has the switches
	relayed bool
}

// A Host has its own name, which does not resolve, and its own interfaces. It shares the machine's files.
type Host struct {
	*namespace
	*Cable // the first of Cables
	Name   string
	Cables []*Cable

	network *Network
	router  *namespace // nil unless the host is behind NAT
	blocks  bool
	flips   flipQueue
}

// New makes a network, which the caller must close.
func New(c Config) (_ *Network, err error) {
	if err := c.check(); err != nil {
		return nil, err
	}
	n := &Network{relayed: c.relayed()}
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
		if err := n.addHost(c, i); err != nil {
			return nil, err
		}
	}
	for _, nat := range c.NAT {
		if err := n.Hosts[nat.Host].addRouter(nat); err != nil {
			return nil, err
		}
	}
	for index := range c.rates() {
		if err := n.addSubnet(c, index); err != nil {
			return nil, err
		}
	}
	return n, nil
}

// Close kills the processes that were started on the hosts.
func (n *Network) Close() {
	for _, h := range n.Hosts {
		h.close()
		if h.router != nil {
			h.router.close()
		}
	}
	if n.hub != nil {
		n.hub.close()
	}
}

func (n *Network) addHost(c Config, index int) (err error) {
	h := &Host{Name: fmt.Sprint("host", index), network: n}
	h.namespace, err = newNamespace(h.Name, !c.NoIPv6)
	if err != nil {
		return err
	}
	n.Hosts = append(n.Hosts, h)
	for cable := range c.rates() {
		h.Cables = append(h.Cables, newCable(c, h, index, cable))
	}
	h.Cable = h.Cables[0]
	lines := []string{"link set lo up"}
	if c.NoIPv4 {
		lines = append(lines, "address del 127.0.0.1/8 dev lo")
	}
	if err := h.batch("ip", lines...); err != nil || !c.Dead {
		return err
	}
	return h.addDeadInterface(c, index)
}

func (h *Host) addDeadInterface(c Config, index int) error {
	if err := h.network.hub.batch("ip",
		fmt.Sprintf("link add name no%s up type veth peer name %s netns %d", h.port, DeadInterface, h.thread)); err != nil {
		return err
	}
	lines := []string{"link set " + DeadInterface + " up"}
	if !c.NoIPv4 {
		lines = append(lines, fmt.Sprintf("address add 10.100.0.%d/24 dev %s", index+1, DeadInterface),
			"address add 172.17.0.1/16 dev "+DeadInterface)
	}
	if !c.NoIPv6 {
		lines = append(lines, fmt.Sprintf("address add fd00:100::%x/64 dev %s nodad", index+1, DeadInterface))
	}
	return h.batch("ip", lines...)
}

// addSubnet joins each host's cable of this index.
func (n *Network) addSubnet(c Config, index int) error {
	var cables []*Cable
	for _, h := range n.Hosts {
		cables = append(cables, h.Cables[index])
	}
	if err := n.makeSwitch(c, cables); err != nil {
		return err
	}
	for _, cable := range cables {
		if err := cable.configure(cables); err != nil {
			return err
		}
		if len(c.NAT) > 0 {
			if err := cable.routeToNowhere(); err != nil {
				return err
			}
		}
	}
	return nil
}
