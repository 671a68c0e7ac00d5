package netns

import (
	"slices"
	"time"

	"github.com/pkg/errors"
)

const (
	MaxHosts  = 64
	MaxCables = 8
)

// Config describes a network. A rate is in bytes a second, in each direction, headers included; 0 is unshaped.
type Config struct {
	Hosts          int
	Rate           float64 // of each host's cable
	NoIPv4, NoIPv6 bool
	// Dead gives each host a first interface that is up and leads nowhere. It has an address in a subnet that all
	// hosts seem to share, and another that is the same on all of them, as docker0's is.
	Dead bool

	// Cables, in place of Rate, gives each host a cable of each of these rates. Each leads to a switch and a subnet of its own.
	Cables []float64

	// Sites divides the hosts, in order, into equal groups. All that enters or leaves one shares a link of SiteRate.
	Sites    int
	SiteRate float64

	// These apply between sites, or else between any two hosts.
	Delay time.Duration // added to the round trip
	Loss  float64       // the share of packets that is lost, in each direction
	Relay bool          // pass the packets through the relay even with no delay or loss, for Host.FlipBit

	NAT []NAT
}

func (c Config) check() error {
	switch {
	case c.Hosts < 1 || c.Hosts > MaxHosts:
		return errors.Errorf("a simulated network has 1 to %d hosts, not %d", MaxHosts, c.Hosts)
	case c.NoIPv4 && c.NoIPv6:
		return errors.New("a simulated network needs IPv4 or IPv6")
	case c.Delay < 0 || !(c.Loss >= 0 && c.Loss < 1):
		return errors.Errorf("a simulated network cannot have a delay of %v and a loss of %v", c.Delay, c.Loss)
	case min(c.Rate, c.SiteRate, slices.Min(c.rates())) < 0:
		return errors.New("a simulated network cannot have a negative rate")
	case len(c.Cables) > MaxCables:
		return errors.Errorf("a simulated host has up to %d cables, not %d", MaxCables, len(c.Cables))
	case len(c.Cables) > 0 && (c.Rate != 0 || c.Sites != 0):
		return errors.New("a simulated network with Cables can have neither Rate nor Sites")
	case c.Sites == 0 && c.SiteRate != 0:
		return errors.New("a simulated network with SiteRate needs Sites")
	case c.Sites != 0 && (c.Sites < 2 || c.Hosts%c.Sites != 0):
		return errors.Errorf("%d hosts cannot be divided into %d sites: want 2 or more of one size", c.Hosts, c.Sites)
	}
	return c.checkNAT()
}

func (c Config) checkNAT() error {
	for i, nat := range c.NAT {
		switch {
		case c.NoIPv4 || len(c.Cables) > 1:
			return errors.New("simulated NAT needs IPv4, and hosts with one cable")
		case nat.Host < 0 || nat.Host >= c.Hosts:
			return errors.Errorf("there is no host %d to put behind NAT", nat.Host)
		case slices.ContainsFunc(c.NAT[:i], func(other NAT) bool { return other.Host == nat.Host }):
			return errors.Errorf("host %d is behind NAT twice", nat.Host)
		case (nat.PublicPort == 0) != (nat.Port == 0):
			return errors.Errorf("forwarding a port to host %d needs both PublicPort and Port", nat.Host)
		}
	}
	return nil
}

// rates has an entry for each of a host's cables.
func (c Config) rates() []float64 {
	if len(c.Cables) > 0 {
		return c.Cables
	}
	return []float64{c.Rate}
}

func (c Config) relayed() bool { return c.Delay > 0 || c.Loss > 0 || c.Sites > 0 || c.Relay }

// hostsPerBridge is how many hosts reach each other without the relay.
func (c Config) hostsPerBridge() int {
	switch {
	case c.Sites > 0:
		return c.Hosts / c.Sites
	case c.relayed():
		return 1
	}
	return c.Hosts
}

// RelayLoad is the most that the links can bring to the relay, to compare with [RelayCeiling]. It is 0 if there is no relay,
// or the links are unshaped.
func (c Config) RelayLoad() (load float64) {
	if !c.relayed() {
		return 0
	}
	for _, rate := range c.rates() {
		load += float64(c.Hosts) * rate
	}
	if between := float64(c.Sites) * c.SiteRate; between > 0 && (load == 0 || between < load) {
		return between
	}
	return load
}
