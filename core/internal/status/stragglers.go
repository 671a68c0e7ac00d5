package status

import (
	"cmp"
	"slices"
	"time"
)

// noticeable is the least that the others must have waited for a rank to count as late.
const noticeable = time.Millisecond

// Straggler is a rank that came last to some of the recent collectives.
type Straggler struct {
	Rank  int     `json:"rank"`
	Times int     `json:"times_last"`
	Of    int     `json:"collectives"`
	Cost  float64 `json:"seconds_lost"` // by each of the others, on average
}

// stragglers lists the costliest first.
func stragglers(all []Rank) []Straggler {
	ranks := slices.DeleteFunc(slices.Clone(all), func(r Rank) bool { return r.Leads == nil })
	found, collectives := make([]Straggler, len(ranks)), 0
	for memory := 0; len(ranks) > 1 && !slices.ContainsFunc(ranks, func(r Rank) bool { return memory >= len(r.Leads) }); memory++ {
		from, until := uint64(0), ranks[0].Leads[memory].Until
		for _, r := range ranks {
			from, until = max(from, r.Leads[memory].From), min(until, r.Leads[memory].Until)
		}
		collectives += int(max(until, from) - from)
		leads := map[uint64][]time.Duration{}
		for i, r := range ranks {
			for _, lead := range r.Leads[memory].Leads {
				if lead.Seq > from && lead.Seq <= until {
					if leads[lead.Seq] == nil {
						leads[lead.Seq] = make([]time.Duration, len(ranks))
					}
					leads[lead.Seq][i] = lead.By
				}
			}
		}
		for _, one := range leads {
			blame(found, one)
		}
	}
	for i := range found {
		found[i].Rank, found[i].Of = ranks[i].Rank, collectives
	}
	found = slices.DeleteFunc(found, func(s Straggler) bool { return s.Times == 0 })
	slices.SortStableFunc(found, func(a, b Straggler) int { return cmp.Compare(b.Cost, a.Cost) })
	return found
}

// blame shares one collective's cost among the ranks that came last.
func blame(tally []Straggler, leads []time.Duration) {
	var (
		last   []int
		waited time.Duration
	)
	least := slices.Min(leads)
	for i, lead := range leads {
		if waited += lead - least; lead == least {
			last = append(last, i)
		}
	}
	if mean := waited / time.Duration(max(len(leads)-len(last), 1)); mean >= noticeable {
		for _, i := range last {
			tally[i].Times++
			tally[i].Cost += mean.Seconds() / float64(len(last))
		}
	}
}
