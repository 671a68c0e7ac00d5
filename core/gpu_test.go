package core

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync/atomic"
	"testing"
	"time"
	"unsafe"

	"goccl/core/internal/cuda"
	"goccl/core/internal/cuda/cudatest"
	"goccl/core/internal/gpu"
	"goccl/core/internal/gpu/kernels/simulate"
	"goccl/core/internal/mesh"
)

// These tests run whole jobs under a double of the CUDA driver. They show order and logic, not that a GPU agrees.

// gpuRank is one rank's pretend process. All of its streams share a queue, which is the harder case.
type gpuRank struct {
	*Comm
	*cudatest.Process
	stream cuda.Stream
}

func connectGPURanks(t *testing.T, hosts ...int) []gpuRank { return connectGPUs(t, hosts, nil) }

// connectGPUs puts each rank on one of eight GPUs that all can see, if gpus is not nil. The ranks in threads share the process of
// the rank before.
func connectGPUs(t *testing.T, hosts []int, gpus []byte, threads ...int) []gpuRank {
	double := cudatest.New(uint64(len(hosts)), simulate.Kernels(), func(problem string) { t.Error(problem) })
	gpuRanks, libraries := make([]gpuRank, len(hosts)), map[*cudatest.Process]*gpu.Process{}
	for rank := range gpuRanks {
		c := &gpuRanks[rank]
		if slices.Contains(threads, rank) {
			c.Process = gpuRanks[rank-1].Process
		} else {
			c.Process = double.NewProcess()
			libraries[c.Process] = gpu.NewProcess(c.Process)
		}
		c.OneQueue, c.stream = true, c.Stream()
		if gpus != nil {
			c.UUID, c.Others = gpus[rank], 7
		}
	}
	runOn(t, func(rank int) platform { return platform{mesh.ThisMachine, libraries[gpuRanks[rank].Process]} })
	t.Cleanup(func() { // after the communicators are destroyed
		defer double.Stop()
		for deadline := time.Now().Add(30 * time.Second); !t.Failed() && slices.ContainsFunc(gpuRanks, func(c gpuRank) bool { return c.Objects() > 0 }); {
			time.Sleep(time.Millisecond)
			if time.Now().After(deadline) {
				t.Error("the driver's objects were not given back")
			}
		}
	})
	place(t, func(rank int) int { return hosts[rank] })
	for rank, c := range connect(t, len(hosts)) {
		gpuRanks[rank].Comm = c
	}
	return gpuRanks
}

func eachGPURank(t *testing.T, gpuRanks []gpuRank, f func(c gpuRank) error) {
	t.Helper()
	if err := errors.Join(parallel(len(gpuRanks), func(rank int) error { return f(gpuRanks[rank]) })...); err != nil {
		t.Fatal(err)
	}
}

// warmed makes the connections for an all-reduce of so many elements. Until they exist, such a call waits on the host.
func warmed(t *testing.T, gpuRanks []gpuRank, count int) []gpuRank {
	t.Helper()
	eachGPURank(t, gpuRanks, func(c gpuRank) error {
		data, buffer := c.ints(count, 1)
		return errors.Join(c.Comm.Do(ctx, c.on(sum(buffer))), c.wantAll(data, int32(c.Size())))
	})
	return gpuRanks
}

func (c gpuRank) ints(count int, value int32) ([]int32, Buffer) {
	memory := c.Malloc(4*count, true)
	data := unsafe.Slice((*int32)(unsafe.Pointer(&memory[0])), count)
	c.Process.Do(c.stream, func() {
		for i := range data {
			data[i] = value
		}
	})
	return data, CUDAMemory(unsafe.Pointer(&memory[0]), count, Int32)
}

func (c gpuRank) on(call *Call) *Call {
	call.Stream = uintptr(c.stream)
	return call
}

func (c gpuRank) wantAll(data []int32, want int32) error {
	c.Finish(c.stream)
	if slices.Min(data) != want || slices.Max(data) != want {
		return fmt.Errorf("rank %d has %d to %d, want %d", c.Rank(), slices.Min(data), slices.Max(data), want)
	}
	return c.Err()
}

