package core

// This file explains a call that has waited too long.

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"goccl/core/internal/call"
	"goccl/core/internal/fault"
	"goccl/internal/clock"
)

const (
	maxShown     = 8   // ranks in a report
	maxWaitsTold = 256 // calls in an activity
)

// wait is an unfinished call, as ranks tell each other of it.
type wait struct {
	call.Record
	Comm, Label string
	Age         time.Duration
	Blocks      bool
	Peers       []int   // the first few
	Actors      []actor // theirs
	Meeting     string  `json:",omitempty"` // in place of a call

	needs []int // all of Peers
}

func (w *wait) String() string { return cmp.Or(w.Meeting, w.Record.String()) }

func (c *Comm) waitOf(w call.Waiting, age time.Duration) *wait {
	return c.place(&wait{Record: w.Record, Age: age, Blocks: w.Blocks || w.CUDA}, w.Peers)
}

func (c *Comm) place(w *wait, peers []int) *wait {
	const most = 64
	w.Comm, w.Label, w.Peers, w.needs = c.id, c.label(), []int{}, peers
	for _, rank := range peers[:min(len(peers), most)] {
		w.Peers, w.Actors = append(w.Peers, rank), append(w.Actors, c.actors[rank])
	}
	return w
}

// waits lists the oldest first. Of very many, it keeps those that block a thread before any other.
func (c *Comm) waits() (all []wait) {
	unfinished := c.waiting(nil)
	hasPart, now := hasCUDAPart(unfinished), clock.Now()
	type aged struct {
		*call.Waiting
		age time.Duration
	}
	var calls []aged
	for i, w := range unfinished {
		if w.Relayed && hasPart {
			continue
		}
		var age time.Duration
		if state := c.watchdog.stateOf(w); state != nil {
			age = max(now.Sub(state.since), 0)
		}
		calls = append(calls, aged{&unfinished[i], age})
	}
	slices.SortFunc(calls, func(a, b aged) int {
		return cmp.Or(trueFirst(a.Blocks, b.Blocks), cmp.Compare(b.age, a.age), cmp.Compare(a.ID, b.ID))
	})
	for _, w := range calls[:min(len(calls), 4*maxShown)] {
		all = append(all, *c.waitOf(*w.Waiting, w.age))
	}
	for m := range c.meetings.Range {
		all = append(all, *c.waitAt(m.(*meeting)))
	}
	slices.SortStableFunc(all, func(a, b wait) int { return cmp.Compare(b.Age, a.Age) })
	return all
}

// trueFirst is a comparison for sorting.
func trueFirst(a, b bool) int {
	switch {
	case a == b:
		return 0
	case a:
		return -1
	default:
		return 1
	}
}

// activity is what an actor is doing, in all of its communicators.
type activity struct {
	Waits   []wait
	Calls   uint64 // so far
	Failure string // of a communicator, just now: its calls no longer wait, but may have been the trouble
}

func (c *Comm) activity() *activity {
	a := new(activity)
	if c.dumpDir != "" || c.tracer != nil { // only a stall has anyone ask, and a kill may be next
		fault.Go(c.logPanic, c.leaveEvidence)
	}
	for _, sibling := range c.family() {
		both := sibling.histories()
		a.Waits, a.Calls = append(a.Waits, sibling.waits()...), a.Calls+both[0].Calls+both[1].Calls
		if at := sibling.failedAt.Load(); at != nil && time.Since(*at) < 10*answerWithin {
			a.Failure = "communicator " + sibling.label() + " has just failed there: " + fault.From(sibling.failure.Err()).Message
		}
	}
	if len(a.Waits) > maxWaitsTold {
		slices.SortStableFunc(a.Waits, func(x, y wait) int {
			return cmp.Or(trueFirst(x.Comm == c.id, y.Comm == c.id), trueFirst(x.Blocks, y.Blocks))
		})
		a.Waits = a.Waits[:maxWaitsTold]
	}
	return a
}

// timedOut is the error of a call that has waited for its whole timeout.
func (c *Comm) timedOut(w *wait, timeout time.Duration) error {
	var text string
	if explanations.take() {
		text, _ = c.explain(c.life, w)
	} else {
		for _, rank := range w.Peers[:min(len(w.Peers), maxShown)] {
			text += "\n  waiting for " + c.describe(rank)
		}
	}
	return fault.New(fault.Timeout, "rank %d timed out after %v in %v%s", c.rank, timeout, w.Record, text)
}

// warn reports a stall, unless another rank has reported it or its cause.
func (c *Comm) warn(ctx context.Context, w *wait) {
	holdFor := 5 * w.Age / 2 // the next warning is due at four times the age
	if !call.PointToPoint(w.Kind) && !c.claim(ctx, fmt.Sprint(c.id, w.Seq, w.CUDA, w.Meeting), holdFor) {
		return
	}
	text, cause := c.explain(ctx, w)
	if ctx.Err() == nil && (cause == "" || c.claim(ctx, cause, holdFor)) {
		c.log.Sugar().Warnf("rank %d has waited %v in %v%s", c.rank, w.Age.Round(watchEvery), w, text)
	}
}

// explain says who a call waits for and what they are doing, in indented lines. cause is the same for all the calls that
// one thing holds up, or is empty.
func (c *Comm) explain(ctx context.Context, own *wait) (text, cause string) {
	ctx, cancel := clock.WithTimeout(ctx, 5*answerWithin)
	defer cancel()
	ranks := own.needs
	if own.Seq > 0 {
		ranks = slices.Delete(c.everyone(), c.rank, c.rank+1)
	}
	s := &search{origin: c, ctx: ctx, known: map[actor]*suspect{}}
	var late, arrived []string
	for i, r := range c.askAll(ctx, ranks, question{Activity: true}) {
		if r == nil && ctx.Err() != nil {
			continue
		}
		who := c.suspect(ranks[i], r)
		s.known[c.actors[ranks[i]]] = who
		line := "\n  waiting for " + who.name + ": " + who.doing(own)
		if who.activity != nil && who.activity.Failure == "" {
			line += "; " + r.lastCall()
		}
		needed := slices.Contains(own.Peers, ranks[i])
		if part, _ := who.holds(own); r == nil || part == nil && !r.hasMade(own.Record) {
			late = append(late, line)
			if !needed {
				own.Actors = append(own.Actors, c.actors[ranks[i]])
			}
		} else if needed {
			arrived = append(arrived, line)
		}
	}
	if late == nil {
		late = arrived
	}
	if len(late) > maxShown {
		late = append(late[:maxShown], fmt.Sprintf("\n  and %d more", len(late)-maxShown))
	}
	chain, cause := s.run(own)
	return strings.Join(late, "") + chain, cause
}

// hasMade reports whether the rank has come to a collective.
func (r *report) hasMade(made call.Record) bool {
	issued := r.status(made.CUDA).Issued
	if made.CUDA && r.Relay == nil {
		issued = r.IssuedCUDA
	}
	return made.Seq > 0 && issued >= made.Seq
}
