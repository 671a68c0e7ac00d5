package inspect

import (
	"context"
	"fmt"
	"io"
	"os"
	"strings"

	"github.com/pkg/errors"

	"goccl/core/internal/fault"
	"goccl/core/internal/launcher"
)

// finding is the result of one check. It is a problem if it has a remedy.
type finding struct {
	Check  string  `json:"check"`
	Text   string  `json:"text"`
	Remedy string  `json:"remedy,omitempty"`
	Speed  float64 `json:"bytes_per_second,omitempty"` // of a link
	Ranks  []int   `json:"ranks,omitempty"`            // in a job, those of which it is true
}

type findings []finding

func (f *findings) note(check, format string, args ...any) { f.problem(check, "", format, args...) }

func (f *findings) problem(check, remedy, format string, args ...any) {
	*f = append(*f, finding{Check: check, Text: fmt.Sprintf(format, args...), Remedy: remedy})
}

func (f findings) problems() (count int) {
	for _, one := range f {
		if one.Remedy != "" {
			count++
		}
	}
	return count
}

func reason(err error) string { return fault.From(err).Message }

// Doctor checks this machine, with the given interpreter's torch. If a launcher started this process as one of several,
// it also checks the job, whose ranks meet at the given address or else the launcher's; rank 0 then reports for all. It
// returns an error if there is a problem. It changes this process's settings.
func Doctor(ctx context.Context, out io.Writer, python, address string, format Format) error {
	found, texts := examineMachine(ctx, python)
	problems := 0
	if place, err := launcher.Find(os.Getenv); err != nil {
		found.problem("job", "Correct them or unset them.", "%v", err)
	} else if place.Size > 1 && texts != nil {
		if address != "" {
			_ = os.Setenv("NCCL_COMM_ID", address)
		}
		found, problems = (&job{rank: place.Rank, size: place.Size}).examine(ctx, found, texts)
	}
	if ctx.Err() != nil {
		return errors.WithStack(ctx.Err())
	}
	if found != nil {
		problems = found.problems()
		if format != JSON {
			writeFindings(out, found)
		} else if err := writeJSON(out, map[string]any{"schema": schema, "problems": problems, "findings": found}); err != nil {
			return err
		}
	}
	if problems > 0 {
		return errors.Errorf("problems found: %d", problems)
	}
	return nil
}

func writeFindings(out io.Writer, found findings) {
	var rows [][]string
	for _, f := range found {
		lead := []string{"ok", f.Check}
		if f.Ranks != nil {
			f.Text = listRanks(f.Ranks) + ": " + f.Text
		}
		if f.Remedy != "" {
			lead[0] = "PROBLEM"
			f.Text += "\n-> " + f.Remedy
		}
		for line := range strings.SplitSeq(f.Text, "\n") {
			rows = append(rows, append(lead, line))
			lead = []string{"", ""}
		}
	}
	writeTable(out, "", rows)
}

// listRanks writes ascending ranks as "ranks 0-3, 7".
func listRanks(ranks []int) string {
	var runs []string
	for i := 0; i < len(ranks); {
		first := i
		i++
		for i < len(ranks) && ranks[i] == ranks[i-1]+1 {
			i++
		}
		runs = append(runs, fmt.Sprint(ranks[first]))
		if i-first > 1 {
			runs[len(runs)-1] += fmt.Sprint("-", ranks[i-1])
		}
	}
	if len(ranks) == 1 {
		return "rank " + runs[0]
	}
	return "ranks " + strings.Join(runs, ", ")
}
