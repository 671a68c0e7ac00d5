package plan

// This file plans calls that involve only some ranks. That needs every host to have the same number of consecutive ranks. GPUs
// use it to do a collective's work inside a host themselves, and leave to the network only what must cross it.

import (
	"slices"

	"goccl/core/internal/call"
	"goccl/core/internal/reduce"
)

// Team is the ranks that run a schedule together.
type Team uint8

// The teams.
const (
	Everyone Team = iota
	Host          // the ranks of one host
	Rail          // the ranks with the same index on each host; a reduction's inputs are the hosts' partial results
)

// RanksInARow is the number of ranks on each host. It is zero unless all hosts have the same number, and each host's ranks are
// consecutive.
func (c *Cluster) RanksInARow() int {
	each := len(c.Hosts) / int(slices.Max(c.Hosts)+1)
	for rank, host := range c.Hosts {
		if int(host) != rank/each {
			return 0
		}
	}
	return each
}

// plannerFor returns the planner of a team. Its ranks are the members' indexes in the team.
func (p *Planner) plannerFor(team Team) *Planner {
	if p.teams[team] == nil {
		cluster, each := p.Cluster, p.RanksInARow()
		cluster.Hosts = make([]int32, each)
		if team == Rail {
			cluster.Hosts = make([]int32, len(p.Hosts)/each)
			for host := range cluster.Hosts {
				cluster.Hosts[host] = int32(host)
			}
		}
		p.teams[team] = NewPlanner(cluster, p.rules)
	}
	return p.teams[team]
}

// ChooseFor is Choose for a team's call, which has no root. Any team but Everyone needs RanksInARow.
func (p *Planner) ChooseFor(team Team, s *call.Signature) Shape {
	if team == Everyone {
		return p.Choose(s)
	}
	shape := p.plannerFor(team).Choose(s)
	shape.Team, shape.Summed = team, team == Rail && call.Reduces(s.Kind) && s.Type != reduce.Accumulator(s.Type)
	return shape
}

// teamSchedule makes a rank's schedule within its team, and then renumbers the peers as ranks of the communicator. Blocks keep
// the team's numbers.
func (p *Planner) teamSchedule(shape Shape, rank int) *Schedule {
	each := p.RanksInARow()
	place, stride := rank%each, 1
	if shape.Team == Rail {
		place, stride = rank/each, each
	}
	s := p.plannerFor(shape.Team).builder(shape).schedule(place, nil)
	rename := func(operands []Operand) []Operand {
		operands = slices.Clone(operands) // steps may share a list
		for i, o := range operands {
			if o.Place == Peer {
				operands[i].Index = rank + (o.Index-place)*stride
			}
		}
		return operands
	}
	for i, step := range s.Steps {
		s.Steps[i].From, s.Steps[i].To = rename(step.From), rename(step.To)
	}
	return s
}

// takeAccumulators rewrites a reduction whose inputs are accumulators.
func (s *Schedule) takeAccumulators(rounded bool) {
	if !rounded {
		s.prescale()
	}
	for i := range s.Steps {
		step := &s.Steps[i]
		step.From = slices.Clone(step.From)
		for j, source := range step.From {
			if source.Place != Input {
				continue
			}
			step.From[j].Partial = true
			if step.Action == Copy {
				step.Action = Finish
			}
		}
	}
}
