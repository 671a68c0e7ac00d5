package sched

// The cost model. Both ends of a transfer must choose alike, so it looks only at what they agree on. Times are
// microseconds, and speeds are bytes a microsecond.

import (
	"math"

	"goccl/core/internal/call"
	"goccl/core/internal/config"
	"goccl/core/internal/gpu/kernels"
	"goccl/core/internal/reduce"
	"goccl/internal/align"
)

// protocols is a set, with a bit for each.
type protocols uint8

type channelCost struct {
	step, hop float64
	speed     float64 // of reading or writing an operand
	inflation float64 // bytes on the wire for each of data
	grain     uint64  // a smaller tile is not worth a channel
}

// These are fitted to threads on one H200.
var (
	costs = [kernels.Protocols]channelCost{
		kernels.Simple: {step: 2.8, hop: 1.2, speed: 54e3, inflation: 1, grain: 8 << 10},
		kernels.LL:     {step: 2.8, hop: 0.3, speed: 14e3, inflation: 2, grain: 2 << 10},
		kernels.LL128:  {step: 2.8, hop: 0.4, speed: 26e3, inflation: 128.0 / 120, grain: 4 << 10},
	}
	oneShotCost = channelCost{step: 0.6, hop: 0.3, speed: 40e3, inflation: 2, grain: 4 << 10}
)

// handshakeCost is for exchanging addresses. It is above what one GPU showed,
// since between two a call in place crosses the link four times.
const handshakeCost = 6.5

// linkSpeed is a guess from data sheets, but for one GPU's own memory.
func (r *route) linkSpeed() float64 {
	switch r.farthest {
	case config.LOC:
		return 1e6
	case config.NVL:
		return 200e3
	default:
		return 20e3
	}
}

// allowed is the protocols for a kind of call. It is never empty: LL stands in for LL128 where that is not safe.
func (c *endpoint) allowed(kind call.Kind) protocols {
	set := ^protocols(c.banned[kind]) & (1<<kernels.Protocols - 1)
	if !c.route.wholeLines {
		set &^= 1 << kernels.LL128
	}
	if set == 0 {
		return 1 << kernels.LL
	}
	return set
}

// widening is the base-2 logarithm of how much larger than its elements a call's messages are.
func (p *program) widening(t reduce.Type) uint8 {
	if !p.wide {
		return 0
	}
	return kernels.Widening(t)
}

// cut is how one block travels.
type cut struct {
	protocol kernels.Protocol
	tile     uint64 // bytes of the block, a multiple of 16
	time     float64
}

func (c *endpoint) channelsFor(bytes, grain uint64) uint64 {
	return min(max(align.Units(bytes, grain), uint64(c.route.fewest)), uint64(c.route.most))
}

// cutFor finds the fastest way to send a block. It looks at no other block's length, since only two ranks may know this one's.
func (c *endpoint) cutFor(p *program, t reduce.Type, bytes uint64, set protocols) cut {
	l, widening := &c.argument.Layout, p.widening(t)
	best := cut{time: math.Inf(1)}
	for protocol := range kernels.Protocols {
		if set>>protocol&1 == 0 {
			continue
		}
		cost, room := &costs[protocol], l.SlotBytes[protocol]
		if protocol == kernels.LL {
			room /= 2
			if p.oneShot {
				cost = &oneShotCost
			}
		} else if protocol == kernels.LL128 || widening > 0 || p.Prescaled {
			room = l.CellBytes
		}
		channels := c.channelsFor(bytes<<widening, cost.grain)
		rounds := max(align.Units(bytes, channels*uint64(room>>widening)), 1)
		tile := max(align.Up(align.Units(bytes, channels*rounds), 16), 16)
		waits := 1.0 // tiles that go one way follow each other down the path
		if p.Algorithm.Kind != call.Broadcast && p.Algorithm.Kind != call.Reduce {
			waits = float64(rounds)
		}
		time := waits*float64(p.hops)*cost.hop +
			float64(rounds)*(float64(p.steps)*cost.step+float64(p.operands)*float64(tile<<widening)/cost.speed) +
			float64(p.sends)*float64(bytes<<widening)*cost.inflation/c.route.linkSpeed()
		if time < best.time {
			best = cut{protocol, tile, time}
		}
	}
	return best
}

// pieceBytes is the length of all but the last piece of a buffer.
func pieceBytes(bytes uint64, pieces int) uint64 {
	if pieces <= 1 {
		return bytes
	}
	return min(align.Up(align.Units(bytes, uint64(pieces)), 128), bytes)
}

// choose returns the best schedule, and whether the call should try to run in place instead.
func (c *endpoint) choose(made *call.Call, set protocols) (best *program, inPlace bool) {
	longest := uint64(max(made.In.Longest(), made.Out.Longest()) * made.Type.Size())
	least, direct := math.Inf(1), false
	for _, p := range c.candidates(&made.Signature) {
		if time := c.cutFor(p, made.Type, pieceBytes(longest, p.pieces), set).time; time < least {
			best, least = p, time
		}
		direct = direct || !p.Algorithm.FollowsRoutes()
	}
	if !direct || !c.rules.InPlace || set>>kernels.Simple&1 == 0 || !canShare(&made.Signature) {
		return best, false
	}
	share := c.shareBytes(made)
	stride := float64(align.Units(share, c.channelsFor(share, costs[kernels.Simple].grain)))
	time := handshakeCost + float64(2*c.size)*stride/costs[kernels.Simple].speed + float64(c.size-1)*float64(share)/c.route.linkSpeed()
	return best, time < least || set == 1<<kernels.Simple
}
