package member

import (
	"cmp"
	"maps"
	"slices"
	"sync"
	"time"
)

// Registry lists a value for each of a process's communicators, for work that concerns several of them. The zero value is empty.
type Registry[T any] struct {
	mu     sync.Mutex
	values map[*View]T
}

// Add lists a communicator.
func (r *Registry[T]) Add(v *View, value T) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.values == nil {
		r.values = map[*View]T{}
	}
	r.values[v] = value
}

// Remove reports whether the communicator was listed.
func (r *Registry[T]) Remove(v *View) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	_, listed := r.values[v]
	delete(r.values, v)
	return listed
}

// Len counts the communicators.
func (r *Registry[T]) Len() int {
	r.mu.Lock()
	defer r.mu.Unlock()
	return len(r.values)
}

// Select returns the values of the communicators that keep accepts, largest communicator first. Those may be closed at any time.
func (r *Registry[T]) Select(keep func(*View) bool) []T {
	r.mu.Lock()
	all := maps.Clone(r.values)
	r.mu.Unlock()
	var kept []*View
	for v := range all {
		if keep(v) {
			kept = append(kept, v)
		}
	}
	slices.SortFunc(kept, func(a, b *View) int { return cmp.Or(b.Size-a.Size, cmp.Compare(a.ID, b.ID)) })
	values := make([]T, len(kept))
	for i, v := range kept {
		values[i] = all[v]
	}
	return values
}

// OfParticipant is Select for one participant's communicators.
func (r *Registry[T]) OfParticipant(p Participant) []T {
	return r.Select(func(v *View) bool { return v.Participant == p })
}

// RateLimit bounds how often the process does something that visits all of its communicators, since thousands of them may stall or fail
// at once. It is a token bucket whose price grows with their number. With ten it allows 800 visits at once. With 2,000 it allows
// four, and then two a second. The zero value is ready.
type RateLimit struct {
	mu        sync.Mutex
	paidUntil time.Time
}

// Allow reports whether the caller may go ahead.
func (l *RateLimit) Allow() bool {
	const pricePerComm, credit = 250 * time.Microsecond, 2 * time.Second
	price := time.Duration(Registered()) * pricePerComm

	l.mu.Lock()
	defer l.mu.Unlock()
	debt := max(time.Until(l.paidUntil), 0)
	if debt >= credit {
		return false
	}
	l.paidUntil = time.Now().Add(debt + price)
	return true
}
