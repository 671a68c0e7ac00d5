package member

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"

	"goccl/core/internal/control/wire"
	"goccl/core/internal/fault"
	"goccl/internal/clock"
)

// Departure is a rank that has gone: it has left the communicator, or its process has exited.
type Departure struct {
	Rank      int
	Final     *FinalStatus // nil if it exited
	LearnedAt clock.Time
}

// FinalStatus is what a rank told the others as it left. It is read only.
type FinalStatus struct {
	Calls *CallStatus
	Votes map[string]*wire.Vote // by agreement
}

// Departures is a list in the order in which they were learned, which puts causes before effects. It is read only.
type Departures []Departure

// Of returns a rank's departure, or nil.
func (list Departures) Of(rank int) *Departure {
	return list.first(func(d Departure) bool { return d.Rank == rank })
}

// FirstExit returns the earliest rank to go without leaving, or nil.
func (list Departures) FirstExit() *Departure {
	return list.first(func(d Departure) bool { return d.Final == nil })
}

func (list Departures) first(match func(Departure) bool) *Departure {
	if i := slices.IndexFunc(list, match); i >= 0 {
		return &list[i]
	}
	return nil
}

type departures struct {
	any atomic.Bool // lets each call skip the lock

	mu      sync.Mutex
	list    Departures // only appended to
	awaited int
	onGone  func() // for the awaited rank
}

func (d *departures) add(rank int, final *FinalStatus) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.list = append(d.list, Departure{rank, final, clock.Now()})
	d.any.Store(true)
	if d.onGone != nil && d.awaited == rank {
		d.onGone()
	}
}

func (d *departures) await(rank int, onGone func()) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.awaited, d.onGone = rank, onGone
}

// AnyGone reports whether Departures has any. It is cheap enough for the data path.
func (v *View) AnyGone() bool { return v.departures.any.Load() }

// Departures lists the ranks that have gone so far.
func (v *View) Departures() Departures {
	v.departures.mu.Lock()
	defer v.departures.mu.Unlock()
	return v.departures.list
}

// HasGone reports whether a rank has left or exited.
func (v *View) HasGone(rank int) bool { return v.Departures().Of(rank) != nil }

// Exited reports whether a rank has gone without leaving. On another host that may be an inference: see SeenToExit.
func (v *View) Exited(rank int) bool {
	d := v.Departures().Of(rank)
	return d != nil && d.Final == nil
}

// DepartedAt is when this rank learned that another had gone, or zero. orderly says that it destroyed a healthy communicator.
func (v *View) DepartedAt(rank int) (at clock.Time, orderly bool) {
	d := v.Departures().Of(rank)
	if d == nil {
		return at, false
	}
	return d.LearnedAt, d.Final != nil && d.Final.Calls.Failure == nil
}

// SeenToExit reports whether a rank's process is known to have ended, by evidence that a broken network cannot produce.
func (v *View) SeenToExit(rank int) bool { return v.control().SeenToExit(rank) }

// Unresponsive reports whether a rank has been given up on, though it may be alive.
func (v *View) Unresponsive(rank int) bool { return v.control().Unresponsive(rank) }

// ReportExit tells every rank that one's process is ending. It does not block.
func (v *View) ReportExit(rank int) { fault.Go(v.Fail, func() { v.control().Exited(rank) }) }

// UntilGone returns a context that ends with ctx, or when a rank goes. Only one may be in use at a time.
func (v *View) UntilGone(ctx context.Context, rank int) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancelCause(ctx)
	gone := func() { cancel(fault.New(fault.RankLost, "it has gone")) }
	v.departures.await(rank, gone)
	if v.HasGone(rank) {
		gone()
	}
	return ctx, func() {
		v.departures.await(rank, nil)
		cancel(nil)
	}
}
