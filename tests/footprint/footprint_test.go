package footprint

import (
	"flag"
	"fmt"
	"os/exec"
	"path/filepath"
	"strconv"
	"testing"
	"time"
)

const (
	mib          = 1 << 20
	memoryLimit  = 48 * mib
	messageBytes = 64 * mib // more than the limit, so that a copy of the message would show
	coreLimit    = 0.01
	wait         = 10 * time.Second
)

var full = flag.Bool("full", false, "go up to 40 ranks, which needs 4 GiB, and to 2,000 groups")

func TestFootprint(t *testing.T) {
	sizes := []int{3}
	if *full {
		sizes = []int{2, 8, 40}
	}
	program := filepath.Join(t.TempDir(), "rank")
	for _, argv := range [][]string{
		{"make", "--silent", "--directory", "../..", "native"},
		{"cc", "-O2", "-Wall", "-Wextra", "-Werror", "-o", program, "testdata/rank.c", "-ldl"},
	} {
		if output, err := exec.Command(argv[0], argv[1:]...).CombinedOutput(); err != nil {
			t.Fatalf("%v: %v\n%s", argv, err, output)
		}
	}
	for _, size := range sizes {
		t.Run(fmt.Sprint(size, " ranks"), func(t *testing.T) {
			measure(t, start(t, size, 1, program, "../../build/lib/libnccl.so.2", strconv.Itoa(messageBytes)))
		})
	}
}

func measure(t *testing.T, ranks job) {
	ranks.readLines(t)
	before := ranks.memory(t)
	ranks.writeLine("load")
	ranks.writeLine(ranks.readLines(t)[0])

	// Memory that a call frees before it returns counts too.
	var added int64
	finished := ranks.readLinesAsync()
	for sampling := true; sampling; {
		select {
		case lines := <-finished:
			requireAll(t, lines)
			sampling = false
		case <-time.After(50 * time.Millisecond):
		}
		for rank, now := range ranks.memory(t) {
			added = max(added, now-before[rank])
		}
	}

	ranks[1:].writeLine("wait")
	time.Sleep(wait)
	ranks[:1].writeLine("arrive")
	var busiest float64
	for _, line := range ranks.readLines(t)[1:] {
		seconds, err := strconv.ParseFloat(line, 64)
		if err != nil {
			t.Fatal(err)
		}
		busiest = max(busiest, seconds/wait.Seconds())
	}
	ranks.writeLine("destroy")
	ranks.readLines(t)

	t.Logf("goccl added at most %.1f MiB to a process; a rank that waited %v used at most %.2f%% of a core",
		float64(added)/mib, wait, 100*busiest)
	if added <= 0 || added > memoryLimit || busiest >= coreLimit {
		t.Errorf("the limits are %d MiB and %v%%", memoryLimit/mib, 100*coreLimit)
	}
}
