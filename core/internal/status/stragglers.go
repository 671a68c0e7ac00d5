package status

import (
	"cmp"
	"maps"
	"slices"
	"time"

	"goccl/core/internal/call"
)

// A rank is late to a collective if the others wait at least minWait on average. It is a straggler if those waits add up to
// minCost, and to both of the shares below.
const (
	minWait = time.Millisecond
	minCost = 50 * time.Millisecond

	// Beside a rank that is really late, the others come last only by chance.
	shareOfCostliest = 0.25
	// Where transfers take long, the scheduler's jitter alone adds up to minCost, but it is not why the job is slow.
	shareOfCollectives = 0.1
)

const unknown = time.Duration(-1)

// Straggler is a rank that came last to some of the recent collectives.
type Straggler struct {
	Rank  int     `json:"rank"`
	Times int     `json:"times_last"`
	Of    int     `json:"collectives"`
	Cost  float64 `json:"seconds_lost"` // by each of the others, on average
}

// collective holds one call's leads, in the order of a list of ranks.
type collective struct {
	kind  call.Kind
	root  int // the root's index in that list, or -1
	leads []time.Duration
	idle  []time.Duration // before the call; unknown for a rank that has no lead
}

// stragglers compares the ranks' leads, and lists those that made the others wait, the costliest first.
func stragglers(all []Rank) []Straggler {
	ranks := slices.DeleteFunc(slices.Clone(all), func(r Rank) bool { return r.Leads == nil })
	found, total := make([]Straggler, len(ranks)), 0
	var inCollectives time.Duration
	for memory := 0; len(ranks) > 1 && !slices.ContainsFunc(ranks, func(r Rank) bool { return memory >= len(r.Leads) }); memory++ {
		collectives, known := collate(ranks, memory)
		total += known
		var began time.Duration
		for _, c := range collectives {
			// Negative leads are the times at which a GPU's ranks arrived, and are turned into waits here. Those ranks' hosts
			// run ahead, so a wait is counted only from the previous call's last arrival. Otherwise one delay would count for
			// every call of a burst.
			if last := -slices.Min(c.leads); last > 0 {
				for i, lead := range c.leads {
					c.leads[i] = last - max(-lead, began)
				}
				began = last
			}
			c.blame(found)
			inCollectives += slices.Max(c.leads)
		}
	}
	for i := range found {
		found[i].Rank, found[i].Of = ranks[i].Rank, total
	}
	least := max(minCost.Seconds(), shareOfCollectives*inCollectives.Seconds())
	for _, s := range found {
		least = max(least, shareOfCostliest*s.Cost)
	}
	found = slices.DeleteFunc(found, func(s Straggler) bool { return s.Cost < least })
	slices.SortStableFunc(found, func(a, b Straggler) int { return cmp.Compare(b.Cost, a.Cost) })
	return found
}

// collate returns, in order, the collectives for which some rank has a lead. It also returns how many collectives all ranks
// still remember.
func collate(ranks []Rank, memory int) (collectives []*collective, known int) {
	from, until := uint64(0), ranks[0].Leads[memory].Until
	for _, r := range ranks {
		from, until = max(from, r.Leads[memory].From), min(until, r.Leads[memory].Until)
	}
	bySeq := map[uint64]*collective{}
	for i, r := range ranks {
		for _, lead := range r.Leads[memory].Leads {
			if lead.Seq <= from || lead.Seq > until {
				continue
			}
			if bySeq[lead.Seq] == nil {
				root := slices.IndexFunc(ranks, func(r Rank) bool { return r.Rank == int(lead.Root) })
				bySeq[lead.Seq] = &collective{lead.Kind, root, make([]time.Duration, len(ranks)), slices.Repeat([]time.Duration{unknown}, len(ranks))}
			}
			bySeq[lead.Seq].leads[i] = lead.By
			if lead.Idle > 0 {
				bySeq[lead.Seq].idle[i] = lead.Idle
			}
		}
	}
	for _, seq := range slices.Sorted(maps.Keys(bySeq)) {
		collectives = append(collectives, bySeq[seq])
	}
	return collectives, int(max(until, from) - from)
}

// blame shares the cost among the ranks that came last.
func (c *collective) blame(found []Straggler) {
	var (
		last   []int
		waited time.Duration
	)
	least := slices.Min(c.leads)
	for i, lead := range c.leads {
		waited += lead - least
		if lead == least {
			last = append(last, i)
		}
	}
	if (c.kind == call.Broadcast || c.kind == call.Scatter) && slices.Contains(last, c.root) {
		last = []int{c.root}
	} else if call.Rooted(c.kind) && len(last) > 1 { // ranks that only send never wait, so the late one cannot be told
		return
	}
	mean := waited / time.Duration(max(len(c.leads)-len(last), 1))
	// A slow link also makes a rank start late, by ending its previous call late. That is not its own time.
	if idle := c.idle[last[0]]; len(last) == 1 && idle != unknown {
		mean = min(mean, idle-max(slices.Min(c.idle), 0))
	}
	if mean >= minWait {
		for _, i := range last {
			found[i].Times++
			found[i].Cost += mean.Seconds() / float64(len(last))
		}
	}
}
