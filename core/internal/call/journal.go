package call

import (
	"slices"
	"time"
)

const recordsKept, leadsKept = 64, 256

// Journal is what a rank remembers of its calls on one kind of memory. Its size is fixed, and its owner guards it.
type Journal struct {
	calls, bytes uint64
	byKind       [EndKind]uint64
	records      [recordsKept]Record

	leads     []Lead // a ring, once it is full
	oldest    int
	forgotten uint64 // the last sequence number to leave it
}

// Lead is how early a rank came to a collective. Only its differences from other ranks' leads mean anything.
type Lead struct {
	Seq uint64
	By  time.Duration // how long it waited; if negative, minus the time at which it came

	// In a collective with a root, a rank may not wait though it is early.
	Kind Kind
	Root int32
}

// History is a copy of a Journal.
type History struct {
	Calls, Bytes    uint64
	Sends, Receives uint64
	Recent          []Record // oldest first

	// Leads has the collectives after From and up to Until. One that all ranks
	// leave out went smoothly; one that only some do had a lead of zero there.
	Leads       []Lead
	From, Until uint64
}

// Add returns the call's record, which lasts until the next Add.
func (j *Journal) Add(c *Call, rank, ranks int) *Record {
	j.calls++
	j.byKind[c.Kind]++
	j.bytes += uint64(c.Bytes(ranks))
	r := &j.records[j.calls%recordsKept]
	r.Rank, r.Seq = rank, 0
	r.Signature = c.Signature
	return r
}

// Last is zero before the first call.
func (j *Journal) Last() Record { return j.records[j.calls%recordsKept] }

// AddLead takes leads in the order of their collectives.
func (j *Journal) AddLead(lead Lead) {
	switch {
	case len(j.leads) < leadsKept:
		if j.leads == nil {
			j.leads = make([]Lead, 0, leadsKept)
		}
		j.leads = append(j.leads, lead)
	default:
		j.forgotten, j.leads[j.oldest] = j.leads[j.oldest].Seq, lead
		j.oldest = (j.oldest + 1) % leadsKept
	}
}

// History takes the last collective whose lead is known.
func (j *Journal) History(until uint64) History {
	h := History{Calls: j.calls, Bytes: j.bytes, Sends: j.byKind[Send], Receives: j.byKind[Recv], From: j.forgotten, Until: until,
		Leads: slices.Concat(j.leads[j.oldest:], j.leads[:j.oldest])}
	for i := j.calls - min(j.calls, recordsKept) + 1; i <= j.calls; i++ {
		h.Recent = append(h.Recent, j.records[i%recordsKept])
	}
	return h
}

// Bytes is the size of the call's larger buffer.
func (c *Call) Bytes(ranks int) int {
	if c.In.List == nil && c.Out.List == nil && !SplitsInput(c.Kind) && !SplitsOutput(c.Kind) && c.Kind != WaitSignal {
		return int(c.Count) * c.Type.Size()
	}
	return max(c.In.total(SplitsInput(c.Kind), ranks), c.Out.total(SplitsOutput(c.Kind), ranks)) * c.Type.Size()
}

func (s *Side) total(split bool, ranks int) int {
	count := s.First.Count
	if split {
		count *= ranks
	}
	for _, b := range s.List {
		count += b.Count
	}
	return count
}