// heldFailure waits for the communicator's failure, and checks that the stream goes on only after a revocation.
func (c gpuRank) heldFailure() error {
	var ran atomic.Bool
	c.Process.Do(c.stream, func() { ran.Store(true) })
	failure := failureOf(c.Comm)
	time.Sleep(30 * time.Millisecond)
	if ran.Load() {
		return fmt.Errorf("rank %d ran work behind a failed call", c.Rank())
	}
	c.Revoke()
	c.Finish(c.stream)
	if !ran.Load() {
		return fmt.Errorf("rank %d lost its GPU", c.Rank())
	}
	return failure
}

// moveToGPU runs a call of host memory on a copy that is on the GPU, and then copies that back.
func (c gpuRank) moveToGPU(call *Call, memory []byte, async bool) error {
	device := c.Malloc(len(memory), true)
	defer c.Release(device)
	move := func(b Buffer) Buffer {
		b.cuda = true
		if b.count > 0 && !b.list {
			b.addr = unsafe.Pointer(&device[uintptr(b.addr)-uintptr(unsafe.Pointer(&memory[0]))])
		}
		return b
	}
	for _, b := range []*Buffer{&call.Send, &call.Recv, &call.Feedback} {
		for i := 0; b.list && i < b.count; i++ {
			b.blocks()[i] = move(b.blocks()[i])
		}
		*b = move(*b)
	}
	c.Process.Do(c.stream, func() { copy(device, memory) })
	var err error
	if !async {
		err = c.Comm.Do(ctx, c.on(call))
	} else if w, failed := c.Start(c.on(call)); failed != nil {
		err = failed
	} else {
		err = w.Join(uintptr(c.stream))
	}
	c.Process.Do(c.stream, func() { copy(memory, device) })
	c.Finish(c.stream)
	return errors.Join(err, c.Err())
}

func TestCUDACollectivesBetweenHostsHaveTheHostsBits(t *testing.T) {
	for _, hosts := range [][]int{{0, 1}, {0, 0, 1}, {0, 1, 2, 0, 1}} {
		t.Run(fmt.Sprint(hosts), func(t *testing.T) {
			gpuRanks, rng := connectGPURanks(t, hosts...), rand.New(rand.NewPCG(uint64(len(hosts)), 9))
			for i := range 60 / len(hosts) {
				tr := randomTrial(rng, len(hosts), 12<<20)
				eachGPURank(t, gpuRanks, func(c gpuRank) error {
					made, memory, check := tr.lay(c.Rank())
					if err := c.moveToGPU(made, memory, (i+c.Rank())%3 == 0); err != nil {
						return fmt.Errorf("%v: %w", tr, err)
					}
					return check()
				})
			}
		})
	}
}

func TestACUDACollectiveBetweenHostsDoesNotWaitOnTheHost(t *testing.T) {
	gpuRanks := warmed(t, connectGPURanks(t, 0, 1), 3<<20/2)
	var results [2][2][]int32
	for rank, c := range gpuRanks { // one after the other, and the second call on a stream that could overtake the first
		other := gpuRank{c.Comm, c.Process, c.Stream()}
		time.AfterFunc(20*time.Millisecond, c.Hold(c.stream))
		for i, c := range []gpuRank{c, other} {
			data, buffer := c.ints(3<<20/2, int32(1+i))
			results[rank][i] = data
			if c.Comm.Do(ctx, c.on(sum(buffer))) != nil {
				t.Fatal(c.Err())
			}
		}
	}
	eachGPURank(t, gpuRanks, func(c gpuRank) error {
		c.Synchronize()
		return errors.Join(c.wantAll(results[c.Rank()][0], 2), c.wantAll(results[c.Rank()][1], 4))
	})
}

