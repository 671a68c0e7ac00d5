package core

import (
	"errors"
	"fmt"
	"testing"
	"time"

	"goccl/core/internal/cuda"
	"goccl/core/internal/monitor"
)

// briefCycleLimit is how long a cycle stands in these tests.
const briefCycleLimit = 200 * time.Millisecond

// hasten shortens the communicators' limit on cycles. It leaves the control plane's heartbeats as they are, which a busy machine
// would miss at that pace.
func hasten(comms ...*Comm) {
	for _, c := range comms {
		c.monitor.Limits = monitor.Limits{Heartbeat: briefCycleLimit / monitor.CycleHeartbeats}
	}
}

// hastyGroups is subgroups, hastened.
func hastyGroups(t *testing.T, comms []*Comm, lists ...[]int) []map[int]*Comm {
	groups := subgroups(t, comms, lists...)
	for _, group := range groups {
		for _, c := range group {
			hasten(c)
		}
	}
	return groups
}

// wantFailure requires that every rank fails for a disagreement, and none before the limit.
func wantFailure(t *testing.T, size int, f func(rank int) error, words ...string) {
	t.Helper()
	start := time.Now()
	for _, err := range parallel(size, func(rank int) error {
		err := f(rank)
		if took := time.Since(start); took < briefCycleLimit {
			t.Errorf("rank %d gave up after %v", rank, took)
		}
		return err
	}) {
		wantError(t, err, ErrMismatch, append(words, "ten times GOCCL_HEARTBEAT_TIMEOUT")...)
	}
}

func TestACycleFails(t *testing.T) {
	for hosts := 1; hosts <= 2; hosts++ {
		place(t, func(rank int) int { return rank % hosts })
		t.Run(fmt.Sprint("of groups in opposite order, on ", hosts), func(t *testing.T) {
			groups := hastyGroups(t, connect(t, 4), []int{0, 1, 2, 3}, []int{0, 1, 2, 3})
			wantFailure(t, 4, func(rank int) error { return groups[rank%2][rank].Do(ctx, sum(floats(1<<18))) },
				"in a cycle", `of communicator "a"`, `of communicator "b"`, "in the same order")
		})
		t.Run(fmt.Sprint("of sends, on ", hosts), func(t *testing.T) {
			comms := connect(t, 3)
			hasten(comms...)
			wantFailure(t, 3, func(rank int) error { return comms[rank].Do(ctx, send(floats(1<<16), (rank+1)%3, 0)) },
				"to=0", "to=1", "to=2", "Start the receives")
		})
	}
}

func TestACycleFailsThoughNoRankSharesAGroupWithAllOthers(t *testing.T) {
	const size = 5
	comms := connect(t, size)
	pairs := hastyGroups(t, comms, []int{0, 1}, []int{1, 2}, []int{2, 3}, []int{3, 4}, []int{4, 0})
	each(t, comms, (*Comm).Destroy)
	wantFailure(t, size, func(rank int) error {
		if rank == 2 {
			return pairs[rank][rank].Do(ctx, send(floats(1<<16), 1, 0))
		}
		return pairs[rank][rank].Do(ctx, &Call{Kind: Barrier})
	}, `"a"`, `"b"`, `"c"`, `"d"`, `"e"`)
}

func TestACycleFailsThroughAnEarlierCallThatNobodyWaitsFor(t *testing.T) {
	groups := hastyGroups(t, connect(t, 2), []int{0, 1}, []int{0, 1})
	wantFailure(t, 2, func(rank int) error {
		c := groups[rank][rank]
		_, err := c.Start(sum(floats(4)))
		return errors.Join(err, c.Do(ctx, &Call{Kind: Barrier}))
	}, "call 1, AllReduce")
}

// eachCUDAPath runs a test on two ranks, for each way that their CUDA calls can go.
func eachCUDAPath(t *testing.T, test func(t *testing.T, gpuRanks []gpuRank)) {
	t.Run("shared", func(t *testing.T) { test(t, connectGPURanks(t, 0, 0)) })
	for name, hosts := range map[string][]int{"one each": {0, 0}, "on hosts": {0, 1}} {
		t.Run(name, func(t *testing.T) {
			gpuRanks, _ := connectBox(t, nvswitchBox, cuda.ByNVLink, hosts, []byte{0, 1})
			test(t, gpuRanks)
		})
	}
}

// await runs a call on CUDA memory, and waits for it on the host.
func (c gpuRank) await(comm *Comm, call *Call) error {
	work, err := comm.Start(c.on(call))
	if err != nil {
		return err
	}
	return work.Wait(ctx)
}

// awaitFailure returns nil if none comes.
func awaitFailure(c *Comm) error {
	select {
	case <-c.members.Life().Done():
	case <-time.After(time.Minute):
	}
	return c.Err()
}

func (c gpuRank) someInts(count int) Buffer {
	_, buffer := c.ints(count, 1)
	return buffer
}

