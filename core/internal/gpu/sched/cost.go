package sched

// The cost model. Both ends of a transfer must choose alike, so it looks only at what they agree on. Times are microseconds, and speeds
// are bytes a microsecond. Every product is rounded by a conversion: fused with an addition, as on arm64, it could tip a choice.

import (
	"math"
	"slices"

	"goccl/core/internal/call"
	"goccl/core/internal/config"
	"goccl/core/internal/gpu/conn"
	"goccl/core/internal/gpu/kernels"
	"goccl/core/internal/plan"
	"goccl/core/internal/reduce"
	"goccl/internal/align"
)

type channelCost struct {
	step, hop float64
	speed     float64 // of reading or writing an operand
	grain     uint64  // a smaller tile is not worth a channel
}

// These are by the slowest path, and are fitted to threads on one H200.
var (
	costs = [...][kernels.Protocols]channelCost{
		conn.Peer: {
			kernels.Simple: {step: 1.5, hop: 2.5, speed: 54e3, grain: 8 << 10},
			kernels.LL:     {step: 1.5, hop: 0.5, speed: 14e3, grain: 2 << 10},
			kernels.LL128:  {step: 1.5, hop: 0.6, speed: 26e3, grain: 4 << 10},
		},
		conn.Host: {
			kernels.Simple: {step: 2.5, hop: 5, speed: 60e3, grain: 16 << 10},
			kernels.LL:     {step: 2.5, hop: 1.5, speed: 3e3, grain: 1 << 10},
		},
		conn.Proxy: {
			kernels.Simple: {step: 2.5, hop: 5, speed: 15e3, grain: 64 << 10},
			kernels.LL:     {step: 2.5, hop: 1.5, speed: 3e3, grain: 4 << 10},
		},
	}
	inflation = [kernels.Protocols]float64{kernels.Simple: 1, kernels.LL: 2, kernels.LL128: 128.0 / 120}
)

const (
	// polledLines is what LL costs over PCIe, beyond its inflation: its receivers read every line several times.
	polledLines = 4

	// fewChannels get less than a whole tile each over host memory. Each further one adds fences that hold up the rest.
	fewChannels = 4

	// handshakeCost is for exchanging addresses. It is above what one GPU showed, since between two a call in place crosses the link
	// four times.
	handshakeCost = 6.5

	// turnCost is the time of a GPU's context switch. Where processes share a GPU, each hop needs a time slice of every one of them.
	turnCost = 150

	// fusedStep replaces a step's cost in the one-shot kernel.
	fusedStep = 0.3

	// nominalBlock stands for the length of a block where the ranks may not all know it.
	nominalBlock = 256 << 10
)

// linkSpeed is inside a host. It is a guess from data sheets, but for one GPU's own memory.
func (t *terms) linkSpeed() float64 {
	switch {
	case t.farthest > config.NVL || slices.ContainsFunc(t.byHost, func(ranks []int) bool { return t.infos[ranks[0]].slowest != conn.Peer }):
		return 20e3
	case t.farthest == config.NVL:
		return 200e3
	default:
		return 1e6
	}
}

// protocols is a set, with a bit for each.
type protocols uint8

// allowed is the protocols for a kind of call. It is never empty: LL stands in for LL128 where that is not safe.
func (t *terms) allowed(kind call.Kind) protocols {
	set := ^protocols(t.infos[0].banned[kind]) & (1<<kernels.Protocols - 1)
	if !t.wholeLines {
		set &^= 1 << kernels.LL128
	}
	if set == 0 {
		return 1 << kernels.LL
	}
	return set
}

// cut is how one block travels.
type cut struct {
	protocol kernels.Protocol
	tile     uint64 // bytes of the block, a multiple of 16
	time     float64
}

// word is a kernels.Block's Cut.
func (c cut) word() uint64 { return c.tile + uint64(c.protocol) }