func TestCUDAMessagesBetweenHostsInAnyOrder(t *testing.T) {
	const count = 1 << 19
	eachGPURank(t, connectGPURanks(t, 0, 1), func(c gpuRank) error {
		other := 1 - c.Rank()
		var works []*Work
		var got [][]int32
		for _, tag := range []int{3, 7, 7} { // receives first, as torch's irecv and then isend
			data, buffer := c.ints(count, 0)
			w, err := c.Start(c.on(receive(buffer, other, tag)))
			works, got = append(works, w), append(got, data)
			if err != nil {
				return err
			}
		}
		for i, tag := range []int{7, 7, 3} {
			_, buffer := c.ints(count, int32(10*c.Rank()+i))
			w, err := c.Start(c.on(send(buffer, other, tag)))
			works = append(works, w)
			if err != nil {
				return err
			}
		}
		data, buffer := c.ints(count, 1) // a collective in between must not hold up their copies
		err := c.Comm.Do(ctx, c.on(sum(buffer)))
		for _, w := range works {
			err = errors.Join(err, w.Join(uintptr(c.stream)))
		}
		from := int32(10 * other)
		return errors.Join(err, c.wantAll(data, 2), c.wantAll(got[0], from+2), c.wantAll(got[1], from), c.wantAll(got[2], from+1))
	})
}

// Rank 0's group can finish only if its two messages advance apart.
func TestAGroupsCUDAMessagesAdvanceApart(t *testing.T) {
	eachGPURank(t, connectGPURanks(t, 0, 1, 2), func(c gpuRank) error {
		data, buffer := c.ints(1<<20, int32(5-c.Rank()))
		if c.Rank() > 0 {
			return doAll(c.Comm, c.on(receive(buffer, c.Rank()-1, 0)), c.on(send(buffer, (c.Rank()+1)%3, 0)))
		}
		data, back := c.ints(len(data), 0)
		return errors.Join(doGroup(c.Comm, c.on(receive(back, 2, 0)), c.on(send(buffer, 1, 0))), c.wantAll(data, 5))
	})
}

func TestAScaleIsReadOnTheStreamWithoutPeerAccess(t *testing.T) {
	t.Setenv("NCCL_P2P_DISABLE", "1")
	eachGPURank(t, connectGPURanks(t, 0, 0), func(c gpuRank) error {
		data, buffer := c.ints(3<<19, 2)
		call := c.on(sum(buffer))
		_, call.Scale = c.ints(1, int32(3+c.Rank()))
		call.Op = PreMulSum
		return errors.Join(c.Comm.Do(ctx, call), c.wantAll(data, 14))
	})
}

func TestCUDACallsBetweenHostsThatDisagree(t *testing.T) {
	const count = 1 << 19
	for name, c := range map[string]struct {
		call  func(c gpuRank) *Call
		words []string
	}{
		"counts": {func(c gpuRank) *Call {
			_, buffer := c.ints(count<<c.Rank(), 1)
			return sum(buffer)
		}, []string{"count=524288", "count=1048576", "memory=cuda"}},
		"the other is the root": {func(c gpuRank) *Call {
			_, buffer := c.ints(4, 1)
			return broadcast(buffer, 1-c.Rank())
		}, []string{"root=0", "root=1"}},
		"messages": {func(c gpuRank) *Call {
			_, buffer := c.ints(count<<(1-c.Rank()), 1) // The send is more than its connection holds.
			return map[int]*Call{0: send(buffer, 1, 0), 1: receive(buffer, 0, 0)}[c.Rank()]
		}, []string{"count=524288", "count=1048576"}},
	} {
		t.Run(name, func(t *testing.T) {
			gpuRanks := connectGPURanks(t, 0, 1)
			for _, err := range parallel(2, func(rank int) error {
				_ = gpuRanks[rank].Comm.Do(ctx, gpuRanks[rank].on(c.call(gpuRanks[rank])))
				return gpuRanks[rank].heldFailure()
			}) {
				wantError(t, err, ErrMismatch, c.words...)
			}
		})
	}
}

