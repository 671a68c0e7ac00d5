package call

import (
	"slices"
	"time"
)

const recordsKept, leadsKept = 64, 256

// Journal is what a rank remembers of its calls on one kind of memory, for dumps and for goccl status. Its size is fixed. It
// has no lock, so its owner must guard it.
type Journal struct {
	calls, bytes uint64
	byKind       [EndKind]uint64
	records      [recordsKept]Record

	leads       []Lead // a ring buffer, once it is full
	oldest      int    // the index of the oldest lead
	droppedUpTo uint64 // the sequence number of the last lead that was overwritten
}

// Lead is how early a rank came to a collective. It has a meaning only when compared with the other ranks' leads for that
// collective.
type Lead struct {
	Seq uint64
	// By is how long the rank waited. A GPU's ranks do not wait on the host, so they give the negative of their time of
	// arrival instead.
	By time.Duration
	// Idle is how long the rank spent outside collectives before this one, or zero if that is unknown. It tells a rank that came
	// late from one that a slow link held up in the collective before.
	Idle time.Duration

	// Kind and Root are needed because, in a collective with a root, a rank that only sends does not wait even if it is early.
	Kind Kind
	Root int32
}

// History is a copy of a Journal.
type History struct {
	Calls, Bytes    uint64
	Sends, Receives uint64
	Recent          []Record // oldest first

	// Leads covers the collectives after From and up to Until. A collective that is not listed had a lead of zero on this
	// rank.
	Leads       []Lead
	From, Until uint64
}

// Add records a call. The caller may fill in the returned record until the next Add.
func (j *Journal) Add(c *Call, rank, ranks int) *Record {
	j.calls++
	j.byKind[c.Kind]++
	j.bytes += uint64(c.Bytes(ranks))
	r := &j.records[j.calls%recordsKept]
	r.Rank, r.Seq = rank, 0
	r.Signature = c.Signature
	return r
}

// Last returns the latest call, or the zero Record before the first.
func (j *Journal) Last() Record { return j.records[j.calls%recordsKept] }

// AddLead records a lead. Leads must be added in the order of their collectives.
func (j *Journal) AddLead(lead Lead) {
	if j.leads == nil {
		j.leads = make([]Lead, 0, leadsKept)
	}
	if len(j.leads) < leadsKept {
		j.leads = append(j.leads, lead)
		return
	}
	j.droppedUpTo = j.leads[j.oldest].Seq
	j.leads[j.oldest] = lead
	j.oldest = (j.oldest + 1) % leadsKept
}

// History copies the journal. until is the sequence number of the last collective whose lead is known.
func (j *Journal) History(until uint64) History {
	h := History{Calls: j.calls, Bytes: j.bytes, Sends: j.byKind[Send], Receives: j.byKind[Recv], From: j.droppedUpTo, Until: until,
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
