package monitor

// Every frame carries its call's signature, so ranks that disagree usually find out when data meets a call. This file finds those
// that send each other nothing, because each waits for the other.

import (
	"cmp"
	"context"
	"slices"
	"time"

	"goccl/core/internal/call"
	"goccl/core/internal/fault"
	"goccl/core/internal/member"
)

const (
	longestAskInterval = 3 * time.Second      // between the questions about one call
	perQuestion        = 5 * time.Millisecond // stretches that, for each communicator that waits
)

// compareIfDue asks one of a call's peers what it has called. The peers take turns, at intervals that grow with the call's age.
func (m *Monitor) compareIfDue(r *round, c *watchedCall) {
	if !m.Calls.Of(c.CUDA).UsesLinks() || len(c.Peers) == 0 || c.age < c.nextAsk || c.asking.Load() {
		return
	}
	c.nextAsk = c.age + min(max(c.age, Interval), max(longestAskInterval, sharedInterval(perQuestion)))
	rank := c.Peers[(m.View.Rank+c.asks)%len(c.Peers)]
	c.asks++
	if c.Seq == 0 && (!m.Links.IsRemote(rank) || r.asked[rank]) { // for a message, only the state of the link is worth asking
		return
	}
	r.asked[rank] = true
	waiting, state := c.Waiting, c.callState
	state.asking.Store(true)
	fault.Go(m.View.Fail, func() {
		defer state.asking.Store(false)
		m.askInTurn(func(ctx context.Context) {
			if m.stateOf(waiting) == nil { // it finished while the question waited its turn
				return
			}
			if err := m.compareWith(ctx, rank, waiting.Record); err != nil {
				m.View.Fail(err)
			}
		})
	})
}

// compareWith returns an error if a rank has made another call, or if its frames do not get through.
func (m *Monitor) compareWith(ctx context.Context, rank int, made call.Record) error {
	status := m.View.AskCalls(ctx, rank, made.Seq)
	if status == nil {
		return nil
	}
	ours, theirs := m.Calls.Of(made.CUDA), status.Of(made.CUDA)
	allArrived := !m.Links.IsRemote(rank) || !status.Left && ours.TilesFrom(rank) >= theirs.Tiles
	if err := m.failureIn(status); err != nil {
		return err
	}
	if status.LinkError != "" {
		return m.unreachable(rank, m.View.Rank, made, status.LinkError)
	}
	stillNeedsIt := func(w call.Waiting) bool { // a frame may have arrived there, and its acknowledgement be late
		return w.Seq == made.Seq && slices.Contains(w.Peers, rank) && !slices.Contains(w.Leaving, rank)
	}
	// Only a kernel knows what has arrived for it, and it reports data of another call by itself.
	if !made.CUDA && made.Seq > 0 && allArrived && theirs.Completed >= made.Seq && slices.ContainsFunc(ours.Waiting(nil), stillNeedsIt) {
		return call.Unmatched(made, rank, "made another call, which needed nothing from this one; "+status.LastCall())
	}
	return nil
}

// failureIn returns the failure or the disagreement that another rank's status shows, if any. An abort there is no failure here, since
// it harms only the ranks that need that one.
func (m *Monitor) failureIn(status *member.CallStatus) error {
	if status.Failure != nil && status.Failure.Code != fault.Aborted {
		return status.Failure
	}
	return cmp.Or(m.Calls.Host.Compare(&status.Host), m.Calls.CUDA.Compare(&status.CUDA))
}
