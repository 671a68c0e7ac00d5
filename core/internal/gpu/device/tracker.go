package device

// This file makes the trace events of calls that run on the GPU. Their kernels stamp the GPU's time into pinned memory, and a
// goroutine turns what it sees there into events. It makes no driver call.

import (
	"cmp"
	"context"
	"slices"
	"sync"
	"time"

	"goccl/core/internal/fault"
	"goccl/core/internal/gpu/kernels"
	"goccl/core/internal/gpu/poll"
	"goccl/core/internal/trace"
)

// Observation is how far a call has come.
type Observation struct {
	trace.Choice
	Begun, Over bool
	Proxied     bool            // it may have Frames
	Stamps      []kernels.Times // by channel; a channel that has none is timed by the observations
	StampedBy   int             // the rank whose GPU made them
	Err         error

	// Frames are those that a proxy has moved for a call that is Over, by channel.
	Frames map[int][]trace.Frame
}

// tracker is a communicator's completion tracker.
type tracker struct {
	mu      sync.Mutex // is taken after the device's lock, and before Comm.Mu
	open    []*trackedCall
	polling bool
	closed  bool
	clocks  map[int]*gpuClock // by the rank whose GPU it is
	spare   []Pinned          // for kernels to stamp
}

type trackedCall struct {
	observe func() Observation
	ordered bool

	call, run *trace.Span
	channels  []channel
}

type channel struct {
	*trace.Span
	ended bool
}

// Track polls a call, and ends its event when it is over. Observe must find out whether it is over before it reads the stamps.
// An ordered call is not polled until the earlier ordered ones are over, since it cannot begin before.
func (c *Comm) Track(span *trace.Span, ordered bool, observe func() Observation) {
	t := &c.tracker
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.closed {
		return
	}
	t.open = append(t.open, &trackedCall{observe: observe, ordered: ordered, call: span.Hold()})
	if !t.polling {
		t.polling = true
		fault.Go(c.Fail, t.poll)
	}
}

// StampMemory returns zeroed memory for one kernel's stamps. A Comm must always ask for the same size. It needs a Session.
func (c *Comm) StampMemory(bytes int) (Pinned, error) {
	const atOnce = 32
	t := &c.tracker
	t.mu.Lock()
	defer t.mu.Unlock()
	if len(t.spare) == 0 {
		p, err := c.pins.Add(c.Device().Context, atOnce*bytes)
		if err != nil {
			return Pinned{}, err
		}
		for i := range atOnce {
			t.spare = append(t.spare, p.Cut(i*bytes, bytes))
		}
	}
	p := t.spare[len(t.spare)-1]
	t.spare = t.spare[:len(t.spare)-1]
	clear(p.Memory)
	return p, nil
}

// ReuseStampMemory gives back what StampMemory returned. Only a function that was given to Track may call it.
func (c *Comm) ReuseStampMemory(p Pinned) { c.tracker.spare = append(c.tracker.spare, p) }

func (t *tracker) poll() {
	const slowest = 5 * time.Millisecond
	for backoff := poll.NewAtMost(context.Background(), slowest); ; _ = backoff.Wait() {
		moved, more := t.update()
		if !more {
			return
		}
		if moved {
			backoff.Reset()
		}
	}
}

// update observes the open calls, and drops those that are over.
func (t *tracker) update() (moved, more bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	behind := false // an ordered call is not over
	t.open = slices.DeleteFunc(t.open, func(c *trackedCall) bool {
		if c.ordered && behind {
			return false
		}
		before, seen := c.run, c.observe()
		c.record(&seen, t.clockOf(seen.StampedBy))
		moved = moved || seen.Over || c.run != before
		behind = behind || c.ordered && !seen.Over
		return seen.Over
	})
	t.polling = len(t.open) > 0
	return moved, t.polling
}

// close ends every event. Calls that are not over by now have been aborted.
func (t *tracker) close(aborted error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, c := range t.open {
		seen := c.observe()
		if !seen.Over {
			seen.Over, seen.Err = true, aborted
		}
		c.record(&seen, t.clockOf(seen.StampedBy))
	}
	t.open, t.closed = nil, true
}

// record starts and ends the spans that an observation calls for.
func (c *trackedCall) record(seen *Observation, gpu *gpuClock) {
	now := trace.Now()
	start := now
	for _, stamp := range seen.Stamps {
		gpu.saw(cmp.Or(stamp.Ended, stamp.Began), c.call.Start, now)
	}
	for _, stamp := range seen.Stamps {
		if stamp.Began != 0 {
			start = min(start, gpu.onHost(stamp.Began))
		}
	}
	if c.run == nil && seen.Begun {
		c.run, c.channels = c.call.Run(seen.Choice, start), make([]channel, seen.Channels)
	}
	for i := range c.channels {
		var stamp kernels.Times
		if i < len(seen.Stamps) {
			stamp = seen.Stamps[i]
		}
		ch, end := &c.channels[i], now
		if ch.Span == nil && stamp.Began != 0 {
			ch.Span = c.run.Channel(i, gpu.onHost(stamp.Began))
		} else if ch.Span == nil && seen.Over && seen.Err == nil {
			ch.Span = c.run.Channel(i, c.run.Start)
		}
		if ch.Span == nil || ch.ended || (stamp.Ended == 0 || seen.Proxied) && !seen.Over {
			continue
		}
		ch.AddFrames(seen.Frames[i])
		if stamp.Ended != 0 {
			end = min(ch.Start+stamp.Ended-stamp.Began, now)
		}
		ch.ended = true
		ch.EndAt(end, nil)
	}
	if seen.Over && seen.Err != nil {
		c.run.EndWith(seen.Err)
		c.call.EndWith(seen.Err)
	} else if seen.Over { // They end with their last channel.
		c.run.EndAt(0, nil)
		c.call.EndAt(0, nil)
	}
}

func (t *tracker) clockOf(rank int) *gpuClock {
	if t.clocks[rank] == nil {
		if t.clocks == nil {
			t.clocks = map[int]*gpuClock{}
		}
		t.clocks[rank] = new(gpuClock)
	}
	return t.clocks[rank]
}

// gpuClock converts one GPU's times to the host's. Each stamp was made after its call and before it was seen, which bounds the
// offset between the clocks. The best bound comes from the stamp that was seen soonest.
type gpuClock struct{ offset, at int64 }

func (c *gpuClock) saw(stamp, called, now int64) {
	const drift = 10_000 // the clocks' rates differ by less than one part in so many
	if stamp == 0 {
		return
	}
	if c.at == 0 {
		c.offset = now - stamp
	} else {
		c.offset = min(max(c.offset+(now-c.at)/drift, called-stamp), now-stamp)
	}
	c.at = now
}

func (c *gpuClock) onHost(stamp int64) int64 { return stamp + c.offset }
