//go:build gpu

package gpu

import (
	"bytes"
	_ "embed"
	"fmt"
	"math/rand/v2"
	"os"
	"runtime"
	"slices"
	"strconv"
	"testing"
	"time"
	"unsafe"

	"goccl/core"
)

// onHosts gives each run of so many processes a host of its own.
func onHosts(t *testing.T, processesEach int) {
	if process, err := strconv.Atoi(os.Getenv("TEST_PROCESS")); err == nil && processesEach > 0 {
		t.Setenv("NCCL_HOSTID", fmt.Sprint("host", process/processesEach))
	}
}

func (r *rank) symmetric(bytes int) (addr uintptr, free func()) {
	memory, err := core.AllocCUDA(bytes)
	r.must(err)
	return uintptr(memory), func() { r.must(core.FreeCUDA(memory)) }
}

func (r *rank) window(addr uintptr, bytes int) *core.Window {
	w, err := r.RegisterWindow(r.Context(), onGPU(addr, bytes, core.Uint8))
	r.must(err)
	return w
}

func signalling(kind core.Kind, peer, count int) *core.Call {
	return &core.Call{Kind: kind, Send: onGPU(0, 0, core.Uint8), Root: peer, Signals: count}
}

// putEverywhere has each rank overwrite pieces of its part of every window. The reference does the same with copy.
func (r *rank) putEverywhere(addr uintptr, part int, source uintptr, data []byte) {
	want, random := make([]byte, r.size*part), rand.New(rand.NewPCG(1, uint64(part)))
	r.upload(addr, want)
	w := r.window(addr, len(want))
	defer w.Deregister()
	for round := range 3 {
		r.delay(time.Millisecond)
		for from := range r.size {
			for i := range 10 {
				length, to := random.IntN(part>>(i*i/4)+1), random.IntN(r.size)
				start, offset := random.IntN(part-length+1), from*part+random.IntN(part-length+1)
				if i%2 == 0 {
					start, offset = start&^15, offset&^15
				}
				if to == r.rank {
					copy(want[offset:], data[start:][:length])
				}
				if from == r.rank {
					r.do(&core.Call{Kind: core.Put, Send: onGPU(source+uintptr(start), length, core.Uint8), Root: to, Window: w, Offset: offset})
				}
			}
		}
		for peer := range r.size {
			r.do(&core.Call{Kind: core.PutSignal, Send: onGPU(0, 0, core.Uint8), Root: peer, Window: w})
			r.do(signalling(core.Signal, peer, 0))
		}
		for peer := range r.size {
			r.do(signalling(core.WaitSignal, peer, 2))
		}
		if !bytes.Equal(r.download(addr, len(want)), want) {
			r.Errorf("rank %d has other data than was put in round %d", r.rank, round)
		}
		r.barrier()
	}
}

func TestASignalFollowsEveryEarlierPut(t *testing.T) {
	for name, layout := range map[string]struct {
		job
		processesEach int
	}{
		"processes": {job{processes: 3, oneQueue: true}, 0}, "threads": {job{processes: 1, threads: 3, oneQueue: true}, 0},
		"hosts": {job{processes: 4, oneQueue: true}, 2},
	} {
		t.Run(name, func(t *testing.T) {
			onHosts(t, layout.processesEach)
			layout.run(t, (*rank).putToEveryKindOfMemory)
		})
	}
}

func (r *rank) putToEveryKindOfMemory() {
	const part = 3 << 20
	data := make([]byte, part)
	_, _ = rand.NewChaCha8([32]byte{}).Read(data)
	source, _ := r.allocate(plain, part)
	r.upload(source, data)
	shared, free := r.symmetric(r.size*part + 4096)
	defer free()
	mapped, _ := r.allocate(plain, r.size*part+16)
	unmapped, _ := r.allocate(pooled, r.size*part)
	pieces := unmapped
	if r.rank%countGPUs() == 0 { // allocateVirtual takes the first GPU
		pieces, _ = r.allocate(virtual, r.size*part)
	}
	for _, addr := range []uintptr{shared + 4096, mapped + 16, pieces, unmapped} {
		r.putEverywhere(addr, part, source, data)
	}
}

