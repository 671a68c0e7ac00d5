package elastic

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/pkg/errors"

	"goccl/core/internal/control"
	"goccl/core/internal/control/wire"
	"goccl/core/internal/fault"
	"goccl/internal/clock"
)

// Server is a connection to `goccl serve`, for one goroutine.
type Server interface {
	Ask(context.Context, *wire.LeaseRequest) (*wire.LeaseAnswer, error)
	Close()
}

// answerWithin is how long a server has for a request, with its dial.
const answerWithin = 3 * time.Second

// mostAncestors bounds a lineage. A job that changes more often than that between two renewals loses its lease, and joins again.
const mostAncestors = 64

// leaseState is what a worker has last heard of its communicator's lease.
type leaseState uint8

const (
	unheard leaseState = iota
	serverDown
	undecided
	granted
	denied
)

// holder claims the lease for one worker, again and again, from its admission until it leaves. Its methods are safe for concurrent use.
type holder struct {
	stop   context.CancelFunc
	ended  chan struct{}
	urgent chan struct{} // has a value when the claim has changed
	heard  chan struct{} // has a value when a claim has had its answer

	mu         sync.Mutex
	lineage    []string
	minority   bool
	invitation *wire.Invitation
	state      leaseState
	waiting    []uint64
}

func (w *Worker) hold(lineage []string) *holder {
	ctx, stop := context.WithCancel(context.Background())
	h := &holder{stop: stop, ended: make(chan struct{}), urgent: make(chan struct{}, 1), heard: make(chan struct{}, 1), lineage: lineage}
	server, claim := w.Dial(), w.request(wire.LeaseRequest_CLAIM)
	release := w.request(wire.LeaseRequest_RELEASE)
	fault.Go(func(err error) { w.Log.Error(err.Error()) }, func() {
		defer close(h.ended)
		defer server.Close()
		for ctx.Err() == nil {
			wantsTerms := h.renew(ctx, server, claim)
			claim.Terms = nil
			if wantsTerms {
				claim.Terms = []byte(w.Terms)
			}
			select {
			case <-h.urgent:
			case <-time.After(renewEvery):
			case <-ctx.Done():
			}
		}
		brief, cancel := clock.WithTimeout(context.Background(), time.Second)
		defer cancel()
		_, _ = server.Ask(brief, release) // or it expires
	})
	return h
}

func (h *holder) renew(ctx context.Context, server Server, claim *wire.LeaseRequest) (wantsTerms bool) {
	h.mu.Lock()
	claim.Lineage, claim.Minority, claim.Invitation = h.lineage, h.minority, h.invitation
	h.mu.Unlock()
	ctx, cancel := clock.WithTimeout(ctx, answerWithin)
	defer cancel()
	answer, err := server.Ask(ctx, claim)

	h.mu.Lock()
	defer h.mu.Unlock()
	if last(claim.GetLineage()) != last(h.lineage) {
		return false
	}
	switch {
	case errors.Is(err, control.ErrServerDown):
		h.state = serverDown
	case err != nil:
		h.state = unheard
	default:
		h.state = undecided + leaseState(answer.GetDecision())
	}
	h.waiting = answer.GetWaiting()
	notify(h.heard)
	return answer.GetWantsTerms()
}

// moveTo claims the lease for a communicator that descends from the last one.
func (h *holder) moveTo(id string, minority bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.lineage = slices.Concat(h.lineage[max(len(h.lineage)-mostAncestors, 0):], []string{id})
	h.minority, h.state, h.waiting, h.invitation = minority, unheard, nil, nil
	select {
	case <-h.heard:
	default:
	}
	notify(h.urgent)
}

// invite has the server pass an invitation on, until another replaces it. Nil is none.
func (h *holder) invite(invitation *wire.Invitation) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if invitation != nil {
		invitation.Lineage = h.lineage
	}
	h.invitation, h.waiting = invitation, nil
	notify(h.urgent)
}

// awaitAnswer waits a little for the next one.
func (h *holder) awaitAnswer(ctx context.Context) {
	select {
	case <-h.heard:
	case <-time.After(2 * renewEvery):
	case <-ctx.Done():
	}
}

func (h *holder) latest() (v leaseState, waiting []uint64) {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.state, h.waiting
}

func (h *holder) release() {
	h.stop()
	<-h.ended
}

func notify(c chan<- struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}

// HoldsLease asks the server whether a worker, as a Task names it, is still on the side that has the lease. Any goroutine may call it.
func (w *Worker) HoldsLease(ctx context.Context, id uint64) bool {
	server := w.Dial()
	defer server.Close()
	ctx, cancel := clock.WithTimeout(ctx, answerWithin)
	defer cancel()
	for ctx.Err() == nil { // The lease may just have passed to a new communicator, for which the worker has yet to renew it.
		answer, _ := server.Ask(ctx, &wire.LeaseRequest{Kind: wire.LeaseRequest_CHECK, Job: []byte(w.Job), Worker: id})
		if answer.GetDecision() == wire.LeaseAnswer_GRANTED {
			return true
		}
		sleep(ctx, renewEvery)
	}
	return false
}

func sleep(ctx context.Context, d time.Duration) {
	select {
	case <-time.After(d):
	case <-ctx.Done():
	}
}
