package core

// A rank that is blocked in one call may have another thread that will still make the call that its peers wait for. This file
// predicts which thread that would be, and tells whether anything keeps it from coming.

import (
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"goccl/core/internal/call"
	"goccl/core/internal/thread"
)

// role is a set of a communicator's calls that one thread usually makes.
type role int

const (
	hostCollectives role = iota
	hostSends
	hostReceives
	cudaCalls
	roles
)

func roleOf(kind Kind, cuda bool) role {
	switch {
	case cuda:
		return cudaCalls
	case !call.PointToPoint(kind):
		return hostCollectives
	case call.Delivers(kind):
		return hostSends
	default:
		return hostReceives
	}
}

// callers remembers which threads use a communicator. It stays empty in a Go program.
type callers struct {
	last [roles]atomic.Int32 // the thread that made the latest call; zero before the first

	mu       sync.Mutex
	observer thread.Observer
}

func (k *callers) note(s *call.Signature) {
	last, id := &k.last[roleOf(s.Kind, s.CUDA)], thread.Current()
	if last.Load() != id {
		last.Store(id)
	}
}

// obstacles returns those of an actor's stalled calls that keep it from making its next call in a role.
//
// That call is expected from the thread that made the last one, or else from the main thread. A thread that has been parked for
// the given time, on a lock or in a join, waits for another thread: a worker for the main thread, and the main thread for any.
func (k *callers) obstacles(r role, stalled []stalledCall, parkedFor time.Duration) []stalledCall {
	if !thread.Known {
		return stalled
	}
	candidates := []int32{thread.Main()}
	if last := k.last[r].Load(); last != thread.Main() && thread.Exists(last) {
		candidates = []int32{last, thread.Main()}
	}
	parked := k.observe(candidates, parkedFor)
	// Calls on CUDA memory can hold each other up in their streams, whichever threads make them.
	found := filter(stalled, func(s stalledCall) bool { return s.CUDA && r == cudaCalls })
	for i, id := range candidates {
		own := filter(stalled, func(s stalledCall) bool { return s.occupies(id) })
		if len(own) > 0 || !parked[i] {
			own = slices.DeleteFunc(own, func(s stalledCall) bool { return s.CUDA && r == cudaCalls })
			return append(found, own...)
		}
	}
	return stalled
}

// observe reports for each thread whether it has been parked for long enough. It looks at all of them, so that it has seen each
// before when that one's turn comes.
func (k *callers) observe(threads []int32, enough time.Duration) (parked []bool) {
	k.mu.Lock()
	defer k.mu.Unlock()
	for _, id := range threads {
		parked = append(parked, k.observer.ParkedFor(id) >= enough)
	}
	return parked
}

// occupies reports whether a thread waits for the call. goccl cannot see who waits for a stream, where a thread may even spin. It
// assumes that the caller does, and the main thread, for which a framework's workers make their calls.
func (s stalledCall) occupies(id int32) bool {
	if s.CUDA {
		return id == thread.Main() || id == s.comm.watchdog.callers.last[cudaCalls].Load()
	}
	return slices.Contains(s.Threads, id)
}

// filter returns a new slice of the items that keep accepts.
func filter[T any](items []T, keep func(T) bool) (kept []T) {
	for _, item := range items {
		if keep(item) {
			kept = append(kept, item)
		}
	}
	return kept
}
