package core

// These run on the driver's double, with the kernels' source on the CPU. They show order and logic, not that a GPU agrees.

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"
	"unsafe"

	"goccl/core/internal/cuda"
	"goccl/core/internal/cuda/cudatest"
)

// The kinds of a window's memory.
const (
	symmetric = iota
	exportable
	unexportable
)

func cudaBytes(memory []byte) Buffer {
	return CUDAMemory(unsafe.Pointer(unsafe.SliceData(memory)), len(memory), Uint8)
}

func (c gpuRank) memory(kind, bytes int) []byte {
	if kind == symmetric {
		return c.MallocVirtual(bytes)
	}
	return c.Malloc(bytes, kind == unexportable)
}

func gpuWindows(t *testing.T, gpuRanks []gpuRank, kind, bytes int) ([]*Window, [][]byte) {
	windows, memory := make([]*Window, len(gpuRanks)), make([][]byte, len(gpuRanks))
	eachGPURank(t, gpuRanks, func(c gpuRank) (err error) {
		memory[c.Rank()] = c.memory(kind, bytes)
		windows[c.Rank()], err = c.RegisterWindow(ctx, cudaBytes(memory[c.Rank()]))
		return err
	})
	return windows, memory
}

func (c gpuRank) put(kind Kind, data []byte, to int, w *Window, offset int) *Call {
	source := c.Malloc(len(data)+1, true)[1:]
	c.Process.Do(c.stream, func() { copy(source, data) })
	return c.on(&Call{Kind: kind, Send: cudaBytes(source), Root: to, Window: w, Offset: offset})
}

func (c gpuRank) signal(to int) *Call {
	return c.on(&Call{Kind: Signal, Send: cudaBytes(nil), Root: to})
}

func (c gpuRank) wait(from, count int) *Call {
	return c.on(&Call{Kind: WaitSignal, Send: cudaBytes(nil), Root: from, Signals: count})
}

// sees checks memory in the order of the stream.
func (c gpuRank) sees(memory, want []byte) error {
	equal := false
	c.Process.Do(c.stream, func() { equal = bytes.Equal(memory, want) })
	c.Finish(c.stream)
	if !equal {
		return fmt.Errorf("rank %d has other data than was put; %w", c.Rank(), c.Err())
	}
	return c.Err()
}

func failureOf(c *Comm) error {
	for start := time.Now(); c.Err() == nil && time.Since(start) < 20*time.Second; {
		time.Sleep(time.Millisecond)
	}
	return c.Err()
}

func TestACUDASignalFollowsEveryEarlierPut(t *testing.T) {
	for name, layout := range map[string]struct {
		hosts []int
		gpus  []byte
	}{"one GPU": {[]int{0, 0, 0}, nil}, "threads": {[]int{0, 0, 0}, nil}, "a GPU each": {[]int{0, 0}, []byte{0, 1}},
		"no peer access": {[]int{0, 0}, []byte{0, 1}}, "faulty peer access": {[]int{0, 0}, []byte{0, 1}}, "hosts": {[]int{0, 0, 1, 1}, nil}} {
		t.Run(name, func(t *testing.T) {
			threads := map[string][]int{"threads": {1, 2}, "hosts": {3}}[name]
			const part = 300_000
			gpuRanks, size := connectGPUs(t, layout.hosts, layout.gpus, threads...), len(layout.hosts)
			for _, c := range gpuRanks {
				c.MapsNothing, c.LosesStores = name == "no peer access", name == "faulty peer access"
				if !c.MapsNothing {
					c.Reaches = cuda.ByNVLink
				}
			}
			for kind := range 3 {
				windows, memory := gpuWindows(t, gpuRanks, kind, size*part)
				if _, err := windows[0].Pointer(1, 0); (err == nil) != (kind == symmetric && !strings.HasSuffix(name, "peer access")) {
					t.Errorf("kind %d: a peer's pointer gives %v", kind, err)
				}
				want := make([][]byte, size)
				for rank := range want {
					want[rank] = make([]byte, size*part)
				}
				for round := range 3 {
					calls, rng := make([][]*Call, size), rand.NewChaCha8([32]byte{byte(round), byte(kind)})
					for from, c := range gpuRanks {
						for random := rand.New(rng); len(calls[from]) < 8; {
							data, to := make([]byte, random.IntN(part>>random.IntN(12)+1)), random.IntN(size)
							offset := from*part + random.IntN(part-len(data)+1)
							_, _ = rng.Read(data)
							copy(want[to][offset:], data)
							calls[from] = append(calls[from], c.put(Put, data, to, windows[from], offset))
						}
						for peer := range size {
							calls[from] = append(calls[from], c.put(PutSignal, nil, peer, windows[from], 0), c.signal(peer))
						}
						for peer := range size {
							calls[from] = append(calls[from], c.wait(peer, 2))
						}
					}
					eachGPURank(t, gpuRanks, func(c gpuRank) error {
						err := []func(*Comm, ...*Call) error{doAll, doGroup}[(round+c.Rank())%2](c.Comm, calls[c.Rank()]...)
						return errors.Join(err, c.sees(memory[c.Rank()], want[c.Rank()]))
					})
				}
				if kind != exportable { // The communicator frees that one.
					eachGPURank(t, gpuRanks, func(c gpuRank) error { windows[c.Rank()].Deregister(); return nil })
				}
			}
			eachGPURank(t, gpuRanks, func(c gpuRank) error { return c.Destroy() })
		})
	}
}

