package host

import (
	"go.uber.org/zap"

	"goccl/core/internal/plan"
	"goccl/core/internal/reduce"
	"goccl/transport"
)

// program is a schedule whose operands are sorted by where they lie, so that running it decides little.
type program struct {
	*plan.Schedule
	steps       []step
	tileBytes   int
	weight      weight
	lanes       int
	sources     []*channel // from which it receives; listed only on a long link
	remotePeers []*channel // the channels on which it sends over a network
	reusesSlot  bool       // some step sends in a slot that it has received
}

type step struct {
	*plan.Step
	receives, sends []peerOperand
	reads, writes   []int // indices into From and To
	flushes         bool  // the step before it only sends, and those frames should leave before this one polls

	// See reference.go.
	referable   bool         // a copy that may send references
	referent    plan.Operand // the block that they point into
	onlyReader  bool         // its one peer is all that reads this input
	answeredIn  *step        // which receives the result for this input from the same peer; or nil
	mayBeAnswer bool         // it is such a step, so its peer may have written the tile already
	answer      plan.Operand // the output block of that tile

	sources      []reduce.Source // a reduction's; each run fills in the addresses
	destinations []uintptr
}

// peerOperand is a source or a destination at a peer.
type peerOperand struct {
	*channel
	index      int     // into From or To
	partial    bool    // a source of accumulators
	reusesSlot bool    // a destination whose peer is a source too, so that one slot can serve both
	getsResult bool    // a destination whose peer is a source of the final result
	by         carrier // of a destination, for the tile in hand
}

// carrier is how a tile gets to a peer.
type carrier uint8

const (
	byNewSlot    carrier = iota
	byReusedSlot         // in which the peer's own tile came
	byReference
	byAnswer // written where the peer's reference asked for it
)

// programFor returns this rank's program for a shape, which it makes at first use.
func (c *Comm) programFor(shape plan.Shape) *program {
	if p := c.programs[shape]; p != nil {
		return p
	}
	p := &program{Schedule: c.planner.Schedule(shape, c.Rank)}
	p.tileBytes = plan.TileBytes(p.Width)
	window := max(windowTiles, 2*p.Depth)
	p.lanes = c.laneCount
	if c.long {
		window = max(longWindowTiles, 2*p.Depth)
		p.lanes = min(p.lanes, max(mostEarlyBytes/(window*p.tileBytes), plan.Lanes))
	}
	p.weight = weightOf(p.tileBytes, window)
	listed, isSource := map[*channel]bool{}, map[*channel]bool{}
	for i := range p.Steps {
		s := step{Step: &p.Steps[i]}
		s.receives, s.reads = c.sortOperands(s.From)
		s.sends, s.writes = c.sortOperands(s.To)
		for _, from := range s.receives {
			if c.long && !isSource[from.channel] && from.channel != c.servers {
				isSource[from.channel], p.sources = true, append(p.sources, from.channel)
			}
		}
		for j, to := range s.sends {
			s.sends[j].reusesSlot = to.index < len(s.From) && s.From[to.index] == s.To[to.index]
			p.reusesSlot = p.reusesSlot || s.sends[j].reusesSlot
			if to.port.remote != nil && !listed[to.channel] {
				listed[to.channel] = true
				p.remotePeers = append(p.remotePeers, to.channel)
			}
		}
		s.flushes = len(p.remotePeers) > 0 && len(s.receives) > 0 && i > 0 && len(p.steps[i-1].receives) == 0
		c.makeRoomFor(&s)
		p.steps = append(p.steps, s)
	}
	p.findReferable(shape)
	c.programs[shape] = p
	c.Log.Named("TUNING").Info("new schedule", zap.Stringer("collective", shape.Algorithm.Kind),
		zap.Stringer("algorithm", shape), zap.Bool("fixed order", !shape.Loose), zap.Int("connections", len(p.remotePeers)))
	return p
}

// makeRoomFor allocates all that running the step needs, so that running it allocates nothing.
func (c *Comm) makeRoomFor(s *step) {
	if most := max(len(s.receives), len(s.sends)); len(c.slots) < most {
		c.slots, c.frames = make([]transport.Slot, most), make([]transport.Frame, most)
	}
	if s.Action != plan.Copy {
		s.sources, s.destinations = make([]reduce.Source, len(s.From)), make([]uintptr, len(s.To))
		for i, o := range s.From {
			s.sources[i].Partial = o.Partial
		}
	}
}

func (c *Comm) sortOperands(operands []plan.Operand) (remotes []peerOperand, locals []int) {
	for i, o := range operands {
		if o.Place == plan.Peer {
			c.channelTo(o.Index).needLanes(c.laneCount)
			remotes = append(remotes, peerOperand{channel: c.channelTo(o.Index), index: i, partial: o.Partial})
		} else {
			locals = append(locals, i)
		}
	}
	return remotes, locals
}
