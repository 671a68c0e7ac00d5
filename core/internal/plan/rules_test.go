// These tests read values of NCCL_ALGO with package config, which imports plan.
package plan_test

import (
	"strings"
	"testing"

	"goccl/core/internal/call"
	"goccl/core/internal/config"
	"goccl/core/internal/plan"
)

func rules(t *testing.T, algo string, reproducible bool) plan.Rules {
	parsed, err := config.ParseAlgo(algo)
	if err != nil {
		t.Fatal(err)
	}
	return plan.RulesOf(parsed, reproducible)
}

func TestNoValueOfAlgoChangesTheOrder(t *testing.T) {
	for where, hosts := range plan.Placements(13) {
		for _, algo := range []string{
			"", "^ring", "nvls", "ring,direct", "hierarchical", "ring", "allreduce:tree", "tree,ring,flat", "ring,hierarchical",
			"^butterfly,doubling,direct,binomial,eighths,halving",
		} {
			allowed := rules(t, algo, true)
			p := plan.PlannerOn(hosts, allowed)
			for kind := call.AllReduce; kind <= call.Barrier; kind++ {
				if call.Reduces(kind) && allowed.OnlyRoutes(kind) {
					t.Fatalf("NCCL_ALGO=%s sends %v along the routes", algo, kind)
				}
				for shift := range 40 {
					if shape := p.Choose(plan.Floats(kind, 1<<shift)); shape.Loose {
						t.Fatalf("%s, NCCL_ALGO=%s: %v of 2^%d bytes runs %v", where, algo, kind, shift, shape)
					}
				}
			}
		}
	}
}

func TestChoices(t *testing.T) {
	for _, c := range []struct {
		hosts []int32
		algo  string
		kind  call.Kind
		bytes int
		want  string
	}{
		{plan.InBlocks(2, 2), "", call.AllReduce, 32 << 10, "butterfly"},
		{plan.InBlocks(2, 2), "", call.AllReduce, 64 << 10, "direct"},
		{plan.InBlocks(8, 8), "", call.AllReduce, 4 << 10, "butterfly"},
		{plan.InBlocks(8, 8), "", call.AllReduce, 1 << 30, "direct"},
		{plan.InBlocks(8, 8), "", call.Broadcast, 4 << 10, "binomial"},
		{plan.InBlocks(8, 8), "", call.Broadcast, 1 << 30, "tree"},
		{plan.InBlocks(4, 1), "", call.AllReduce, 8, "butterfly"},
		{plan.InBlocks(4, 2), "", call.AllReduce, 32 << 20, "hierarchical eighths"},
		{plan.InBlocks(4, 2), "Ring", call.AllReduce, 32 << 20, "hierarchical eighths"},
		{plan.InBlocks(4, 2), "ring,flat", call.AllGather, 32 << 20, "ring"},
		{plan.InBlocks(4, 1), "tree;allgather:PAT", call.AllReduce, 8, "butterfly"},
		{plan.InBlocks(4, 1), "tree;allgather:PAT", call.Broadcast, 8, "tree"},
		{plan.InBlocks(4, 1), "tree;allgather:PAT", call.AllGather, 8, "halving"},
		{plan.InBlocks(4, 1), "CollNet_Direct", call.AllReduce, 8, "butterfly"},
	} {
		if got := plan.PlannerOn(c.hosts, rules(t, c.algo, true)).Choose(plan.Floats(c.kind, c.bytes)).String(); got != c.want {
			t.Errorf("%v of %d bytes on %v with NCCL_ALGO=%s: got %s, want %s", c.kind, c.bytes, c.hosts, c.algo, got, c.want)
		}
	}
}

func TestRingsAndTreesReduceOnceAnyOrderIsAllowed(t *testing.T) {
	for algo, want := range map[string]string{"Ring": "hierarchical ring", "ring,flat": "ring", "flat;allreduce:tree,flat": "tree"} {
		allowed := rules(t, algo, false)
		p := plan.PlannerOn(plan.InBlocks(4, 2), allowed)
		got := p.Choose(plan.Floats(call.AllReduce, 32<<20)).String()
		if got != want || !p.Obeys(call.AllReduce) || !allowed.OnlyRoutes(call.AllReduce) {
			t.Errorf("NCCL_ALGO=%s: got %s, want %s", algo, got, want)
		}
	}
}

// This fails once the table has outgrown the bits of a NameSet.
func TestEveryNameCanBeBannedAlone(t *testing.T) {
	for _, banned := range plan.Names() {
		set := rules(t, "^"+banned, true).Banned[call.AllReduce]
		for _, name := range plan.Names() {
			want := name == banned || banned == "pat" && name == "halving" || strings.HasPrefix(banned, "collnet") && name == plan.CollNet
			if set.Has(name) != want {
				t.Errorf("NCCL_ALGO=^%s bans %s: got %t, want %t", banned, name, !want, want)
			}
		}
	}
}
