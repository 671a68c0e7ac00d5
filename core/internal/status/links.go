package status

import (
	"cmp"
	"slices"

	"goccl/core/internal/call"
)

// Link is one direction between two ranks.
type Link struct {
	From int `json:"from"`
	call.Link
}

// SlowLinks says which links hold a job up.
type SlowLinks struct {
	Links   []Link  `json:"links"`                    // the slowest first
	Rank    *int    `json:"rank,omitempty"`           // the only one that is at an end of them all, if there is such a rank
	Typical float64 `json:"typical_bytes_per_second"` // of the other links
}

// LinksOf lists the ranks' links, the slowest first. Those whose speed is not known come last.
func LinksOf(ranks []Rank) (all []Link) {
	for _, r := range ranks {
		for _, l := range r.Links {
			all = append(all, Link{r.Rank, l})
		}
	}
	slices.SortStableFunc(all, func(a, b Link) int {
		if a.Speed == 0 || b.Speed == 0 {
			return cmp.Compare(b.Speed, a.Speed)
		}
		return cmp.Compare(a.Speed, b.Speed)
	})
	return all
}

// FindSlow takes a list from LinksOf. It returns nil unless some links are far slower than the median of the rest, and have been busy for
// long enough to matter. If the list can be divided so in several places, it takes the widest step between neighbours.
func FindSlow(all []Link) *SlowLinks {
	const slowerBy, leastBusy = 2.5, 0.2
	timed := slices.DeleteFunc(slices.Clone(all), func(l Link) bool { return l.Speed == 0 })
	medianFrom := func(first int) float64 { return timed[(first+len(timed))/2].Speed }
	slow, widest := 0, 1.0
	for i := 1; i < len(timed); i++ {
		last := timed[i-1]
		if step := timed[i].Speed / last.Speed; step > widest && medianFrom(i) > slowerBy*last.Speed && last.Busy >= leastBusy {
			slow, widest = i, step
		}
	}
	if slow == 0 {
		return nil
	}
	found := &SlowLinks{Links: timed[:slow], Typical: medianFrom(slow)}
	common := slices.DeleteFunc([]int{timed[0].From, timed[0].To}, func(rank int) bool {
		return slices.ContainsFunc(found.Links, func(l Link) bool { return l.From != rank && l.To != rank })
	})
	if len(common) == 1 {
		found.Rank = &common[0]
	}
	return found
}
