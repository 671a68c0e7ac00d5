package inspect

import (
	"bufio"
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"maps"

	"github.com/pkg/errors"

	"goccl/core/internal/trace"
)

// entry is an element of traceEvents. Its times are microseconds.
type entry struct {
	Phase    string         `json:"ph"`
	Name     string         `json:"name"`
	Category trace.Kind     `json:"cat,omitempty"`
	Process  int            `json:"pid"`
	Track    int            `json:"tid"`
	Start    json.Number    `json:"ts,omitempty"`
	Duration json.Number    `json:"dur,omitempty"`
	Args     map[string]any `json:"args,omitempty"`
}

func microseconds(ns int64) json.Number { return json.Number(fmt.Sprintf("%d.%03d", ns/1000, ns%1000)) }

func writeTimeline(ctx context.Context, file io.Writer, processes []*trace.Process) error {
	out, separator := bufio.NewWriter(file), `{"displayTimeUnit":"ns","traceEvents":[`
	write := func(e *entry) {
		text, _ := json.Marshal(e)
		fmt.Fprintf(out, "%s\n%s", separator, text)
		separator = ","
	}
	tracks := 0
	for i, p := range processes {
		title := fmt.Sprintf("rank %d (%s, pid %d)", p.Comms[1].Rank, p.Host, p.PID)
		write(&entry{Phase: "M", Name: "process_name", Process: i + 1, Args: map[string]any{"name": title}})
		layouts := map[int]*layout{}
		err := p.EachEvent(ctx, func(e *trace.Event) {
			if layouts[e.Comm] == nil {
				layouts[e.Comm] = &layout{trackOf: map[uint64]*track{}}
			}
			t := layouts[e.Comm].place(e)
			if c := p.Comms[e.Comm]; t.id == 0 {
				tracks++
				t.id, title = len(processes)+tracks, fmt.Sprintf("communicator %s, rank %d", cmp.Or(c.Name, c.ID), c.Rank)
				write(&entry{Phase: "M", Name: "thread_name", Process: i + 1, Track: t.id, Args: map[string]any{"name": title}})
			}
			name, args := describe(e)
			write(&entry{"X", name, e.Kind, i + 1, t.id, microseconds(e.Start), microseconds(e.End - e.Start), args})
		})
		if err != nil {
			return err
		}
	}
	fmt.Fprintln(out, "\n]}")
	return errors.WithStack(out.Flush())
}

func describe(e *trace.Event) (name string, args map[string]any) {
	args = map[string]any{"event": e.ID, "parent": e.Parent, "call": e.Signature, "seq": e.Seq, "bytes": e.Bytes, "failed": e.Failed,
		"unfinished": e.Unfinished, "protocol": e.Protocol, "captured": e.Captured}
	maps.DeleteFunc(args, func(_ string, v any) bool { return v == "" || v == 0 || v == uint64(0) || v == false })
	switch e.Kind {
	case trace.Call:
		return e.Op, args
	case trace.Run:
		return cmp.Or(e.Algorithm, "message"), args
	case trace.Network:
		if e.Sends {
			return fmt.Sprint("to rank ", e.Index), args
		}
		return fmt.Sprint("from rank ", e.Index), args
	case trace.Channel, trace.Step:
		return fmt.Sprint(e.Kind, " ", e.Index), args
	default:
		return string(e.Kind), args
	}
}

// layout assigns one communicator's events to tracks. The format needs the events of a track to nest, so an event that
// overlaps a sibling goes on another track.
type layout struct {
	tracks  []*track
	trackOf map[uint64]*track // of the events that are open on a track
	next    int               // where the search for a free one begins
}

type track struct {
	id   int
	open []*trace.Event
}

// top returns a track's innermost event that is open at a time, or nil. It forgets those that have ended by then.
func (l *layout) top(t *track, at int64) *trace.Event {
	for len(t.open) > 0 {
		e := t.open[len(t.open)-1]
		if e.End > at {
			return e
		}
		t.open = t.open[:len(t.open)-1]
		delete(l.trackOf, e.ID)
	}
	return nil
}

// place puts an event on its parent's track if the parent is the innermost open event there, and otherwise on a free track.
func (l *layout) place(e *trace.Event) *track {
	t := l.trackOf[e.Parent]
	if t == nil || l.top(t, e.Start) == nil || l.top(t, e.Start).ID != e.Parent {
		t = l.freeTrack(e.Start)
	}
	t.open = append(t.open, e)
	l.trackOf[e.ID] = t
	return t
}

// freeTrack returns a track that has no open event at a time, or a new one. To bound the search, it tries the first few tracks, and
// then a few of the rest in rotation.
func (l *layout) freeTrack(at int64) *track {
	const few = 64
	for i := range min(len(l.tracks), 2*few) {
		t := l.tracks[i]
		if i >= few {
			l.next++
			t = l.tracks[few+l.next%(len(l.tracks)-few)]
		}
		if l.top(t, at) == nil {
			return t
		}
	}
	t := new(track)
	l.tracks = append(l.tracks, t)
	return t
}
