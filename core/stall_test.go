package core

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"goccl/core/internal/cuda"
	"goccl/core/internal/status"
	"goccl/core/internal/trace"
)

// subgroups returns each list's communicators, by rank in the parent. They are named a, b and so on.
func subgroups(t *testing.T, comms []*Comm, lists ...[]int) (all []map[int]*Comm) {
	for i, ranks := range lists {
		made := make([]*Comm, len(ranks))
		if err := errors.Join(parallel(len(ranks), func(j int) (err error) {
			made[j], err = comms[ranks[j]].Subgroup(ctx, ranks, Config{Name: string(rune('a' + i)), Timeout: time.Minute})
			return err
		})...); err != nil {
			t.Fatal(err)
		}
		all = append(all, map[int]*Comm{})
		for j, c := range made {
			all[i][ranks[j]] = c
			t.Cleanup(func() {
				c.Abort()
				_ = c.Destroy()
			})
		}
	}
	return all
}

// warnings starts the blocked calls, and returns what has been logged once every one has had time to warn.
func warnings(t *testing.T, build func() (blocked []func() error)) string {
	log := filepath.Join(t.TempDir(), "log")
	t.Setenv("NCCL_DEBUG_FILE", log)
	t.Setenv("GOCCL_STALL_WARNING", "0.6")
	var blocked sync.WaitGroup
	t.Cleanup(blocked.Wait) // A call that ended later could pass its failure on to the next test's communicators.
	for _, call := range build() {
		blocked.Go(func() { _ = call() }) // The test's end aborts it.
	}
	var text []byte
	for deadline := time.Now().Add(time.Minute); len(text) == 0 && time.Now().Before(deadline); time.Sleep(20 * time.Millisecond) {
		text, _ = os.ReadFile(log)
	}
	time.Sleep(600 * time.Millisecond)
	text, _ = os.ReadFile(log)
	return string(text)
}

func wantOneReport(t *testing.T, log string, parts ...string) {
	t.Helper()
	t.Log(log)
	var first time.Time
	for line := range strings.Lines(log) {
		if !strings.Contains(line, "has waited") {
			continue
		}
		// On a busy machine the log may also have the reminder, which comes at four times the age.
		if at, _ := time.Parse("2006-01-02 15:04:05.000", line[:23]); first.IsZero() {
			first = at
		} else if at.Sub(first) < time.Second {
			t.Error("want one report")
		}
	}
	for _, part := range parts {
		if !strings.Contains(log, part) {
			t.Errorf("%q is missing", part)
		}
	}
}

func summing(comms ...*Comm) (calls []func() error) {
	for _, c := range comms {
		calls = append(calls, func() error { return c.Do(ctx, sum(floats(4))) })
	}
	return calls
}

func TestOneReportNamesEveryLateRank(t *testing.T) {
	log := warnings(t, func() []func() error {
		comms := connect(t, 8)
		each(t, comms, func(c *Comm) error { return c.Do(ctx, &Call{Kind: Barrier}) })
		return summing(comms[1:7]...)
	})
	wantOneReport(t, log, "call 2, AllReduce(", "waiting for rank 0 (host", "waiting for rank 7 (host",
		"busy outside goccl; its last call was call 1, Barrier()")
	if strings.Count(log, "waiting for") != 2*strings.Count(log, "has waited") {
		t.Error("a rank that arrived is blamed")
	}
}

func TestGroupsUsedInOppositeOrderAreACycle(t *testing.T) {
	for hosts := 1; hosts <= 2; hosts++ {
		t.Run(fmt.Sprint(hosts), func(t *testing.T) {
			place(t, func(rank int) int { return rank % hosts })
			wantOneReport(t, warnings(t, func() []func() error {
				groups := subgroups(t, connect(t, 4), []int{0, 1, 2, 3}, []int{0, 1, 2, 3})
				return summing(groups[0][0], groups[1][1], groups[0][2], groups[1][3])
			}), "in a cycle", `of communicator "a"`, `of communicator "b"`, "in the same order")
		})
	}
}