func onOneGPUAndTwoHosts(t *testing.T, test func(t *testing.T, gpuRanks []gpuRank)) {
	for name, hosts := range map[string][]int{"one host": {0, 0}, "hosts": {0, 1}} {
		t.Run(name, func(t *testing.T) { test(t, connectGPURanks(t, hosts...)) })
	}
}

func TestALargeCUDAPutNeedsNothingOfItsTargetsGPU(t *testing.T) {
	onOneGPUAndTwoHosts(t, func(t *testing.T, gpuRanks []gpuRank) {
		data, from, to := bytes.Repeat([]byte{1, 2, 3}, 7<<20), gpuRanks[0], gpuRanks[1]
		windows, memory := gpuWindows(t, gpuRanks, symmetric, len(data))
		resume := to.Hold(to.stream) // and with it the whole queue
		err := from.Comm.Do(ctx, from.put(PutSignal, data, 1, windows[0], 0))
		from.Finish(from.stream)
		resume()
		if err := errors.Join(err, from.Destroy(), to.Comm.Do(ctx, to.wait(0, 1)), to.sees(memory[1], data)); err != nil {
			t.Error(err)
		}
	})
}

func TestAStartedCUDAWaitHoldsNoStreamUntilItIsJoined(t *testing.T) {
	onOneGPUAndTwoHosts(t, func(t *testing.T, gpuRanks []gpuRank) {
		windows, memory := gpuWindows(t, gpuRanks, exportable, 3)
		eachGPURank(t, gpuRanks, func(c gpuRank) error {
			waiting, err := c.Start(c.wait(1-c.Rank(), 1))
			if err != nil {
				return err
			}
			putting, err := c.Start(c.put(PutSignal, []byte{1, 2, 3}, 1-c.Rank(), windows[c.Rank()], 0))
			if err != nil {
				return err
			} else if c.Rank() == 0 {
				err = waiting.Wait(ctx)
			} else {
				err = waiting.Join(uintptr(c.stream))
			}
			return errors.Join(err, c.sees(memory[c.Rank()], []byte{1, 2, 3}), putting.Join(uintptr(c.Stream())), putting.Wait(ctx))
		})
	})
}

func TestACUDASignalFollowsAPutOnAnotherStream(t *testing.T) {
	gpuRanks := connectGPURanks(t, 0, 0)
	from, to := gpuRanks[0], gpuRanks[1]
	from.OneQueue = false
	windows, memory := gpuWindows(t, gpuRanks, symmetric, 1)
	resume, signal := from.Hold(from.stream), from.signal(1)
	signal.Stream = uintptr(from.Stream())
	err := errors.Join(doAll(from.Comm, from.put(Put, []byte{9}, 1, windows[0], 0), signal), to.Comm.Do(ctx, to.wait(0, 1)))
	time.AfterFunc(20*time.Millisecond, resume)
	if err := errors.Join(err, to.sees(memory[1], []byte{9})); err != nil {
		t.Error(err)
	}
}

