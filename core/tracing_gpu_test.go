package core

// These run on the driver's double, with the kernels' source on the CPU. They show order and logic, not that a GPU agrees.

import (
	"errors"
	"strings"
	"testing"
	"time"
	"unsafe"

	"goccl/core/internal/cuda"
	"goccl/core/internal/trace"
)

// tree is a trace of one process, whose events have been checked to nest.
type tree struct {
	*tracedProcess
	children map[[2]uint64][]trace.Event
}

func readTree(t *testing.T, directory string) tree {
	t.Helper()
	process, err := readFirstTraced(directory)
	if err != nil {
		t.Fatal(err)
	}
	tr := tree{process, map[[2]uint64][]trace.Event{}}
	for _, e := range tr.Events {
		key := [2]uint64{uint64(e.Comm), e.Parent}
		tr.children[key] = append(tr.children[key], e)
	}
	inside := map[trace.Kind]trace.Kind{trace.Group: trace.Call, trace.Call: trace.Run, trace.Run: trace.Channel, trace.Channel: trace.Network,
		trace.Network: trace.Step}
	for _, e := range tr.Events {
		for _, child := range tr.under(e) {
			if child.Kind != inside[e.Kind] || child.Start < e.Start || child.End > e.End || child.End < child.Start {
				t.Errorf("%+v is in %+v", child, e)
			}
		}
	}
	return tr
}

func (tr tree) under(e trace.Event) []trace.Event {
	return tr.children[[2]uint64{uint64(e.Comm), e.ID}]
}

func (tr tree) calls(rank int) (calls []trace.Event) {
	for _, e := range tr.Events {
		if e.Kind == trace.Call && tr.Comms[e.Comm].Rank == rank {
			calls = append(calls, e)
		}
	}
	return calls
}

// sent adds up the steps below an event.
func (tr tree) sent(e trace.Event) (bytes int) {
	if e.Kind == trace.Step && e.Sends {
		return e.Bytes
	}
	for _, child := range tr.under(e) {
		bytes += tr.sent(child)
	}
	return bytes
}

func TestCUDACallsHaveEventsUntilTheyAreComplete(t *testing.T) {
	const late, warmUps = 30 * time.Millisecond, 3 // those set the path up, and map the buffers
	for _, path := range []struct {
		name, algorithm, protocol string
		hosts                     []int
		gpus                      []byte
		count, sent               int
	}{
		{"shared", "shared GPU", "Simple", []int{0, 0}, nil, 1000, 0},
		{"peers, small", "", "LL", []int{0, 0}, []byte{0, 1}, 10, 0},
		{"peers, large", "in place", "Simple", []int{0, 0}, []byte{0, 1}, 300_000, 0},
		{"two hosts", "", "Simple", []int{0, 1}, nil, 1_500_000, 6_000_000},
		{"two hosts of two", "", "Simple", []int{0, 0, 1, 1}, nil, 1 << 21, 1 << 22},
	} {
		t.Run(path.name, func(t *testing.T) {
			directory := t.TempDir()
			library, told := buildTool(t)
			t.Setenv("GOCCL_TRACE", directory)
			t.Setenv("NCCL_PROFILER_PLUGIN", library)
			t.Setenv("GOCCL_TEST_MASK", "4095")
			t.Setenv("NCCL_PROTO", path.protocol)
			if len(path.hosts) > 2 { // The bytes are that schedule's. Ranks that take turns on one GPU would choose fewer hops.
				t.Setenv("NCCL_ALGO", "allreduce:hierarchical")
			}
			gpuRanks, _ := connectBox(t, nvswitchBox, cuda.ByNVLink, path.hosts, path.gpus)
			eachGPURank(t, gpuRanks, func(c gpuRank) error {
				c.Multiprocessors = 132
				memory := c.Malloc(4*path.count, false)
				made := c.on(sum(CUDAMemory(unsafe.Pointer(&memory[0]), path.count, Int32)))
				if _, err := c.Register(made.Send); err != nil {
					return err
				}
				for range warmUps {
					if err := c.Comm.Do(ctx, made); err != nil {
						return err
					}
					c.Finish(c.stream)
				}
				resume := c.Hold(c.stream)
				work, err := c.Start(made)
				if err != nil {
					return err
				}
				time.Sleep(late)
				resume()
				return errors.Join(work.Wait(ctx), c.Destroy())
			})
			tr, channels := readTree(t, directory), 0
			for rank := range gpuRanks {
				calls := tr.calls(rank)
				for i, made := range calls {
					runs := tr.under(made)
					if len(calls) != warmUps+1 || len(runs) != 1 || made.Failed {
						t.Fatalf("rank %d has calls %+v and runs %+v", rank, calls, runs)
					}
					run := runs[0]
					channels += min(len(tr.under(run)), 32) // NVIDIA's example plugin has room for no more
					if run.Seq != uint64(i+1) || run.Algorithm == "" || run.Protocol != path.protocol || len(tr.under(run)) == 0 || tr.sent(run) != path.sent ||
						i == warmUps && (time.Duration(run.Start-made.Start) < late || !strings.HasPrefix(run.Algorithm, path.algorithm)) {
						t.Errorf("%+v has run %+v, which sent %d bytes", made, run, tr.sent(run))
					}
				}
			}
			runs := (warmUps + 1) * len(gpuRanks)
			wantCounts(t, told(), map[string]int{"start Coll in CollApi": runs, " in " + strings.ToUpper(path.protocol) + " on": runs,
				"start KernelCh in Coll": channels, "stop ": strings.Count(told(), "start ")})
		})
	}
}

