package netns

import (
	"fmt"
	"slices"
)

// makeSwitch makes the cables of one subnet, and what joins them in the hub. That is one of these:
//
//	plain:    hosts - bridge
//	delayed:  host - bridge - relay, for each host
//	sites:    hosts - bridge - the site's link - bridge - relay, for each site
func (n *Network) makeSwitch(c Config, cables []*Cable) error {
	var w wiring
	var taps []string
	var behind [][]*Cable
	for group := range slices.Chunk(cables, c.hostsPerBridge()) {
		bridge := group[0].bridge
		w.addBridge(bridge)
		for _, cable := range group {
			w.addCable(cable)
		}
		if c.Sites > 0 {
			bridge = w.addSiteLink(bridge, c.SiteRate)
		}
		if c.relayed() {
			taps, behind = append(taps, "tap"+bridge), append(behind, group)
			w.links = append(w.links, fmt.Sprintf("link set tap%s up txqueuelen 10000 master %[1]s", bridge))
		}
	}
	if c.relayed() {
		if err := newRelay(c.Delay, c.Loss).start(n.hub, taps, behind); err != nil {
			return err
		}
	}
	if err := n.hub.batch("ip", w.links...); err != nil {
		return err
	}
	return n.hub.batch("tc", w.queues...)
}

// wiring gathers the hub's commands for ip and for tc.
type wiring struct{ links, queues []string }

func (w *wiring) addBridge(name string) {
	w.links = append(w.links, "link add name "+name+" up type bridge mcast_snooping 0")
}

func (w *wiring) addCable(c *Cable) {
	w.links = append(w.links, fmt.Sprintf("link add name %s up master %s type veth peer name %s address %s netns %d",
		c.port, c.bridge, c.Interface, c.mac, c.onSwitch().thread))
	w.queues = append(w.queues, shaping(c.port, c.rate)...)
}

// addSiteLink returns the new bridge at the link's far end.
func (w *wiring) addSiteLink(bridge string, rate float64) string {
	far, out, in := "far"+bridge, "up"+bridge, "down"+bridge
	w.addBridge(far)
	w.links = append(w.links, fmt.Sprintf("link add name %s up master %s type veth peer name %s", out, bridge, in),
		"link set "+in+" up master "+far)
	w.queues = slices.Concat(w.queues, shaping(out, rate), shaping(in, rate))
	return far
}

// shaping limits what leaves a device. An idle cable saves up one burst, which passes at once: a millisecond's worth,
// or two of the 64 KiB packets that the kernel would otherwise have to split. The queue holds 20 ms.
func shaping(device string, rate float64) []string {
	if rate == 0 {
		return nil
	}
	return []string{fmt.Sprintf("qdisc replace dev %s root tbf rate %.0fbit burst %.0f latency 20ms",
		device, 8*rate, max(rate/1000, 136<<10))}
}
