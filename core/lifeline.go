package core

import (
	"slices"
	"time"

	"goccl/core/internal/fault"
)

// A dying rank's lifeline, a robust mutex in shared memory, breaks at once. Its last words may name an earlier cause, but
// travel over the control plane, so they are given this long to arrive.
const lastWordsWithin = 20 * time.Millisecond

// noticeDeaths tells the control plane of broken lifelines. It would learn of those deaths itself, but only after the
// kernel has freed the process's memory.
func noticeDeaths() {
	type death struct {
		comm *Comm
		rank int
	}
	var deaths []death
	living.Lock() // which keeps the links open
	for c := range living.comms {
		for _, rank := range c.nearby {
			if c.links[rank].Dead() && !c.departures.has(rank) {
				deaths = append(deaths, death{c, rank})
			}
		}
	}
	living.Unlock()
	if deaths != nil {
		time.AfterFunc(lastWordsWithin, func() {
			for _, d := range deaths {
				fault.Go(d.comm.fail, func() { d.comm.group.Load().Exited(d.rank) })
			}
		})
	}
}

// checkLifelines serves where the endpoint cannot sleep on them.
func (w *watchdog) checkLifelines() {
	c := w.comm
	if slices.ContainsFunc(c.nearby, func(rank int) bool { return c.links[rank].Dead() && !c.departures.has(rank) }) {
		noticeDeaths()
	}
}
