package monitor

import (
	"cmp"
	"sync"
	"sync/atomic"
	"time"

	"goccl/core/internal/call"
	"goccl/core/internal/fault"
	"goccl/core/internal/member"
	"goccl/internal/clock"
)

const (
	// Interval is the time between rounds while any call is young.
	Interval = 100 * time.Millisecond

	// RelaxedInterval is the time between rounds once all calls are that old. Waking up is most of what a long wait costs.
	RelaxedInterval = 500 * time.Millisecond

	// Where very many calls wait, these stretch the intervals. Each is some fifty times what the work takes.
	perRound = time.Millisecond      // for each communicator whose calls are old
	perCall  = 10 * time.Microsecond // for each call in one round
)

// watchdog is the state of a Monitor's goroutine.
type watchdog struct {
	armed atomic.Bool // the goroutine is running, or must not start
	kicks chan struct{}

	interval atomic.Int64                           // from the last round to the next
	seen     atomic.Pointer[map[callKey]*callState] // by the last round; the map is read only

	mu      sync.Mutex // held during a round
	stopped bool
	calls   []call.Waiting
}

type callKey struct {
	id   uint64
	cuda bool
}

func keyOf(w call.Waiting) callKey { return callKey{w.ID, w.CUDA} }

// callState is what rounds remember of a call. Its age counts from the first round that saw it, so that the data path reads no clock.
type callState struct {
	// Any goroutine may use these.
	since    clock.Time
	asking   atomic.Bool // a question about it is under way
	searches searches

	// The watchdog's lock guards the rest. The durations are ages of the call.
	unblocked       time.Duration // when it was last seen on the host with no thread waiting for it
	nextAsk         time.Duration
	nextWarning     time.Duration
	nextProbe       time.Duration
	asks            int
	linkBrokenSince clock.Time // when the link to one of its peers was first seen broken
	stray           strayMessage
}

// watchedCall is a waiting call as one round sees it.
type watchedCall struct {
	call.Waiting
	*callState
	age time.Duration
}

// timeLeft is how long a call that has a timeout may go on waiting. A message's time runs only while a thread waits for it.
func (w *watchedCall) timeLeft() time.Duration {
	if call.PointToPoint(w.Kind) {
		return w.Timeout - (w.age - w.unblocked)
	}
	return w.Timeout - w.age
}

// round is what one look at the waiting calls knows about all of them.
type round struct {
	gone    member.Departures
	inbound map[int]bool // those of them whose frames may still be on their way
	broken  []int        // the awaited ranks whose links have failed

	warned        bool         // one report a round is enough
	asked, probed map[int]bool // and one message of each kind to a rank, about sends and receives
}

// Arm starts the watchdog unless it is running. An executor calls it when a call may wait for long. It never blocks.
func (m *Monitor) Arm() {
	if w := &m.watchdog; !w.armed.Load() && w.armed.CompareAndSwap(false, true) {
		fault.Go(m.View.Fail, m.run)
	}
}

// Kick brings the next round forward.
func (m *Monitor) Kick() {
	select {
	case m.watchdog.kicks <- struct{}{}:
	default:
	}
}

// Stop waits for the round in progress, and allows no more.
func (m *Monitor) Stop() {
	w := &m.watchdog
	w.mu.Lock()
	defer w.mu.Unlock()
	w.stopped, w.calls = true, nil
	w.armed.Store(true)
	w.seen.Store(nil)
}

func (m *Monitor) run() {
	w := &m.watchdog
	runningWatchdogs.Add(1)
	defer runningWatchdogs.Add(-1)
	defer m.publishStalled(nil)
	timer := clock.NewTimer(Interval)
	defer timer.Stop()
	for {
		select {
		case <-timer.C:
		case <-w.kicks:
		case <-m.View.Life().Done():
			return
		}
		if !m.runRound() {
			// A call that came during that round found the watchdog armed. So disarm first, and then look once more.
			w.armed.Store(false)
			if !m.runRound() || !w.armed.CompareAndSwap(false, true) {
				return
			}
		}
		timer.Reset(time.Duration(w.interval.Load()))
	}
}

