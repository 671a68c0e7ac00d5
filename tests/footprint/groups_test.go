package footprint

import (
	"fmt"
	"os"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

const (
	groupRanks = 4
	heapLimit  = 64 << 10 // for a group

	// Go starts threads and maps heap as it likes. Anything that each group took would come to far more.
	slack = 32 * groupRanks
)

// usage is the sum over a job's ranks. Ranks in Python report 0 for the last three fields.
type usage struct {
	descriptors, threads, mappings, pss int64
	cpu                                 time.Duration
	goroutines, heap, allocated         int64
}

// A process's groups share its links, sockets and threads, and the last group costs no more than the first.
func TestManyGroups(t *testing.T) {
	few, programs := 20, map[string][]string{"Go": {os.Args[0], asRank}}
	if *full {
		few = 200
		if python := os.Getenv("GOCCL_TEST_PYTHON"); python != "" {
			programs["torch"] = []string{python, "testdata/groups.py"}
		}
	}
	for api, argv := range programs {
		for _, hosts := range []int{1, 2} {
			t.Run(fmt.Sprintf("%s, hosts=%d", api, hosts), func(t *testing.T) {
				multiplyGroups(t, start(t, groupRanks, hosts, argv...), few)
			})
		}
	}
}

// multiplyGroups makes ten batches of a few groups each, and compares the cost of the second batch with that of the
// last. The first batch also pays for what all groups share.
func multiplyGroups(t *testing.T, ranks job, few int) {
	ranks.writeLine(ranks.readLines(t)[0])
	resize := func(ending string, batches int) usage {
		ranks.writeLine(fmt.Sprint(ending, " ", batches*few))
		return ranks.usage(t, ranks.readLines(t))
	}
	first := resize("destroy", 1)
	idleFirst := ranks.idleShare(t)
	second := resize("destroy", 2)
	ninth := resize("destroy", 9)
	last := resize("destroy", 10)
	idleLast := ranks.idleShare(t)
	settled := resize("destroy", 10)
	// A group's watchdog outlasts its call by a moment.
	for deadline := time.Now().Add(time.Minute); settled.goroutines > first.goroutines+slack && time.Now().Before(deadline); {
		time.Sleep(100 * time.Millisecond)
		settled = resize("destroy", 10)
	}
	abortedMany := resize("abort", 9)
	destroyed := resize("destroy", 2)
	abortedFew := resize("abort", 1)

	batchSize := int64(few * groupRanks)
	for i, u := range []usage{first, settled} {
		t.Logf("with %d groups a rank has %d descriptors, %d threads, %d goroutines, %d mappings and %.1f MiB", few+9*few*i,
			u.descriptors/groupRanks, u.threads/groupRanks, u.goroutines/groupRanks, u.mappings/groupRanks, float64(u.pss)/groupRanks/mib)
	}
	heap := (last.heap - first.heap) / (9 * batchSize)
	t.Logf("a group adds %d KiB to a rank, and %d KiB to Go's heap", (last.pss-first.pss)/(9*batchSize)>>10, heap>>10)
	if *full {
		t.Logf("an idle rank uses %.3f%% of a core among few groups, and %.3f%% among many", 100*idleFirst, 100*idleLast)
	}
	for action, spans := range map[string][4]usage{
		"making and using": {first, second, ninth, last}, "aborting": {destroyed, abortedFew, settled, abortedMany},
	} {
		each := func(from, to usage) (time.Duration, int64) {
			return (to.cpu - from.cpu) / time.Duration(batchSize), (to.allocated - from.allocated) / batchSize
		}
		timeFew, bytesFew := each(spans[0], spans[1])
		timeMany, bytesMany := each(spans[2], spans[3])
		t.Logf("%s a group takes a rank %v of CPU time and allocates %d bytes among few; %v and %d among many",
			action, timeFew, bytesFew, timeMany, bytesMany)
		if bytesMany > 2*bytesFew {
			t.Errorf("%s a group allocates more when there are more", action)
		}
	}

	for name, grown := range map[string]int64{
		"descriptors": last.descriptors - first.descriptors, "threads": last.threads - first.threads,
		"goroutines": settled.goroutines - first.goroutines, "mappings": last.mappings - first.mappings,
	} {
		if grown > slack {
			t.Errorf("%d more groups took %d more %s", 9*few, grown/groupRanks, name)
		}
	}
	if heap > heapLimit {
		t.Errorf("the limit on a group's heap is %d KiB", heapLimit>>10)
	}
	if kept := (abortedFew.heap - first.heap) / (9 * batchSize); kept > heap/4 {
		t.Errorf("a destroyed group keeps %d of its %d bytes", kept, heap)
	}
}

// usage takes the ranks' reports.
func (j job) usage(t *testing.T, reports []string) (u usage) {
	t.Helper()
	u.cpu = j.cpu(t)
	for rank, pss := range j.memory(t) {
		var goroutines, heap, allocated int64
		if _, err := fmt.Sscan(reports[rank], &goroutines, &heap, &allocated); err != nil {
			t.Fatalf("rank %d said %q", rank, reports[rank])
		}
		u.pss, u.goroutines, u.heap, u.allocated = u.pss+pss, u.goroutines+goroutines, u.heap+heap, u.allocated+allocated

		directory := fmt.Sprint("/proc/", j[rank].pid)
		descriptors, _ := os.ReadDir(directory + "/fd") // its memory has just been read
		threads, _ := os.ReadDir(directory + "/task")
		maps, _ := os.ReadFile(directory + "/maps")
		u.descriptors += int64(len(descriptors))
		u.threads += int64(len(threads))
		// Where there may be a GPU, each communicator has a control block, whose pages cost nothing until its first CUDA call.
		u.mappings += int64(strings.Count(string(maps), "\n") - strings.Count(string(maps), "goccl-control"))
	}
	return u
}

func (j job) cpu(t testing.TB) (total time.Duration) {
	t.Helper()
	for _, p := range j {
		var used unix.Timespec
		if err := unix.ClockGettime(int32(^p.pid<<3|2), &used); err != nil { // as clock_getcpuclockid makes it
			t.Fatal(err)
		}
		total += time.Duration(used.Nano())
	}
	return total
}

// idleShare is the share of a core that a rank uses while it makes no call. Only the full test measures it.
func (j job) idleShare(t *testing.T) float64 {
	if !*full {
		return 0
	}
	before := j.cpu(t)
	time.Sleep(wait)
	return (j.cpu(t) - before).Seconds() / wait.Seconds() / float64(len(j))
}
