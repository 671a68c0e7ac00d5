package core

// This file explains a call that has waited too long.

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"goccl/core/internal/call"
	"goccl/core/internal/fault"
)

const maxShown = 8

// wait is an unfinished call, as ranks tell each other of it.
type wait struct {
	call.Record
	Comm, Label string
	Age         time.Duration
	Blocks      bool
	Peers       []int
	Actors      []actor // theirs
}

func (c *Comm) waitOf(w call.Waiting, age time.Duration) wait {
	const most = 64
	told := wait{Record: w.Record, Comm: c.id, Label: c.label(), Age: age, Blocks: w.Blocks || w.CUDA, Peers: []int{}}
	for _, rank := range w.Peers[:min(len(w.Peers), most)] {
		told.Peers, told.Actors = append(told.Peers, rank), append(told.Actors, c.actors[rank])
	}
	return told
}

// waits lists the oldest first.
func (c *Comm) waits() (all []wait) {
	unfinished := c.waiting(nil)
	hasPart := slices.ContainsFunc(unfinished, func(w call.Waiting) bool { return w.CUDA && !w.Relayed })
	for _, w := range unfinished {
		if !w.Relayed || !hasPart {
			all = append(all, c.waitOf(w, c.watchdog.ageOf(w)))
		}
	}
	slices.SortStableFunc(all, func(a, b wait) int { return int(b.Age - a.Age) })
	return all[:min(len(all), 4*maxShown)]
}

// activity is what an actor is doing, in all of its communicators.
type activity struct {
	Waits   []wait
	Calls   uint64 // so far
	Failure string // of a communicator, just now: its calls no longer wait, but may have been the trouble
}

func (c *Comm) activity() *activity {
	a := new(activity)
	for _, sibling := range c.family() {
		both := sibling.histories()
		a.Waits, a.Calls = append(a.Waits, sibling.waits()...), a.Calls+both[0].Calls+both[1].Calls
		if at := sibling.failedAt.Load(); at != nil && time.Since(*at) < 10*answerWithin {
			a.Failure = "communicator " + sibling.label() + " has just failed there: " + fault.From(sibling.failure.Err()).Message
		}
	}
	return a
}

// warn reports a stall, unless another rank has reported it or its cause.
func (c *Comm) warn(waiting call.Waiting, age time.Duration) {
	holdFor := 5 * age / 2 // the next warning is due at four times the age
	if waiting.Seq > 0 && !c.claim(fmt.Sprint(c.id, waiting.Seq, waiting.CUDA), holdFor) {
		return
	}
	text, cause := c.explain(waiting)
	if c.life.Err() == nil && (cause == "" || c.claim(cause, holdFor)) {
		c.log.Sugar().Warnf("rank %d has waited %v in %v%s", c.rank, age.Round(watchEvery), waiting.Record, text)
	}
}

// claim asks the job's arbiter for the right to report something. That is the first rank of the largest communicator who
// answers. Without one, a report too many is better than none.
func (c *Comm) claim(what string, holdFor time.Duration) bool {
	largest := append(c.family(), c)[0]
	for rank, tries := 0, 0; rank < largest.size && tries < 3; rank++ {
		if largest.departures.has(rank) {
			continue
		}
		tries++
		if r := largest.askAll(c.life, []int{rank}, question{Claim: what, HoldFor: holdFor})[0]; r != nil && !r.Left {
			return r.Granted
		}
	}
	return true
}

var claims struct {
	sync.Mutex
	held map[string]bool
}

func grant(what string, holdFor time.Duration) bool {
	claims.Lock()
	defer claims.Unlock()
	if claims.held[what] {
		return false
	} else if claims.held == nil {
		claims.held = map[string]bool{}
	}
	claims.held[what] = true
	time.AfterFunc(holdFor, func() {
		claims.Lock()
		defer claims.Unlock()
		delete(claims.held, what)
	})
	return true
}

// explain says who a call waits for and what they are doing, in indented lines. cause is the same for all the calls that
// one thing holds up, or is empty.
func (c *Comm) explain(waiting call.Waiting) (text, cause string) {
	ctx, cancel := context.WithTimeout(c.life, 5*answerWithin)
	defer cancel()
	own, ranks := c.waitOf(waiting, 0), waiting.Peers
	if waiting.Seq > 0 {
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
		line := "\n  waiting for " + who.name + ": " + who.doing(&own)
		if who.activity != nil && who.activity.Failure == "" {
			line += "; " + r.lastCall()
		}
		needed := slices.Contains(waiting.Peers, ranks[i])
		if r == nil || !r.hasMade(waiting.Record) {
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
	chain, cause := s.run(&own)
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
