package sched

import (
	"cmp"
	"slices"

	"goccl/core/internal/config"
	"goccl/core/internal/gpu/conn"
	"goccl/core/internal/gpu/kernels"
	"goccl/core/internal/gpu/proxy"
	"goccl/core/internal/plan"
	"goccl/internal/align"
)

// terms are what all ranks work out alike from their infos.
type terms struct {
	infos   []rankInfo
	planner *plan.Planner
	rules   plan.Rules
	byHost  [][]int
	index   []int // by rank, in its host's list

	slowest      conn.Path
	farthest     config.Level // of the pairs in peer memory
	wholeLines   bool         // a warp's store of 128 bytes arrives whole between any two ranks
	inPlace      bool
	sleeps       []bool // by rank: its kernels may pause, so its bell must be rung
	takingTurns  int    // the most ranks on one GPU whose kernels pause for each other
	fewest, most int    // channels

	// orders are for rings and trees. Each gives the rank that takes each place of such a schedule, always one of the same host.
	orders [][]int

	// A slot has a part for each protocol.
	tileBytes   [kernels.Protocols]int // of data
	linesAt     [kernels.Protocols]int
	slotBytes   int
	stagingCell int
}

func newTerms(infos []rankInfo, c *Config) *terms {
	t := &terms{infos: infos, rules: c.Rules, wholeLines: true, byHost: make([][]int, slices.Max(c.Cluster.Hosts)+1)}
	for rank, host := range c.Cluster.Hosts {
		t.index, t.byHost[host] = append(t.index, len(t.byHost[host])), append(t.byHost[host], rank)
	}
	allNVLink, sharers := true, map[[16]byte]int{}
	for i := range infos {
		sharers[infos[i].gpu]++
	}
	for i := range infos {
		info := &infos[i]
		t.slowest, t.farthest = max(t.slowest, info.slowest), max(t.farthest, info.farthest)
		t.wholeLines, allNVLink = t.wholeLines && info.wholeLines, allNVLink && info.allNVLink
		t.sleeps = append(t.sleeps, info.sleeps || sharers[info.gpu] > 1 && !info.spins)
		if !info.spins && sharers[info.gpu] > 1 {
			t.takingTurns = max(t.takingTurns, sharers[info.gpu])
		}
	}
	if len(t.byHost) > 1 {
		t.slowest, t.wholeLines = conn.Proxy, false
	}
	t.inPlace = infos[0].inPlace && t.slowest == conn.Peer && len(infos) <= kernels.MaxInPlace && !slices.Contains(t.sleeps, true)

	cluster := plan.Cluster{Hosts: c.Cluster.Hosts, Sites: c.Cluster.Sites, Between: c.Cluster.Between, Network: c.Cluster.Network, Ideal: true}
	cluster.Forwards = allNVLink && !infos[0].noPXN && 1 < len(t.byHost) && len(t.byHost) < len(infos)
	t.planner = plan.NewPlanner(cluster, c.Rules).WithReducers(c.Reducers.On(plan.ReducerChannels))
	t.countChannels(sharers)
	t.sizeSlots()
	t.findOrders()
	return t
}

// countChannels leaves two thirds of a GPU to compute, unless the user asks for more. A block fills a multiprocessor, and all of a call's
// blocks must be able to run at once. Fewer channels fill PCIe or a network than NVLink.
func (t *terms) countChannels(sharers map[[16]byte]int) {
	usual, limit := 36, kernels.MaxChannels
	if t.slowest != conn.Peer {
		usual = 16
	}
	for i := range t.infos {
		info := &t.infos[i]
		usual, t.fewest = min(usual, int(info.multiprocessors)/3), max(t.fewest, int(info.minChannels))
		limit = min(limit, int(info.multiprocessors)/sharers[info.gpu], cmp.Or(int(info.maxChannels), limit))
	}
	if t.slowest == conn.Peer && len(sharers) == 1 { // No link limits these ranks, so each channel adds speed.
		usual = limit
	}
	t.most = max(min(max(usual, t.fewest), limit), 1)
	t.fewest = max(min(t.fewest, t.most), 1)
}

// sizeSlots gives a large communicator smaller slots, since each rank has more connections.
func (t *terms) sizeSlots() {
	const onePass = 8 * (kernels.PeerThreads - 32)        // the bytes of LL that a block takes at once
	const reducedAtOnce = 64 * (kernels.PeerThreads - 64) // the bytes of two sources that its workers have in flight
	ranks, simple := len(t.infos), reducedAtOnce
	if t.slowest == conn.Proxy { // A link sends a smaller frame by a copy.
		simple = 32 << 10
	}
	if ranks <= 8 && t.slowest == conn.Proxy {
		simple = proxy.MostBytes
	} else if ranks <= 8 && t.slowest == conn.Host {
		simple = 64 << 10
	} else if ranks <= 8 {
		simple = 2 * reducedAtOnce
	}
	t.stagingCell = kernels.StagingBytes / (min(ranks, kernels.MaxOperands) + 1) / 128 * 128
	t.tileBytes = [...]int{kernels.Simple: simple, kernels.LL: min(t.stagingCell, onePass), kernels.LL128: t.stagingCell}
	t.linesAt = [...]int{kernels.LL: simple, kernels.LL128: simple + 2*t.tileBytes[kernels.LL]}
	t.slotBytes = t.linesAt[kernels.LL128]
	if t.wholeLines {
		t.slotBytes += align.Units(t.tileBytes[kernels.LL128], 120) * 128
	}
}

// findOrders sorts each host's ranks by the places that they have found for themselves. That gives all ranks one valid order, even if
// they have seen different topologies.
func (t *terms) findOrders() {
	count := slices.MinFunc(t.infos, func(a, b rankInfo) int { return cmp.Compare(a.orders, b.orders) }).orders
	for version := range min(int(count), t.most) {
		order := make([]int, len(t.infos))
		for _, ranks := range t.byHost {
			byPlace := func(a, b int) int { return cmp.Compare(t.infos[a].places[version], t.infos[b].places[version]) }
			for i, rank := range slices.SortedStableFunc(slices.Values(ranks), byPlace) {
				order[ranks[i]] = rank
			}
		}
		t.orders = append(t.orders, order)
	}
}

// sharesHostMemory reports whether a rank has said that its connections to another lie there.
func (t *terms) sharesHostMemory(rank, other int) bool {
	return max(rank, other) < len(t.infos) && t.planner.Hosts[rank] == t.planner.Hosts[other] && t.infos[rank].inHost>>t.index[other]&1 != 0
}
