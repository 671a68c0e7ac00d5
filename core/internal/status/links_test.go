package status

import (
	"testing"

	"goccl/core/internal/call"
)

// ringWith has four ranks that each send to both neighbours.
func ringWith(speed func(from, to int) float64, busy float64) (ranks []Rank) {
	for from := range 4 {
		r := Rank{Rank: from}
		for _, to := range []int{(from + 1) % 4, (from + 3) % 4} {
			r.Links = append(r.Links, call.Link{To: to, Speed: speed(from, to), Busy: busy})
		}
		ranks = append(ranks, r)
	}
	return ranks
}

func TestASlowLinkMustBeFarSlowerAndHaveSomeTraffic(t *testing.T) {
	throttled := func(from, to int) float64 { return map[bool]float64{true: 10, false: 100}[from == 2 || to == 2] }
	if slow := FindSlow(LinksOf(ringWith(throttled, 1))); slow == nil || len(slow.Links) != 4 || slow.Rank == nil || *slow.Rank != 2 {
		t.Errorf("got %+v, want the four links of rank 2", slow)
	}
	for name, ranks := range map[string][]Rank{
		"speeds that scatter": ringWith(func(from, _ int) float64 { return float64(60 + 20*from) }, 1),
		"unknown speeds":      ringWith(func(from, _ int) float64 { return float64(100 * (from % 2)) }, 1),
		"little traffic":      ringWith(throttled, 0.01),
	} {
		if slow := FindSlow(LinksOf(ranks)); slow != nil {
			t.Errorf("with %s: %+v", name, slow)
		}
	}
}

// A throttled host also holds up the links that share a rank with its own, so the speeds need not fall into two groups.
func TestLinksOfSpeedsInBetweenDoNotHideASlowOne(t *testing.T) {
	var links []Link
	for _, speed := range []float64{16, 31.9, 72.4, 106, 122, 127} {
		links = append(links, Link{Link: call.Link{Speed: speed, Busy: 1}})
	}
	if slow := FindSlow(links); slow == nil || len(slow.Links) != 2 || slow.Typical != 122 {
		t.Errorf("got %+v, want the slowest two", slow)
	}
}
