package main

import (
	"fmt"
	"strings"
	"testing"
)

func TestBenchAndPlanReadSizesAlike(t *testing.T) {
	for text, want := range map[string]int64{"1GB": 1e9, "1GiB": 1 << 30, "1G": 1 << 30} {
		// In an all-reduce between two ranks, each sends as many bytes as the buffer has.
		planned, err := plan("--ranks 2 --type int8 --json --bytes " + text)
		if err != nil || !strings.Contains(planned, fmt.Sprintf(`"bytes_sent_per_rank": %d,`, want)) {
			t.Errorf("plan did not read %s as %d bytes: %v\n%s", text, want, err, planned)
		}

		// Timing a gigabyte would be slow. A range must go upward, so these two are both valid only if the text means
		// exactly the wanted size. Sizes are read before --ranks is checked, so that error shows that they were.
		ranges := fmt.Sprintf("%d..%s,%s..%d", want, text, text, want)
		s := newSession(t, "--ranks 0 --size "+ranges)
		if err := s.Run(); err == nil || !strings.Contains(s.stderr.String(), "--ranks 0") {
			t.Errorf("bench did not read %s as %d bytes: %v\n%s", text, want, err, &s.stderr)
		}
	}
}

func TestBenchTimesTheSizesThatItsUnitsName(t *testing.T) {
	for text, want := range map[string]int64{"1kB": 1000, "1KiB": 1024, "1K": 1024} {
		if got := succeed(t, "--peers none --ranks 1 --size "+text).Rows[0].Bytes; got != want {
			t.Errorf("%s is %d bytes, want %d", text, got, want)
		}
	}
}