func TestBadCUDAPutsAndWindowsAreRefused(t *testing.T) {
	gpuRanks := connectGPURanks(t, 0, 0)
	c, host := gpuRanks[0], make([]byte, 8)
	wantError(t, c.Comm.Do(ctx, c.signal(1)), ErrInvalidUsage, "window of CUDA memory")
	for want, second := range map[string]Buffer{"on every rank or on none": Slice(host), "rank 1: the window, at": cudaBytes(host)} {
		for _, err := range parallel(2, func(rank int) error {
			_, err := gpuRanks[rank].RegisterWindow(ctx, []Buffer{cudaBytes(c.Malloc(8, false)), second}[rank])
			return err
		}) {
			wantError(t, err, ErrInvalidArgument, want)
		}
	}
	windows, memory := gpuWindows(t, gpuRanks, symmetric, 8)
	tagged := c.signal(1)
	tagged.Tag = 256
	for want, bad := range map[string]*Call{
		"outside the window": c.put(Put, host, 1, windows[0], 1), "both be CUDA memory": put(Put, host, 1, windows[0], 0), "tag 256": tagged,
		"is not CUDA memory": c.on(&Call{Kind: Put, Send: cudaBytes(host), Root: 1, Window: windows[0]}),
	} {
		wantError(t, doGroup(c.Comm, c.signal(1), bad), ErrInvalidArgument, want)
	}
	c.Capture(c.stream, func() { wantError(t, c.Comm.Do(ctx, c.signal(1)), ErrInvalidUsage, "graph") })
	_, err := windows[0].Pointer(1, 8)
	wantError(t, err, ErrInvalidArgument, "outside the window")
	if err := errors.Join(c.Comm.Do(ctx, c.put(PutSignal, []byte("12345678"), 1, windows[0], 0)),
		gpuRanks[1].Comm.Do(ctx, gpuRanks[1].wait(0, 1)), gpuRanks[1].sees(memory[1], []byte("12345678"))); err != nil {
		t.Error(err)
	}
}

func TestAPutAfterDeregistrationWritesNothing(t *testing.T) {
	onOneGPUAndTwoHosts(t, func(t *testing.T, gpuRanks []gpuRank) {
		windows, memory := gpuWindows(t, gpuRanks, exportable, 2)
		windows[1].Deregister()
		_ = gpuRanks[0].Comm.Do(ctx, gpuRanks[0].put(PutSignal, []byte{1, 2}, 1, windows[0], 0))
		for _, c := range gpuRanks {
			wantError(t, failureOf(c.Comm), ErrMismatch, "rank 0 put data", "deregistered")
			c.Revoke()
			c.Finish(c.stream)
		}
		if !bytes.Equal(memory[1], []byte{0, 0}) {
			t.Error("the memory was written")
		}
	})
}

func TestDeregisteringKeepsAPutThatHasArrivedUnlessItAborts(t *testing.T) {
	for _, aborts := range []bool{false, true} {
		gpuRanks := connectGPURanks(t, 0, 1)
		data, from, to := bytes.Repeat([]byte{1, 2, 3}, 1<<20), gpuRanks[0], gpuRanks[1] // more than the inbox holds
		windows, memory := gpuWindows(t, gpuRanks, symmetric, len(data))
		resume := to.Hold(to.stream)
		if err := errors.Join(from.Comm.Do(ctx, from.put(PutSignal, data, 1, windows[0], 0)), to.Comm.Do(ctx, to.wait(0, 1))); err != nil {
			t.Fatal(err)
		}
		for unfinished(to.Comm)[0].Alone { // until the signal has come
			time.Sleep(time.Millisecond)
		}
		if aborts {
			time.AfterFunc(50*time.Millisecond, to.Abort)
			data = make([]byte, len(data))
		} else {
			time.AfterFunc(50*time.Millisecond, resume)
		}
		windows[1].Deregister()
		resume()
		to.Finish(to.stream)
		if !bytes.Equal(memory[1], data) || (to.Err() != nil) != aborts {
			t.Errorf("with an abort: %v; the memory begins %v, and the error is %v", aborts, memory[1][:3], to.Err())
		}
	}
}

func TestAnAbortOrALostPeerEndsACUDAWait(t *testing.T) {
	for want, end := range map[string]func([]gpuRank){
		"rank 0 aborted": func(gpuRanks []gpuRank) { gpuRanks[0].Abort() },
		"destroyed":      func(gpuRanks []gpuRank) { _ = gpuRanks[1].Destroy() },
	} {
		onOneGPUAndTwoHosts(t, func(t *testing.T, gpuRanks []gpuRank) {
			c := gpuRanks[0]
			gpuWindows(t, gpuRanks, symmetric, 8)
			if err := c.Comm.Do(ctx, c.wait(1, 1)); err != nil || c.Idle(c.stream) {
				t.Fatal("the stream does not wait, or", err)
			}
			end(gpuRanks)
			if want == "destroyed" {
				wantError(t, c.heldFailure(), ErrRankLost, want)
			} else {
				c.Finish(c.stream)
				wantError(t, c.Err(), ErrAborted, want)
			}
		})
	}
}

