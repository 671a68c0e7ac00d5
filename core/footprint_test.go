package core

import (
	"math"
	"os"
	"runtime"
	"strings"
	"testing"
	"time"
)

func TestSteadyCallsAllocateNothing(t *testing.T) {
	const batches, runs = 10, 20
	comms := connect(t, 2)
	for _, c := range comms { // on a busy machine calls wait, and the watchdog's rounds would be counted as theirs
		c.monitor.Stop()
	}
	for name, calls := range map[string]func(other int) []*Call{
		"small all-reduce": func(int) []*Call { return []*Call{sum(floats(2))} },
		"large all-reduce": func(int) []*Call { return []*Call{sum(floats(100_000))} },
		"all-gather to a list": func(int) []*Call {
			return []*Call{{Kind: AllGather, Send: floats(9), Recv: Blocks(floats(9), floats(9))}}
		},
		"exchange": func(other int) []*Call {
			return []*Call{send(floats(9000), other, 0), receive(floats(9000), other, 0)}
		},
	} {
		each(t, comms, func(c *Comm) (err error) {
			var g Group
			calls := calls(1 - c.Rank())
			run := func() {
				if len(calls) == 1 {
					err = c.Do(ctx, calls[0])
					return
				}
				_, _ = g.Add(c, calls[0]), g.Add(c, calls[1])
				err = g.Do(ctx)
			}
			if c.Rank() == 1 {
				for range batches * (runs + 1) {
					run()
				}
				return err
			}
			// The count covers both ranks, and now and then the control plane; a call's own would be in every batch.
			least := math.Inf(1)
			for range batches {
				least = min(least, testing.AllocsPerRun(runs, run))
			}
			if least != 0 {
				t.Errorf("%s: %v allocations a call", name, least)
			}
			return err
		})
	}
}

type footprint struct{ descriptors, mappings, goroutines int }

func measure(t *testing.T) footprint {
	descriptors, err := os.ReadDir("/proc/self/fd")
	if err != nil {
		t.Fatal(err)
	}
	maps, err := os.ReadFile("/proc/self/maps")
	if err != nil {
		t.Fatal(err)
	}
	return footprint{len(descriptors), strings.Count(string(maps), "memfd:goccl"), runtime.NumGoroutine()}
}

func TestCommunicatorsLeaveNothingBehind(t *testing.T) {
	cycle := func(times int) {
		for range times {
			each(t, connect(t, 3), func(c *Comm) error {
				if err := doAll(c, sum(floats(10_000)), broadcast(floats(4), 1)); err != nil {
					return err
				}
				return c.Destroy()
			})
		}
	}
	returnsTo := func(before footprint) {
		t.Helper()
		for deadline := time.Now().Add(20 * time.Second); ; time.Sleep(10 * time.Millisecond) {
			now := measure(t)
			if now.descriptors <= before.descriptors && now.mappings <= before.mappings && now.goroutines <= before.goroutines {
				return
			}
			if time.Now().After(deadline) {
				t.Fatalf("%+v became %+v", before, now)
			}
		}
	}
	cycle(1) // the runtime opens its poller
	alone := measure(t)
	cycle(20)
	returnsTo(alone)

	connect(t, 3)
	cycle(20) // between hosts, the links that these share are made on first use
	beside := measure(t)
	cycle(200)
	returnsTo(beside)
}
