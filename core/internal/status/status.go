package status

import (
	"cmp"
	"slices"

	"goccl/core/internal/call"
	"goccl/internal/compare"
)

// Version changes when a field is removed or changes its meaning.
const Version = 1

// Answer is a process's reply to a Request.
type Answer struct {
	Version int
	Comms   []Comm
}

// Comm is some of a communicator's ranks.
type Comm struct {
	Job        string      `json:"job"` // the id of the communicator that it descends from
	JobName    string      `json:"job_name,omitempty"`
	ID         string      `json:"id"`
	Name       string      `json:"name"`
	Size       int         `json:"size"`
	Ranks      []Rank      `json:"ranks"`
	Stragglers []Straggler `json:"stragglers"`
	SlowLinks  *SlowLinks  `json:"slow_links,omitempty"`
	Elastic    *Elastic    `json:"elastic,omitempty"`
}

// The states of a rank.
const (
	Busy    = "busy" // no call is unfinished
	Waiting = "waiting"
	Failed  = "failed"
	Stopped = "stopped" // it does not answer
	Gone    = "gone"
)

// Rank is one rank at one moment.
type Rank struct {
	Rank    int         `json:"rank"`
	Host    string      `json:"host"`
	PID     int         `json:"pid"`
	State   string      `json:"state"`
	Failure string      `json:"failure,omitempty"`
	Calls   uint64      `json:"calls"`
	Bytes   uint64      `json:"bytes"`
	Last    string      `json:"last_call,omitempty"`
	Current []Call      `json:"current,omitempty"` // oldest first
	Links   []call.Link `json:"links,omitempty"`

	Leads []Leads `json:"leads,omitempty"` // for each kind of memory; Merge consumes them
}

// Call is an unfinished call.
type Call struct {
	Call     string  `json:"call"`
	Age      float64 `json:"age_seconds"`
	WaitsFor []int   `json:"waits_for"`
}

// Leads is part of a call.History.
type Leads struct {
	Leads       []call.Lead
	From, Until uint64
}

func (r *Rank) answered() bool { return r.State != Stopped && r.State != Gone }

// Merge joins the parts of each communicator, and finds its stragglers and slow links. Where a rank is described twice, its own answer wins
// over a report that it is stopped or gone.
func Merge(parts []Comm) []Comm {
	merged, places := []Comm{}, map[string]int{}
	for _, part := range parts {
		if i, seen := places[part.ID]; seen {
			merged[i].Ranks = append(merged[i].Ranks, part.Ranks...)
			merged[i].Elastic = longerView(merged[i].Elastic, part.Elastic)
		} else {
			places[part.ID] = len(merged)
			merged = append(merged, part)
		}
	}
	for i := range merged {
		c := &merged[i]
		slices.SortStableFunc(c.Ranks, func(a, b Rank) int { return cmp.Or(a.Rank-b.Rank, compare.TrueFirst(a.answered(), b.answered())) })
		c.Ranks = slices.CompactFunc(c.Ranks, func(a, b Rank) bool { return a.Rank == b.Rank })
		c.Stragglers, c.SlowLinks = stragglers(c.Ranks), FindSlow(LinksOf(c.Ranks))
		for j := range c.Ranks {
			c.Ranks[j].Leads = nil
		}
	}
	slices.SortFunc(merged, func(a, b Comm) int {
		return cmp.Or(cmp.Compare(a.Job, b.Job), compare.TrueFirst(a.ID == a.Job, b.ID == b.Job), b.Size-a.Size,
			cmp.Compare(a.Name, b.Name), cmp.Compare(a.ID, b.ID))
	})
	return merged
}