func TestAPauseIsRefusedWhileACUDAWindowOrSignalIsLeft(t *testing.T) {
	onOneGPUAndTwoHosts(t, func(t *testing.T, gpuRanks []gpuRank) {
		refused := func(words string) {
			for _, err := range parallel(2, func(rank int) error { return gpuRanks[rank].Suspend(ctx) }) {
				wantError(t, err, ErrInvalidUsage, words)
			}
		}
		windows, _ := gpuWindows(t, gpuRanks, symmetric, 8)
		err := gpuRanks[0].Comm.Do(ctx, gpuRanks[0].signal(1))
		windows[0].Deregister()
		refused("rank 1 has a window of CUDA memory")
		windows[1].Deregister()
		refused("unmatched")
		if err := errors.Join(err, gpuRanks[1].Comm.Do(ctx, gpuRanks[1].wait(0, 1))); err != nil {
			t.Fatal(err)
		}
		eachGPURank(t, gpuRanks, func(c gpuRank) error {
			err := c.Suspend(ctx)
			if err == nil {
				gpuRanks[c.Rank()].Comm, err = c.Resume(ctx)
			}
			return err
		})
		windows, memory := gpuWindows(t, gpuRanks, symmetric, 1)
		eachGPURank(t, gpuRanks, func(c gpuRank) error {
			return errors.Join(doAll(c.Comm, c.put(PutSignal, []byte{5}, 1-c.Rank(), windows[c.Rank()], 0), c.wait(1-c.Rank(), 1)),
				c.sees(memory[c.Rank()], []byte{5}), c.Destroy())
		})
	})
}

func TestAPauseIsRefusedIfASignalAndAWaitMissEachOther(t *testing.T) {
	gpuRanks := connectGPURanks(t, 0, 0)
	windows, _ := gpuWindows(t, gpuRanks, symmetric, 8)
	otherTag := gpuRanks[1].wait(0, 1)
	otherTag.Tag = 1
	_, err := gpuRanks[1].Start(otherTag)
	if err := errors.Join(err, gpuRanks[0].Comm.Do(ctx, gpuRanks[0].signal(1))); err != nil {
		t.Fatal(err)
	}
	limited, cancel := context.WithTimeout(ctx, 10*time.Second)
	defer cancel()
	for _, err := range parallel(2, func(rank int) error {
		windows[rank].Deregister()
		return gpuRanks[rank].Suspend(limited)
	}) {
		wantError(t, err, ErrInvalidUsage, "unmatched")
	}
	gpuRanks[1].Abort()
}

func TestSymmetricWindowsShareAFlatRangeAndAreFreed(t *testing.T) {
	gpuRanks := connectGPURanks(t, 0, 0, 0)
	gpuWindows(t, gpuRanks, symmetric, 8)
	before := gpuRanks[0].Objects()
	eachGPURank(t, gpuRanks, func(c gpuRank) error {
		whole := c.MallocVirtual(3 * cuda.Granule)
		for round := range 6 {
			// Offsets may differ by whole granules, and by nothing else.
			skew := round % 2 * c.Rank()
			own := whole[c.Rank()*cuda.Granule+4096+skew:][:100]
			own[7] = byte(c.Rank() + round)
			w, err := c.RegisterWindow(ctx, cudaBytes(own))
			if err != nil {
				return err
			}
			for member := range 3 {
				first, _ := w.Pointer(0, 7)
				if at, err := w.Pointer(member, 7); (err != nil) != (round%2 == 1) {
					return fmt.Errorf("round %d: %w", round, err)
				} else if err == nil && (*(*byte)(at) != byte(member+round) || (uintptr(at)-uintptr(first))%(4<<30) != 0) {
					return fmt.Errorf("round %d: member %d is not at %p", round, member, at)
				}
			}
			err = c.Comm.Do(ctx, &Call{Kind: Barrier})
			w.Deregister()
			if err != nil {
				return err
			}
		}
		return nil
	})
	for start := time.Now(); gpuRanks[0].Objects() > before; time.Sleep(time.Millisecond) {
		if time.Since(start) > 20*time.Second {
			t.Fatal("the mappings of closed windows stay")
		}
	}
}

// kernelTrial runs the kernels of tests/gpu/testdata/device.cu.
type kernelTrial struct {
	gpuRank
	device   *DeviceComm
	window   *Window
	memory   []byte
	failures []byte
}

const trialBlocks = 2

