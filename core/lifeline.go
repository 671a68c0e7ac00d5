package core

import (
	"time"

	"goccl/core/internal/fault"
	"goccl/internal/clock"
)

// A dying rank's lifeline, a robust mutex in shared memory, breaks at once. Its last words may name an earlier cause, but
// travel over the control plane, so they are given this long to arrive.
const lastWordsWithin = 20 * time.Millisecond

// noticeDeaths tells the control plane of broken lifelines. It would learn of those deaths itself, but only after the
// kernel has freed the process's memory.
func noticeDeaths() {
	var deaths []death
	living.Lock() // which keeps the links open
	for c := range living.comms {
		deaths = c.deaths(deaths)
	}
	living.Unlock()
	announce(deaths)
}

// death is a rank whose lifeline has broken.
type death struct {
	comm *Comm
	rank int
}

// deaths appends the ranks whose deaths are news. The caller keeps the links open.
func (c *Comm) deaths(out []death) []death {
	for _, rank := range c.nearby {
		if c.links[rank].Dead() && !c.departures.has(rank) {
			out = append(out, death{c, rank})
		}
	}
	return out
}

func announce(deaths []death) {
	if len(deaths) == 0 {
		return
	}
	clock.AfterFunc(lastWordsWithin, func() {
		for _, d := range deaths {
			fault.Go(d.comm.fail, func() { d.comm.group.Load().Exited(d.rank) })
		}
	})
}

// checkLifelines serves where the endpoint cannot sleep on them.
func (w *watchdog) checkLifelines() { announce(w.comm.deaths(nil)) }
