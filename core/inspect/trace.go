package inspect

import (
	"cmp"
	"fmt"
	"io"
	"maps"
	"math/bits"
	"os"
	"slices"
	"time"

	"github.com/pkg/errors"

	"goccl/core/internal/trace"
)

// Trace summarises the events that ranks recorded in a directory. If output is not empty, it also merges them into that
// file, in the Trace Event Format that Perfetto opens.
func Trace(out io.Writer, directory, output string) error {
	processes, doubt, err := trace.Read(directory)
	if err != nil {
		return err
	}
	if output != "" {
		file, err := os.Create(output) //nolint:gosec // the user names it
		if err != nil {
			return errors.WithStack(err)
		}
		if err := cmp.Or(writeTimeline(file, processes), file.Close()); err != nil {
			return errors.Wrap(err, output)
		}
	}
	writeSummary(out, processes)
	if fmt.Fprintf(out, "\n%d processes. ", len(processes)); doubt < 0 {
		fmt.Fprintln(out, "Some clocks were never compared, and are aligned by the time of day.")
	} else if doubt > 0 {
		fmt.Fprintf(out, "Their clocks are aligned to within %v.\n", time.Duration(doubt))
	} else {
		fmt.Fprintln(out, "They share a clock.")
	}
	return nil
}

// writeSummary has a row for each operation and power of two, the costliest first.
func writeSummary(out io.Writer, processes []*trace.Process) {
	type class struct {
		op    string
		bytes uint64
	}
	times, totals := map[class][]time.Duration{}, map[class]time.Duration{}
	for _, p := range processes {
		turns := map[[2]uint64]int64{} // by communicator and call
		for i := range p.Events {
			if e := &p.Events[i]; e.Kind == trace.Run {
				turns[[2]uint64{uint64(e.Comm), e.Parent}] = e.Start
			}
		}
		for i := range p.Events {
			e := &p.Events[i]
			if e.Kind != trace.Call {
				continue
			}
			c, start := class{op: e.Op + remark(e)}, e.Start
			if e.Bytes > 0 {
				c.bytes = 1 << bits.Len(uint(e.Bytes-1))
			}
			if e.CUDA && !e.Captured { // until its turn, its stream was doing other work
				start = max(start, turns[[2]uint64{uint64(e.Comm), e.ID}])
			}
			took := time.Duration(e.End - start)
			times[c], totals[c] = append(times[c], took), totals[c]+took
		}
	}
	rows := [][]string{{"operation", "up to", "calls", "median", "99%", "longest", "total"}}
	for _, c := range slices.SortedFunc(maps.Keys(times), func(a, b class) int { return cmp.Compare(totals[b], totals[a]) }) {
		all := slices.Sorted(slices.Values(times[c]))
		row := []string{c.op, size(c.bytes), fmt.Sprint(len(all))}
		for _, d := range []time.Duration{all[len(all)/2], all[len(all)*99/100], all[len(all)-1], totals[c]} {
			row = append(row, brief(d))
		}
		rows = append(rows, row)
	}
	writeTable(out, "", rows)
}

func remark(e *trace.Event) string {
	if e.Captured {
		return " (captured)"
	}
	return map[bool]string{true: " (CUDA)"}[e.CUDA] + map[bool]string{true: " (unfinished)"}[e.Unfinished]
}
