package footprint

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"os"
	"os/exec"
	"regexp"
	"slices"
	"strconv"
	"testing"
	"time"
)

type process struct {
	pid    int
	input  io.Writer
	output *bufio.Scanner
}

// A job's ranks print a line after each stage, and start the next when they read one.
type job []process

// start gives each process its rank and the size as its last arguments. The ranks are divided among the hosts.
func start(t testing.TB, size, hosts int, argv ...string) job {
	ctx, cancel := context.WithTimeout(t.Context(), 10*time.Minute)
	t.Cleanup(cancel)
	var ranks job
	for rank := range size {
		command := exec.CommandContext(ctx, argv[0], append(slices.Clip(argv[1:]), strconv.Itoa(rank), strconv.Itoa(size))...)
		command.Env = append(os.Environ(), "NCCL_SOCKET_IFNAME=lo", "NCCL_DEBUG_FILE=/dev/stderr", fmt.Sprint("NCCL_HOSTID=", rank*hosts/size))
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

func (j job) writeLine(line string) {
	for _, p := range j {
		fmt.Fprintln(p.input, line) // a dead rank shows at the next read
	}
}

// readLinesAsync delivers each rank's next line, which is empty if the rank is dead.
func (j job) readLinesAsync() <-chan []string {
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

func (j job) readLines(t testing.TB) []string {
	t.Helper()
	return requireAll(t, <-j.readLinesAsync())
}

func requireAll(t testing.TB, lines []string) []string {
	t.Helper()
	if rank := slices.Index(lines, ""); rank >= 0 {
		t.Fatalf("rank %d ended", rank)
	}
	return lines
}

var pssPattern = regexp.MustCompile(`(?m)^Pss: +(\d+) kB`)

// memory is each rank's proportional set size, in bytes.
func (j job) memory(t testing.TB) []int64 {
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
