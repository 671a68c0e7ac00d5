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
