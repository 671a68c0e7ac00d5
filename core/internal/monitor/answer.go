package monitor

import (
	"goccl/core/internal/control/wire"
	"goccl/core/internal/fault"
	"goccl/core/internal/member"
)

// Answer serves another rank's Monitor. It does not block, and returns nil for a question that is not for this package.
func (m *Monitor) Answer(from int, q *wire.Question) *wire.Answer {
	connected := m.View.Connected()
	switch kind := q.GetKind().(type) {
	case *wire.Question_Calls:
		return &wire.Answer{Kind: &wire.Answer_Calls{Calls: m.CallStatus(from, kind.Calls.GetSeq())}}
	case *wire.Question_Activity:
		own := new(activity)
		if connected {
			own = m.activity()
		}
		return &wire.Answer{Kind: &wire.Answer_Activity{Activity: own.encode(m.CallStatus(from, 0))}}
	case *wire.Question_Status:
		if !connected {
			return member.Acknowledgement()
		}
		return &wire.Answer{Kind: &wire.Answer_Status{Status: encodeRank(m.ownStatus())}}
	case *wire.Question_Received:
		return m.received(from)
	case *wire.Question_Exiting:
		m.View.ReportExit(from)
		return member.Acknowledgement()
	case *wire.Question_Clock:
		return &wire.Answer{Kind: &wire.Answer_Clock{Clock: readClock()}}
	case *wire.Question_Claim:
		return &wire.Answer{Kind: &wire.Answer_Granted{Granted: grant(kind.Claim)}}
	case *wire.Question_Probe:
		if connected {
			m.View.Go(func() { m.receiveProbe(kind.Probe) })
		}
		return member.Acknowledgement()
	case *wire.Question_Cycle:
		if connected {
			m.View.Go(func() { m.failAlong(kind.Cycle) })
		}
		return member.Acknowledgement()
	default:
		return nil
	}
}

// CallStatus describes this rank's calls to another, with the collectives up to number seq.
func (m *Monitor) CallStatus(asker int, seq uint64) *wire.CallStatus {
	// Closing is read first. If it is set, the counts that follow include every call.
	s := member.CallStatus{Closing: m.View.Closing()}
	if err := m.Links.Err(asker); err != nil {
		s.LinkError = err.Error()
	}
	s.CUDA, s.Host = m.Calls.CUDA.Status(asker, seq), m.Calls.Host.Status(asker, seq)
	if err := m.View.Failure(); err != nil {
		s.Failure = fault.From(err)
	}
	return s.Encode()
}
