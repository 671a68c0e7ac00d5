package plan

import (
	"slices"
	"strings"
	"testing"

	"goccl/core/internal/call"
)

func TestPXNIsRightWhereverTheRanksAre(t *testing.T) {
	shape := named(call.AllToAll, PXN)
	for ranks := 1; ranks <= 33; ranks++ {
		for where, hosts := range placements(ranks) {
			if _, err := Check(shape, planner(hosts, Rules{}).schedules(shape)); err != nil {
				t.Fatalf("%d ranks, %s: %v", ranks, where, err)
			}
		}
	}
}

func TestPXNStaysOnItsRail(t *testing.T) {
	const each = 4
	for rank, s := range planner(inBlocks(24, each), Rules{}).schedules(named(call.AllToAll, PXN)) {
		for _, step := range s.Steps {
			for _, o := range slices.Concat(step.From, step.To) {
				if o.Place == Peer && o.Index/each != rank/each && o.Index%each != rank%each {
					t.Fatalf("rank %d has %v", rank, step)
				}
			}
		}
	}
}

func TestTheCheckerWantsBothEndsOfAForwardedBlockMarked(t *testing.T) {
	shape := named(call.AllToAll, PXN)
	all := planner(inBlocks(4, 2), Rules{}).schedules(shape)
	for _, step := range all[0].Steps {
		step.To[0].Forwarded = false
	}
	if _, err := Check(shape, all); err == nil || !strings.Contains(err.Error(), "passed on") {
		t.Error(err)
	}
}

func TestNarrowSchedulesKeepTheOrder(t *testing.T) {
	const most = 2
	for _, a := range algorithms {
		for _, hosts := range [][]int32{inBlocks(7, 7), inBlocks(11, 11), inBlocks(11, 5)} {
			for _, shape := range variants(a, hosts, true) {
				all := planner(hosts, Rules{}).schedules(shape)
				for _, s := range all {
					s.Narrow(most)
					s.Wide = true
					if slices.ContainsFunc(s.Steps, func(step Step) bool { return len(step.From) > most || len(step.To) > most }) {
						t.Fatalf("%#v is too wide:\n%v", shape, s)
					}
				}
				if ordered, err := Check(shape, all); err != nil || !ordered && !shape.Loose {
					t.Fatalf("%v, %#v: ordered %t; error %v", hosts, shape, ordered, err)
				}
			}
		}
	}
}