func TestPeersHaveWindowsAndKernels(t *testing.T) {
	job{processes: 2}.onEveryGPU(t, func(r *rank) {
		r.putToEveryKindOfMemory()
		r.newTrial().passAll(4)
	})
}

func TestCollectivesUseRegisteredSymmetricMemoryInPlace(t *testing.T) {
	job{processes: 2}.run(t, func(r *rank) {
		for round := range 3 { // A later allocation may have an earlier one's address.
			v := vector{r: r, count: 1 << 20}
			v.addr, v.free = r.symmetric(4 * v.count)
			deregister, err := r.Register(onGPU(v.addr, 4*v.count, core.Uint8))
			r.must(err)
			v.fill(round + r.rank)
			r.do(v.part(1, v.count-1).sum())
			v.part(1, v.count-1).is(2*round + 1)
			deregister()
			v.free()
		}
		if r.GPUMemory() != 0 {
			r.Errorf("rank %d has a pool, so it staged", r.rank)
		}
	})
}

func TestADeadPeerOrAnAbortEndsAWaitForASignal(t *testing.T) {
	job{processes: 2, victim: 2}.run(t, func(r *rank) {
		v := r.vector(plain, 16, 0)
		r.finish()
		w := r.window(v.addr, 64)
		if r.rank == 1 {
			w.Deregister()
		}
		r.barrier()
		if r.rank == 0 {
			r.do(&core.Call{Kind: core.Put, Send: r.vector(plain, 16, 7).buffer(), Root: 1, Window: w})
		}
		r.wantFailure(core.ErrMismatch, "deregistered")
		v.is(0)
		r.reconnect()

		r.window(v.addr, 64)
		r.do(signalling(core.WaitSignal, 1-r.rank, 1))
		r.barrier()
		if r.rank == 0 {
			r.Abort()
		}
		r.wantFailure(core.ErrAborted, "rank 0")
		if r.rank == 1 {
			r.wantHeld()
		}
		r.finish()
		r.reconnect()

		tr := r.newTrial()
		if r.rank == 1 {
			time.Sleep(50 * time.Millisecond)
			die()
		}
		other := r.another()
		r.must(r.Do(r.Context(), &core.Call{Kind: core.WaitSignal, Send: onGPU(0, 0, core.Uint8), Root: 1, Stream: other.handle}))
		tr.enqueue("passAround", 10, 1)
		r.wantFailure(core.ErrRankLost, "rank 1")
		r.wantHeld()
		if _, gaveUp := tr.outcome(); gaveUp == 0 {
			r.Error("the kernel's barrier did not give up")
		}
		other.finish()
	})
}

//go:embed testdata/device.ptx
var trialPTX string

// kernelTrial runs the kernels of testdata/device.cu.
type kernelTrial struct {
	*rank
	device   *core.DeviceComm
	window   *core.Window
	addr     uintptr
	failures vector
	function map[string]uintptr
}

const trialBlocks = 4

func (r *rank) newTrial() kernelTrial {
	const bytes = 16 << 20
	text := func(s string) *byte { return &[]byte(s + "\x00")[0] }
	tr := kernelTrial{rank: r, failures: r.vector(plain, 2, 0), function: map[string]uintptr{}}
	module := get("cuModuleLoadData", uintptr(unsafe.Pointer(text(trialPTX))))
	for _, name := range []string{"passAround", "exchange", "ageExchange", "sumBFloat16", "maxInt32", "putAround"} {
		tr.function[name] = get("cuModuleGetFunction", module, uintptr(unsafe.Pointer(text(name))))
	}
	tr.addr, _ = r.symmetric(bytes)
	tr.window = r.window(tr.addr, bytes)
	var err error
	tr.device, err = r.NewDeviceComm(r.Context(), core.DeviceRequirements{Barriers: trialBlocks, Exchanges: trialBlocks, Slots: 300,
		Contexts: trialBlocks, Signals: trialBlocks, Counters: trialBlocks})
	r.must(err)
	return tr
}

