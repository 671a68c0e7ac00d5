package monitor

// This file describes what a participant is waiting for, to a rank that wants to explain a stall.

import (
	"cmp"
	"slices"
	"time"

	"goccl/core/internal/call"
	"goccl/core/internal/control/wire"
	"goccl/core/internal/fault"
	"goccl/core/internal/member"
	"goccl/internal/clock"
	"goccl/internal/compare"
)

// These bound the size of an activity.
const (
	maxPeersInWait     = 64
	maxCallsInComm     = 32
	maxWaitsInActivity = 256
)

// wait is an unfinished call or a wait at a rendezvous, as ranks tell each other of it.
type wait struct {
	call.Record
	rendezvous   string // describes a wait that is not a call
	comm, label  string // its communicator's id, and its name in messages
	age          time.Duration
	blocks       bool                 // a thread or a stream is held up by it
	peers        []int                // the first few ranks that it waits for,
	participants []member.Participant // and who those are

	allPeers []int // known only on the rank that waits
}

func (w *wait) String() string { return cmp.Or(w.rendezvous, w.Record.String()) }

func (m *Monitor) describeCall(w call.Waiting, age time.Duration) *wait {
	return m.withPeers(&wait{Record: w.Record, age: age, blocks: w.Blocks || w.CUDA}, w.Peers)
}

func (m *Monitor) describeRendezvous(w *member.Wait) *wait {
	v := m.View
	peers := filter(w.Ranks, func(rank int) bool {
		return rank >= 0 && rank < v.Size && rank != v.Rank && !(w.Recovery && v.HasGone(rank))
	})
	return m.withPeers(&wait{Record: call.Record{Rank: v.Rank}, rendezvous: w.What, blocks: true, age: clock.Since(w.Since)}, peers)
}

func (m *Monitor) withPeers(w *wait, peers []int) *wait {
	w.comm, w.label, w.allPeers = m.View.ID, m.View.Label(), peers
	w.peers = slices.Clone(peers[:min(len(peers), maxPeersInWait)])
	w.participants = wire.Map(w.peers, m.View.ParticipantAt)
	return w
}

// waits lists this communicator's, oldest first. Of very many calls, it keeps those that block a thread before any other.
func (m *Monitor) waits() (all []*wait) {
	type agedCall struct {
		*call.Waiting
		age time.Duration
	}
	var calls []agedCall
	unfinished := m.waiting()
	now := clock.Now()
	for i, w := range unfinished {
		var age time.Duration
		if state := m.stateOf(w); state != nil {
			age = max(now.Sub(state.since), 0)
		}
		calls = append(calls, agedCall{&unfinished[i], age})
	}
	slices.SortFunc(calls, func(a, b agedCall) int {
		return cmp.Or(compare.TrueFirst(a.Blocks, b.Blocks), cmp.Compare(b.age, a.age), cmp.Compare(a.ID, b.ID))
	})
	for _, c := range calls[:min(len(calls), maxCallsInComm)] {
		all = append(all, m.describeCall(*c.Waiting, c.age))
	}
	for _, w := range m.View.Waits() {
		all = append(all, m.describeRendezvous(w))
	}
	slices.SortStableFunc(all, func(a, b *wait) int { return cmp.Compare(b.age, a.age) })
	return all
}

// activity is what a participant is doing, in all of its communicators.
type activity struct {
	waits []*wait
	calls uint64 // made so far

	// recentFailure tells of a communicator that has just failed there. Its calls no longer wait, but they may have caused the stall.
	recentFailure string
}

func (m *Monitor) activity() *activity {
	if m.DumpDir != "" || m.tracer != nil { // only a stall makes anyone ask, and a kill may be next
		m.View.Go(m.Dump)
	}
	a := new(activity)
	for _, sibling := range m.siblings() {
		a.waits = append(a.waits, sibling.waits()...)
		for _, h := range sibling.Calls.Histories() {
			a.calls += h.Calls
		}
		if v := sibling.View; v.FailedWithin(10 * member.AnswerWithin) {
			a.recentFailure = "communicator " + v.Label() + " has just failed there: " + fault.From(v.Failure()).Message
		}
	}
	if len(a.waits) > maxWaitsInActivity {
		slices.SortStableFunc(a.waits, func(x, y *wait) int {
			return cmp.Or(compare.TrueFirst(x.comm == m.View.ID, y.comm == m.View.ID), compare.TrueFirst(x.blocks, y.blocks))
		})
		a.waits = a.waits[:maxWaitsInActivity]
	}
	return a
}

var activityQuestion = &wire.Question{Kind: &wire.Question_Activity{Activity: new(wire.Empty)}}

func (a *activity) encode(calls *wire.CallStatus) *wire.Activity {
	return &wire.Activity{Waits: wire.Map(a.waits, (*wait).encode), TotalCalls: a.calls, RecentFailure: []byte(a.recentFailure), Calls: calls}
}

func decodeActivity(a *wire.Activity) *activity {
	return &activity{waits: wire.Map(a.GetWaits(), decodeWait), calls: a.GetTotalCalls(), recentFailure: string(a.GetRecentFailure())}
}

func (w *wait) encode() *wire.Wait {
	return &wire.Wait{
		Call: wire.RecordOf(w.Record), Rendezvous: []byte(w.rendezvous), Communicator: w.comm, Label: []byte(w.label),
		AgeNs: int64(w.age), Blocks: w.blocks, Peers: wire.Int32s(w.peers),
		Participants: wire.Map(w.participants, func(p member.Participant) uint64 { return uint64(p) }),
	}
}

func decodeWait(w *wire.Wait) *wait {
	return &wait{
		Record: w.GetCall().Decode(), rendezvous: string(w.GetRendezvous()), comm: w.GetCommunicator(), label: string(w.GetLabel()),
		age: time.Duration(w.GetAgeNs()), blocks: w.GetBlocks(), peers: wire.Ints(w.GetPeers()),
		participants: wire.Map(w.GetParticipants(), func(p uint64) member.Participant { return member.Participant(p) }),
	}
}
