package plan

import (
	"math"
	"slices"

	"goccl/core/internal/call"
)

// volume is an amount of data, counted in blocks. It has three figures, for accumulators that are 1, 2 and 4 times the size of
// elements.
type volume [3]float64

func (v *volume) add(partial bool, blocks float64) {
	for i := range v {
		v[i] += blocks
		if partial {
			v[i] += float64(blocks * float64(int(1)<<i-1))
		}
	}
}

// raise keeps the larger of each pair of figures.
func (v *volume) raise(other volume) {
	for i := range v {
		v[i] = max(v[i], other[i])
	}
}

// profile is what a shape asks of the busiest rank and host, counted from its schedules. So an algorithm is described
// once. The exception is its latency, which comes from the Hops that the algorithm states.
type profile struct {
	Shape
	pieces, tileBytes, hops, localHops int
	wide                               bool

	busiest, mean rankLoad
	sent          volume // by a rank, to any other
	crossing      volume // into or out of a host
	leaving       volume // into or out of a site
	farHops       int    // those of the hops that are between sites
	connections   int
}

// rankLoad is the work that a schedule gives one rank.
type rankLoad struct {
	touched, copied volume  // data read or written in memory; data sent to or received from other hosts
	steps           float64 // for each tile
	local, remote   float64 // messages sent and received for each tile: inside its host, and with other hosts
}

// merge applies f to each pair of figures.
func (e *rankLoad) merge(other *rankLoad, f func(own, other float64) float64) {
	for i := range e.touched {
		e.touched[i], e.copied[i] = f(e.touched[i], other.touched[i]), f(e.copied[i], other.copied[i])
	}
	e.steps = f(e.steps, other.steps)
	e.local, e.remote = f(e.local, other.local), f(e.remote, other.remote)
}

// sample lists, host by host, the few ranks whose schedules the cost model counts. They include the first and last ranks and
// hosts, where roots and short subtrees lie.
func (p *Planner) sample(a *Algorithm) (teams [][]int) {
	const fromEachEnd, mostAtSites = 4, 16
	all := p.byHost.teams
	if ranks := len(p.Hosts); len(all) == 1 {
		if p.Crowding > 1 && a.traits&unbalanced != 0 { // The mean matters then, and a few ranks would give a wrong one.
			return all
		}
		return [][]int{slices.Compact([]int{0, min(1, ranks-1), ranks / 2, ranks - 1})}
	}
	hosts := []int{0, 1, len(all) / 2, len(all) - 1}
	for host := 1; p.Sites != nil && host < len(all) && len(hosts) < 3*mostAtSites; host++ {
		if len(all) <= mostAtSites || p.Sites[all[host][0]] != p.Sites[all[host-1][0]] {
			hosts = append(hosts, host-1, host)
		}
	}
	for _, host := range slices.Compact(slices.Sorted(slices.Values(hosts))) {
		members := all[host]
		if len(members) > 2*fromEachEnd {
			members = slices.Concat(members[:fromEachEnd], members[len(members)-fromEachEnd:])
		}
		teams = append(teams, members)
	}
	return teams
}

// measure counts what a shape costs, and remembers the result.
func (p *Planner) measure(shape Shape) *profile {
	if c := p.known[shape]; c != nil {
		return c
	}
	c, d := &profile{Shape: shape}, p.builder(shape)
	p.known[shape] = c
	sample := p.sample(shape.Algorithm)
	sampled := float64(len(slices.Concat(sample...)))
	sites := p.newSiteTraffic(sample)
	for _, members := range sample {
		var host traffic
		host.share = float64(len(p.byHost.teams[p.Hosts[members[0]]])) / float64(len(members))
		for _, rank := range members {
			s, e := c.count(d, rank, &host, sites[p.siteOf(rank)])
			c.busiest.merge(e, math.Max)
			c.mean.merge(e, func(sum, one float64) float64 { return sum + one/sampled })
			c.pieces, c.tileBytes, c.wide = s.Pieces, TileBytes(s.Width), s.Wide
			c.hops, c.localHops = s.Hops, s.LocalHops
			if len(p.byHost.teams) == 1 {
				c.hops, c.localHops = 0, s.Hops+s.LocalHops
			}
		}
		host.raise(&c.crossing)
	}
	for _, site := range sites {
		site.raise(&c.leaving)
	}
	if p.Sites != nil && !shape.Algorithm.usesReducers() { // At most, the way there and the way back each pass every site.
		c.farHops = min(c.hops, 2*int(slices.Max(p.Sites)))
	}
	return c
}

// traffic is what crosses the edge of a host or a site.
type traffic struct {
	ways  [2]volume
	share float64 // how many of its ranks each sampled one stands for
}

// The ways.
const inward, outward = 0, 1

func (t *traffic) raise(most *volume) {
	most.raise(t.ways[inward])
	most.raise(t.ways[outward])
}