func (tr kernelTrial) enqueue(name string, count, rounds int) {
	window, err := tr.window.KernelArgument()
	tr.must(err)
	rest := [3]int{count, rounds, int(tr.failures.addr)}
	argument := &slices.Concat(tr.device.KernelArgument(), window, (*[24]byte)(unsafe.Pointer(&rest))[:])[0]
	var pinner runtime.Pinner
	defer pinner.Unpin()
	pinner.Pin(argument)
	cu("cuLaunchKernel", tr.function[name], trialBlocks, 1, 1, 256, 1, 1, 0, tr.handle, uintptr(unsafe.Pointer(&argument)), 0)
}

func (tr kernelTrial) outcome() (wrong, gaveUp byte) {
	failures := tr.download(tr.failures.addr, 8)
	return slices.Max(failures[:4]), slices.Max(failures[4:])
}

func (tr kernelTrial) pass(name string, count, rounds int) {
	tr.enqueue(name, count, rounds)
	if wrong, gaveUp := tr.outcome(); wrong != 0 || gaveUp != 0 {
		tr.must(fmt.Errorf("%s: wrong values: %v; a wait gave up: %v; %w", name, wrong != 0, gaveUp != 0, tr.Err()))
	}
	tr.barrier()
}

// reducesAsTheHost compares with a call on host memory, among the team.
func (tr kernelTrial) reducesAsTheHost(name string, typ core.Type, op core.Op, count, rounds int) {
	teamRank, _ := tr.Team()
	team, err := tr.control.Split(tr.Context(), tr.rank.rank-teamRank, 0, core.Config{})
	tr.must(err)
	want := make([]byte, count*typ.Size())
	_, _ = rand.NewChaCha8([32]byte{byte(tr.rank.rank)}).Read(want)
	tr.upload(tr.addr, want)
	onHost := core.HostMemory(unsafe.Pointer(&want[0]), count, typ)
	tr.must(team.Do(tr.Context(), &core.Call{Kind: core.AllReduce, Op: op, Send: onHost, Recv: onHost}))
	tr.must(team.Destroy())
	tr.pass(name, count, rounds)
	if !bytes.Equal(tr.download(tr.addr, len(want)), want) {
		tr.Errorf("%s of %d elements differs from the host's on rank %d", name, count, tr.rank.rank)
	}
	tr.barrier()
}

func TestKernelsCommunicate(t *testing.T) {
	for name, layout := range map[string]struct {
		job
		processesEach, rounds int // Processes take turns on the GPU, so each wait costs them milliseconds.
	}{"threads": {job{processes: 1, threads: 5}, 0, 2000}, "hosts": {job{processes: 4}, 2, 2}} {
		t.Run(name, func(t *testing.T) {
			t.Setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32")
			onHosts(t, layout.processesEach)
			layout.run(t, func(r *rank) { r.newTrial().passAll(layout.rounds) })
		})
	}
}

func (tr kernelTrial) passAll(rounds int) {
	tr.barrier()
	tr.pass("passAround", 3001, rounds)
	tr.pass("exchange", 300, rounds)
	tr.pass("ageExchange", 0, 0)
	tr.pass("exchange", 3, 6)
	tr.pass("exchange", 300, 6)
	tr.reducesAsTheHost("sumBFloat16", core.BFloat16, core.Sum, 160*4096, 0)
	tr.reducesAsTheHost("maxInt32", core.Int32, core.Max, 100_003, 1)
	tr.pass("putAround", 300_001, min(rounds, 20))
	tr.device.Destroy()
}
