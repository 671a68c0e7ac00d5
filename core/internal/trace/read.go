package trace

import (
	"bufio"
	"cmp"
	"encoding/json"
	"os"
	"path/filepath"
	"slices"

	"github.com/pkg/errors"
)

// Process is one file.
type Process struct {
	Host   string
	PID    int
	Comms  map[int]Communicator
	Events []Event // by Start, parents first

	header      header
	comparisons []Comparison
}

// Read loads a directory's files, and puts their events on one clock that starts at zero. doubt is how far apart that
// may have left two of them, in nanoseconds; it is negative if some clocks could be aligned only by the time of day.
func Read(directory string) (all []*Process, doubt int64, err error) {
	entries, err := os.ReadDir(directory)
	if err != nil {
		return nil, 0, errors.WithStack(err)
	}
	for _, entry := range entries {
		if ours, _ := filepath.Match(filePattern, entry.Name()); ours {
			p, err := readFile(filepath.Join(directory, entry.Name()))
			if err != nil {
				return nil, 0, err
			}
			if len(p.Comms) > 0 {
				all = append(all, p)
			}
		}
	}
	if len(all) == 0 {
		return nil, 0, errors.Errorf("%s has no trace; run the job with GOCCL_TRACE=%[1]s", directory)
	}
	slices.SortStableFunc(all, func(a, b *Process) int { return a.Comms[1].Rank - b.Comms[1].Rank })
	return all, align(all), nil
}

// readFile forgives a last line that was cut short.
func readFile(path string) (*Process, error) {
	in, err := os.Open(path) //nolint:gosec // the user names the directory
	if err != nil {
		return nil, errors.WithStack(err)
	}
	defer in.Close()
	p, lines := &Process{Comms: map[int]Communicator{}}, bufio.NewScanner(in)
	lines.Buffer(nil, 16<<20)
	var broken error
	for number := 1; lines.Scan(); number++ {
		var l line
		switch err := json.Unmarshal(lines.Bytes(), &l); {
		case broken != nil:
			return nil, broken
		case err != nil:
			broken = errors.Wrapf(err, "%s, line %d", path, number)
		case l.Header != nil && l.Header.Version != formatVersion:
			return nil, errors.Errorf("%s has version %d of the format, which needs a newer goccl", path, l.Header.Version)
		case l.Header != nil:
			p.header, p.Host, p.PID = *l.Header, l.Header.Host, l.Header.PID
		case l.Comm != nil:
			p.Comms[l.Comm.Key] = *l.Comm
		case l.Clock != nil:
			p.comparisons = append(p.comparisons, *l.Clock)
		case l.Event != nil:
			p.Events = append(p.Events, *l.Event)
		}
	}
	slices.SortFunc(p.Events, func(a, b Event) int {
		return cmp.Or(cmp.Compare(a.Start, b.Start), cmp.Compare(a.ID, b.ID), a.Comm-b.Comm, cmp.Compare(b.End, a.End))
	})
	p.Events = slices.CompactFunc(p.Events, func(a, b Event) bool { return a.ID == b.ID && a.Comm == b.Comm })
	return p, errors.Wrap(lines.Err(), path)
}

// conversion takes a time to the common clock.
type conversion struct {
	convert func(int64) int64
	doubt   int64
}

func align(all []*Process) (doubt int64) {
	compared := map[string]map[string][]Comparison{} // by the two clocks, either way round
	add := func(from string, c Comparison) {
		if compared[from] == nil {
			compared[from] = map[string][]Comparison{}
		}
		compared[from][c.With] = append(compared[from][c.With], c)
	}
	for _, p := range all {
		for _, c := range p.comparisons {
			add(p.header.Clock, c)
			add(c.With, Comparison{p.header.Clock, c.At + c.Offset, -c.Offset, c.Error})
		}
	}
	known, guessed, first := map[string]conversion{}, false, int64(1<<63-1)
	for _, p := range all {
		if clock := p.header.Clock; known[clock].convert == nil {
			guessed = guessed || len(known) > 0
			known[clock] = conversion{convert: func(t int64) int64 { return t + p.header.Epoch }}
			for queue := []string{clock}; len(queue) > 0; queue = queue[1:] {
				for other := range compared[queue[0]] {
					if known[other].convert == nil {
						known[other], queue = through(compared[other][queue[0]], known[queue[0]]), append(queue, other)
					}
				}
			}
		}
		c := known[p.header.Clock]
		doubt = max(doubt, c.doubt)
		for i := range p.Events {
			e := &p.Events[i]
			e.Start, e.End = c.convert(e.Start), c.convert(e.End)
			first = min(first, e.Start)
		}
	}
	for _, p := range all {
		for i := range p.Events {
			p.Events[i].Start -= first
			p.Events[i].End -= first
		}
	}
	if guessed {
		return -1
	}
	return doubt
}

// through follows a clock's drift from one comparison to the next. Of those made close together, it takes the best.
func through(all []Comparison, next conversion) conversion {
	const apart = 5e9
	slices.SortFunc(all, func(a, b Comparison) int { return cmp.Compare(a.At, b.At) })
	var kept []Comparison
	for _, c := range all {
		if last := len(kept) - 1; last < 0 || c.At-kept[last].At > apart {
			kept = append(kept, c)
		} else if c.Error < kept[last].Error {
			kept[last] = c
		}
	}
	worst := slices.MaxFunc(kept, func(a, b Comparison) int { return cmp.Compare(a.Error, b.Error) })
	return conversion{doubt: next.doubt + worst.Error, convert: func(t int64) int64 {
		i, _ := slices.BinarySearchFunc(kept, t, func(c Comparison, t int64) int { return cmp.Compare(c.At, t) })
		before, after := kept[max(i-1, 0)], kept[min(i, len(kept)-1)]
		drift := float64(after.Offset-before.Offset) * float64(t-before.At) / float64(max(after.At-before.At, 1))
		return next.convert(t + before.Offset + int64(drift))
	}}
}
