package shared

// This file makes the trace events of calls that run on the GPU. Their kernels stamp the GPU's time into pinned memory, and a
// goroutine turns what it sees there into events. It makes no driver call. A relayed call's events are the host path's.

import (
	"cmp"
	"context"
	"slices"
	"sync"
	"time"

	"goccl/core/internal/fault"
	"goccl/core/internal/gpu/kernels"
	"goccl/core/internal/trace"
)

// sighting is how far a call has come.
type sighting struct {
	trace.Choice
	begun, over bool
	stamps      []kernels.Times // by channel; one that has none is timed by the sightings
	stamper     int             // the rank whose GPU made them
	err         error
}

// witness follows one call.
type witness struct {
	look    func() sighting // must read over before the stamps
	ordered bool            // it begins after the earlier ones that are

	call, run *trace.Span
	channels  []channel
}

type channel struct {
	*trace.Span
	ended bool
}

// witnesses is a communicator's.
type witnesses struct {
	mu      sync.Mutex // is taken after the device's, and before the communicator's
	open    []*witness
	polling bool
	closed  bool
	clocks  map[int]*gpuClock // by stamper
	spare   []pinned          // for kernels over peer memory to stamp
}

// Witness ends the event of a call that another package has enqueued, once that is over.
func (c *Comm) Witness(span *trace.Span, outcome func() (over bool, err error)) {
	if span != nil {
		c.follow(span, false, func() sighting {
			over, err := outcome()
			return sighting{Choice: trace.Choice{Protocol: trace.Simple, Channels: 1}, begun: true, over: over, err: err}
		})
	}
}

func (c *Comm) follow(span *trace.Span, ordered bool, look func() sighting) {
	all := &c.witnesses
	all.mu.Lock()
	defer all.mu.Unlock()
	if all.closed {
		return
	}
	all.open = append(all.open, &witness{look: look, ordered: ordered, call: span.Hold()})
	if !all.polling {
		all.polling = true
		fault.Go(c.params.Fail, all.poll)
	}
}

func (all *witnesses) poll() {
	const slowest = 5 * time.Millisecond
	round := func() (moved, more bool) {
		all.mu.Lock()
		defer all.mu.Unlock()
		moved = all.update()
		all.polling = len(all.open) > 0
		return moved, all.polling
	}
	for p := (pause{ctx: context.Background(), longest: slowest}); ; _ = p.wait() {
		if moved, more := round(); !more {
			return
		} else if moved {
			p.reset()
		}
	}
}

func (all *witnesses) update() (moved bool) {
	behind := false
	all.open = slices.DeleteFunc(all.open, func(w *witness) bool {
		if w.ordered && behind {
			return false
		}
		before, seen := w.run, w.look()
		w.record(&seen, all.clockOf(seen.stamper))
		moved, behind = moved || seen.over || w.run != before, behind || w.ordered && !seen.over
		return seen.over
	})
	return moved
}

// close ends every event. Calls that are not over by now have been aborted.
func (all *witnesses) close(aborted error) {
	all.mu.Lock()
	defer all.mu.Unlock()
	for _, w := range all.open {
		seen := w.look()
		if !seen.over {
			seen.over, seen.err = true, aborted
		}
		w.record(&seen, all.clockOf(seen.stamper))
	}
	all.open, all.closed = nil, true
}

func (w *witness) record(seen *sighting, gpu *gpuClock) {
	now := trace.Now()
	start := now
	for _, stamp := range seen.stamps {
		gpu.saw(cmp.Or(stamp.Ended, stamp.Began), w.call.Start, now)
	}
	for _, stamp := range seen.stamps {
		if stamp.Began != 0 {
			start = min(start, gpu.onHost(stamp.Began))
		}
	}
	if w.run == nil && seen.begun {
		w.run, w.channels = w.call.Run(seen.Choice, start), make([]channel, seen.Channels)
	}
	for i := range w.channels {
		var stamp kernels.Times
		if i < len(seen.stamps) {
			stamp = seen.stamps[i]
		}
		ch, end := &w.channels[i], now
		if ch.Span == nil && stamp.Began != 0 {
			ch.Span = w.run.Channel(i, gpu.onHost(stamp.Began))
		} else if ch.Span == nil && seen.over && seen.err == nil {
			ch.Span = w.run.Channel(i, w.run.Start)
		}
		if ch.Span == nil || ch.ended || stamp.Ended == 0 && !seen.over {
			continue
		} else if stamp.Ended != 0 {
			end = min(ch.Start+stamp.Ended-stamp.Began, now)
		}
		ch.ended = true
		ch.EndAt(end, nil)
	}
	if seen.over && seen.err != nil {
		w.run.EndWith(seen.err)
		w.call.EndWith(seen.err)
	} else if seen.over { // with its last channel
		w.run.EndAt(0, nil)
		w.call.EndAt(0, nil)
	}
}

func (all *witnesses) clockOf(rank int) *gpuClock {
	if all.clocks[rank] == nil {
		if all.clocks == nil {
			all.clocks = map[int]*gpuClock{}
		}
		all.clocks[rank] = new(gpuClock)
	}
	return all.clocks[rank]
}

// gpuClock takes one GPU's times to the host's. Each stamp was made after its call and before it was seen, and the best bound is
// the stamp that was seen soonest.
type gpuClock struct{ offset, at int64 }

func (c *gpuClock) saw(stamp, called, now int64) {
	const drift = 10_000 // clocks part by less than one in so many
	if stamp == 0 {
		return
	} else if c.at == 0 {
		c.offset = now - stamp
	} else {
		c.offset = min(max(c.offset+(now-c.at)/drift, called-stamp), now-stamp)
	}
	c.at = now
}

func (c *gpuClock) onHost(stamp int64) int64 { return stamp + c.offset }
