package elastic

import (
	"fmt"
	"slices"
	"sync"
	"time"

	"goccl/core/internal/status"
)

// changesKept is how many a status shows.
const changesKept = 100

// history is what a worker has seen of its job. Its lock is for `goccl status`, which reads it at any time.
type history struct {
	mu   sync.Mutex
	seen status.Elastic

	members []member
	since   time.Time // when it first had leave to go on

	// The time of a step counts once the step is applied. Of a Compute that did not lead to the commit, only the computing counts.
	action    Action
	began     time.Time // that action
	computing time.Duration
	lastBusy  time.Duration
}

type member struct {
	id      uint64
	leaving bool
}

func (h *history) begin(a Action) {
	now := time.Now()
	switch {
	case a == Apply && h.action == Compute:
		h.computing += now.Sub(h.began) - h.lastBusy
	case a == Load || a == Restore:
		h.computing = 0
	}
	h.action, h.began = a, now
}

// end follows a task, of which busy went into computing shards.
func (h *history) end(busy time.Duration) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.action == Compute {
		h.computing, h.lastBusy = h.computing+busy, busy
	}
	if h.action == Apply {
		h.seen.UsefulSeconds += (h.computing + time.Since(h.began)).Seconds()
		h.seen.Seconds, h.computing = time.Since(h.since).Seconds(), 0
		h.seen.Step++
	}
}

func (h *history) noteOwners(step int64, owners []int) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.seen.Step = step
	for i := range h.seen.Workers {
		h.seen.Workers[i].Shards = 0
	}
	for _, owner := range owners {
		h.seen.Workers[owner].Shards++
	}
}

// noteMembers records any change among them, and logs it.
func (h *history) noteMembers(w *Worker, notes []note) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.since.IsZero() {
		h.since = time.Now()
	}
	before, described := h.members, h.seen.Workers
	h.members = make([]member, len(notes))
	for i, n := range notes {
		h.members[i] = member{n.ID, n.Leaving}
	}
	if slices.EqualFunc(before, h.members, func(a, b member) bool { return a.id == b.id }) {
		return
	}
	record := func(what string, who status.Worker) {
		change := status.Change{Time: time.Now(), Step: jobStep(notes), What: what, Host: who.Host, PID: who.PID}
		h.seen.Changes = append(h.seen.Changes[max(len(h.seen.Changes)+1-changesKept, 0):], change)
		h.seen.ChangeCount++
		w.Log.Named("INIT").Info(fmt.Sprintf("step %d: %s the worker with pid %d on %q; there are %d", change.Step, what, who.PID, who.Host, len(notes)))
	}
	isIn := func(members []member, id uint64) bool {
		return slices.ContainsFunc(members, func(m member) bool { return m.id == id })
	}
	for i, m := range before {
		if !isIn(h.members, m.id) {
			record(map[bool]string{true: "left", false: "lost"}[m.leaving], described[i])
		}
	}
	h.seen.Workers = make([]status.Worker, len(notes))
	for i, m := range h.members {
		who := &h.seen.Workers[i]
		who.Host, who.PID = w.comm.Process(i * w.ranksEach)
		if !isIn(before, m.id) && (before != nil || !notes[i].Synced) {
			record("joined", *who)
		}
	}
}

func (h *history) describe() *status.Elastic {
	h.mu.Lock()
	defer h.mu.Unlock()
	seen := h.seen
	seen.Workers, seen.Changes = append([]status.Worker{}, seen.Workers...), append([]status.Change{}, seen.Changes...)
	return &seen
}