func TestHostMemoryAgainstCUDAMemoryFails(t *testing.T) {
	for name, calls := range map[string]struct {
		onHost func() *Call
		onGPU  func(c gpuRank) *Call
		words  string
	}{
		"collective": {func() *Call { return sum(Slice(make([]int32, 4))) }, func(c gpuRank) *Call { return sum(c.someInts(4)) }, "kind of memory"},
		"empty":      {func() *Call { return sum(Slice([]int32{})) }, func(c gpuRank) *Call { return sum(c.someInts(4)) }, "no elements"},
		"send from the host": {func() *Call { return send(Slice([]int32{}), 1, 3) },
			func(c gpuRank) *Call { return receive(c.someInts(4), 0, 3) }, "kind of memory"},
		"send from the GPU": {func() *Call { return receive(Slice(make([]int32, 4)), AnyRank, 3) },
			func(c gpuRank) *Call { return send(c.someInts(4), 0, 3) }, "kind of memory"},
	} {
		t.Run(name, func(t *testing.T) {
			eachCUDAPath(t, func(t *testing.T, gpuRanks []gpuRank) {
				hasten(gpuRanks[0].Comm, gpuRanks[1].Comm)
				if name != "empty" { // which is a mistake only as a first call
					eachGPURank(t, gpuRanks, func(c gpuRank) error { return c.await(c.Comm, sum(c.someInts(4))) })
				}
				wantFailure(t, 2, func(rank int) (err error) {
					c := gpuRanks[rank]
					if rank == 0 {
						err = c.Comm.Do(ctx, calls.onHost())
					} else {
						err = c.await(c.Comm, calls.onGPU(c))
					}
					if err == nil { // a small send does not wait
						return awaitFailure(c.Comm)
					}
					return err
				}, calls.words, "memory=cuda")
			})
		})
	}
}

// The hosts make every call here. It is the streams that wait.
func TestACycleOfStreamsFails(t *testing.T) {
	eachCUDAPath(t, func(t *testing.T, gpuRanks []gpuRank) {
		groups := hastyGroups(t, []*Comm{gpuRanks[0].Comm, gpuRanks[1].Comm}, []int{0, 1}, []int{0, 1})
		for _, group := range groups {
			eachGPURank(t, gpuRanks, func(c gpuRank) error { return c.await(group[c.Rank()], sum(c.someInts(4))) })
		}
		wantFailure(t, 2, func(rank int) error {
			c, first, second := gpuRanks[rank], groups[rank][rank], groups[1-rank][rank]
			_ = first.Do(ctx, c.on(sum(c.someInts(4)))) // either may have to wait for the failure
			_ = second.Do(ctx, c.on(sum(c.someInts(4))))
			defer first.Abort()
			return awaitFailure(first)
		}, "in a cycle", "in the same order")
	})
}

// outlast waits until a cycle that began now would have failed.
func outlast() { time.Sleep(2*briefCycleLimit + monitor.RelaxedInterval) }

func TestListenersOutlastTheLimitOnCycles(t *testing.T) {
	comms := connect(t, 3)
	hasten(comms...)
	each(t, comms, func(c *Comm) error {
		from, to := (c.Rank()+2)%3, (c.Rank()+1)%3
		return errors.Join(parallel(4, func(goroutine int) error {
			switch goroutine {
			case 0:
				return c.Do(ctx, receive(floats(1<<16), from, 0))
			case 1:
				return c.Do(ctx, receive(floats(0), from, 1))
			case 2:
				return c.Do(ctx, receive(floats(1), AnyRank, 2))
			}
			if c.Rank() == 0 {
				outlast()
			}
			return doAll(c, sum(floats(1<<18)), send(floats(1<<16), to, 0), send(floats(0), to, 1), send(floats(1), to, 2))
		})...)
	})
}

func TestStartedCallsInOppositeOrderOutlastTheLimitOnCycles(t *testing.T) {
	comms := connect(t, 2)
	groups := hastyGroups(t, comms, []int{0, 1}, []int{0, 1})
	each(t, comms, func(c *Comm) error {
		work, err := groups[c.Rank()][c.Rank()].Start(sum(floats(4)))
		if err != nil {
			return err
		}
		outlast()
		return errors.Join(groups[1-c.Rank()][c.Rank()].Do(ctx, sum(floats(4))), work.Wait(ctx))
	})
}

// Each of the two early ranks has two calls in its stream, and each call needs the other rank too.
func TestStreamsThatWaitForALateRankOutlastTheLimitOnCycles(t *testing.T) {
	connections := map[string]func(t *testing.T) []gpuRank{
		"shared": func(t *testing.T) []gpuRank { return connectGPURanks(t, 0, 0, 0) },
		"one each": func(t *testing.T) []gpuRank {
			gpuRanks, _ := connectBox(t, nvswitchBox, cuda.ByNVLink, []int{0, 0, 0}, []byte{0, 1, 2})
			return gpuRanks
		},
		"on hosts": func(t *testing.T) []gpuRank { return connectGPURanks(t, 0, 1, 2) },
	}
	for name, connect := range connections {
		t.Run(name, func(t *testing.T) {
			gpuRanks := connect(t)
			groups := hastyGroups(t, []*Comm{gpuRanks[0].Comm, gpuRanks[1].Comm, gpuRanks[2].Comm}, []int{0, 1, 2}, []int{0, 1, 2})
			for _, late := range []int{-1, 2} {
				eachGPURank(t, gpuRanks, func(c gpuRank) error {
					if c.Rank() == late {
						outlast()
					}
					data, buffer := c.ints(4, 1)
					return errors.Join(groups[0][c.Rank()].Do(ctx, c.on(sum(buffer))), groups[1][c.Rank()].Do(ctx, c.on(sum(buffer))), c.wantAll(data, 9))
				})
			}
		})
	}
}
