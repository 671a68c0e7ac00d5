package monitor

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

func roleOf(kind call.Kind, cuda bool) role {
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

// NoteCaller records that the calling thread is making a call. It is on the data path, and is of use only if thread.Known.
func (m *Monitor) NoteCaller(s *call.Signature) {
	last, id := &m.callers.last[roleOf(s.Kind, s.CUDA)], thread.Current()
	if last.Load() != id {
		last.Store(id)
	}
}

// obstacles returns those of a participant's stalled calls that keep it from making its next call in a role.
//
// That call is expected from the thread that made the last one, or else from the main thread. A thread that waits for another
// thread or process has no obstacles: nothing says which one it waits for, and a wrong guess would fail a correct program.
func (c *callers) obstacles(r role, stalled []stalledCall, parkedFor time.Duration) []stalledCall {
	if !thread.Known {
		return stalled
	}
	expected := c.last[r].Load()
	if !thread.Exists(expected) {
		expected = thread.Main()
	}
	parked := c.observe([]int32{expected, thread.Main()}, parkedFor)
	holdsUp := func(s stalledCall, id int32, parked bool) bool {
		// A parked thread is taken to wait for the futures of the calls that it started.
		return s.occupies(id) || parked && s.caller() == id
	}
	return filter(stalled, func(s stalledCall) bool {
		if holdsUp(s, expected, parked[0]) {
			return true
		}
		if r != cudaCalls {
			return false
		}
		// Calls on CUDA memory can hold each other up in their streams, whichever threads make them. And a framework's worker,
		// such as autograd's, is parked until the main thread gives it work.
		return s.CUDA || parked[0] && holdsUp(s, thread.Main(), parked[1])
	})
}

// observe reports for each thread whether it has been parked for long enough.
func (c *callers) observe(threads []int32, enough time.Duration) (parked []bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, id := range threads {
		parked = append(parked, c.observer.ParkedFor(id) >= enough)
	}
	return parked
}

// caller returns the thread that made the communicator's latest call in this one's role.
func (s stalledCall) caller() int32 {
	return s.monitor.callers.last[roleOf(s.Kind, s.CUDA)].Load()
}

// occupies reports whether a thread waits for the call. goccl cannot see who waits for a stream, where a thread may even spin. It
// assumes that the caller does, and the main thread, for which a framework's workers make their calls.
func (s stalledCall) occupies(id int32) bool {
	if s.CUDA {
		return id == thread.Main() || id == s.caller()
	}
	return slices.Contains(s.Threads, id)
}
