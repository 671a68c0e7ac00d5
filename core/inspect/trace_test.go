package inspect

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"testing"
	"time"

	"goccl/core/internal/trace"
)

// writeTrace records so many CUDA calls with a run each, in the order in which they end. One receive outlasts them all, and
// is written twice. It returns how long the calls took from their turns.
func writeTrace(t *testing.T, calls int) (directory string, took []time.Duration) {
	directory = t.TempDir()
	file, err := os.Create(filepath.Join(directory, "goccl-1-1.trace.jsonl"))
	if err != nil {
		t.Fatal(err)
	}
	out := bufio.NewWriter(file)
	fmt.Fprintln(out, `{"goccl_trace":{"version":1,"host":"h","pid":1,"clock":"c"}}`+"\n"+`{"communicator":{"key":1,"id":"x","size":2}}`)
	write := func(e trace.Event) {
		e.Comm = 1
		_ = json.NewEncoder(out).Encode(map[string]any{"event": e}) // Flush reports the error
	}
	const origin = 1_000_000
	write(trace.Event{ID: 1, Kind: trace.Call, Op: "Recv", Start: origin, End: origin + 5, Unfinished: true})
	rng, now := rand.New(rand.NewPCG(1, 1)), int64(origin)
	for i := range uint64(calls) {
		turn := now + 1 + rng.Int64N(1000)
		end := turn + 1 + rng.Int64N(1<<rng.IntN(24)+1)
		write(trace.Event{ID: 2*i + 3, Parent: 2*i + 2, Kind: trace.Run, Start: turn, End: end})
		write(trace.Event{ID: 2*i + 2, Kind: trace.Call, Op: "AllReduce", Bytes: 1000, CUDA: true, Start: now + 1, End: end})
		took = append(took, time.Duration(end-turn))
		now = end
	}
	write(trace.Event{ID: 1, Kind: trace.Call, Op: "Recv", Start: origin, End: now})
	if err := errors.Join(out.Flush(), file.Close()); err != nil {
		t.Fatal(err)
	}
	return directory, took
}

func TestATraceThatIsSortedInSeveralRuns(t *testing.T) {
	const calls = 35_000
	directory, took := writeTrace(t, calls)
	var summary strings.Builder
	if err := Trace(t.Context(), &summary, directory, directory+"/out.json"); err != nil {
		t.Fatal(err)
	}
	slices.Sort(took)
	var total time.Duration
	for _, d := range took {
		total += d
	}
	wantParts(t, summary.String(), "Recv 0 B 1 ", fmt.Sprint("AllReduce (CUDA) 1 KiB 35000 ",
		brief(took[calls/2]), " ", brief(took[calls*99/100]), " ", brief(took[calls-1]), " ", brief(total)))
	if strings.Contains(summary.String(), "unfinished") {
		t.Errorf("the receive's first state was counted:\n%s", summary.String())
	}

	var timeline struct {
		TraceEvents []struct {
			Ph   string
			Args struct{ Event int }
		}
	}
	text, _ := os.ReadFile(directory + "/out.json")
	if err := json.Unmarshal(text, &timeline); err != nil {
		t.Fatal(err)
	}
	last := 0 // ids are in the order of starts
	for _, e := range timeline.TraceEvents {
		if e.Ph != "X" {
			continue
		}
		if e.Args.Event != last+1 {
			t.Fatalf("event %d follows %d", e.Args.Event, last)
		}
		last++
	}
	if last != 2*calls+1 {
		t.Errorf("the timeline has %d events", last)
	}
}

// heapWatcher is a writer that measures the live heap now and then.
type heapWatcher struct {
	writes int
	most   uint64
}

func (w *heapWatcher) Write(text []byte) (int, error) {
	if w.writes%500 == 0 {
		var stats runtime.MemStats
		runtime.GC()
		runtime.ReadMemStats(&stats)
		w.most = max(w.most, stats.HeapAlloc)
	}
	w.writes++
	return len(text), nil
}

func TestATracesMemoryDoesNotGrowWithItsEvents(t *testing.T) {
	peak := func(calls int) int {
		directory, _ := writeTrace(t, calls)
		recording, err := trace.Load(t.Context(), directory)
		if err != nil {
			t.Fatal(err)
		}
		defer recording.Close()
		var watcher heapWatcher
		if err := writeTimeline(t.Context(), &watcher, recording.Processes); err != nil {
			t.Fatal(err)
		}
		return int(watcher.most)
	}
	if small, large := peak(17_000), peak(68_000); large-small > 1<<20 { // 10 bytes for each further event
		t.Errorf("four times the events took the heap from %d bytes to %d", small, large)
	}
}

func TestAnInterruptedTraceLeavesNoTimeline(t *testing.T) {
	directory, _ := writeTrace(t, 10)
	recording, err := trace.Load(t.Context(), directory)
	if err != nil {
		t.Fatal(err)
	}
	defer recording.Close()
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	for _, err := range []error{Trace(ctx, io.Discard, directory, ""), saveTimeline(ctx, directory+"/out.json", recording.Processes)} {
		if !errors.Is(err, context.Canceled) {
			t.Errorf("got %v", err)
		}
	}
	if left, _ := os.ReadDir(directory); len(left) != 1 {
		t.Errorf("the directory holds %v", left)
	}
}

// Release 0.1.0 wrote this trace, and printed this summary of it.
func TestATraceOfTheFirstReleaseOpens(t *testing.T) {
	const directory = "testdata/release-0.1.0"
	want, err := os.ReadFile(directory + "/summary.txt")
	if err != nil {
		t.Fatal(err)
	}
	var summary strings.Builder
	if err := Trace(t.Context(), &summary, directory, ""); err != nil || summary.String() != string(want) {
		t.Errorf("got %v, with:\n%s\nwant:\n%s", err, &summary, want)
	}
}