func TestACallThatHasHungKeepsItsEvents(t *testing.T) {
	directory := t.TempDir()
	library, told := buildTool(t)
	t.Setenv("GOCCL_TRACE", directory)
	t.Setenv("NCCL_PROFILER_PLUGIN", library)
	t.Setenv("GOCCL_TEST_MASK", "4095")
	gpuRanks := warmed(t, connectGPURanks(t, 0, 1), 10)
	c := gpuRanks[0]
	defer c.Hold(c.stream)()
	_, buffer := c.ints(10, 1)
	if _, err := c.Start(c.on(sum(buffer))); err != nil {
		t.Fatal(err)
	}
	time.Sleep(1500 * time.Millisecond) // its goroutine now sleeps for longer than Destroy waits
	c.Abort()
	eachGPURank(t, gpuRanks, func(c gpuRank) error { _ = c.Destroy(); return nil })
	if calls := readTree(t, directory).calls(0); len(calls) != 2 || !calls[1].Failed {
		t.Errorf("%+v", calls)
	}
	wantCounts(t, told(), map[string]int{"start CollApi": 3, "stop ": strings.Count(told(), "start ")})
}

func TestEventsOfCUDAMessagesPutsCapturesAndFailures(t *testing.T) {
	for _, hosts := range [][]int{{0, 0}, {0, 1}} {
		directory := t.TempDir()
		t.Setenv("GOCCL_TRACE", directory)
		gpuRanks := connectGPURanks(t, hosts...)
		windows, _ := gpuWindows(t, gpuRanks, exportable, 8)
		eachGPURank(t, gpuRanks, func(c gpuRank) (err error) {
			_, small := c.ints(10, 1)
			_, large := c.ints(300_000, 1)
			if other := 1 - c.Rank(); c.Rank() == 0 {
				err = doAll(c.Comm, c.on(send(small, other, 0)), c.on(send(large, other, 0)), c.put(PutSignal, []byte{1}, other, windows[0], 0))
			} else {
				err = doAll(c.Comm, c.on(receive(small, other, 0)), c.on(receive(large, other, 0)),
					c.wait(other, 1))
			}
			c.Finish(c.stream)
			c.Capture(c.stream, func() { err = errors.Join(err, c.Comm.Do(ctx, c.on(sum(small)))) }).Destroy()
			return err
		})
		_, lone := gpuRanks[0].ints(10, 1)
		if _, err := gpuRanks[0].Start(gpuRanks[0].on(receive(lone, 1, 7))); err != nil {
			t.Fatal(err)
		}
		gpuRanks[0].Abort()
		eachGPURank(t, gpuRanks, func(c gpuRank) error { _ = c.Destroy(); return nil })

		tr := readTree(t, directory)
		calls := tr.calls(0)
		for _, made := range append(tr.calls(1)[:3], calls[:3]...) {
			if runs := tr.under(made); made.Failed || len(runs) != 1 || len(tr.under(runs[0])) != 1 {
				t.Errorf("%+v has %+v", made, runs)
			}
		}
		if got := tr.sent(calls[1]); got != hosts[1]*1_200_000 {
			t.Errorf("hosts %v: the large message's steps have %d bytes", hosts, got)
		}
		if last := calls[len(calls)-1]; !last.Failed || last.Op != "Recv" || !calls[3].Captured {
			t.Errorf("hosts %v: %+v", hosts, calls[3:])
		}
	}
}
