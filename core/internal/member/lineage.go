package member

import (
	"cmp"
	"slices"

	"goccl/core/internal/control"
)

// Participant identifies one party across all of its communicators, in each of which it has another rank. It is nearly always a
// process. Ranks that are threads of one process are a participant each, and the communicators derived from theirs inherit that.
type Participant uint64

// Lineage is what a communicator inherits from its parent. It is zero for one that has no parent.
type Lineage struct {
	Participant Participant
	Job         string         // the id of the first ancestor
	JobName     string         // that the user gave it, if any
	Served      control.Served // the `goccl serve` at which the job met, if any

	// The whole job is the communicator that numbers the job's ranks, and its subgroups are parts. Shrinking or growing the whole
	// makes a new whole, which numbers them anew.
	IsPart  bool
	JobRank int32
	Whole   string // names the whole, and lasts through a checkpoint
}

// ForChild is the lineage of a communicator that replaces this one, with more or fewer ranks.
func (l Lineage) ForChild() Lineage {
	if !l.IsPart {
		l.Whole = ""
	}
	return l
}

// ForSubgroup is the lineage of a subgroup with these ranks.
func (v *View) ForSubgroup(ranks []int) Lineage {
	l := v.Lineage
	l.IsPart = l.IsPart || len(ranks) < v.Size || !slices.IsSorted(ranks)
	return l.ForChild()
}

// Complete fills in what a new communicator has not inherited.
func (l Lineage) Complete(id string, rank int, own Participant) Lineage {
	l.Participant, l.Whole = cmp.Or(l.Participant, own), cmp.Or(l.Whole, id)
	if !l.IsPart {
		l.JobRank = int32(rank)
	}
	return l
}

// ParticipantAt is who has a rank.
func (v *View) ParticipantAt(rank int) Participant { return v.attached.Load().peers[rank].Participant }

// RankOf is a participant's rank, or -1 if it is not in the communicator.
func (v *View) RankOf(p Participant) int {
	return slices.IndexFunc(v.attached.Load().peers, func(peer Peer) bool { return peer.Participant == p })
}