// lanesFor gives an all-to-all of very many ranks fewer, since each rank has a connection to all others.
func (t *terms) lanesFor(a *plan.Algorithm) int {
	switch {
	case len(t.infos) > 64 && (a.Kind == call.AllToAll || a.Kind == call.Gather || a.Kind == call.Scatter):
		return min(t.most, 4)
	case a.Name == plan.CollNet:
		return min(t.most, plan.ReducerChannels)
	default:
		return t.most
	}
}

func (t *terms) channelsFor(lanes int, bytes, grain uint64) uint64 {
	return min(max(align.Units(bytes, grain), uint64(t.fewest)), uint64(lanes))
}

// fuses reports whether the one-shot kernel runs a schedule of which each channel takes so many tiles. It has no pipeline, which
// pays for several tiles in Simple.
func (t *terms) fuses(l *plan.Load, protocol kernels.Protocol, turns uint64) bool {
	return l.Algorithm.Name == plan.Butterfly && len(t.infos) <= kernels.MostHeld && !l.Wide &&
		(protocol == kernels.LL || protocol == kernels.Simple && turns == 1)
}

// cutFor finds the fastest way to send a block. It looks at no other block's length, since only two ranks may know this one's.
func (t *terms) cutFor(l *plan.Load, element reduce.Type, bytes uint64) cut {
	lanes, allowed, tileBytes := t.lanesFor(l.Algorithm), t.allowed(l.Algorithm.Kind), t.tileBytes
	if l.Algorithm.Name == plan.CollNet { // Servers take plain elements.
		_, most := t.planner.ReducerWindow()
		allowed, tileBytes[kernels.Simple] = 1<<kernels.Simple, min(tileBytes[kernels.Simple], most)
	}
	if l.Algorithm.Name == plan.PXN { // A rank that forwards a block must know its cut before its length.
		return cut{kernels.Simple, uint64(t.tileBytes[kernels.Simple]), 0}
	}
	var widening uint8
	if l.Wide {
		widening = kernels.Widening(element)
	}
	best := cut{time: math.Inf(1)}
	for protocol := range kernels.Protocols {
		if allowed>>protocol&1 == 0 {
			continue
		}
		channels := t.channelsFor(lanes, bytes<<widening, costs[t.slowest][protocol].grain)
		if t.slowest == conn.Host && protocol == kernels.Simple {
			channels = min(channels, max(t.channelsFor(lanes, bytes<<widening, uint64(tileBytes[protocol])), fewChannels))
		}
		turns := max(align.Units(bytes, channels*uint64(tileBytes[protocol]>>widening&^15)), 1)
		tile := max(align.Up(align.Units(bytes, channels*turns), 16), 16)
		if protocol == kernels.Simple && tile > 1<<10 { // Tiles then start at whole lines of the cache.
			tile = min(align.Up(tile, 128), uint64(tileBytes[protocol]>>widening&^15))
		}
		if time := t.predict(l, protocol, bytes, tile, turns); time < best.time {
			best = cut{protocol, tile, time}
		}
	}
	return best
}

// predict is the time for a block of which each channel takes so many tiles in turn.
func (t *terms) predict(l *plan.Load, protocol kernels.Protocol, bytes, tile, turns uint64) float64 {
	const second = 1e6
	times := func(a, b float64) float64 { return float64(a * b) }
	over := func(amount, perSecond float64) float64 {
		if perSecond == 0 {
			return 0
		}
		return amount * second / perSecond
	}
	cost, net, far := costs[t.slowest][protocol], &l.Network, &t.planner.Between
	cost.hop += float64(t.takingTurns * turnCost)
	if t.fuses(l, protocol, turns) {
		cost.step = fusedStep
		if protocol == kernels.LL { // It needs no staging.
			cost.speed *= 2
		}
	}
	latency := times(float64(l.Hops+l.LocalHops), cost.hop) + times(float64(l.Hops-l.FarHops), times(net.Latency, second)) +
		times(float64(l.FarHops), times(far.Latency, second))
	if !call.Rooted(l.Algorithm.Kind) { // Tiles that go one way follow each other down the path.
		latency = times(latency, float64(turns))
	}
	work := times(float64(turns), times(l.Steps, cost.step)+l.Touched*float64(tile)/cost.speed)
	wire, tiles := times(float64(bytes), inflation[protocol]), float64(max(align.Units(bytes, tile), 1))
	if t.slowest == conn.Host && protocol == kernels.LL {
		wire *= polledLines
	}
	proxy := times(times(l.Frames, tiles), times(net.Overhead, second)) + over(l.Copied*wire, net.Copying)
	return latency + work + l.Sent*wire/t.linkSpeed() + max(proxy, over(l.Crossing*wire, net.Speed), over(l.Leaving*wire, far.Speed))
}

