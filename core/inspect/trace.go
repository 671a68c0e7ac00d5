package inspect

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"os"
	"time"

	"github.com/pkg/errors"

	"goccl/core/internal/trace"
)

// Trace summarises the events that ranks recorded in a directory. If output is not empty, it also merges them into that
// file, in the Trace Event Format that Perfetto opens. It keeps in memory only the events that overlap in time.
func Trace(ctx context.Context, out io.Writer, directory, output string) error {
	recording, err := trace.Load(ctx, directory)
	if err != nil {
		return err
	}
	defer recording.Close()
	if output != "" {
		if err := saveTimeline(ctx, output, recording.Processes); err != nil {
			return err
		}
	}
	if err := writeSummary(ctx, out, recording.Processes); err != nil {
		return err
	}
	writeTracedLinks(out, recording.Processes)
	clocks := "They share a clock."
	if recording.ClockError < 0 {
		clocks = "Some clocks were never compared, and are aligned by the time of day."
	} else if recording.ClockError > 0 {
		clocks = fmt.Sprintf("Their clocks are aligned to within %v.", time.Duration(recording.ClockError))
	}
	_, err = fmt.Fprintf(out, "\n%d processes. %s\n", len(recording.Processes), clocks)
	return errors.WithStack(err)
}

// saveTimeline removes a file that it could not finish, since Perfetto would open it as if it were whole.
func saveTimeline(ctx context.Context, path string, processes []*trace.Process) error {
	file, err := os.Create(path) //nolint:gosec // the user names it
	if err != nil {
		return errors.WithStack(err)
	}
	err = cmp.Or(writeTimeline(ctx, file, processes), file.Close())
	if err == nil {
		return nil
	}
	if info, _ := os.Lstat(path); info != nil && info.Mode().IsRegular() { // and not /dev/stdout
		_ = os.Remove(path)
	}
	return errors.Wrap(err, path)
}