// runRound reports whether there is anything left to watch.
func (m *Monitor) runRound() bool {
	w := &m.watchdog
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.stopped || m.View.Failure() != nil {
		return false
	}
	r := m.beginRound()
	now := clock.Now()
	seen := make(map[callKey]*callState, len(w.calls))
	var stalled []stalledCall
	interval := max(Interval, sharedInterval(perRound))
	if len(w.calls) > 0 {
		interval = max(interval, RelaxedInterval)
	}
	for _, waiting := range w.calls {
		c := m.track(waiting, now)
		seen[keyOf(waiting)] = c.callState
		if err := m.inspect(r, &c); err != nil {
			m.View.Fail(err)
			return false
		}
		if c.age-c.unblocked >= m.cycleLimit()/2 {
			stalled = append(stalled, stalledCall{waiting, m, c.callState, c.since.Add(c.unblocked)})
		}
		interval = min(interval, r.nextLook(&c))
	}
	w.interval.Store(int64(max(interval, time.Duration(len(w.calls))*perCall)))
	w.seen.Store(&seen)
	m.publishStalled(stalled)
	return len(w.calls) > 0 || m.Calls.Host.Busy() || m.Calls.CUDA.Busy()
}

// beginRound lists the waiting calls in the watchdog.
func (m *Monitor) beginRound() *round {
	w := &m.watchdog
	m.Links.CheckLiveness()
	// The departures are read before the calls. Only then does the list of calls reflect all that those ranks sent.
	r := &round{gone: m.View.Departures(), asked: map[int]bool{}, probed: map[int]bool{}}
	r.inbound = m.stillArriving(r.gone)
	if m.View.Closing() && len(r.gone) > 0 {
		m.CancelReceives(func(peer int) bool {
			return peer == call.AnyRank && m.allOthersIn(r.gone) || r.gone.Of(peer) != nil && !r.inbound[peer]
		})
	}
	w.calls = m.Calls.Waiting(w.calls[:0])
	if cap(w.calls) > 4*len(w.calls)+8 { // a burst of calls must not pin memory for ever
		w.calls = append([]call.Waiting(nil), w.calls...)
	}
	r.broken = m.brokenLinks(w.calls)
	return r
}

// track joins a call to what earlier rounds know of it.
func (m *Monitor) track(waiting call.Waiting, now clock.Time) watchedCall {
	state := m.stateOf(waiting)
	if state == nil {
		state = &callState{since: now, nextAsk: Interval / 2, nextWarning: m.StallWarning}
	}
	age := now.Sub(state.since)
	if !waiting.Blocks && !waiting.CUDA {
		state.unblocked = age
	}
	return watchedCall{waiting, state, age}
}

// stateOf is nil for a call that the last round did not see.
func (m *Monitor) stateOf(waiting call.Waiting) *callState {
	if seen := m.watchdog.seen.Load(); seen != nil {
		return (*seen)[keyOf(waiting)]
	}
	return nil
}

// Stalled reports whether the last round saw a call that has now waited for StallWarning.
func (m *Monitor) Stalled() bool {
	if seen := m.watchdog.seen.Load(); seen != nil && m.StallWarning > 0 {
		for _, state := range *seen {
			if clock.Since(state.since) >= m.StallWarning {
				return true
			}
		}
	}
	return false
}

// inspect returns the error of a call that cannot finish or must wait no longer.
func (m *Monitor) inspect(r *round, c *watchedCall) error {
	if err := cmp.Or(m.damagedLink(r, c), m.lostPeer(r, c), m.brokenLink(r, c)); err != nil {
		return err
	}
	if c.Timeout > 0 && c.timeLeft() <= 0 {
		return m.timedOut(m.describeCall(c.Waiting, c.age), c.Timeout)
	}
	m.warnIfDue(r, c)
	m.compareIfDue(r, c)
	m.probeIfDue(r, c)
	return m.checkOtherMemory(c)
}

// nextLook is how soon a call needs another round.
func (r *round) nextLook(c *watchedCall) time.Duration {
	switch {
	case c.age < RelaxedInterval || len(r.inbound) > 0 || !c.linkBrokenSince.IsZero():
		return Interval
	case c.CUDA && len(r.gone) > 0: // Its kernel says only between two rounds whether it still needs those ranks.
		return Interval
	case c.Timeout > 0:
		return max(Interval, min(c.age, c.timeLeft()))
	default:
		return c.age
	}
}
