package monitor

// This file explains a call that has waited too long.

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"goccl/core/internal/call"
	"goccl/core/internal/fault"
	"goccl/core/internal/member"
	"goccl/internal/clock"
)

const maxRanksShown = 8 // in a report

// warnIfDue reports a stall after StallWarning, and again each time that the wait has become four times as long.
func (m *Monitor) warnIfDue(r *round, c *watchedCall) {
	if m.StallWarning <= 0 || c.age < c.nextWarning {
		return
	}
	if !r.warned && explanationLimit.Allow() {
		r.warned = true
		waiting, age := c.Waiting, c.age
		m.View.Go(func() { m.warn(m.View.Life(), m.describeCall(waiting, age)) })
	}
	if !r.warned && (c.Blocks || c.CUDA) {
		return // too many others are being explained, and this one is worth another try
	}
	c.nextWarning *= 4
}

// WatchRendezvous reports a stall if the wait has not been stopped after StallWarning.
func (m *Monitor) WatchRendezvous(ctx context.Context, w *member.Wait) (stop func()) {
	if m.StallWarning <= 0 {
		return func() {}
	}
	timer := clock.AfterFunc(m.StallWarning, func() {
		m.View.Go(func() { m.warn(ctx, m.describeRendezvous(w)) })
	})
	return func() { timer.Stop() }
}

// warn reports a stall, unless another rank has reported it or its cause.
func (m *Monitor) warn(ctx context.Context, w *wait) {
	holdFor := 5 * w.age / 2 // ends before the next warning, which is due at four times the age
	if !call.PointToPoint(w.Kind) && !m.claim(ctx, fmt.Sprint(w.comm, w.Seq, w.CUDA, w.rendezvous), holdFor) {
		return
	}
	text, cause := m.explain(ctx, w)
	if ctx.Err() == nil && (cause == "" || m.claim(ctx, cause, holdFor)) {
		m.View.Log.Sugar().Warnf("rank %d has waited %v in %v%s", m.View.Rank, w.age.Round(Interval), w, text)
	}
}

// timedOut is the error of a call that has waited for its whole timeout.
func (m *Monitor) timedOut(w *wait, timeout time.Duration) error {
	var text string
	if explanationLimit.Allow() {
		text, _ = m.explain(m.View.Life(), w)
	} else {
		for _, rank := range w.peers[:min(len(w.peers), maxRanksShown)] {
			text += "\n  waiting for " + m.View.Describe(rank)
		}
	}
	return fault.New(fault.Timeout, "rank %d timed out after %v in %v%s", m.View.Rank, timeout, w.Record, text)
}

// explain says who a call waits for and what they are doing, in indented lines. It shows the ranks that have not made the call or, if
// all have, those that it waits for directly. cause is equal for all the calls that one thing holds up, or is empty.
func (m *Monitor) explain(ctx context.Context, own *wait) (text, cause string) {
	v := m.View
	ctx, cancel := clock.WithTimeout(ctx, 5*member.AnswerWithin)
	defer cancel()
	ranks := own.allPeers
	if own.Seq > 0 { // any rank can hold up a collective, not just those that send to this one
		ranks = slices.Delete(v.AllRanks(), v.Rank, v.Rank+1)
	}
	graph := &waitGraph{origin: m, known: map[member.Participant]*node{}}
	var late, arrived []string
	for i, reply := range v.AskAll(ctx, ranks, activityQuestion) {
		if reply.Silent() && ctx.Err() != nil {
			continue
		}
		participant, who := v.ParticipantAt(ranks[i]), m.nodeOf(ranks[i], reply)
		graph.known[participant] = who
		line := "\n  waiting for " + who.name + ": " + who.doing(own)
		if who.activity != nil && who.activity.recentFailure == "" {
			line += "; " + who.calls.LastCall()
		}
		direct := slices.Contains(own.peers, ranks[i])
		if who.hasReached(own) {
			if direct {
				arrived = append(arrived, line)
			}
			continue
		}
		late = append(late, line)
		if !direct {
			own.participants = append(own.participants, participant)
		}
	}
	if late == nil {
		late = arrived
	}
	if len(late) > maxRanksShown {
		late = append(late[:maxRanksShown], fmt.Sprintf("\n  and %d more", len(late)-maxRanksShown))
	}
	chain, cause := graph.search(ctx, own)
	return strings.Join(late, "") + chain, cause
}
