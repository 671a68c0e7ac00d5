package conn

import (
	"sync"
	"sync/atomic"
	"time"

	"goccl/core/internal/fault"
	"goccl/core/internal/gpu/kernels"
	"goccl/core/internal/gpu/poll"
	"goccl/core/internal/gpu/proxy"
	"goccl/core/internal/gpu/rounds"
)

const (
	// The poller yields for so long after the last sign of work. Then it sleeps for a small part of the time since, which bounds both
	// the delay and the load.
	yieldFor     = time.Millisecond
	idleOverNap  = 64
	longestNap   = 4 * time.Millisecond
	shortestWait = 500 * time.Microsecond // for a timer, which KeepPolling can cut short

	// creditDelay is how long credit waits for a frame to travel with.
	creditDelay = 40 * time.Microsecond

	// While large tiles keep coming, a paused kernel is woken only after a gap this long. Each wake can cost two turns on the GPU.
	streamGap = 150 * time.Microsecond
)

// poller is the state of the goroutine that runs the proxy and listens for bells.
type poller struct {
	running, requested, proxies atomic.Bool
	kicks                       chan struct{}

	mu     sync.Mutex // is held during a pass, so that its memory stays
	bells  []*kernels.Bell
	closed bool
}

func (s *Set) listenTo(bell *kernels.Bell) {
	s.poller.mu.Lock()
	defer s.poller.mu.Unlock()
	s.poller.bells = append(s.poller.bells, bell)
}

func (s *Set) useProxy() { s.poller.proxies.Store(true) }

func (s *Set) stopPoller() {
	s.poller.mu.Lock()
	defer s.poller.mu.Unlock()
	s.poller.closed = true
}

// KeepPolling follows a launch or a capture that needs the proxy, or whose kernel can pause. The poller then runs until the communicator has
// no unfinished call and no graph. It needs no Session.
func (s *Set) KeepPolling() {
	p := &s.poller
	if !p.requested.Load() {
		p.requested.Store(true)
		select {
		case p.kicks <- struct{}{}:
		default:
		}
	}
	if !p.running.Load() && !p.running.Swap(true) {
		fault.Go(s.comm.Fail, s.poll)
	}
}

// Polling reports whether the poller's goroutine exists. It needs no lock.
func (s *Set) Polling() bool { return s.poller.running.Load() }

func (s *Set) poll() {
	p, waker := &s.poller, rounds.WakerOf(s.comm.Device())
	var workedAt, streamedAt time.Time
	var withheld uint8
	for {
		now := time.Now()
		if p.requested.Load() && p.requested.Swap(false) {
			workedAt = now
		}
		idle := now.Sub(workedAt)
		progress, open := s.pass(idle > creditDelay)
		if !open {
			return
		}
		if progress.Streams {
			streamedAt = now
		}
		withheld |= progress.Provided
		provided := withheld
		if now.Sub(streamedAt) < streamGap {
			provided &^= 1 << kernels.Data
		}
		withheld &^= provided
		waker.Ring(provided)
		switch {
		case progress.Moved:
			workedAt = time.Now()
		case idle < yieldFor:
			poll.Yield()
		case progress.OwesCredit || s.mayNeedPolling():
			p.nap(min(idle/idleOverNap, longestNap))
		case s.retire():
			return
		}
	}
}

// pass reports whether the communicator lives on.
func (s *Set) pass(idle bool) (progress proxy.Progress, open bool) {
	p := &s.poller
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.closed || s.comm.Aborted() {
		return progress, false
	}
	if p.proxies.Load() {
		progress = s.Proxy.Pass(idle)
	}
	rung := s.Status.Bell.Answer()
	for _, bell := range p.bells {
		rung |= bell.Answer()
	}
	progress.Moved, progress.Provided = progress.Moved || rung != 0, progress.Provided|rung
	return progress, true
}

func (s *Set) mayNeedPolling() bool { return s.comm.KernelsMayRun() || s.comm.HasGraphs() }

// retire reports whether the poller may end. It first sends the credit that the last kernel has left.
func (s *Set) retire() bool {
	p := &s.poller
	if progress, open := s.pass(true); progress.Moved || progress.OwesCredit || !open {
		rounds.WakerOf(s.comm.Device()).Ring(progress.Provided)
		return !open
	}
	p.running.Store(false)
	return !p.requested.Load() || p.running.Swap(true) // A call may have come just now.
}

func (p *poller) nap(length time.Duration) {
	if length < shortestWait {
		poll.Sleep(length)
		return
	}
	timer := time.NewTimer(length)
	defer timer.Stop()
	select {
	case <-p.kicks:
	case <-timer.C:
	}
}