func TestALostHostHoldsAStream(t *testing.T) {
	gpuRanks := warmed(t, connectGPURanks(t, 0, 1), 3<<20)
	c := gpuRanks[0]
	_, buffer := c.ints(3<<20, 1)
	if err := c.Comm.Do(ctx, c.on(sum(buffer))); err != nil || c.Idle(c.stream) {
		t.Fatal("the call ended by itself: ", err)
	}
	gpuRanks[1].Abort()
	wantError(t, c.heldFailure(), ErrRankLost, "rank 1 (host", "memory=cuda")
}

func TestACallBetweenHostsInAGraph(t *testing.T) {
	eachGPURank(t, connectGPURanks(t, 0, 1), func(c gpuRank) (err error) {
		data, buffer := c.ints(4, 1)
		graph := c.Capture(c.stream, func() { err = c.Comm.Do(ctx, c.on(sum(buffer))) })
		defer graph.Destroy()
		graph.Replay(c.stream)
		c.Finish(c.stream)
		time.Sleep(50 * time.Millisecond) // The proxy must notice a replay, of which no call tells it.
		graph.Replay(c.stream)
		return errors.Join(err, c.Comm.Do(ctx, c.on(sum(buffer))), c.wantAll(data, 8))
	})
}

func TestDestroyFindsCUDACallsThatNobodyMatched(t *testing.T) {
	for name, made := range map[string]func(b Buffer, rank int) *Call{
		"sends": func(b Buffer, rank int) *Call { return send(b, 1-rank, 0) }, "each is the root": broadcast,
	} {
		t.Run(name, func(t *testing.T) {
			gpuRanks := connectGPURanks(t, 0, 1)
			for _, err := range parallel(2, func(rank int) error {
				c := gpuRanks[rank]
				_, buffer := c.ints(1<<14, 1)
				time.Sleep(time.Duration(rank) * 50 * time.Millisecond)
				_, err := c.Start(c.on(made(buffer, rank)))
				return errors.Join(err, c.Destroy())
			}) {
				wantError(t, err, ErrMismatch, "memory=cuda")
			}
		})
	}
}

func TestRanksFindOutWhetherTheyShareAGPU(t *testing.T) {
	for _, job := range []struct {
		hosts []int
		gpus  []byte
		apart bool
	}{
		{[]int{0, 0, 0}, []byte{3, 3, 3}, false}, {[]int{0, 0, 0}, []byte{0, 1, 2}, true},
		{[]int{0, 0, 0}, []byte{0, 0, 1}, true}, {[]int{0, 0, 0, 1}, []byte{0, 0, 1, 2}, true},
	} {
		t.Run(fmt.Sprint(job), func(t *testing.T) {
			eachGPURank(t, connectGPUs(t, job.hosts, job.gpus), func(c gpuRank) error {
				data, buffer := c.ints(1000, 1)
				time.Sleep(time.Duration(c.Rank()) * 5 * time.Millisecond)
				err := errors.Join(c.Comm.Do(ctx, c.on(sum(buffer))), c.wantAll(data, int32(c.Size())))
				if c.gpu.UsesLinks() != job.apart {
					t.Errorf("rank %d took the wrong path", c.Rank())
				}
				return err
			})
		})
	}
}

func TestAMessageNeedsNoOtherRankToMakeACall(t *testing.T) {
	eachGPURank(t, connectGPUs(t, []int{0, 0, 0}, []byte{0, 1, 2})[:2], func(c gpuRank) error {
		data, buffer := c.ints(1000, int32(7-c.Rank()))
		return errors.Join(c.Comm.Do(ctx, c.on([]*Call{send(buffer, 1, 0), receive(buffer, 0, 0)}[c.Rank()])), c.wantAll(data, 7))
	})
}

func TestAFirstCallNamesARankThatWillNotCome(t *testing.T) {
	gpuRanks := connectGPUs(t, []int{0, 0}, []byte{0, 1})
	time.AfterFunc(20*time.Millisecond, gpuRanks[1].Abort)
	_, buffer := gpuRanks[0].ints(4, 1)
	wantError(t, gpuRanks[0].Comm.Do(ctx, gpuRanks[0].on(sum(buffer))), ErrRankLost, "rank 1 (host")
}
