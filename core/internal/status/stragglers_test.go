package status

import (
	"reflect"
	"testing"
	"time"

	"goccl/core/internal/call"
)

func TestWhoIsBlamed(t *testing.T) {
	for name, test := range map[string]struct {
		kind  call.Kind
		leads [][3]time.Duration // seconds, by collective and rank
		want  []Straggler
	}{
		"the one that did not wait": {call.AllReduce, [][3]time.Duration{{3, 0, 1}, {2, 1, 2}}, []Straggler{{1, 2, 2, 3}}},
		"two, late together":        {call.Barrier, [][3]time.Duration{{0, 0, 4}}, []Straggler{{0, 1, 1, 2}, {1, 1, 1, 2}}},
		"a late root":               {call.Broadcast, [][3]time.Duration{{0, 0, 4}}, []Straggler{{0, 1, 1, 2}}},
		"not early senders":         {call.Gather, [][3]time.Duration{{4, 0, 0}}, []Straggler{}},
		"a burst on a GPU, once":    {0, [][3]time.Duration{{-1, -1, -5}, {-1, -1, -5}, {-1, -1, -5}}, []Straggler{{2, 1, 3, 4}}},
	} {
		var c Comm
		for rank := range 3 {
			own := Leads{Until: uint64(len(test.leads))}
			for i, leads := range test.leads {
				own.Leads = append(own.Leads, call.Lead{Seq: uint64(i + 1), By: leads[rank] * time.Second, Kind: test.kind})
			}
			c.Ranks = append(c.Ranks, Rank{Rank: rank, Leads: []Leads{own}})
		}
		if got := Merge([]Comm{c})[0].Stragglers; !reflect.DeepEqual(got, test.want) {
			t.Errorf("%s: got %+v", name, got)
		}
	}
}

func TestNeitherASlowLinkNorJitterMakesAStraggler(t *testing.T) {
	for name, test := range map[string]struct {
		leads, idle [3]time.Duration // milliseconds, by rank, in each of 8 collectives
		want        []Straggler
	}{
		"held up by its link":          {[3]time.Duration{900, 900, 400}, [3]time.Duration{20, 20, 20}, []Straggler{}},
		"jitter beside its slow link":  {[3]time.Duration{900, 900, 400}, [3]time.Duration{20, 20, 45}, []Straggler{}},
		"jitter beside long transfers": {[3]time.Duration{550, 550, 525}, [3]time.Duration{20, 20, 45}, []Straggler{}},
		"late beside its slow link":    {[3]time.Duration{900, 900, 400}, [3]time.Duration{20, 20, 270}, []Straggler{{2, 8, 8, 2}}},
		"late in a long step":          {[3]time.Duration{130, 130, 5}, [3]time.Duration{9000, 9000, 9125}, []Straggler{{2, 8, 8, 1}}},
	} {
		var c Comm
		for rank := range 3 {
			own := Leads{Until: 8}
			for seq := range own.Until {
				own.Leads = append(own.Leads, call.Lead{Seq: seq + 1, Kind: call.AllReduce,
					By: test.leads[rank] * time.Millisecond, Idle: test.idle[rank] * time.Millisecond})
			}
			c.Ranks = append(c.Ranks, Rank{Rank: rank, Leads: []Leads{own}})
		}
		if got := Merge([]Comm{c})[0].Stragglers; !reflect.DeepEqual(got, test.want) {
			t.Errorf("%s: got %+v", name, got)
		}
	}
}