func (c *Cluster) siteOf(rank int) int32 {
	if c.Sites == nil {
		return 0
	}
	return c.Sites[rank]
}

// newSiteTraffic has an entry for each site with a sampled rank.
func (p *Planner) newSiteTraffic(sample [][]int) map[int32]*traffic {
	ranks, sampled, sites := map[int32]float64{}, map[int32]float64{}, map[int32]*traffic{}
	for _, site := range p.Sites {
		ranks[site]++
	}
	for _, rank := range slices.Concat(sample...) {
		sampled[p.siteOf(rank)]++
	}
	for site, count := range sampled {
		sites[site] = &traffic{share: ranks[site] / count}
	}
	return sites
}

// count adds one rank's schedule to the profile, and to the traffic of its host and its site.
func (c *profile) count(d *builder, rank int, host, site *traffic) (*Schedule, *rankLoad) {
	var sent volume
	var e rankLoad
	connections := 0
	connected := make([]bool, d.n+1) // the last is the reducing servers
	countOperand := func(o Operand, partial bool, way int) {
		e.touched.add(partial, 1)
		switch {
		case o.Place != Peer:
		case o.Index < d.n && d.hosts[o.Index] == d.hosts[rank]:
			e.local++
		default:
			e.remote++
			if !connected[o.Index] {
				connected[o.Index] = true
				connections++
			}
			e.copied.add(partial, 1)
			host.ways[way].add(partial, host.share)
			if d.sites != nil && o.Index < d.n && d.sites[o.Index] != d.sites[rank] {
				site.ways[way].add(partial, site.share)
			}
		}
	}
	countStep := func(step Step) {
		e.steps++
		for _, o := range step.From {
			countOperand(o, o.Partial, inward)
		}
		for _, o := range step.To {
			countOperand(o, step.Action == Accumulate, outward)
			if o.Place == Peer {
				sent.add(step.Action == Accumulate, 1)
			}
		}
	}
	s := d.schedule(rank, countStep)
	for _, step := range s.Steps {
		countStep(step)
	}
	c.sent.raise(sent)
	c.connections = max(c.connections, connections)
	return s, &e
}

// block is the bytes in one block or piece, for a call whose count covers so many bytes.
func (c *profile) block(bytes float64) float64 { return bytes / float64(max(c.pieces, 1)) }

// timeFor is how long an amount takes at a speed. A speed of 0 is no limit.
func timeFor(amount, speed float64) float64 {
	if speed == 0 {
		return 0
	}
	return amount / speed
}

// predict is the cost model: the latency of the longest path, and then the busier of a rank and its host's link.
//
// Every product is rounded by a conversion. Fused with an addition, as on arm64, it could tip the choice on some ranks.
func (p *Planner) predict(c *profile, bytes float64, wide int) float64 {
	times := func(count int, each float64) float64 { return float64(float64(count) * each) }
	block, net := c.block(bytes), p.networkFor(c.Algorithm)
	largest := block
	if c.wide {
		largest = times(1<<wide, block)
	}
	tiles := max(int(math.Ceil(largest/float64(c.tileBytes))), 1)
	rounds := tiles
	if p.Ideal {
		rounds = 1
	}
	others := max(p.Crowding-1, 0) // with which a rank takes turns on its core
	localOverhead, localLatency := sharedOverhead+float64(others*evictionOverhead), float64((1+others)*sharedLatency)
	work := func(e *rankLoad) float64 {
		return times(rounds, float64(e.local*localOverhead)+float64(e.remote*net.Overhead)) +
			timeFor(block*e.touched[wide], p.Memory) + timeFor(block*e.copied[wide], net.Copying)
	}
	own, far := work(&c.busiest)+float64(others*work(&c.mean)), &p.Between
	wire := max(timeFor(block*c.crossing[wide], net.Speed), timeFor(block*c.leaving[wide], far.Speed))
	busy := max(own, wire)
	time := busy + min(own, wire)/float64(tiles) // they overlap, but for one tile
	latency := times(c.hops-c.farHops, net.Latency) + times(c.farHops, far.Latency) + times(c.localHops, localLatency)

	// A tile is stored at each hop. While it fills a chain or a tree, some ranks are idle; round a ring, none is.
	const touches = 3 // of a tile, at a hop inside a host
	tile := block / float64(tiles)
	stored := times(c.hops-c.farHops, max(timeFor(tile, net.Speed), timeFor(2*tile, net.Copying))) + times(c.farHops, timeFor(tile, far.Speed)) +
		times(touches*c.localHops, timeFor(tile, p.Memory))
	time += latency + max(stored-busy/float64(tiles), 0)
	if !call.Rooted(c.Algorithm.Kind) { // a lane starts its next tile only when the last has come back
		time = max(time, times((rounds+p.Lanes()-1)/p.Lanes(), latency+stored))
	}
	return time
}
