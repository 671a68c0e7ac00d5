package inspect

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"maps"
	"math/bits"
	"slices"
	"time"

	"goccl/core/internal/trace"
)

// callClass is a row of a trace's summary: an operation, and a power of two that bounds its size.
type callClass struct {
	op    string
	bytes uint64
}

// summary gathers the times of calls from events that come in the order of their starts.
type summary struct {
	times map[callClass]*histogram

	// A call on CUDA memory counts from its run, which comes later. So it waits here until a sweep finds that it has ended.
	waiting map[eventKey]trace.Event
	sweepAt int // the number of waiting calls at which the next sweep is due
}

type eventKey struct {
	comm int
	id   uint64
}

// writeSummary has a row for each class of calls, the costliest first.
func writeSummary(ctx context.Context, out io.Writer, processes []*trace.Process) error {
	s := &summary{times: map[callClass]*histogram{}, waiting: map[eventKey]trace.Event{}}
	for _, p := range processes {
		if err := p.EachEvent(ctx, s.add); err != nil {
			return err
		}
		s.sweep(1<<63 - 1)
	}
	classes := slices.SortedFunc(maps.Keys(s.times), func(a, b callClass) int {
		return cmp.Or(cmp.Compare(s.times[b].total, s.times[a].total), cmp.Compare(a.op, b.op), cmp.Compare(a.bytes, b.bytes))
	})
	rows := [][]string{{"operation", "up to", "calls", "median", "99%", "longest", "total"}}
	for _, class := range classes {
		h := s.times[class]
		rows = append(rows, []string{class.op, size(class.bytes), fmt.Sprint(h.count),
			brief(h.at(h.count / 2)), brief(h.at(h.count * 99 / 100)), brief(h.at(h.count - 1)), brief(h.total)})
	}
	writeTable(out, "", rows)
	return nil
}

func (s *summary) add(e *trace.Event) {
	switch {
	case e.Kind == trace.Call && e.CUDA && !e.Captured:
		s.waiting[eventKey{e.Comm, e.ID}] = *e
		if len(s.waiting) >= s.sweepAt {
			s.sweep(e.Start)
		}
	case e.Kind == trace.Call:
		s.count(e)
	case e.Kind == trace.Run:
		key := eventKey{e.Comm, e.Parent}
		if call, ok := s.waiting[key]; ok {
			call.Start = e.Start // until its turn, its stream was doing other work
			s.waiting[key] = call
		}
	}
}

// sweep counts the waiting calls that ended before now.
func (s *summary) sweep(now int64) {
	for key, call := range s.waiting {
		if call.End < now {
			s.count(&call)
			delete(s.waiting, key)
		}
	}
	s.sweepAt = 2*len(s.waiting) + 1024
}

func (s *summary) count(call *trace.Event) {
	class := callClass{op: call.Op + suffixOf(call)}
	if call.Bytes > 0 {
		class.bytes = 1 << bits.Len(uint(call.Bytes-1))
	}
	if s.times[class] == nil {
		s.times[class] = &histogram{counts: map[time.Duration]int{}}
	}
	s.times[class].add(time.Duration(call.End - call.Start))
}

func suffixOf(e *trace.Event) (text string) {
	if e.Captured {
		return " (captured)"
	}
	if e.CUDA {
		text = " (CUDA)"
	}
	if e.Unfinished {
		text += " (unfinished)"
	}
	return text
}

// histogram counts times by the three digits that are printed. So its quantiles print as the exact ones would, and it has
// at most 900 entries for each power of ten.
type histogram struct {
	counts map[time.Duration]int
	count  int
	total  time.Duration
}

func (h *histogram) add(d time.Duration) {
	h.counts[threeDigits(d)]++
	h.count++
	h.total += d
}

// at returns the time that would have this index if all were sorted.
func (h *histogram) at(index int) (d time.Duration) {
	for _, d = range slices.Sorted(maps.Keys(h.counts)) {
		index -= h.counts[d]
		if index < 0 {
			break
		}
	}
	return d
}
