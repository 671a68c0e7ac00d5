package member

// A rank that meets a failure in one communicator often exits, and the ranks of its other communicators would then blame it. This
// file passes the first failure on to them, so that their errors can name it.

import (
	"slices"
	"sync"
	"time"

	"goccl/core/internal/control"
	"goccl/core/internal/control/wire"
	"goccl/core/internal/fault"
)

var firstCauseLimit RateLimit

// shareAsFirstCause passes a failure on to the ranks of this participant's other communicators. If the failure had a first cause of its
// own, it passes that on instead.
func (v *View) shareAsFirstCause(err *fault.Error) {
	cause := err.FirstCause
	if cause == nil {
		if err.Code == fault.Aborted || err.Code == fault.InvalidUsage { // the program's own choice explains nothing
			return
		}
		cause = &fault.Error{Code: err.Code, Message: v.Label() + ": " + err.Message, Exited: err.Exited}
	}
	if !firstCauseLimit.Allow() { // many have failed just now, and the first of them is the one that matters
		return
	}
	participants := wire.Map(v.attached.Load().peers, func(p Peer) uint64 { return uint64(p.Participant) })
	for _, other := range views.OfParticipant(v.Participant) {
		if c := other.control(); other.Failure() == nil && len(c.RelatedFailures()) < control.MaxRelatedFailures {
			c.ShareRelatedFailure(control.RelatedFailure{Err: cause, Participants: participants, Collectives: other.hooks.Collectives()})
		}
	}
}

// withOwnFailure explains why a rank gave up a rendezvous, if this communicator has just failed: that ends the waits of the ranks
// which hear of it first.
func (v *View) withOwnFailure(lost fault.Error) *fault.Error {
	if lost.FirstCause != nil || len(lost.Exited) > 0 {
		return &lost
	}
	v.awaitLateFailure()
	if failure := v.Failure(); failure != nil && v.FailedWithin(time.Minute) {
		if own := fault.From(failure); own.Code != fault.Aborted && own.Code != fault.InvalidUsage {
			return lost.WithFirstCause(&fault.Error{Code: own.Code, Message: v.Label() + ": " + own.Message, Exited: own.Exited})
		}
	}
	return &lost
}

// awaitLateFailure follows a rendezvous that has lost a rank. The coordinator's answer comes directly, and so can overtake the failure
// that explains it, which passes from neighbour to neighbour.
func (v *View) awaitLateFailure() {
	select {
	case <-v.Life().Done():
	case <-time.After(50 * time.Millisecond):
	}
}

// flushParticipant waits, briefly, until other ranks have heard all that this participant has told them in any communicator.
func (v *View) flushParticipant() {
	var flushing sync.WaitGroup
	for group, h := range control.Unflushed() {
		if other, ok := h.(handler); ok && other.view != v && other.view.Connected() && other.view.Participant == v.Participant {
			flushing.Go(group.Flush)
		}
	}
	if attached := v.attached.Load(); attached != nil {
		attached.Flush()
	}
	flushing.Wait()
}

// FirstCauseOf returns the failure in another communicator that may have made a rank go, or nil. A failure is no cause if the rank had
// no part in it, or if this communicator has long gone on since.
func (v *View) FirstCauseOf(rank int) *fault.Error {
	const maxAge, maxLaterCollectives = time.Minute, 16
	if !v.Connected() {
		return nil
	}
	for _, related := range v.control().RelatedFailures() {
		if slices.Contains(related.Err.Exited, v.Member(rank).PID) { // the rank's own exit came first
			return nil
		}
		recent := time.Since(related.Learned) < maxAge && v.hooks.Collectives() <= related.Collectives+maxLaterCollectives
		if recent && slices.Contains(related.Participants, uint64(v.ParticipantAt(rank))) {
			return related.Err
		}
	}
	return nil
}