// pieceBytes is the length of all but the last piece of a buffer.
func pieceBytes(bytes uint64, pieces int) uint64 {
	if pieces <= 1 {
		return bytes
	}
	return min(align.Up(align.Units(bytes, uint64(pieces)), 128), bytes)
}

// decision is how all ranks run the calls with one signature.
type decision struct {
	program *program
	cut     cut  // of every block, if they are even
	inPlace bool // the ranks first try that
}

// countIsAgreed reports whether every rank knows that all blocks have the signature's count.
func countIsAgreed(s *call.Signature) bool {
	return s.Count != call.Uneven && s.Kind <= call.ReduceScatter
}

// candidates narrows the planner's. PXN keeps traffic on its rail, which the model does not know of. A flat ring or tree follows the
// GPUs' links inside each host, which is what naming one asks for.
func (t *terms) candidates(s *call.Signature) []plan.Load {
	all := t.planner.Loads(s)
	preferred := slices.DeleteFunc(slices.Clone(all), func(l plan.Load) bool {
		return l.Algorithm.Name != plan.PXN && (l.Hierarchical || !t.rules.OnlyRoutes(s.Kind))
	})
	if len(preferred) > 0 {
		return preferred
	}
	return all
}

func (t *terms) choose(s *call.Signature) (best plan.Load, inPlace bool) {
	bytes := uint64(nominalBlock)
	if countIsAgreed(s) || s.Kind == call.Barrier {
		bytes = uint64(s.Count) * uint64(s.Type.Size())
	}
	least, direct := math.Inf(1), false
	for _, l := range t.candidates(s) {
		if time := t.cutFor(&l, s.Type, pieceBytes(bytes, l.Pieces)).time; time < least {
			best, least = l, time
		}
		direct = direct || !l.Algorithm.FollowsRoutes()
	}
	set := t.allowed(s.Kind)
	if !direct || !t.inPlace || set>>kernels.Simple&1 == 0 || !canShare(s) {
		return best, false
	}
	share, ranks := t.shareBytes(s), len(t.infos)
	stride := float64(align.Units(share, t.shareChannels(s)))
	time := handshakeCost + float64(2*ranks)*stride/costs[conn.Peer][kernels.Simple].speed + float64(ranks-1)*float64(share)/t.linkSpeed()
	return best, time < least || set == 1<<kernels.Simple
}

func (t *terms) decide(s *call.Signature) (load plan.Load, each cut, multicast, inPlace bool) {
	load, inPlace = t.choose(s)
	each = t.cutFor(&load, s.Type, pieceBytes(uint64(max(s.Count, 0))*uint64(s.Type.Size()), load.Pieces))
	multicast = countIsAgreed(s) && each.protocol == kernels.Simple && !load.Algorithm.FollowsRoutes() &&
		slices.ContainsFunc(t.infos, func(i rankInfo) bool { return i.inHost != 0 })
	return load, each, multicast, inPlace
}

// decide remembers its latest answers. It needs the device's lock.
func (c *Comm) decide(s *call.Signature) decision {
	const remembered = 1024
	if known, found := c.decisions[*s]; found {
		return known
	}
	load, cut, multicast, inPlace := c.terms.decide(s)
	d := decision{c.programFor(&load, s.Type, multicast), cut, inPlace}
	if len(c.decisions) == remembered {
		clear(c.decisions)
	}
	c.decisions[*s] = d
	return d
}
