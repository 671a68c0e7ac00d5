package core

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"goccl/core/internal/trace"
)

func buildTool(t *testing.T, flags ...string) (library string, told func() string) {
	directory := t.TempDir()
	library = directory + "/tool.so"
	if output, err := exec.Command("cc", append(flags, "-shared", "-fPIC", "-o", library, "testdata/tool.c")...).CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, output)
	}
	t.Setenv("GOCCL_TEST_LOG", directory+"/log")
	t.Setenv("NCCL_DEBUG_FILE", directory+"/log")
	return library, func() string {
		text, _ := os.ReadFile(directory + "/log")
		return string(text)
	}
}

func runTracedJob(t *testing.T) {
	place(t, func(rank int) int { return rank })
	each(t, connect(t, 2), func(c *Comm) error {
		return errors.Join(doAll(c, &Call{Kind: Barrier}, sum(floats(10)), sum(floats(11))),
			doGroup(c, send(floats(100_000), 1-c.Rank(), 0), receive(floats(100_000), 1-c.Rank(), 0)), c.Destroy())
	})
}

func wantCounts(t *testing.T, text string, counts map[string]int) {
	t.Helper()
	for part, want := range counts {
		if got := strings.Count(text, part); got != want {
			t.Errorf("%q is there %d times, want %d", part, got, want)
		}
	}
}

func TestProfilerPluginsGetNCCLsEvents(t *testing.T) {
	for _, test := range []struct {
		version, mask int
		counts        map[string]int
	}{
		{6, 0xfff, map[string]int{
			"of 2 on 2 hosts": 2, "hello from the plugin": 2, "finalize": 2, "start GroupApi in nothing": 8, "start CollApi in GroupApi": 6,
			"start Coll in CollApi": 6, "start P2p in P2pApi": 4, "AllReduce 1: 11 of ncclFloat32": 2, "start KernelCh in": 10,
			"start ProxyOp in P2p": 4, "rank 0, peer 1, sends 1, steps 4": 1, "start ProxyStep in ProxyOp": 28,
		}},
		{6, 2, map[string]int{"start GroupApi": 8, "start Coll in CollApi": 6, "P2p": 0, "Proxy": 0}},
		{4, 0xff, map[string]int{"of 2 on 2 hosts": 2, "Api": 0, "start Coll in Group\n": 6, "start ProxyStep in ProxyOp": 28}},
	} {
		t.Run(fmt.Sprint(test.version, " ", test.mask), func(t *testing.T) {
			library, told := buildTool(t, fmt.Sprint("-DVERSION=", test.version))
			t.Setenv("NCCL_PROFILER_PLUGIN", library)
			t.Setenv("GOCCL_TEST_MASK", fmt.Sprint(test.mask))
			runTracedJob(t)
			test.counts["stop "] = strings.Count(told(), "start ")
			wantCounts(t, told(), test.counts)
		})
	}
}

func TestTracingThatCannotBeSetUpHarmsNoJob(t *testing.T) {
	_, told := buildTool(t)
	t.Setenv("NCCL_PROFILER_PLUGIN", filepath.Base(t.TempDir())+fmt.Sprint(&told))
	t.Setenv("GOCCL_TRACE", "/dev/null/events")
	runTracedJob(t)
	wantCounts(t, told(), map[string]int{"NCCL_PROFILER_PLUGIN: cannot use": 1, "GOCCL_TRACE: nothing will be recorded": 2})
}

// A process attaches its tool once, so the test needs a new one.
func TestNVTXToolsGetARangeForEachCall(t *testing.T) {
	if os.Getenv("NVTX_INJECTION64_PATH") != "" {
		runTracedJob(t)
		return
	}
	headers, _ := filepath.Glob(filepath.Dir(os.Getenv("GOCCL_TEST_PYTHON")) + "/../lib/python*/site-packages/nvidia/*/include/nvtx3")
	if headers == nil {
		t.Skip("GOCCL_TEST_PYTHON has no NVTX headers")
	}
	library, told := buildTool(t, "-I"+filepath.Dir(headers[0]))
	t.Setenv("NVTX_INJECTION64_PATH", library)
	if output, err := exec.Command(os.Args[0], "-test.run=^"+t.Name()+"$").CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, output)
	}
	wantCounts(t, told(), map[string]int{"range goccl AllReduce(count=10, type=float32, op=sum)\n": 2, "end of range 7": 10})
}

func TestATraceHasFailedAndCUDACallsAndKeepsNames(t *testing.T) {
	directory, name := t.TempDir(), "a \"name\"\n\\ with text"
	t.Setenv("GOCCL_TRACE", directory)
	eachGPURank(t, connectGPURanks(t, 0, 0), func(c gpuRank) error {
		child, err := c.Subgroup(ctx, []int{0, 1}, Config{Name: name})
		if err != nil {
			return err
		}
		_ = child.Do(ctx, sum(floats(4+c.Rank())))
		data, buffer := c.ints(4, 1)
		// A CUDA call's event may be written as late as its communicator's end.
		return errors.Join(c.Comm.Do(ctx, c.on(sum(buffer))), c.wantAll(data, 2), child.Destroy(), c.Destroy())
	})
	files, _ := filepath.Glob(directory + "/*")
	text, _ := os.ReadFile(files[0])
	if err := os.WriteFile(files[0], append(text, `{"event":{"co`...), 0o600); err != nil { // as a full disk would leave it
		t.Fatal(err)
	}
	p, err := readFirstTraced(directory)
	if err != nil {
		t.Fatal(err)
	}
	if !slices.ContainsFunc(p.Events, func(e trace.Event) bool { return e.Failed && p.Comms[e.Comm].Name == name }) ||
		!slices.ContainsFunc(p.Events, func(e trace.Event) bool { return e.CUDA && e.Bytes == 16 && !e.Failed }) {
		t.Errorf("%+v", p)
	}
}
