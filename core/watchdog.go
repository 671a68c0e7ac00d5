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
)

const (
	watchEvery = 100 * time.Millisecond
	relaxAfter = 500 * time.Millisecond // rounds are then that far apart: waking is most of what a long wait costs
	askAtMost  = 3 * time.Second        // apart, while a call waits
)

// watchdog looks after a communicator's waiting calls, outside the data path. It finds lost ranks and disagreements
// that send no data, warns of stalls and enforces timeouts. Its goroutine runs only while calls wait.
type watchdog struct {
	comm  *Comm
	armed atomic.Bool
	kicks chan struct{}

	interval atomic.Int64                          // from the last round to the next
	seen     atomic.Pointer[map[watchKey]*watched] // by the last round; only since may be read

	mu      sync.Mutex // held during a round
	watched map[watchKey]*watched
	calls   []call.Waiting
	asked   map[int]bool // ranks, in this round
}

type watchKey struct {
	id   uint64
	cuda bool
}

// watched is a call's age, counted from the round that first saw it, so that the data path reads no clock.
type watched struct {
	since       time.Time
	unwanted    time.Duration // its age when last seen as a started message on the host that nobody waits for
	nextAsk     time.Duration
	nextWarning time.Duration
	asks        int
	cutSince    time.Time // when the link to one of its peers was first seen broken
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
	w.watched = nil
}

func (w *watchdog) run() {
	timer := time.NewTimer(watchEvery)
	defer timer.Stop()
	for ; ; timer.Reset(time.Duration(w.interval.Load())) {
		select {
		case <-timer.C:
		case <-w.kicks:
		case <-w.comm.life.Done():
			return
		}
		if w.round() {
			continue
		}
		// A call that came during that round found the watchdog armed.
		if w.armed.Store(false); !w.round() || !w.armed.CompareAndSwap(false, true) {
			return
		}
	}
}

// waiting appends the unfinished calls of every path. It also makes the host paths take in what has arrived.
func (c *Comm) waiting(out []call.Waiting) []call.Waiting {
	if out = c.host.Waiting(out); c.relays.Load() {
		out = c.relay.Waiting(out)
	}
	if g := c.gpu.Load(); g != nil && c.failure.Err() == nil {
		out = c.oneSided.Load().Waiting(g.Waiting(out))
	}
	return out
}

// round reports whether there is anything to watch.
func (w *watchdog) round() bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	c := w.comm
	if c.failure.Err() != nil || c.dormant.Load() {
		return false
	}
	w.checkLifelines()
	// Ranks must be known gone before the calls are listed: only then has all that they sent been counted.
	gone := c.departures.all()
	inbound := c.stillArriving(gone)
	if c.closing.Load() && len(gone) > 0 {
		c.host.CancelReceives(errDestroyed, func(peer int) bool {
			return peer == AnyRank && c.allOthersIn(gone) || firstOf(gone, []int{peer}) != nil && !inbound[peer]
		})
	}
	w.calls = c.waiting(w.calls[:0])
	now, before := time.Now(), w.watched
	w.watched, w.asked = make(map[watchKey]*watched, len(w.calls)), map[int]bool{}
	quiet := false // one report a round is enough
	interval := watchEvery
	if len(w.calls) > 0 {
		interval = relaxAfter
	}
	for _, waiting := range w.calls {
		key := watchKey{waiting.ID, waiting.CUDA}
		state := before[key]
		if state == nil {
			state = &watched{since: now, nextAsk: watchEvery / 2, nextWarning: c.stallWarning}
		}
		w.watched[key] = state
		age := now.Sub(state.since)
		err := cmp.Or(c.lostPeer(waiting, age, gone, inbound), c.cutPeer(waiting, state))
		if err == nil {
			err = w.inspect(waiting, state, age, &quiet)
		}
		if err != nil {
			c.fail(err)
			return false
		}
		if age < relaxAfter || len(inbound) > 0 || waiting.Timeout > 0 && waiting.Timeout-(age-state.unwanted) < relaxAfter {
			interval = watchEvery
		}
	}
	w.interval.Store(int64(interval))
	w.seen.Store(new(w.watched))
	return len(w.calls) > 0 || c.gpu.Load().Busy() || c.oneSided.Load().Watched()
}

// ageOf is zero for a call that no round has seen.
func (w *watchdog) ageOf(waiting call.Waiting) time.Duration {
	if seen := w.seen.Load(); seen != nil {
		if state := (*seen)[watchKey{waiting.ID, waiting.CUDA}]; state != nil {
			return time.Since(state.since)
		}
	}
	return 0
}

func (w *watchdog) inspect(waiting call.Waiting, state *watched, age time.Duration, quiet *bool) error {
	c := w.comm
	if waiting.Relayed && slices.ContainsFunc(w.calls, func(part call.Waiting) bool { return part.CUDA && !part.Relayed }) {
		return nil // the part that waits can say for whom
	}
	if call.PointToPoint(waiting.Kind) && !waiting.Blocks && !waiting.CUDA {
		state.unwanted = age
	}
	if waiting.Timeout > 0 && age-state.unwanted >= waiting.Timeout {
		text, _ := c.explain(c.life, c.waitOf(waiting, age))
		return fault.New(fault.Timeout, "rank %d timed out after %v in %v%s", c.rank, waiting.Timeout, waiting.Record, text)
	}
	if c.stallWarning > 0 && age >= state.nextWarning {
		if state.nextWarning *= 4; !*quiet {
			*quiet = true
			fault.Go(c.logPanic, func() { c.warn(c.life, c.waitOf(waiting, age)) })
		}
	}
	if c.onHostPath(waiting.CUDA) && len(waiting.Peers) > 0 && age >= state.nextAsk {
		state.nextAsk = age + min(max(age, watchEvery), askAtMost)
		rank := waiting.Peers[(c.rank+state.asks)%len(waiting.Peers)]
		if state.asks++; waiting.Seq > 0 || c.remote(rank) != nil && !w.asked[rank] {
			w.asked[rank] = true
			fault.Go(c.fail, func() { c.compareWith(rank, waiting.Record) })
		}
	}
	return nil
}

// compareWith asks a rank that a call waits for what it called, and whether its frames get through. Ranks that share a GPU
// need none of this: there, the last rank to call sees every signature.
func (c *Comm) compareWith(rank int, made call.Record) {
	ctx, cancel := context.WithTimeout(c.life, askAtMost)
	defer cancel()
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
