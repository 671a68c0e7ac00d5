package plan

// This file turns measurements of the links into a Cluster's description of them.

import (
	"math"
	"slices"
)

const (
	// Lanes is how many tiles a runner works on at once when ranks are on several hosts. On one host it takes one at a time.
	Lanes = 4

	// A long link has from leastLongLanes to MostLanes. The least is how many small collectives can be under way at once.
	leastLongLanes, MostLanes = 16, 128

	// longRoundTrip is the least that a long link has, in seconds.
	longRoundTrip = 1e-3

	// coreSpeed is about what one rank can encrypt. A measurement that reaches it says little of the link.
	coreSpeed = 1e9
)

// Measurement is of the way from one network of a ring to the next.
type Measurement struct {
	Speed     float64 // bytes a second
	RoundTrip float64 // seconds
}

// Observe replaces what c.Network assumes. ring has a measurement for each network, and networks gives each rank's. A run of networks
// with no far slower or longer link between them is a site.
func (c *Cluster) Observe(networks []int32, ring []Measurement) {
	ring = slices.Clone(ring)
	best := Measurement{RoundTrip: math.Inf(1)}
	for i := range ring {
		if ring[i].Speed >= coreSpeed {
			ring[i].Speed = max(ring[i].Speed, c.Network.Speed)
		}
		best = Measurement{max(best.Speed, ring[i].Speed), min(best.RoundTrip, ring[i].RoundTrip)}
	}
	isFar := func(m Measurement) bool {
		return m.Speed < min(best.Speed, coreSpeed)/3 || m.RoundTrip > float64(4*best.RoundTrip)+longRoundTrip
	}
	near := slices.DeleteFunc(slices.Clone(ring), isFar)
	sites := len(ring) - len(near)
	if sites < 2 || len(near) == 0 {
		c.Network = c.Network.atWorstOf(ring)
		return
	}
	c.Network, c.Between = c.Network.atWorstOf(near), c.Network.atWorstOf(ring)
	siteOf := make([]int32, len(ring))
	for i := 1; i < len(ring); i++ {
		siteOf[i] = siteOf[i-1]
		if isFar(ring[i-1]) {
			siteOf[i] = (siteOf[i] + 1) % int32(sites) // The last run joins the first, unless a far link lies between them.
		}
	}
	for _, network := range networks {
		c.Sites = append(c.Sites, siteOf[network])
	}
}

func (l Link) atWorstOf(all []Measurement) Link {
	l.Speed = math.Inf(1)
	for _, m := range all {
		l.Speed, l.Latency = min(l.Speed, m.Speed), max(l.Latency, m.RoundTrip/2)
	}
	return l
}

// slowest is the link that limits a call among all ranks.
func (c *Cluster) slowest() *Link {
	if c.Sites != nil {
		return &c.Between
	}
	return &c.Network
}

// LinkBetween is the one between two ranks on different hosts.
func (c *Cluster) LinkBetween(a, b int) Link {
	if c.siteOf(a) != c.siteOf(b) {
		return c.Between
	}
	return c.Network
}

// IsLong reports whether a round trip takes so long that it is worth doing much to save one.
func (c *Cluster) IsLong() bool { return 2*c.slowest().Latency >= longRoundTrip }

// InFlight is how many bytes should be on their way to keep the slowest link full, with a margin for the error of its measurement.
func (c *Cluster) InFlight() int {
	const margin, most = 1.5, 1 << 30
	link := c.slowest()
	return int(min(float64(link.Speed*link.Latency)*2*margin, most))
}

// InFlightBetween is InFlight for two ranks that a long link separates, and otherwise 0.
func (c *Cluster) InFlightBetween(a, b int) int {
	if !c.IsLong() || c.Hosts[a] == c.Hosts[b] || c.Sites != nil && c.Sites[a] == c.Sites[b] {
		return 0
	}
	return c.InFlight()
}

// Lanes is how many tiles to work on at once.
func (p *Planner) Lanes() int {
	switch {
	case len(p.byHost.teams) == 1:
		return 1
	case p.IsLong():
		return min(max(Lanes+p.InFlight()/TileBytes(1), leastLongLanes), MostLanes)
	default:
		return Lanes
	}
}
