package core

import (
	"slices"
	"sync"
	"sync/atomic"

	"goccl/internal/clock"
)

// departure is a rank that has gone.
type departure struct {
	rank      int
	farewell  *report // nil if its process ended first
	learnedAt clock.Time
}

// departures lists the ranks that have gone, causes before effects.
type departures struct {
	any atomic.Bool

	mu      sync.Mutex
	list    []departure // only appended to
	awaited int
	onGone  func() // for the awaited rank
}

func (d *departures) add(gone departure) {
	d.mu.Lock()
	defer d.mu.Unlock()
	gone.learnedAt = clock.Now()
	d.list = append(d.list, gone)
	d.any.Store(true)
	if d.onGone != nil && d.awaited == gone.rank {
		d.onGone()
	}
}

func (d *departures) all() []departure {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.list
}

func (d *departures) first(ranks []int) *departure { return firstOf(d.all(), ranks) }

// firstOf returns the earliest departure of any of the ranks, or nil.
func firstOf(list []departure, ranks []int) *departure {
	if i := slices.IndexFunc(list, func(d departure) bool { return slices.Contains(ranks, d.rank) }); i >= 0 {
		return &list[i]
	}
	return nil
}

// firstExit returns the earliest rank to go without a farewell, or nil.
func (d *departures) firstExit() *departure {
	list := d.all()
	if i := slices.IndexFunc(list, func(d departure) bool { return d.farewell == nil }); i >= 0 {
		return &list[i]
	}
	return nil
}

func (d *departures) has(rank int) bool { return d.first([]int{rank}) != nil }

func (d *departures) exited(rank int) bool {
	gone := d.first([]int{rank})
	return gone != nil && gone.farewell == nil
}

// notify calls onGone if rank has gone or goes before stop. One caller at a time may use it.
func (d *departures) notify(rank int, onGone func()) (stop func()) {
	set := func(f func()) {
		d.mu.Lock()
		defer d.mu.Unlock()
		d.awaited, d.onGone = rank, f
	}
	set(onGone)
	if d.has(rank) {
		onGone()
	}
	return func() { set(nil) }
}
