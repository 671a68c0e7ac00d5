package bench

import (
	"strings"
	"testing"
	"time"
)

func TestOnlyALongSweepShowsProgressInALog(t *testing.T) {
	var log strings.Builder
	p := newProgress(&log, 3)
	p.step("first")
	p.last = p.last.Add(-time.Minute)
	p.step("second")
	p.step("third")
	if log.String() != "[2/3] second\n" {
		t.Errorf("%q", log.String())
	}
}