// Python waits so, to look for signals in between.
func TestACycleOfCallsThatAreWaitedForInSlices(t *testing.T) {
	wantOneReport(t, warnings(t, func() (blocked []func() error) {
		for _, c := range connect(t, 2) {
			blocked = append(blocked, func() error {
				work, err := c.Start(send(floats(1<<20), 1-c.Rank(), 0))
				for err == nil && !work.Done() {
					slice, cancel := context.WithTimeout(ctx, 100*time.Microsecond)
					_ = work.Wait(slice)
					cancel()
				}
				return err
			})
		}
		return blocked
	}), "in a cycle", "Start the receives")
}

func TestACycleThroughThreeGroupsAndASend(t *testing.T) {
	wantOneReport(t, warnings(t, func() []func() error {
		groups := subgroups(t, connect(t, 3), []int{0, 1}, []int{1, 2}, []int{2, 0})
		return append(summing(groups[0][0], groups[1][1]), func() error { return groups[2][2].Do(ctx, send(floats(1<<20), 1, 0)) })
	}), "in a cycle", `Send(count=1048576, type=float32, to=1, tag=0) of communicator "c"`, `communicator "a"`, `communicator "b"`, "\n        rank 2 (host")
}

func TestAChainOfWaitsIsOneReport(t *testing.T) {
	wantOneReport(t, warnings(t, func() []func() error {
		groups := subgroups(t, connect(t, 3), []int{0, 1}, []int{1, 2})
		late := summing(groups[1][1])[0]
		return append(summing(groups[0][0]), func() error {
			time.Sleep(250 * time.Millisecond)
			return late()
		})
	}), "busy outside goccl")
}

func TestAReceiveThatNobodyWaitsForMakesNoCycle(t *testing.T) {
	comms := connect(t, 2)
	if _, err := comms[1].Start(receive(floats(4), 0, 0)); err != nil {
		t.Fatal(err)
	}
	call := sum(floats(4))
	call.Timeout = 200 * time.Millisecond
	err := comms[0].Do(ctx, call)
	wantError(t, err, ErrTimeout, "busy outside goccl")
	if strings.Contains(err.Error(), "cycle") {
		t.Error(err)
	}
}

func TestSurvivorsNameTheFirstCause(t *testing.T) {
	groups := subgroups(t, connect(t, 4), []int{0, 1}, []int{1, 2}, []int{2, 3})
	groups[2][3].Abort()
	for rank, err := range parallel(3, func(rank int) error {
		err := groups[rank][rank].Do(ctx, sum(floats(4)))
		if rank > 0 {
			groups[rank-1][rank].Abort()
		}
		return err
	}) {
		wantError(t, err, ErrRankLost)
		if rank < 2 && strings.Count(err.Error(), `first cause was in communicator "c": rank 1 (host`) != 1 {
			t.Errorf("rank %d: %v", rank, err)
		}
	}
}

func TestAFailureLeavesTheLastCalls(t *testing.T) {
	directory := filepath.Join(t.TempDir(), "new")
	t.Setenv("GOCCL_DUMP_DIR", directory)
	each(t, connect(t, 2), (*Comm).Destroy)
	comms := connect(t, 2)
	parallel(2, func(rank int) error {
		for range 100 {
			_ = comms[rank].Do(ctx, &Call{Kind: Barrier})
		}
		return comms[rank].Do(ctx, sum(floats(4+rank)))
	})
	files, _ := filepath.Glob(directory + "/*")
	if len(files) != 2 {
		t.Fatal(files)
	}
	var dump struct {
		Version int
		Failure string
		Host    struct{ Recent []string } `json:"host_memory"`
	}
	text, _ := os.ReadFile(files[1])
	if err := json.Unmarshal(text, &dump); err != nil || dump.Version != 1 || !strings.Contains(dump.Failure, "disagree") ||
		len(dump.Host.Recent) != 64 || dump.Host.Recent[63] != "call 101, AllReduce(count=5, type=float32, op=sum)" {
		t.Errorf("%v\n%s", err, text)
	}
}

