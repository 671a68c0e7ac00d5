package inspect

import (
	"fmt"
	"io"
	"time"

	"goccl/core/internal/status"
)

// changesShown is how many of the latest the table has. The JSON has more.
const changesShown = 10

func writeElastic(out io.Writer, indent string, job *status.Elastic) {
	if job == nil {
		return
	}
	fmt.Fprintf(out, "%selastic: step %d, %d workers, %.0f%% of the time in useful steps\n", indent, job.Step, len(job.Workers), 100*job.UsefulShare())
	rows := [][]string{{"worker", "host", "pid", "shards"}}
	for i, w := range job.Workers {
		rows = append(rows, []string{fmt.Sprint(i), w.Host, fmt.Sprint(w.PID), fmt.Sprint(w.Shards)})
	}
	writeTable(out, indent, rows)
	rows = [][]string{{"change", "host", "pid", "step", "time"}}
	for _, c := range job.Changes[max(len(job.Changes)-changesShown, 0):] {
		rows = append(rows, []string{c.What, c.Host, fmt.Sprint(c.PID), fmt.Sprint(c.Step), c.Time.Format(time.DateTime)})
	}
	writeTable(out, indent, rows)
}
