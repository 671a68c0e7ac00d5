package monitor

// This file describes a communicator's ranks for `goccl status`.

import (
	"context"
	"strings"
	"time"

	"goccl/core/internal/call"
	"goccl/core/internal/control/wire"
	"goccl/core/internal/fault"
	"goccl/core/internal/status"
)

// Status asks some ranks about themselves. The list may include this one.
func (m *Monitor) Status(ranks []int) status.Comm {
	v := m.View
	ranks = filter(ranks, func(rank int) bool { return rank >= 0 && rank < v.Size })
	described := status.Comm{Job: v.Job, JobName: v.JobName, ID: v.ID, Name: v.Name, Size: v.Size, Ranks: make([]status.Rank, len(ranks))}
	if describe := m.elasticJob.Load(); describe != nil && *describe != nil {
		described.Elastic = (*describe)()
	}
	q := &wire.Question{Kind: &wire.Question_Status{Status: new(wire.Empty)}}
	for i, reply := range v.AskAll(context.Background(), ranks, q) {
		switch theirs := reply.Answer.GetStatus(); {
		case theirs != nil:
			described.Ranks[i] = decodeRank(theirs)
		case v.HasGone(ranks[i]):
			described.Ranks[i] = m.rankIn(status.Gone, ranks[i])
		default:
			described.Ranks[i] = m.rankIn(status.Stopped, ranks[i])
		}
	}
	return described
}

// ShowJob sets the function that describes the elastic job of which this is the communicator. Nil is none.
func (m *Monitor) ShowJob(describe func() *status.Elastic) { m.elasticJob.Store(&describe) }

func (m *Monitor) rankIn(state string, rank int) status.Rank {
	who := m.View.Member(rank)
	return status.Rank{Rank: rank, Host: who.Host, PID: who.PID, State: state}
}

func (m *Monitor) ownStatus() status.Rank {
	r := m.rankIn(status.Busy, m.View.Rank)
	var last []string
	for _, h := range m.Calls.Histories() {
		r.Calls, r.Bytes = r.Calls+h.Calls, r.Bytes+h.Bytes
		r.Leads = append(r.Leads, status.Leads{Leads: h.Leads, From: h.From, Until: h.Until})
		if h.Calls > 0 {
			last = append(last, h.Recent[len(h.Recent)-1].String())
		}
	}
	if !m.View.IsPart { // Its subgroups have the same links.
		r.Links = m.Links.Stats()
	}
	r.Last = strings.Join(last, " and ")
	for _, w := range m.waits() {
		r.State = status.Waiting
		r.Current = append(r.Current, status.Call{Call: w.String(), Age: w.age.Seconds(), WaitsFor: w.peers})
	}
	if err := m.View.Failure(); err != nil {
		r.State, r.Failure = status.Failed, fault.From(err).Message
	}
	return r
}

func encodeRank(r status.Rank) *wire.RankStatus {
	encodeCall := func(c status.Call) *wire.CurrentCall {
		return &wire.CurrentCall{Call: c.Call, AgeSeconds: c.Age, WaitsFor: wire.Int32s(c.WaitsFor)}
	}
	encodeLead := func(l call.Lead) *wire.Lead {
		return &wire.Lead{Seq: l.Seq, ByNs: int64(l.By), IdleNs: int64(l.Idle), Kind: uint32(l.Kind), Root: l.Root}
	}
	encodeLeads := func(l status.Leads) *wire.Leads {
		return &wire.Leads{Leads: wire.Map(l.Leads, encodeLead), From: l.From, Until: l.Until}
	}
	encodeLink := func(l call.Link) *wire.LinkStatus {
		return &wire.LinkStatus{To: int32(l.To), Bytes: l.Bytes, Speed: l.Speed, BusySeconds: l.Busy, RoundTripSeconds: l.RoundTrip,
			Reconnections: int32(l.Reconnections), Paths: int32(l.Paths), Relayed: l.Relayed, Saved: l.Saved}
	}
	return &wire.RankStatus{
		Rank: int32(r.Rank), Host: []byte(r.Host), Pid: int64(r.PID), State: r.State, Failure: []byte(r.Failure), Calls: r.Calls,
		Bytes: r.Bytes, LastCall: r.Last, Current: wire.Map(r.Current, encodeCall), Leads: wire.Map(r.Leads, encodeLeads),
		Links: wire.Map(r.Links, encodeLink),
	}
}

func decodeRank(r *wire.RankStatus) status.Rank {
	decodeCall := func(c *wire.CurrentCall) status.Call {
		waitsFor := append([]int{}, wire.Ints(c.GetWaitsFor())...) // the JSON has an empty list, never null
		return status.Call{Call: c.GetCall(), Age: c.GetAgeSeconds(), WaitsFor: waitsFor}
	}
	decodeLead := func(l *wire.Lead) call.Lead {
		return call.Lead{Seq: l.GetSeq(), By: time.Duration(l.GetByNs()), Idle: time.Duration(l.GetIdleNs()), Kind: call.Kind(l.GetKind()), Root: l.GetRoot()}
	}
	decodeLeads := func(l *wire.Leads) status.Leads {
		return status.Leads{Leads: wire.Map(l.GetLeads(), decodeLead), From: l.GetFrom(), Until: l.GetUntil()}
	}
	decodeLink := func(l *wire.LinkStatus) call.Link {
		return call.Link{To: int(l.GetTo()), Bytes: l.GetBytes(), Speed: l.GetSpeed(), Busy: l.GetBusySeconds(), RoundTrip: l.GetRoundTripSeconds(),
			Reconnections: int(l.GetReconnections()), Paths: int(l.GetPaths()), Relayed: l.GetRelayed(), Saved: l.GetSaved()}
	}
	return status.Rank{
		Rank: int(r.GetRank()), Host: string(r.GetHost()), PID: int(r.GetPid()), State: r.GetState(), Failure: string(r.GetFailure()),
		Calls: r.GetCalls(), Bytes: r.GetBytes(), Last: r.GetLastCall(),
		Current: wire.Map(r.GetCurrent(), decodeCall), Leads: wire.Map(r.GetLeads(), decodeLeads), Links: wire.Map(r.GetLinks(), decodeLink),
	}
}