func wantStraggler(t *testing.T, c *Comm, rank int) {
	t.Helper()
	found := status.Merge([]status.Comm{c.monitor.Status(c.members.AllRanks())})[0].Stragglers
	t.Logf("%+v", found)
	if len(found) == 0 || found[0].Rank != rank || found[0].Times < 10 || found[0].Cost < 0.2 {
		t.Errorf("want rank %d", rank)
	}
}

func TestALateRankIsTheStraggler(t *testing.T) {
	for _, count := range []int{4, 1 << 16} {
		for hosts := 1; hosts <= 2; hosts++ {
			t.Run(fmt.Sprint(count, " on ", hosts), func(t *testing.T) {
				place(t, func(rank int) int { return rank % hosts })
				comms := connect(t, 4)
				each(t, comms, func(c *Comm) (err error) {
					for step := 0; step < 20 && err == nil; step++ {
						if c.Rank() == 2 {
							time.Sleep(20 * time.Millisecond)
						}
						err = doAll(c, sum(floats(count)), broadcast(floats(4), 0))
					}
					return err
				})
				wantStraggler(t, comms[0], 2)
			})
		}
	}
}

func TestALateRankIsTheStragglerOnAGPU(t *testing.T) {
	t.Run("shared", func(t *testing.T) { wantStragglerOnGPUs(t, connectGPURanks(t, 0, 0, 0)) })
	for name, hosts := range map[string][]int{"one each": {0, 0, 0}, "on hosts": {0, 1, 2}} {
		t.Run(name, func(t *testing.T) {
			gpuRanks, _ := connectBox(t, nvswitchBox, cuda.ByNVLink, hosts, []byte{0, 1, 2})
			wantStragglerOnGPUs(t, gpuRanks)
			if leads := gpuRanks[0].gpu.History().Leads; (leads[0].By < 0) != (name == "one each") {
				t.Errorf("only ranks of one host may compare their clocks, but the leads are %v", leads)
			}
		})
	}
}

func wantStragglerOnGPUs(t *testing.T, gpuRanks []gpuRank) {
	eachGPURank(t, gpuRanks, func(c gpuRank) (err error) {
		data, buffer := c.ints(4, 0)
		for step := 0; step < 20 && err == nil; step++ {
			if c.Rank() == 1 {
				time.Sleep(20 * time.Millisecond)
			}
			err = errors.Join(c.Comm.Do(ctx, c.on(sum(buffer))), c.wantAll(data, 0))
		}
		return err
	})
	wantStraggler(t, gpuRanks[0].Comm, 1)
}

func TestTimeoutsInACycleOfGroupsAllShowIt(t *testing.T) {
	groups := subgroups(t, connect(t, 2), []int{0, 1}, []int{0, 1})
	for _, err := range parallel(2, func(rank int) error {
		call := sum(floats(4))
		call.Timeout = time.Second
		return groups[rank][rank].Do(ctx, call)
	}) {
		wantError(t, err, ErrTimeout, "in a cycle")
	}
}

func TestALateRootIsTheStraggler(t *testing.T) {
	comms := connect(t, 3)
	each(t, comms, func(c *Comm) (err error) {
		for step := 0; step < 20 && err == nil; step++ {
			if c.Rank() == 0 {
				time.Sleep(20 * time.Millisecond)
			}
			err = doAll(c, broadcast(floats(4), 0), sum(floats(4)))
		}
		return err
	})
	wantStraggler(t, comms[1], 0)
}

// Otherwise, the rank whose process started first would seem to have been the idlest.
func TestTimeBeforeConnectingDoesNotCountAsIdle(t *testing.T) {
	time.Sleep(100 * time.Millisecond)
	start := time.Now()
	comms := connect(t, 2)
	each(t, comms, func(c *Comm) error {
		time.Sleep(time.Duration(c.Rank()) * 20 * time.Millisecond)
		return c.Do(ctx, sum(floats(1<<20)))
	})
	took, leads := time.Since(start), 0
	for _, rank := range comms[0].monitor.Status([]int{0, 1}).Ranks {
		for _, lead := range rank.Leads[0].Leads {
			leads++
			if lead.Idle > took {
				t.Errorf("rank %d was idle for %v of %v", rank.Rank, lead.Idle, took)
			}
		}
	}
	if leads == 0 {
		t.Error("no rank waited")
	}
}

