package core

// These run on the driver's double. Package gpu tests each place where a stream is held; these test what programs do about it.

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"testing"
	"time"
)

// stranded returns rank 0 with a failed call on its stream, and behind that work which sets ran. Rank 1 has aborted. The function
// before comes between the call and its failure.
func stranded(t *testing.T, hosts []int, before func(gpuRank)) (c gpuRank, ran *atomic.Bool) {
	gpuRanks := warmed(t, connectGPURanks(t, hosts...), 1000)
	c, ran = gpuRanks[0], new(atomic.Bool)
	_, buffer := c.ints(1000, 1)
	if err := c.Comm.Do(ctx, c.on(sum(buffer))); err != nil {
		t.Fatal(err)
	}
	c.Process.Do(c.stream, func() { ran.Store(true) })
	before(c)
	gpuRanks[1].Abort()
	if failureOf(c.Comm) == nil {
		t.Fatal("the communicator did not fail")
	}
	return c, ran
}

func (c gpuRank) wantFault(t *testing.T, ran *atomic.Bool) {
	t.Helper()
	c.Finish(c.stream)
	if !c.Faulted() || ran.Load() {
		t.Errorf("faulted: %v; the work behind the failed call ran: %v", c.Faulted(), ran.Load())
	}
}

func (c gpuRank) wantRelease(t *testing.T, ran *atomic.Bool) {
	t.Helper()
	c.Finish(c.stream)
	if c.Faulted() || !ran.Load() {
		t.Errorf("faulted: %v; the work behind the failed call ran: %v", c.Faulted(), ran.Load())
	}
}

func onEachPath(t *testing.T, test func(t *testing.T, hosts []int)) {
	for _, hosts := range [][]int{{0, 0}, {0, 1}} {
		t.Run(fmt.Sprint("hosts ", hosts), func(t *testing.T) { test(t, hosts) })
	}
}

func TestWhatReleasesAHeldStream(t *testing.T) {
	for name, release := range map[string]func(*Comm){
		"abort": (*Comm).Abort, "revoke": (*Comm).Revoke, "release": (*Comm).ReleaseStreams,
		"destroy": func(c *Comm) { _ = c.Destroy() },
		"shrink": func(c *Comm) {
			if smaller, err := c.Shrink(ctx, []int{1}, Config{}); err == nil {
				_ = smaller.Destroy()
			}
		},
	} {
		t.Run(name, func(t *testing.T) {
			onEachPath(t, func(t *testing.T, hosts []int) {
				c, ran := stranded(t, hosts, func(gpuRank) {})
				time.Sleep(30 * time.Millisecond)
				if ran.Load() {
					t.Fatal("reporting the error released the stream")
				}
				release(c.Comm)
				c.wantRelease(t, ran)
			})
		})
	}
}

func TestAHeldStreamTrapsAfterTheHeartbeatTimeout(t *testing.T) {
	t.Setenv("GOCCL_HEARTBEAT_TIMEOUT", "1")
	onEachPath(t, func(t *testing.T, hosts []int) {
		c, ran := stranded(t, hosts, func(gpuRank) {})
		c.wantFault(t, ran)
	})
}

func TestAKernelThatIgnoresALostPeerTraps(t *testing.T) {
	t.Setenv("GOCCL_HEARTBEAT_TIMEOUT", "1")
	trials := newTrials(t, connectGPURanks(t, 0, 0), everything)
	tr, ran := trials[0], new(atomic.Bool)
	tr.launch("passAround", 5, 1)
	tr.Process.Do(tr.stream, func() { ran.Store(true) })
	trials[1].Abort()
	tr.wantFault(t, ran)
	if tr.failures[4] != 0 {
		t.Error("the kernel went on past its barrier")
	}
}

func TestATrapCanBeCancelledOnlyBeforeTheFailure(t *testing.T) {
	trap := func(c gpuRank) {
		if err := c.TrapOnFailure(c.CUDACalls()); err != nil {
			t.Error(err)
		}
	}
	onEachPath(t, func(t *testing.T, hosts []int) {
		c, ran := stranded(t, hosts, trap)
		c.CancelTraps()
		c.Abort()
		c.wantFault(t, ran)
	})
	onEachPath(t, func(t *testing.T, hosts []int) {
		c, ran := stranded(t, hosts, func(c gpuRank) {
			trap(c)
			c.CancelTraps()
			c.Abort()
		})
		c.wantRelease(t, ran)
		wantError(t, c.TrapOnFailure(c.CUDACalls()), ErrAborted)
	})
}

func TestACallThatReturnsTheFailureHoldsItsStream(t *testing.T) {
	for name, attempt := range map[string]func(c gpuRank, call *Call) error{
		"Do":    func(c gpuRank, call *Call) error { return c.Comm.Do(ctx, call) },
		"group": func(c gpuRank, call *Call) error { return doGroup(c.Comm, call) },
		"Start": func(c gpuRank, call *Call) error {
			work, err := c.Start(call)
			if err != nil {
				return err
			}
			_ = work.Wait(ctx)
			return work.Join(uintptr(c.stream))
		},
	} {
		t.Run(name, func(t *testing.T) {
			onEachPath(t, func(t *testing.T, hosts []int) {
				gpuRanks := connectGPURanks(t, hosts...)
				c := gpuRanks[0]
				gpuRanks[1].Abort()
				_, buffer := c.ints(1000, 1)
				_ = attempt(c, c.on(sum(buffer)))
				wantError(t, c.heldFailure(), ErrRankLost, "rank 1")
			})
		})
	}
}

// Ending a context says nothing of the work that is already behind earlier calls.
func TestAnInterruptedCallReleasesNothing(t *testing.T) {
	c := connectGPURanks(t, 0, 0)[0]
	_, buffer := c.ints(1000, 1)
	if err := c.Comm.Do(ctx, c.on(sum(buffer))); err != nil {
		t.Fatal(err)
	}
	brief, cancel := context.WithTimeout(ctx, 10*time.Millisecond)
	defer cancel()
	wantError(t, c.Comm.Do(brief, sum(floats(4))), ErrTimeout)
	wantError(t, c.heldFailure(), ErrTimeout)
}

// Otherwise the replay would count as that of an orphaned graph, and trap if its peer were late.
func TestDestroyWaitsForALaunchedReplay(t *testing.T) {
	eachGPURank(t, connectGPURanks(t, 0, 0), func(c gpuRank) (err error) {
		data, buffer := c.ints(100, 1)
		graph := c.Capture(c.stream, func() { err = c.Comm.Do(ctx, c.on(sum(buffer))) })
		defer graph.Destroy()
		var resumed atomic.Bool
		resume := c.Hold(c.stream)
		time.AfterFunc(200*time.Millisecond, func() {
			resumed.Store(true)
			resume()
		})
		graph.Replay(c.stream)
		if err := errors.Join(err, c.Destroy()); err != nil {
			return err
		} else if !resumed.Load() {
			return errors.New("it returned before the replay had begun")
		}
		c.Finish(c.stream)
		if data[0] != 2 {
			return fmt.Errorf("the sum is %d", data[0])
		}
		return nil
	})
}
