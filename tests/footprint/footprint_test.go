// Package footprint measures what goccl costs the process that it lives in.
package footprint

import (
	"bufio"
	"context"
	"flag"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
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

var full = flag.Bool("full", false, "go up to 40 ranks, which needs 4 GiB")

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
		t.Run(fmt.Sprint(size, " ranks"), func(t *testing.T) { measure(t, start(t, program, size)) })
	}
}

func measure(t *testing.T, ranks job) {
	ranks.hear(t)
	before := ranks.memory(t)
	ranks.tell("load")
	ranks.tell(ranks.hear(t)[0])

	// Memory that a call frees before it returns counts too.
	var added int64
	finished := ranks.listen()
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

	ranks[1:].tell("wait")
	time.Sleep(wait)
	ranks[:1].tell("arrive")
	var busiest float64
	for _, line := range ranks.hear(t)[1:] {
		seconds, err := strconv.ParseFloat(line, 64)
		if err != nil {
			t.Fatal(err)
		}
		busiest = max(busiest, seconds/wait.Seconds())
	}
	ranks.tell("destroy")
	ranks.hear(t)

	t.Logf("goccl added at most %.1f MiB to a process; a rank that waited %v used at most %.2f%% of a core",
		float64(added)/mib, wait, 100*busiest)
	if added <= 0 || added > memoryLimit || busiest >= coreLimit {
		t.Errorf("the limits are %d MiB and %v%%", memoryLimit/mib, 100*coreLimit)
	}
}

type process struct {
	pid    int
	input  io.Writer
	output *bufio.Scanner
}

type job []process

func start(t *testing.T, program string, size int) job {
	ctx, cancel := context.WithTimeout(t.Context(), 5*time.Minute)
	t.Cleanup(cancel)
	var ranks job
	for rank := range size {
		command := exec.CommandContext(ctx, program, "../../build/lib/libnccl.so.2", strconv.Itoa(rank),
			strconv.Itoa(size), strconv.Itoa(messageBytes))
		command.Env = append(os.Environ(), "NCCL_SOCKET_IFNAME=lo", "NCCL_DEBUG_FILE=/dev/stderr")
		command.Stderr = os.Stderr
		input, _ := command.StdinPipe() // Start fails if these did
		output, _ := command.StdoutPipe()
		if err := command.Start(); err != nil {
			t.Fatal(err)
		}
		t.Cleanup(func() { _ = command.Wait() }) // the test's context has ended by then
		ranks = append(ranks, process{command.Process.Pid, input, bufio.NewScanner(output)})
	}
	return ranks
}

func (j job) tell(line string) {
	for _, p := range j {
		fmt.Fprintln(p.input, line) // a dead rank shows when it is next heard
	}
}

// listen delivers each rank's next line, which is empty if the rank is dead.
func (j job) listen() <-chan []string {
	result := make(chan []string, 1)
	go func() {
		var lines []string
		for _, p := range j {
			p.output.Scan()
			lines = append(lines, p.output.Text())
		}
		result <- lines
	}()
	return result
}

func (j job) hear(t *testing.T) []string {
	t.Helper()
	return requireAll(t, <-j.listen())
}

func requireAll(t *testing.T, lines []string) []string {
	t.Helper()
	if rank := slices.Index(lines, ""); rank >= 0 {
		t.Fatalf("rank %d ended", rank)
	}
	return lines
}

var pssPattern = regexp.MustCompile(`(?m)^Pss: +(\d+) kB`)

// memory is each rank's proportional set size, in bytes.
func (j job) memory(t *testing.T) []int64 {
	t.Helper()
	var sizes []int64
	for rank, p := range j {
		text, err := os.ReadFile(fmt.Sprintf("/proc/%d/smaps_rollup", p.pid))
		match := pssPattern.FindSubmatch(text)
		if match == nil {
			t.Fatalf("rank %d has no Pss: %v", rank, err)
		}
		kib, _ := strconv.ParseInt(string(match[1]), 10, 64)
		sizes = append(sizes, kib<<10)
	}
	return sizes
}
