package trace

import (
	"bufio"
	"context"
	"encoding/json"
	"math"
	"os"
	"path/filepath"
	"slices"

	"github.com/pkg/errors"

	"goccl/core/internal/call"
)

// Recording is the files of one directory, ready to be read in the order of time. Its events lie in a temporary file, so
// its memory does not grow with their number.
type Recording struct {
	Processes []*Process // by rank

	// ClockError is how far apart the common clock may leave two processes, in nanoseconds. It is negative if some clocks
	// could be aligned only by the time of day.
	ClockError int64

	sorter *sorter
}

// Process is one file.
type Process struct {
	Host  string
	PID   int
	Comms map[int]Communicator
	Links map[int][]call.Link // as last recorded, by the keys of Comms

	header      header
	comparisons []Comparison
	runs        []run
	firstStart  int64
	toCommon    func(int64) int64
}

// Load reads a directory's files, and puts their events on one clock that starts at zero. The caller closes the result.
func Load(ctx context.Context, directory string) (*Recording, error) {
	entries, err := os.ReadDir(directory)
	if err != nil {
		return nil, errors.WithStack(err)
	}
	sorter, err := newSorter(directory)
	if err != nil {
		return nil, err
	}
	r := &Recording{sorter: sorter}
	for _, entry := range entries {
		if ours, _ := filepath.Match(filePattern, entry.Name()); !ours {
			continue
		}
		p, err := readFile(ctx, filepath.Join(directory, entry.Name()), sorter)
		if err != nil {
			r.Close()
			return nil, err
		}
		if len(p.Comms) > 0 {
			r.Processes = append(r.Processes, p)
		}
	}
	if len(r.Processes) == 0 {
		r.Close()
		return nil, errors.Errorf("%s has no trace; run the job with GOCCL_TRACE=%[1]s", directory)
	}
	slices.SortStableFunc(r.Processes, func(a, b *Process) int { return a.Comms[1].Rank - b.Comms[1].Rank })
	r.ClockError = align(r.Processes)
	return r, nil
}

// Close frees the temporary file.
func (r *Recording) Close() { r.sorter.close() }

// EachEvent visits the process's events by their start, parents first. visit may keep them. An event that was written
// more than once, at first as unfinished, is visited once, in its last state.
func (p *Process) EachEvent(ctx context.Context, visit func(*Event)) error {
	var previous *Event
	return merge(ctx, p.runs, func(e *Event) {
		if previous != nil && e.ID == previous.ID && e.Comm == previous.Comm {
			return
		}
		previous = e
		e.Start, e.End = p.toCommon(e.Start), p.toCommon(e.End)
		visit(e)
	})
}

// readFile gives a file's events to the sorter. It accepts a last line that was cut short, as by a kill.
func readFile(ctx context.Context, path string, sorter *sorter) (*Process, error) {
	in, err := os.Open(path) //nolint:gosec // the user names the directory
	if err != nil {
		return nil, errors.WithStack(err)
	}
	defer in.Close()
	p := &Process{Comms: map[int]Communicator{}, Links: map[int][]call.Link{}, firstStart: math.MaxInt64}
	lines := bufio.NewScanner(in)
	lines.Buffer(nil, 16<<20)
	var broken error
	for number := 1; lines.Scan(); number++ {
		if ctx.Err() != nil {
			return nil, errors.WithStack(ctx.Err())
		}
		if broken != nil {
			return nil, broken
		}
		var l line
		err := json.Unmarshal(lines.Bytes(), &l)
		switch {
		case err != nil:
			broken = errors.Wrapf(err, "%s, line %d", path, number)
		case l.Header != nil && l.Header.Version != formatVersion:
			return nil, errors.Errorf("%s has version %d of the format, which needs a newer goccl", path, l.Header.Version)
		case l.Header != nil:
			p.header, p.Host, p.PID = *l.Header, l.Header.Host, l.Header.PID
		case l.Comm != nil:
			p.Comms[l.Comm.Key] = *l.Comm
		case l.Links != nil:
			p.Links[l.Links.Comm] = l.Links.To
		case l.Clock != nil:
			p.comparisons = append(p.comparisons, *l.Clock)
		case l.Event != nil:
			p.firstStart = min(p.firstStart, l.Event.Start)
			if err := sorter.add(l.Event); err != nil {
				return nil, err
			}
		}
	}
	if err := lines.Err(); err != nil {
		return nil, errors.Wrap(err, path)
	}
	p.runs, err = sorter.takeRuns()
	return p, err
}
