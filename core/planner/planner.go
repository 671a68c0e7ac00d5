package planner

import (
	"cmp"
	"slices"

	"github.com/pkg/errors"

	"goccl/core/internal/call"
	"goccl/core/internal/config"
	"goccl/core/internal/plan"
	"goccl/core/internal/reduce"
)

// MaxRanks is the largest cluster that Weigh takes.
const MaxRanks = 1 << 14

// Question is a call and a cluster.
type Question struct {
	Collective   call.Kind
	Type         reduce.Type
	Bytes        int64 // of the whole buffer, which all-gather and the like split among the ranks
	Ranks        int
	RanksPerHost int
	Interleaved  bool    // ranks are dealt to the hosts in turn, not in blocks
	Link         float64 // bytes a second, into and out of each host
	Latency      float64 // seconds
	TCP          bool    // count headers and the ranks' own work, as at run time; otherwise only the links
	Algo         string  // as NCCL_ALGO
	AnyOrder     bool    // as GOCCL_REPRODUCIBLE=0
}

// Candidate is one way to run the call.
type Candidate struct {
	Algorithm   string  `json:"algorithm"`
	FixedOrder  bool    `json:"fixed_order"`
	Seconds     float64 `json:"seconds"`
	Sent        float64 `json:"bytes_sent_per_rank"` // by the rank that sends most
	Crossing    float64 `json:"bytes_per_host"`      // into or out of the busiest host
	Rounds      int     `json:"rounds"`
	Connections int     `json:"connections"` // to other hosts, of the rank that has most
	Allowed     bool    `json:"allowed"`     // by Algo, AnyOrder and the limit on connections
	Chosen      bool    `json:"chosen"`

	Named         bool `json:"-"` // Algo leaves its algorithm in
	NeedsAnyOrder bool `json:"-"` // it reduces in another order, and the question does not allow that
}

// Weigh returns every candidate, the fastest first. obeyed is false if Algo names none that may run, and so is ignored.
func Weigh(q Question) (all []Candidate, obeyed bool, err error) {
	algo, err := config.ParseAlgo(q.Algo)
	switch {
	case err != nil:
		return nil, false, errors.Wrap(err, "the algorithm")
	case q.Ranks < 1 || q.Ranks > MaxRanks:
		return nil, false, errors.Errorf("a plan has 1 to %d ranks, not %d", MaxRanks, q.Ranks)
	case q.RanksPerHost < 1 || q.RanksPerHost > 1024:
		return nil, false, errors.Errorf("a host has 1 to 1024 ranks, not %d", q.RanksPerHost)
	case q.Collective < call.AllReduce || q.Collective > call.Barrier || q.Type >= reduce.NumTypes:
		return nil, false, errors.Errorf("%v of %v is not a collective", q.Collective, q.Type)
	case q.Bytes < 0 || !(q.Link > 0) || !(q.Latency >= 0):
		return nil, false, errors.New("sizes, speeds and times cannot be negative, and the link needs a speed")
	}
	p := plan.NewPlanner(q.cluster(), plan.RulesOf(algo, !q.AnyOrder))
	s := &call.Signature{Kind: q.Collective, Type: q.Type, Count: q.Bytes / int64(q.Type.Size())}
	if call.SplitsInput(s.Kind) || call.SplitsOutput(s.Kind) {
		s.Count /= int64(q.Ranks)
	} else if s.Kind == call.Barrier {
		s.Count = 0
	}
	chosen := p.Choose(s)
	for _, e := range p.Estimates(s) {
		all = append(all, Candidate{
			Algorithm: e.String(), FixedOrder: !e.Loose, Seconds: e.Seconds, Sent: e.Sent, Crossing: e.Crossing,
			Rounds: e.Rounds, Connections: e.Connections, Allowed: e.Candidate, Chosen: e.Shape == chosen,
			Named: e.Named, NeedsAnyOrder: !e.Permitted,
		})
	}
	slices.SortStableFunc(all, func(a, b Candidate) int { return cmp.Compare(a.Seconds, b.Seconds) })
	return all, p.Obeys(s.Kind), nil
}

func (q *Question) cluster() plan.Cluster {
	c := plan.Cluster{Hosts: make([]int32, q.Ranks), Network: plan.TCP(q.Link), Memory: plan.MemorySpeed}
	c.Network.Latency = q.Latency
	if !q.TCP {
		c.Network.Speed = q.Link
		c.Network.Copying = 0
		c.Memory = 0
		c.Ideal = true
	}
	hosts := (q.Ranks + q.RanksPerHost - 1) / q.RanksPerHost
	for rank := range c.Hosts {
		c.Hosts[rank] = int32(rank / q.RanksPerHost)
		if q.Interleaved {
			c.Hosts[rank] = int32(rank % hosts)
		}
	}
	return c
}
