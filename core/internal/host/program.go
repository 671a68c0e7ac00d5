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
	steps     []step
	tileBytes int
	weight    weight
	far       []*channel // those that it sends to over a network
	answers   bool       // some step does
}

type step struct {
	*plan.Step
	receives, sends []remote
	reads, writes   []int // indices into From and To
	flushes         bool  // it ends a run of steps that only send, whose frames should not wait while it polls

	sources      []reduce.Source // a reduction's; each run fills in the addresses
	destinations []uintptr
}

// remote is a source or a destination at a peer.
type remote struct {
	*channel
	index   int  // into From or To
	partial bool // a source of accumulators
	answers bool // a destination whose peer is a source too, and whose slot can be the same
}

func (c *Comm) programFor(shape plan.Shape) *program {
	if p := c.programs[shape]; p != nil {
		return p
	}
	p := &program{Schedule: c.planner.Schedule(shape, c.Rank)}
	p.tileBytes = plan.TileBytes(p.Width)
	p.weight = weightOf(p.tileBytes, p.Depth)
	far := map[*channel]bool{}
	for i := range p.Steps {
		s := step{Step: &p.Steps[i]}
		s.receives, s.reads = c.sortOperands(s.From)
		s.sends, s.writes = c.sortOperands(s.To)
		for j, to := range s.sends {
			s.sends[j].answers = to.index < len(s.From) && s.From[to.index] == s.To[to.index]
			p.answers = p.answers || s.sends[j].answers
			if to.port.remote != nil && !far[to.channel] {
				far[to.channel], p.far = true, append(p.far, to.channel)
			}
		}
		s.flushes = len(p.far) > 0 && len(s.receives) > 0 && i > 0 && len(p.steps[i-1].receives) == 0
		c.makeRoomFor(&s)
		p.steps = append(p.steps, s)
	}
	c.programs[shape] = p
	c.Log.Named("TUNING").Info("new schedule", zap.Stringer("collective", shape.Algorithm.Kind),
		zap.Stringer("algorithm", shape), zap.Bool("fixed order", !shape.Loose), zap.Int("connections", len(p.far)))
	return p
}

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

func (c *Comm) sortOperands(operands []plan.Operand) (remotes []remote, locals []int) {
	for i, o := range operands {
		if o.Place == plan.Peer {
			remotes = append(remotes, remote{channel: &c.channels[o.Index], index: i, partial: o.Partial})
		} else {
			locals = append(locals, i)
		}
	}
	return remotes, locals
}