func newTrials(t *testing.T, gpuRanks []gpuRank, r DeviceRequirements) []kernelTrial {
	windows, memory := gpuWindows(t, gpuRanks, symmetric, 2<<20)
	trials := make([]kernelTrial, len(gpuRanks))
	eachGPURank(t, gpuRanks, func(c gpuRank) error {
		device, err := c.NewDeviceComm(ctx, r)
		trials[c.Rank()] = kernelTrial{c, device, windows[c.Rank()], memory[c.Rank()], c.Malloc(8, true)}
		return err
	})
	return trials
}

func (tr kernelTrial) launch(name string, count, rounds uint64) {
	window, _ := tr.window.KernelArgument()
	rest := [3]uint64{count, rounds, uint64(cudatest.Addr(tr.failures))}
	tr.Run(tr.stream, name, trialBlocks, slices.Concat(tr.device.KernelArgument(), window, (*[24]byte)(unsafe.Pointer(&rest))[:]))
}

func runTrials(t *testing.T, trials []kernelTrial, name string, count, rounds uint64) {
	t.Helper()
	for _, tr := range trials {
		tr.launch(name, count, rounds)
	}
	for _, tr := range trials {
		if err := tr.sees(tr.failures, make([]byte, 8)); err != nil {
			t.Fatalf("%s: wrong values and failed waits are %v: %v", name, tr.failures, err)
		}
	}
}

var everything = DeviceRequirements{Barriers: trialBlocks, Exchanges: trialBlocks, Slots: 7, Contexts: trialBlocks, Signals: trialBlocks, Counters: trialBlocks}

func TestKernelsCommunicate(t *testing.T) {
	for _, hosts := range [][]int{{0}, {0, 0, 0}, {0, 0, 1, 1}, {0, 1, 0}} {
		t.Run(fmt.Sprint(hosts), func(t *testing.T) {
			trials := newTrials(t, connectGPURanks(t, hosts...), everything)
			runTrials(t, trials, "passAround", 100, 9)
			runTrials(t, trials, "exchange", 7, 5)
			runTrials(t, trials, "ageExchange", 0, 0)
			runTrials(t, trials, "exchange", 3, 6)
			runTrials(t, trials, "exchange", 7, 3) // whose first slots last held these very epochs
			runTrials(t, trials, "putAround", 70_001, 4)
			trials[0].device.Destroy()
		})
	}
}

func TestKernelsReduceAsCollectivesDo(t *testing.T) {
	const count = 5003
	gpuRanks := connectGPURanks(t, 0, 0, 0, 0, 0)
	trials, rng := newTrials(t, gpuRanks, everything), rand.NewChaCha8([32]byte{})
	for i, name := range []string{"sumBFloat16", "maxInt32", "sumBFloat16", "maxInt32"} {
		typ, op := []Type{BFloat16, Int32}[i%2], []Op{Sum, Max}[i%2]
		want := make([][]byte, len(trials))
		for rank, tr := range trials {
			_, _ = rng.Read(tr.memory[:count*typ.Size()])
			want[rank] = slices.Clone(tr.memory[:count*typ.Size()])
		}
		eachGPURank(t, gpuRanks, func(c gpuRank) error {
			return c.Comm.Do(ctx, &Call{Kind: AllReduce, Op: op, Send: typed(want[c.Rank()], typ), Recv: typed(want[c.Rank()], typ)})
		})
		runTrials(t, trials, name, count, uint64(i/2))
		for rank, tr := range trials {
			if !bytes.HasPrefix(tr.memory, want[rank]) {
				t.Errorf("%s differs from the host's on rank %d", name, rank)
			}
		}
	}
}

func TestALostPeerEndsAKernelsWait(t *testing.T) {
	for _, name := range []string{"passAround", "exchange", "putAround"} {
		t.Run(name, func(t *testing.T) {
			trials := newTrials(t, connectGPURanks(t, 0, 0), everything)
			tr := trials[0]
			tr.launch(name, 5, 1)
			trials[1].Abort()
			wantError(t, tr.heldFailure(), ErrRankLost, "rank 1")
			if tr.failures[4] == 0 {
				t.Error("no wait gave up")
			}
			tr.device.Destroy()
		})
	}
}

