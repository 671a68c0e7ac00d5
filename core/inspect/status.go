package inspect

import (
	"context"
	"fmt"
	"io"
	"slices"
	"strings"

	"goccl/core/internal/config"
	"goccl/core/internal/control"
	"goccl/core/internal/status"
)

// Status describes this user's jobs on this host or, given an address, the jobs that met at a `goccl serve`.
func Status(ctx context.Context, out io.Writer, server string, format Format) error {
	parts, silent, err := collectStatus(ctx, server)
	if err != nil {
		return err
	}
	comms := status.Merge(parts)
	for _, c := range comms {
		silent = slices.DeleteFunc(silent, func(pid int) bool {
			return slices.ContainsFunc(c.Ranks, func(r status.Rank) bool { return r.PID == pid })
		})
	}
	if format == JSON {
		return writeJSON(out, map[string]any{"schema": schema, "communicators": comms, "silent_pids": append([]int{}, silent...)})
	}
	for i, c := range comms {
		if i == 0 || c.Job != comms[i-1].Job {
			fmt.Fprintln(out, "job", describeJob(&c))
		}
		writeComm(out, &c)
	}
	for _, pid := range silent {
		fmt.Fprintf(out, "process %d uses goccl, but is stopped: it does not answer\n", pid)
	}
	if len(comms)+len(silent) == 0 {
		fmt.Fprintln(out, "No job of yours is running.")
	}
	return nil
}

func collectStatus(ctx context.Context, server string) (parts []status.Comm, silent []int, err error) {
	if server == "" {
		return status.Find(ctx)
	}
	settings, err := config.Load()
	if err != nil {
		return nil, nil, err
	}
	texts, err := control.Survey(ctx, server, settings)
	for i := 0; err == nil && i < len(texts); i++ {
		if len(texts[i]) > 0 { // or its job ended meanwhile
			var comms []status.Comm
			comms, err = status.Decode(texts[i])
			parts = append(parts, comms...)
		}
	}
	return parts, nil, err
}

func describeJob(c *status.Comm) string {
	if c.JobName == "" {
		return printable(c.Job)
	}
	return fmt.Sprintf("%q (%s)", c.JobName, printable(c.Job))
}

func writeComm(out io.Writer, c *status.Comm) {
	fmt.Fprintf(out, "  communicator %q (%s), %d ranks\n", c.Name, printable(c.ID), c.Size)
	rows, failure := [][]string{{"rank", "host", "pid", "state", "calls", "moved", "age", "call"}}, ""
	for _, r := range c.Ranks {
		row := []string{fmt.Sprint(r.Rank), r.Host, fmt.Sprint(r.PID), r.State, fmt.Sprint(r.Calls), size(r.Bytes), "", ""}
		if len(r.Current) > 0 {
			row[6], row[7] = fmt.Sprintf("%.1f s", r.Current[0].Age), r.Current[0].Call
			if more := len(r.Current) - 1; more > 0 {
				row[7] += fmt.Sprintf(" and %d more", more)
			}
		} else if r.Last != "" {
			row[7] = "after " + r.Last
		} else if r.State == status.Stopped || r.State == status.Gone {
			row = row[:4]
		}
		rows = append(rows, row)
		if failure == "" {
			failure = r.Failure
		}
	}
	writeTable(out, "    ", rows)
	writeElastic(out, "    ", c.Elastic)
	writeLinks(out, "    ", status.LinksOf(c.Ranks))
	for line := range strings.Lines(failure) {
		fmt.Fprintln(out, "    !", printable(strings.TrimSuffix(line, "\n")))
	}
	for _, s := range c.Stragglers[:min(len(c.Stragglers), 3)] {
		fmt.Fprintf(out, "    straggler: rank %d came last to %d of the latest %d collectives, which cost the others %.3g s each\n",
			s.Rank, s.Times, s.Of, s.Cost)
	}
	fmt.Fprintln(out)
}
