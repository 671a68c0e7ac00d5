package core

import (
	"cmp"
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"goccl/core/internal/call"
	"goccl/core/internal/fault"
	"goccl/internal/clock"
)

const (
	watchEvery = 100 * time.Millisecond
	relaxAfter = 500 * time.Millisecond // rounds are then that far apart: waking is most of what a long wait costs
	askAtMost  = 3 * time.Second        // apart, while a call waits

	// Where very many calls wait, these stretch the intervals above. Each is some fifty times what the work takes.
	perRound    = time.Millisecond      // of any communicator whose calls are old
	perQuestion = 5 * time.Millisecond  // likewise
	perCall     = 10 * time.Microsecond // in one round
)

// watchdog looks after a communicator's waiting calls, outside the data path. It finds lost ranks, cycles and disagreements
// that send no data, warns of stalls and enforces timeouts. Its goroutine runs only while calls wait.
type watchdog struct {
	comm    *Comm
	armed   atomic.Bool
	kicks   chan struct{}
	callers callers

	interval atomic.Int64                          // from the last round to the next
	seen     atomic.Pointer[map[watchKey]*watched] // by the last round; read only

	mu    sync.Mutex // held during a round
	calls []call.Waiting
}

type watchKey struct {
	id   uint64
	cuda bool
}

func keyOf(w call.Waiting) watchKey { return watchKey{w.ID, w.CUDA} }

// watched is what rounds remember of a call. Its age counts from the first that saw it, so that the data path reads no clock.
type watched struct {
	// Any goroutine may use these.
	since    clock.Time
	asking   atomic.Bool // a question about it is under way
	searches searches

	// The watchdog's lock guards the rest. The durations are ages of the call.
	unblocked    time.Duration // when it was last seen on the host with no thread waiting for it
	nextAsk      time.Duration
	nextWarning  time.Duration
	nextReminder time.Duration
	asks         int
	cutSince     clock.Time // when the link to one of its peers was first seen broken
	stray        strayMessage
}

// timeLeft is how long a call that has a timeout may go on waiting. A message's time runs only while a thread waits for it.
func (s *watched) timeLeft(waiting call.Waiting, age time.Duration) time.Duration {
	if call.PointToPoint(waiting.Kind) {
		age -= s.unblocked
	}
	return waiting.Timeout - age
}

// round is what one look at the waiting calls knows about all of them.
type round struct {
	gone    []departure
	inbound map[int]bool // those of them whose frames may be on their way
	broken  []int        // the ranks whose links have failed
	hasPart bool         // some call on CUDA memory can say for whom it waits

	warned          bool         // one report a round is enough
	asked, reminded map[int]bool // and one message of each kind to a rank, about sends and receives
}

// arm never blocks.
func (w *watchdog) arm() {
	if !w.armed.Load() && w.armed.CompareAndSwap(false, true) {
		fault.Go(w.comm.fail, w.run)
	}
}

// kick brings the next round forward.
func (w *watchdog) kick() {
	select {
	case w.kicks <- struct{}{}:
	default:
	}
}

// stop waits out the round in progress. The communicator is dormant, so later ones do nothing.
func (w *watchdog) stop() {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.calls = nil
	w.seen.Store(nil)
}

func (w *watchdog) run() {
	watchdogs.Add(1)
	defer watchdogs.Add(-1)
	defer w.comm.publishStalled(nil)
	timer := clock.NewTimer(watchEvery)
	defer timer.Stop()
	for {
		select {
		case <-timer.C:
		case <-w.kicks:
		case <-w.comm.life.Done():
			return
		}
		if !w.look() {
			// A call that came during that round found the watchdog armed.
			w.armed.Store(false)
			if !w.look() || !w.armed.CompareAndSwap(false, true) {
				return
			}
		}
		timer.Reset(time.Duration(w.interval.Load()))
	}
}

// waiting appends the unfinished calls of every path. It also makes the host paths take in what has arrived.
func (c *Comm) waiting(out []call.Waiting) []call.Waiting {
	out = c.host.Waiting(out)
	if c.relays.Load() {
		out = c.relay.Waiting(out)
	}
	if g := c.gpu.Load(); g != nil && c.failure.Err() == nil {
		out = c.oneSided.Load().Waiting(g.Waiting(out))
	}
	return out
}

// look makes a round, and reports whether there is anything to watch.
func (w *watchdog) look() bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	c := w.comm
	if c.failure.Err() != nil || c.dormant.Load() {
		return false
	}
	r := w.beginRound()
	now := clock.Now()
	seen := make(map[watchKey]*watched, len(w.calls))
	var stalled []stalledCall
	interval := max(watchEvery, sharedInterval(perRound))
	if len(w.calls) > 0 {
		interval = max(interval, relaxAfter)
	}
	for _, waiting := range w.calls {
		state := w.stateOf(waiting)
		if state == nil {
			state = &watched{since: now, nextAsk: watchEvery / 2, nextWarning: c.stallWarning}
		}
		seen[keyOf(waiting)] = state
		age := now.Sub(state.since)
		if !waiting.Blocks && !waiting.CUDA {
			state.unblocked = age
		}
		if err := w.inspect(r, waiting, state, age); err != nil {
			c.fail(err)
			return false
		}
		if age-state.unblocked >= c.cycleLimit()/2 {
			stalled = append(stalled, stalledCall{waiting, c, state, state.since.Add(state.unblocked)})
		}
		interval = min(interval, r.nextLook(waiting, state, age))
	}
	w.interval.Store(int64(max(interval, time.Duration(len(w.calls))*perCall)))
	w.seen.Store(&seen)
	c.publishStalled(stalled)
	return len(w.calls) > 0 || c.gpu.Load().Busy() || c.oneSided.Load().Watched()
}

