package monitor

// This file is the last look at a rank's calls, as it destroys the communicator.

import (
	"context"
	"math"
	"slices"
	"time"

	"goccl/core/internal/backoff"
	"goccl/core/internal/call"
	"goccl/core/internal/fault"
	"goccl/core/internal/member"
	"goccl/internal/clock"
)

const (
	// ReceiveWithin is how long Drain waits for a receive's message.
	ReceiveWithin = time.Second

	// confirmWithin is how long it waits for other ranks to match this one's last calls.
	confirmWithin = 30 * time.Second
)

// Drain waits for the unfinished calls, and checks that the ranks agreed on the last ones. If not, it fails the communicator. The View
// must be closing.
func (m *Monitor) Drain() {
	m.finishCalls()
	m.confirmLastCalls(false)
	if m.Calls.CUDA.UsesLinks() {
		m.confirmLastCalls(true)
	}
	m.awaitDelivery(m.unconfirmed())
}

// finishCalls waits for unfinished calls and launched graphs, but not for messages that can no longer be matched.
func (m *Monitor) finishCalls() {
	var pace backoff.Backoff
	for start := clock.Now(); ; {
		waiting := m.waiting()
		if len(waiting) == 0 && !m.ReplaysQueued() || !pace.Wait(m.View.Life()) {
			return
		}
		m.Arm()
		if clock.Since(start) > ReceiveWithin {
			m.CancelReceives(func(int) bool { return true })
			m.checkUnmatchedSend()
			m.checkUnmatchedCUDAMessage(waiting)
		}
	}
}

// makesNoMore reports whether a rank's counts of calls on one kind of memory are final.
func makesNoMore(s *member.CallStatus, cuda bool) bool { return s.Closing && !s.Of(cuda).PendingOthers }

func (m *Monitor) askCallsBriefly(rank int) *member.CallStatus {
	ctx, cancel := clock.WithTimeout(m.View.Life(), member.AnswerWithin)
	defer cancel()
	return m.View.AskCalls(ctx, rank, 0)
}

// checkUnmatchedSend fails the communicator if a send of host memory waits for a rank that is destroying it too.
func (m *Monitor) checkUnmatchedSend() {
	v, calls := m.View, m.Calls.Host
	unmatched := calls.Status(v.Rank, 0).Unmatched
	if unmatched == nil || unmatched.Kind != call.Send {
		return
	}
	peer := int(unmatched.Root)
	sent := calls.Status(peer, 0).Sent
	if theirs := m.askCallsBriefly(peer); theirs != nil && theirs.Closing && !theirs.Left && theirs.Host.Matched < sent {
		v.Fail(fault.New(fault.Mismatch, "rank %d is destroying the communicator without having received rank %d's %v",
			peer, v.Rank, unmatched).WithFirstCause(v.FirstCauseOf(peer)))
	}
}

// checkUnmatchedCUDAMessage fails the communicator if a message's peer is destroying it too, and has made no matching call. A stream
// may be waiting for that message, so it cannot be cancelled as a receive on the host is.
func (m *Monitor) checkUnmatchedCUDAMessage(waiting []call.Waiting) {
	v := m.View
	first := slices.IndexFunc(waiting, func(w call.Waiting) bool { return w.Alone })
	if first < 0 {
		return
	}
	made, peer := waiting[first], int(waiting[first].Root)
	status := m.askCallsBriefly(peer)
	if status == nil || !status.Closing || status.Left || status.CUDA.PendingSends {
		return
	}
	own, theirs := m.Calls.CUDA.Status(peer, 0), &status.CUDA
	matches := func(r call.Record) bool { return call.Answers(r.Kind, made.Kind) && r.Tag == made.Tag }
	endedThere := made.Kind == call.Recv && theirs.Sent > own.Matched || made.Kind == call.Send && theirs.Matched > own.Sent
	if endedThere || slices.ContainsFunc(theirs.Messages, matches) {
		return
	}
	if slices.ContainsFunc(m.waiting(), func(w call.Waiting) bool { return w.ID == made.ID && w.Alone }) {
		v.Fail(fault.New(fault.Mismatch, "rank %d is destroying the communicator without having matched rank %d's %v",
			peer, v.Rank, made.Record).WithFirstCause(v.FirstCauseOf(peer)))
	}
}

// confirmLastCalls finds the disagreements that would otherwise show only at a later call. A rank that only sent, as the root of a
// broadcast does, has heard from nobody. Comparing with the two neighbouring ranks is enough: if any two ranks differ, so do two
// neighbours.
func (m *Monitor) confirmLastCalls(cuda bool) {
	v, calls := m.View, m.Calls.Of(cuda)
	ctx, cancel := clock.WithTimeout(v.Life(), confirmWithin)
	defer cancel()
	neighbours := []int{(v.Rank + 1) % v.Size, (v.Rank + v.Size - 1) % v.Size}
	for _, rank := range slices.Compact(slices.Sorted(slices.Values(append(calls.Correspondents(), neighbours...)))) {
		own := calls.Status(rank, math.MaxUint64)
		var last call.Record
		if n := len(own.Recent); n > 0 && slices.Contains(neighbours, rank) && call.Rooted(own.Recent[n-1].Kind) {
			last = own.Recent[n-1]
		}
		if rank != v.Rank && (last.Seq > 0 || own.Sent > 0) {
			m.confirm(ctx, rank, cuda, last, own.Sent)
		}
	}
	m.waiting() // checks what has arrived meanwhile
}

// confirm waits until a rank has made the collective last, if there is one, and has received the messages that were sent to it.
func (m *Monitor) confirm(ctx context.Context, rank int, cuda bool, last call.Record, sent uint64) {
	v := m.View
	var pace backoff.Backoff
	for {
		status := v.AskCalls(ctx, rank, last.Seq)
		if status == nil { // it has exited or stopped, so nothing more can be learned
			return
		}
		if err := m.failureIn(status); err != nil {
			v.Fail(err)
			return
		}
		switch theirs, final := status.Of(cuda), makesNoMore(status, cuda); {
		case theirs.Issued < last.Seq && final:
			err := call.Unmatched(last, rank, "destroyed the communicator without making that call")
			v.Fail(fault.From(err).WithFirstCause(v.FirstCauseOf(rank)))
		case theirs.Matched < sent && final && !status.Left:
			v.Log.Sugar().Warnf("rank %d never received %d of this rank's messages", rank, sent-theirs.Matched)
		case final || status.Left || theirs.Issued >= last.Seq && theirs.Matched >= sent:
		case pace.Wait(ctx):
			continue
		case v.Life().Err() == nil:
			v.Log.Sugar().Warnf("destroying the communicator, though %s has not matched this rank's last calls", v.Describe(rank))
		}
		return
	}
}
