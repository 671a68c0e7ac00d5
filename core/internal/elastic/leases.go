package elastic

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"goccl/core/internal/control/wire"
	"goccl/internal/clock"
	"goccl/internal/random"
)

const (
	renewEvery = 250 * time.Millisecond
	leaseFor   = 5 * time.Second

	// A holder that can reach the server is heard within this time, even after a restart.
	heardWithin = 6 * renewEvery

	joinWaits = time.Second // for an invitation, before it is answered with none
)

// Leases has the lease of every elastic job at a server. It stores nothing, since the holders tell a new server who they are.
type Leases struct {
	mu      sync.Mutex
	started clock.Time
	swept   clock.Time
	jobs    map[string]*lease
}

// lease belongs to a communicator, and passes only to one that descends from it, until no worker renews it any more.
type lease struct {
	lineage   []string
	terms     string
	renewed   map[uint64]clock.Time // by worker
	contested clock.Time            // when a minority first claimed it
	waiting   map[uint64]*newcomer
}

type newcomer struct {
	invited chan *wire.Invitation
	terms   string
}

// NewLeases returns those of a server that has just started.
func NewLeases() *Leases { return &Leases{started: clock.Now(), jobs: map[string]*lease{}} }

// Answer is a control.LeaseHandler.
func (s *Leases) Answer(ctx context.Context, r *wire.LeaseRequest) *wire.LeaseAnswer {
	if r.GetKind() == wire.LeaseRequest_JOIN {
		return s.join(ctx, r)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	l := s.leaseOf(r)
	switch _, holds := l.renewed[r.GetWorker()]; {
	case r.GetKind() == wire.LeaseRequest_CLAIM && len(r.GetLineage()) > 0:
		return l.claim(r, s.isNew())
	case r.GetKind() == wire.LeaseRequest_RELEASE:
		delete(l.renewed, r.GetWorker())
	case r.GetKind() == wire.LeaseRequest_CHECK && holds:
		return &wire.LeaseAnswer{Decision: wire.LeaseAnswer_GRANTED}
	}
	return new(wire.LeaseAnswer)
}

// isNew reports whether there may be holders that this server has yet to hear from.
func (s *Leases) isNew() bool { return clock.Since(s.started) < heardWithin }

func (s *Leases) leaseOf(r *wire.LeaseRequest) *lease {
	if s.swept.IsZero() || clock.Since(s.swept) > leaseFor {
		s.swept = clock.Now()
		maps.DeleteFunc(s.jobs, func(_ string, l *lease) bool { return !l.renewedWithin(leaseFor) && len(l.waiting) == 0 })
	}
	name := string(r.GetJob())
	if s.jobs[name] == nil {
		s.jobs[name] = &lease{waiting: map[uint64]*newcomer{}}
	}
	return s.jobs[name]
}

func (l *lease) renewedWithin(d time.Duration) bool {
	for _, at := range l.renewed {
		if clock.Since(at) < d {
			return true
		}
	}
	return false
}

func (l *lease) passTo(lineage []string, worker uint64) {
	l.lineage, l.renewed, l.contested = lineage, map[uint64]clock.Time{worker: clock.Now()}, clock.Time{}
}

func last(lineage []string) string { return lineage[len(lineage)-1] }

func (l *lease) claim(r *wire.LeaseRequest, serverIsNew bool) *wire.LeaseAnswer {
	lineage := r.GetLineage()
	switch {
	case !l.renewedWithin(leaseFor):
		if r.GetMinority() && serverIsNew {
			return new(wire.LeaseAnswer)
		}
		l.terms = ""
		l.passTo(lineage, r.GetWorker())
	case last(lineage) == last(l.lineage):
		l.renewed[r.GetWorker()] = clock.Now()
	case slices.Contains(lineage, last(l.lineage)):
		if r.GetMinority() && l.awaitsMajority(r.GetWorker()) {
			return new(wire.LeaseAnswer)
		}
		l.passTo(lineage, r.GetWorker())
	case slices.Contains(l.lineage, last(lineage)): // This worker has yet to learn whether it is in the new communicator.
		return new(wire.LeaseAnswer)
	default:
		return &wire.LeaseAnswer{Decision: wire.LeaseAnswer_DENIED}
	}
	l.terms = cmp.Or(l.terms, string(r.GetTerms()))
	for _, worker := range r.GetInvitation().GetNewcomers() {
		if a := l.waiting[worker]; a != nil {
			a.invited <- r.GetInvitation()
			delete(l.waiting, worker)
		}
	}
	answer := &wire.LeaseAnswer{Decision: wire.LeaseAnswer_GRANTED, WantsTerms: l.terms == ""}
	for worker, a := range l.waiting {
		if a.terms == l.terms {
			answer.Waiting = append(answer.Waiting, worker)
		}
	}
	return answer
}

// awaitsMajority gives the larger side of a split a short time to claim the lease, if that side can reach the server too.
func (l *lease) awaitsMajority(claimant uint64) bool {
	delete(l.renewed, claimant)
	if l.contested.IsZero() {
		l.contested = clock.Now()
	}
	return l.renewedWithin(heardWithin) && clock.Since(l.contested) < heardWithin
}

func (s *Leases) join(ctx context.Context, r *wire.LeaseRequest) *wire.LeaseAnswer {
	a := &newcomer{invited: make(chan *wire.Invitation, 1), terms: string(r.GetTerms())}
	defer func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		if l := s.leaseOf(r); l.waiting[r.GetWorker()] == a {
			delete(l.waiting, r.GetWorker())
		}
	}()
	const looks = 10
	for range looks {
		if answer := s.consider(r, a); answer != nil {
			return answer
		}
		select {
		case invitation := <-a.invited:
			return &wire.LeaseAnswer{Invitation: invitation}
		case <-time.After(joinWaits / looks):
		case <-ctx.Done():
			return new(wire.LeaseAnswer)
		}
	}
	return new(wire.LeaseAnswer)
}

// consider returns nil if the newcomer must wait. One that finds the lease free gets it, and is invited to start the job.
func (s *Leases) consider(r *wire.LeaseRequest, a *newcomer) *wire.LeaseAnswer {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch l := s.leaseOf(r); {
	case len(a.invited) > 0:
	case !l.renewedWithin(leaseFor) && !s.isNew():
		rendezvous := random.Uint64()
		l.terms = a.terms
		l.passTo([]string{strconv.FormatUint(rendezvous, 16)}, r.GetWorker())
		return &wire.LeaseAnswer{Invitation: &wire.Invitation{Rendezvous: rendezvous, Newcomers: []uint64{r.GetWorker()}, Lineage: l.lineage}}
	case l.renewedWithin(heardWithin) && l.terms != "" && l.terms != a.terms: // A job that has just died refuses nobody.
		return &wire.LeaseAnswer{Refusal: []byte(firstDifference(a.terms, l.terms))}
	default:
		l.waiting[r.GetWorker()] = a
	}
	return nil
}

// firstDifference compares two texts that differ, line by line.
func firstDifference(own, jobs string) string {
	a, b := strings.Split(own, "\n"), strings.Split(jobs, "\n")
	for len(a) > 0 && len(b) > 0 && a[0] == b[0] {
		a, b = a[1:], b[1:]
	}
	first := func(lines []string) string {
		if len(lines) == 0 {
			return "nothing"
		}
		return fmt.Sprintf("%.300q", lines[0])
	}
	return fmt.Sprintf("it has %s where the job has %s", first(a), first(b))
}