// beginRound lists the calls in w.calls.
func (w *watchdog) beginRound() *round {
	c := w.comm
	w.checkLifelines()
	// Ranks must be known gone before the calls are listed: only then has all that they sent been counted.
	r := &round{gone: c.departures.all(), asked: map[int]bool{}, reminded: map[int]bool{}}
	r.inbound = c.stillArriving(r.gone)
	if c.closing.Load() && len(r.gone) > 0 {
		c.host.CancelReceives(errDestroyed, func(peer int) bool {
			return peer == AnyRank && c.allOthersIn(r.gone) || firstOf(r.gone, []int{peer}) != nil && !r.inbound[peer]
		})
	}
	w.calls = c.waiting(w.calls[:0])
	if cap(w.calls) > 4*len(w.calls)+maxShown { // a burst of calls must not pin memory for ever
		w.calls = append([]call.Waiting(nil), w.calls...)
	}
	r.broken = c.brokenLinks(w.calls)
	r.hasPart = hasCUDAPart(w.calls)
	return r
}

func hasCUDAPart(calls []call.Waiting) bool {
	return slices.ContainsFunc(calls, func(w call.Waiting) bool { return w.CUDA && !w.Relayed })
}

// nextLook is how soon a call needs another round.
func (r *round) nextLook(waiting call.Waiting, state *watched, age time.Duration) time.Duration {
	switch {
	case age < relaxAfter || len(r.inbound) > 0 || !state.cutSince.IsZero():
		return watchEvery
	case waiting.Timeout > 0:
		return max(watchEvery, min(age, state.timeLeft(waiting, age)))
	default:
		return age
	}
}

// stateOf is nil for a call that the last round did not see.
func (w *watchdog) stateOf(waiting call.Waiting) *watched {
	if seen := w.seen.Load(); seen != nil {
		return (*seen)[keyOf(waiting)]
	}
	return nil
}

// inspect returns the error of a call that cannot finish or must wait no longer.
func (w *watchdog) inspect(r *round, waiting call.Waiting, state *watched, age time.Duration) error {
	c := w.comm
	if err := cmp.Or(c.damagedLink(r, waiting), c.lostPeer(r, waiting, age), c.cutPeer(r, waiting, state)); err != nil {
		return err
	}
	if waiting.Relayed && r.hasPart {
		return nil // the part that waits can say for whom
	}
	if waiting.Timeout > 0 && state.timeLeft(waiting, age) <= 0 {
		return c.timedOut(c.waitOf(waiting, age), waiting.Timeout)
	}
	w.warnIfDue(r, waiting, state, age)
	w.askIfDue(r, waiting, state, age)
	w.remindPeers(r, waiting, state, age)
	return w.checkOtherMemory(waiting, state, age)
}

func (w *watchdog) warnIfDue(r *round, waiting call.Waiting, state *watched, age time.Duration) {
	c := w.comm
	if c.stallWarning <= 0 || age < state.nextWarning {
		return
	}
	if !r.warned && explanations.take() {
		r.warned = true
		fault.Go(c.logPanic, func() { c.warn(c.life, c.waitOf(waiting, age)) })
	} else if !r.warned && (waiting.Blocks || waiting.CUDA) {
		return // too many others are being explained, and this one is worth another try
	}
	state.nextWarning *= 4
}

func (w *watchdog) askIfDue(r *round, waiting call.Waiting, state *watched, age time.Duration) {
	c := w.comm
	if !c.onHostPath(waiting.CUDA) || len(waiting.Peers) == 0 || age < state.nextAsk || state.asking.Load() {
		return
	}
	state.nextAsk = age + min(max(age, watchEvery), max(askAtMost, sharedInterval(perQuestion)))
	rank := waiting.Peers[(c.rank+state.asks)%len(waiting.Peers)]
	state.asks++
	if waiting.Seq == 0 && (c.remote(rank) == nil || r.asked[rank]) {
		return
	}
	r.asked[rank] = true
	state.asking.Store(true)
	fault.Go(c.fail, func() {
		defer state.asking.Store(false)
		c.askInTurn(func(ctx context.Context) {
			if w.stateOf(waiting) != nil { // it may have finished while the question waited its turn
				c.compareWith(ctx, rank, waiting.Record)
			}
		})
	})
}

// compareWith asks a rank that a call waits for what it called, and whether its frames get through. Ranks that share a GPU
// need none of this: there, the last rank to call sees every signature.
func (c *Comm) compareWith(ctx context.Context, rank int, made call.Record) {
	r := c.ask(ctx, rank, question{Seq: made.Seq})
	if r == nil {
		return
	}
	path, theirs := c.path(made.CUDA), r.status(made.CUDA)
	arrived := c.remote(rank) == nil || !r.Left && path.TilesFrom(rank) >= theirs.Tiles // all that it had sent here
	if err := c.judge(r); err != nil {
		c.fail(err)
	} else if r.Cut != "" {
		c.fail(c.unreachable(rank, c.rank, made, r.Cut))
	} else if made.Seq > 0 && arrived && theirs.Completed >= made.Seq && slices.ContainsFunc(path.Waiting(nil), func(w call.Waiting) bool {
		return w.Seq == made.Seq && slices.Contains(w.Peers, rank)
	}) {
		c.fail(call.Unmatched(made, rank, "made another call, which needed nothing from this one; "+r.lastCall()))
	}
}
