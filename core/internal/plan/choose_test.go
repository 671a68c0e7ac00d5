package plan

import (
	"slices"
	"testing"

	"goccl/core/internal/call"
	"goccl/core/internal/reduce"
)

func floats(kind call.Kind, bytes int) *call.Signature {
	return &call.Signature{Kind: kind, Type: reduce.Float32, Count: int64(bytes / 4)}
}

func estimate(p *Planner, s *call.Signature, name string) Estimate {
	all := p.Estimates(s)
	return all[slices.IndexFunc(all, func(e Estimate) bool { return e.String() == name })]
}

// The figures are the textbook's.
func TestVolumes(t *testing.T) {
	const b = 1 << 24
	halves := &call.Signature{Kind: call.AllReduce, Type: reduce.BFloat16, Count: b / 2}
	for _, c := range []struct {
		hosts    []int32
		anyOrder bool
		call     *call.Signature
		name     string
		crossing float64
	}{
		{inBlocks(8, 1), false, floats(call.AllReduce, b), "ring", 2 * b * 7 / 8},
		{inBlocks(8, 1), false, floats(call.AllReduce, b), "halving", 2 * b * 7 / 8},
		{inBlocks(8, 1), false, floats(call.AllReduce, b), "doubling", 3 * b},
		{inBlocks(9, 1), false, floats(call.AllReduce, b), "tree", 2 * b},
		{inBlocks(8, 1), false, floats(call.AllGather, b), "halving", 7 * b},
		{inBlocks(8, 1), false, floats(call.Broadcast, b), "ring", b},
		{inBlocks(16, 4), false, floats(call.AllReduce, b), "hierarchical halving", 2 * b * 3 / 4},
		{inBlocks(8, 4), false, halves, "hierarchical halving", 1.5 * b}, // partial sums cross as float32
		{inBlocks(8, 4), true, halves, "hierarchical halving", b},
		{placed(8, func(rank int) int { return rank % 2 }), true, floats(call.AllReduce, b), "hierarchical halving", b},
	} {
		if got := estimate(planner(c.hosts, Rules{AnyOrder: c.anyOrder}), c.call, c.name).Crossing; got != c.crossing {
			t.Errorf("%s %v on %v: %v buffers cross, want %v", c.name, c.call, c.hosts, got/b, c.crossing/b)
		}
	}
}

// These are the schedules that were measured to be fastest, on two cores.
func TestRanksThatShareCores(t *testing.T) {
	for _, c := range []struct {
		ranks, bytes int
		want         string
	}{
		{4, 8, Butterfly}, {4, 64 << 10, Direct}, {8, 4 << 10, "binomial"}, {8, 1 << 20, Direct}, {16, 256 << 10, Direct},
		{40, 4 << 10, "binomial"}, {40, 1 << 20, "binomial"}, {40, 16 << 20, "binomial"},
	} {
		cluster := OneHost(c.ranks)
		cluster.Crowding = float64(c.ranks) / 2
		if got := NewPlanner(cluster, Rules{}).Choose(floats(call.AllReduce, c.bytes)).String(); got != c.want {
			t.Errorf("%d ranks take %s for %d bytes, want %s", c.ranks, got, c.bytes, c.want)
		}
	}
}

// Every rank is counted here, not just the model's sample, and over all that it could choose.
func TestConnectionsGrowAsTheLogarithm(t *testing.T) {
	for _, hosts := range [][]int32{inBlocks(256, 1), inBlocks(257, 1), inBlocks(260, 4)} {
		p, peers := planner(hosts, Rules{}), make([]map[int]bool, len(hosts))
		var seen []Shape
		for _, kind := range []call.Kind{call.AllReduce, call.Broadcast, call.Reduce, call.AllGather, call.ReduceScatter} {
			for shift := 2; shift < 34; shift++ {
				if shape := p.Choose(floats(kind, 1<<shift)); !slices.Contains(seen, shape) {
					seen = append(seen, shape)
				}
			}
		}
		for _, shape := range seen {
			for rank, s := range p.schedules(shape) {
				if peers[rank] == nil {
					peers[rank] = map[int]bool{}
				}
				for _, step := range s.Steps {
					for _, o := range slices.Concat(step.From, step.To) {
						if o.Place == Peer && hosts[o.Index] != hosts[rank] {
							peers[rank][o.Index] = true
						}
					}
				}
			}
		}
		for rank, reached := range peers {
			if len(reached) > MostConnections(len(hosts)) {
				t.Fatalf("rank %d of %d talks to %d others for %v", rank, len(hosts), len(reached), seen)
			}
		}
	}
}

func TestChoosingAllocatesNothing(t *testing.T) {
	p, s := planner(inBlocks(8, 2), Rules{}), floats(call.AllReduce, 4)
	if allocations := testing.AllocsPerRun(20, func() { s.Count *= 2; p.Choose(s) }); allocations != 0 {
		t.Error(allocations)
	}
}
