package trace

// A file has its events in the order in which they ended, and readers need the order in which they began. An event may
// outlast any number of others, so no window of a fixed size could reorder them. This is an external merge sort.

import (
	"bufio"
	"cmp"
	"container/heap"
	"context"
	"encoding/gob"
	"io"
	"os"
	"slices"

	"github.com/pkg/errors"
)

// runLength is how many events are sorted in memory at once. They take about 8 MiB, and the largest file makes about 300 runs.
const runLength = 1 << 15

// compareEvents puts parents, whose ids are lower, before children that start with them. Of the states of one event, the
// last comes first.
func compareEvents(a, b *Event) int {
	if order := cmp.Or(cmp.Compare(a.Start, b.Start), cmp.Compare(a.ID, b.ID), cmp.Compare(a.Comm, b.Comm)); order != 0 {
		return order
	}
	switch {
	case a.Unfinished == b.Unfinished:
		return cmp.Compare(b.End, a.End)
	case a.Unfinished:
		return 1
	default:
		return -1
	}
}

// run is a sorted sequence of events in the sorter's file.
type run struct {
	file         *os.File
	offset, size int64
}

// sorter cuts a stream of events into runs.
type sorter struct {
	file    *os.File // has no name, so that nothing is left behind
	size    int64
	pending []*Event
	runs    []run
}

// newSorter makes its file in the temporary directory or, if it cannot, in spareDirectory.
func newSorter(spareDirectory string) (*sorter, error) {
	const pattern = "goccl-sort-*"
	file, err := os.CreateTemp("", pattern)
	if err != nil {
		file, _ = os.CreateTemp(spareDirectory, pattern) // if this fails too, the first error is the one to act on
	}
	if file == nil {
		return nil, errors.Wrap(err, "sorting the events needs a temporary file; set TMPDIR")
	}
	if err := os.Remove(file.Name()); err != nil {
		_ = file.Close()
		return nil, errors.WithStack(err)
	}
	return &sorter{file: file}, nil
}

func (s *sorter) close() { _ = s.file.Close() } // nothing in it is needed any more

func (s *sorter) add(e *Event) error {
	s.pending = append(s.pending, e)
	if len(s.pending) < runLength {
		return nil
	}
	return s.writeRun()
}

// takeRuns returns the runs of all events that were added since it was last called.
func (s *sorter) takeRuns() ([]run, error) {
	if len(s.pending) > 0 {
		if err := s.writeRun(); err != nil {
			return nil, err
		}
	}
	runs := s.runs
	s.runs = nil
	return runs, nil
}

func (s *sorter) writeRun() error {
	const advice = "sorting the events; set TMPDIR to a directory with more room"
	slices.SortFunc(s.pending, compareEvents)
	out := bufio.NewWriter(s.file)
	encoder := gob.NewEncoder(out)
	for _, e := range s.pending {
		if err := encoder.Encode(e); err != nil {
			return errors.Wrap(err, advice)
		}
	}
	if err := out.Flush(); err != nil {
		return errors.Wrap(err, advice)
	}
	end, err := s.file.Seek(0, io.SeekCurrent)
	if err != nil {
		return errors.WithStack(err)
	}
	s.runs = append(s.runs, run{s.file, s.size, end - s.size})
	s.size, s.pending = end, s.pending[:0]
	return nil
}

// cursor is a place in a run.
type cursor struct {
	decoder *gob.Decoder
	event   *Event
}

// cursors is a heap, with the earliest event on top.
type cursors []cursor

func (c *cursors) Len() int           { return len(*c) }
func (c *cursors) Less(i, j int) bool { return compareEvents((*c)[i].event, (*c)[j].event) < 0 }
func (c *cursors) Swap(i, j int)      { (*c)[i], (*c)[j] = (*c)[j], (*c)[i] }
func (c *cursors) Push(item any)      { *c = append(*c, item.(cursor)) }

func (c *cursors) Pop() any {
	last := (*c)[len(*c)-1]
	*c = (*c)[:len(*c)-1]
	return last
}

// pushNext reads a run's next event, if it has one.
func (c *cursors) pushNext(decoder *gob.Decoder) error {
	e := new(Event)
	err := decoder.Decode(e)
	if errors.Is(err, io.EOF) {
		return nil
	}
	if err != nil {
		return errors.Wrap(err, "reading the sorted events")
	}
	heap.Push(c, cursor{decoder, e})
	return nil
}

// merge visits the events of all runs in order.
func merge(ctx context.Context, runs []run, visit func(*Event)) error {
	var next cursors
	for _, r := range runs {
		if err := next.pushNext(gob.NewDecoder(io.NewSectionReader(r.file, r.offset, r.size))); err != nil {
			return err
		}
	}
	for next.Len() > 0 && ctx.Err() == nil {
		earliest := heap.Pop(&next).(cursor)
		visit(earliest.event)
		if err := next.pushNext(earliest.decoder); err != nil {
			return err
		}
	}
	return errors.WithStack(ctx.Err())
}