func TestOneDelayCountsOnceForCallsThatOverlap(t *testing.T) {
	comms, start := connect(t, 2), time.Now()
	each(t, comms, func(c *Comm) error {
		time.Sleep(time.Duration(c.Rank()) * 300 * time.Millisecond)
		return doGroup(c, sum(floats(4)), sum(floats(4)), sum(floats(1<<16)), sum(floats(4)))
	})
	took := time.Since(start)
	if found := status.Merge([]status.Comm{comms[0].monitor.Status([]int{0, 1})})[0].Stragglers; len(found) == 0 || found[0].Cost > took.Seconds() {
		t.Errorf("%+v in %v", found, took)
	}
}

func TestAWaitToMakeAGroupIsExplainedToo(t *testing.T) {
	subgroup := func(c *Comm) func() error {
		return func() error {
			_, err := c.Subgroup(ctx, []int{0, 1}, Config{})
			return err
		}
	}
	t.Run("alone", func(t *testing.T) {
		wantOneReport(t, warnings(t, func() []func() error { return []func() error{subgroup(connect(t, 2)[1])} }),
			"in the making of a group of ranks [0 1]", "waiting for rank 0", "busy outside goccl")
	})
	t.Run("against a collective", func(t *testing.T) {
		wantOneReport(t, warnings(t, func() []func() error {
			comms := connect(t, 2)
			return append(summing(comms[1]), subgroup(comms[0]))
		}), "in a cycle", "rank 0: the making of a group", "rank 1: call 1, AllReduce(")
	})
}

func TestAFailureThatWasHandledIsNoFirstCause(t *testing.T) {
	for victim, calls := range map[int]int{2: 0, 1: 100} { // it had no part in it; or the job went on
		comms := connect(t, 3)
		group := subgroups(t, comms, []int{0, 1})[0]
		parallel(2, func(rank int) error { return group[rank].Do(ctx, sum(floats(1+rank))) })
		each(t, comms, func(c *Comm) error { return doAll(c, slices.Repeat([]*Call{{Kind: Barrier}}, calls)...) })
		comms[victim].Abort()
		if err := comms[0].Do(ctx, sum(floats(4))); err == nil || strings.Contains(err.Error(), "first cause") {
			t.Error(err)
		}
	}
}

func TestAStallLeavesEvidence(t *testing.T) {
	directory := t.TempDir()
	t.Setenv("GOCCL_DUMP_DIR", directory)
	t.Setenv("GOCCL_TRACE", directory)
	log := warnings(t, func() []func() error {
		comms := connect(t, 2)
		named := make([]*Comm, 2)
		each(t, comms, func(c *Comm) (err error) {
			named[c.Rank()], err = c.Subgroup(ctx, []int{1, 0}, Config{Name: "a\n\x1b"})
			return err
		})
		t.Cleanup(func() { parallel(2, func(rank int) error { named[rank].Abort(); return named[rank].Destroy() }) })
		return summing(named[0])
	})
	wantOneReport(t, log, `communicator=a\n\x1b`, "waiting for rank 0 (host", "job rank 1, pid")
	for deadline := time.Now().Add(time.Minute); ; time.Sleep(10 * time.Millisecond) {
		dumps, _ := filepath.Glob(directory + "/*.json")
		process, err := readFirstTraced(directory)
		if err == nil && len(dumps) == 4 && slices.ContainsFunc(process.Events, func(e trace.Event) bool { return e.Unfinished && e.Op == "AllReduce" }) {
			return
		} else if time.Now().After(deadline) {
			t.Fatal(dumps, err)
		}
	}
}
