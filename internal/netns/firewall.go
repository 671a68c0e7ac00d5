package netns

import (
	"fmt"
	"net/netip"
)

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

// BlockInbound drops every new TCP connection that another host makes to this one. The host can still dial out, and
// keeps the connections that it has.
func (h *Host) BlockInbound() error {
	return h.nft(`table inet firewall {
		chain input { type filter hook input priority 0; iifname != lo tcp flags & (syn | ack) == syn drop; }
	}`)
}

// AllowInbound undoes BlockInbound.
func (h *Host) AllowInbound() error {
	return h.nft("add table inet firewall; delete table inet firewall")
}