// Kernels of NCCL's headers poll that memory, and have no other way out of a wait.
func TestALostPeerUnmapsWhatNCCLsKernelsPoll(t *testing.T) {
	gpuRanks := connectGPURanks(t, 0, 0)
	eachGPURank(t, gpuRanks, func(c gpuRank) error {
		c.SetHoldTimeout(time.Millisecond)
		_, err := c.NewDeviceComm(ctx, DeviceRequirements{NCCLBytes: 4096})
		return err
	})
	before := gpuRanks[0].Objects()
	time.Sleep(600 * time.Millisecond)
	if gpuRanks[0].Objects() != before {
		t.Fatal("something was unmapped while the team was whole")
	}
	gpuRanks[1].Abort()
	for start := time.Now(); gpuRanks[0].Objects() != before-1; time.Sleep(time.Millisecond) {
		if time.Since(start) > 20*time.Second {
			t.Fatal("the memory stays mapped")
		}
	}
}

func TestAKernelsWaitFailsIfAnAbortDroppedItsData(t *testing.T) {
	trials := newTrials(t, connectGPURanks(t, 0, 1), everything)
	tr, from := trials[0], trials[1]
	resume := tr.Hold(tr.stream)
	tr.launch("awaitPut", 0, 0)
	from.launch("putAround", 5, 1)
	for len(unfinished(from.Comm)) == 0 {
		time.Sleep(time.Millisecond)
	}
	time.Sleep(200 * time.Millisecond) // for its puts and signals to arrive
	tr.Abort()
	resume()
	tr.Finish(tr.stream)
	if tr.failures[4] != trialBlocks*3 { // the double's blocks have three threads
		t.Errorf("%d threads gave up, though the window holds %v", tr.failures[4], tr.memory[20:24])
	}
	from.Abort()
	from.Finish(from.stream)
}

func TestNothingIsFreedWhileAKernelWaitsForAnotherProcess(t *testing.T) {
	gpuRanks := connectGPURanks(t, 0, 0)
	c := gpuRanks[0]
	c.OneQueue = false
	trials := newTrials(t, gpuRanks, everything)
	windows, _ := gpuWindows(t, gpuRanks, exportable, 8)
	trials[0].launch("passAround", 5, 1)
	for len(unfinished(c.Comm)) == 0 {
		time.Sleep(time.Millisecond)
	}
	windows[0].Deregister()
	time.Sleep(500 * time.Millisecond)
	if c.Waits() > 0 { // some of the reclaimer's sweeps
		t.Error("the reclaimer waits for the kernel, and so would any call that its peer needs first")
	}
	trials[1].launch("passAround", 5, 1)
	for _, tr := range trials {
		if err := tr.sees(tr.failures, make([]byte, 8)); err != nil {
			t.Error(err)
		}
	}
}

func TestAKernelsBadPutFailsTheCommunicator(t *testing.T) {
	for want, r := range map[string]DeviceRequirements{"which has 500 bytes": everything, "a signal or a counter": {Barriers: 2, Contexts: 2}} {
		t.Run(want, func(t *testing.T) {
			trials := newTrials(t, connectGPURanks(t, 0, 1), r)
			tr := trials[0]
			eachGPURank(t, []gpuRank{tr.gpuRank, trials[1].gpuRank}, func(c gpuRank) (err error) {
				trials[c.Rank()].window, err = c.RegisterWindow(ctx, cudaBytes(trials[c.Rank()].memory[:1000>>c.Rank()]))
				return err
			})
			tr.window = trials[0].window
			tr.launch("putAround", 60, 1)
			wantError(t, failureOf(tr.Comm), ErrMismatch, want)
			tr.Abort()
			tr.Finish(tr.stream)
		})
	}
}

func TestDeviceRequirementsAreChecked(t *testing.T) {
	gpuRanks := connectGPURanks(t, 0, 0)
	for want, second := range map[string]DeviceRequirements{"ranks disagree": {Barriers: 1}, "rank 1: signals and counters need": {Signals: 1},
		"cannot have -1": {Barriers: -1}, "needs a slot": {Exchanges: 1}, "GiB": {Exchanges: 1 << 20, Slots: 1 << 20}} {
		for _, err := range parallel(2, func(rank int) error {
			_, err := gpuRanks[rank].NewDeviceComm(ctx, []DeviceRequirements{{}, second}[rank])
			return err
		}) {
			wantError(t, err, ErrInvalidArgument, want)
		}
	}
	gpuRanks[1].MapsNothing = true
	for _, err := range parallel(2, func(rank int) error {
		_, err := gpuRanks[rank].NewDeviceComm(ctx, DeviceRequirements{})
		return err
	}) {
		wantError(t, err, ErrInvalidUsage, "rank 1: its GPU cannot map", "NCCL_P2P_DISABLE")
	}
}
