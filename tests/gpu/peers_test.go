//go:build gpu

package gpu

// These tests give each rank a GPU of its own while there are enough, and force that path on the GPUs that must be shared.

import (
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"
	"unsafe"

	"goccl/core"
)

func countGPUs() int {
	cu("cuInit", 0)
	return int(int32(get("cuDeviceGetCount")))
}

// onEveryGPU is run, for ranks that take the machine's GPUs in turn.
func (j job) onEveryGPU(t *testing.T, body func(*rank)) {
	t.Setenv("NCCL_P2P_LEVEL", "SYS")
	t.Setenv("NCCL_DEBUG", "INFO")
	t.Setenv("NCCL_DEBUG_FILE", filepath.Join(t.TempDir(), "log"))
	j.everyGPU = true
	j.run(t, func(r *rank) {
		cu("cuCtxSetCurrent", get("cuDevicePrimaryCtxRetain", uintptr(r.rank%countGPUs())))
		module := get("cuModuleLoadData", uintptr(unsafe.Pointer(unsafe.StringData(spinPTX))))
		r.stream = stream{get("cuStreamCreate", 1), get("cuModuleGetFunction", module, uintptr(unsafe.Pointer(unsafe.StringData("spin\x00"))))}
		r.delay(0)
		r.finish()
		r.note("%d ranks on %d GPUs", r.size, min(r.size, countGPUs()))
		body(r)
	})
}

// overPeers is onEveryGPU, for ranks that must not fall back to host memory.
func (j job) overPeers(t *testing.T, body func(*rank)) {
	t.Setenv("GOCCL_PEER_KERNELS", "1")
	t.Setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32") // threads on one GPU need a queue each
	j.onEveryGPU(t, func(r *rank) {
		body(r)
		if r.logged(`path="peer memory"`) == 0 || r.logged(`path="host memory"|use stream`) != 0 {
			t.Error("the calls took another path")
		}
	})
}

// logged counts the matches in this process's log.
func (r *rank) logged(pattern string) int {
	text, err := os.ReadFile(os.Getenv("NCCL_DEBUG_FILE"))
	r.must(err)
	return len(regexp.MustCompile(pattern).FindAll(text, -1))
}

// with replaces the communicator by one that has the settings, given as names and values.
func (r *rank) with(settings ...string) {
	r.finish()
	r.barrier()
	r.must(r.Destroy())
	for pair := range slices.Chunk(settings, 2) {
		if os.Getenv(pair[0]) != pair[1] {
			r.must(os.Setenv(pair[0], pair[1]))
		}
	}
	r.barrier()
	r.Comm = r.connect()
}

type reduction struct {
	t  core.Type
	op core.Op
}

// The first few give the same bits in every order: a sum of tame float16 values is exact in float32.
var reductions = []reduction{
	{core.Int32, core.Sum}, {core.BFloat16, core.Max}, {core.Float16, core.Average}, {core.Uint8, core.PreMulSum},
	{core.Float32, core.Sum}, {core.BFloat16, core.Sum}, {core.Float8E4M3, core.Sum}, {core.Float64, core.Average},
}

const inAnyOrder = 4

// collective compares one with the host's. Its buffers are so many bytes off a boundary.
func (w *mirrored) collective(kind core.Kind, how reduction, count, root, skew int) {
	in, out := count, count
	if kind == core.ReduceScatter || kind == core.AllToAll || kind == core.Scatter {
		in *= w.r.size
	}
	if kind == core.AllGather || kind == core.AllToAll || kind == core.Gather {
		out *= w.r.size
	}
	outAt := (32+in*how.t.Size()+15)/16*16 + 16 + skew
	end := outAt + out*how.t.Size() + 16
	w.scramble(end, true)
	if !w.compare(end, func(v view) *core.Call {
		return &core.Call{Kind: kind, Op: how.op, Root: root, Send: v(16+skew, in, how.t), Recv: v(outAt, out, how.t), Scale: v(0, 1, how.t)}
	}) {
		w.r.Errorf("%v is not defined", how)
	}
}

// everyCollective uses odd counts, on aligned buffers and on others.
func (w *mirrored) everyCollective(shared *rand.Rand, ordered bool, counts ...int) (calls int) {
	usable := reductions
	if !ordered {
		usable = reductions[:inAnyOrder]
	}
	for kind := core.AllReduce; kind <= core.Scatter; kind++ {
		for _, count := range counts {
			for _, misaligned := range []bool{false, true} {
				how, skew := usable[shared.IntN(len(usable))], 0
				if misaligned {
					skew = []int{how.t.Size(), 1 + w.r.rank}[shared.IntN(2)]
				}
				w.collective(kind, how, count, shared.IntN(w.r.size), skew)
				calls++
			}
		}
	}
	return calls
}

func TestPeersEveryCollectiveProtocolAndAlgorithm(t *testing.T) {
	for _, n := range []int{2, 3, 4, 8} {
		t.Run(fmt.Sprint(n), func(t *testing.T) {
			job{processes: 1, threads: n}.overPeers(t, func(r *rank) {
				const longest = 300_001
				w, shared, calls := r.mirrored(plain, 16*longest+256), rand.New(rand.NewPCG(3, uint64(n))), 0
				try := func(protocol, algorithm, inPlace string) {
					fixedOrder := algorithm != "ring" && algorithm != "tree"
					r.with("NCCL_PROTO", protocol, "NCCL_ALGO", algorithm, "NCCL_LOCAL_REGISTER", inPlace, "GOCCL_REPRODUCIBLE", fmt.Sprint(fixedOrder))
					calls += w.everyCollective(shared, fixedOrder, 1, 1021, longest/n|1)
				}
				for _, protocol := range []string{"Simple", "LL", "LL128"} {
					for _, algorithm := range []string{"butterfly,binomial", "direct", "ring", "tree"} {
						try(protocol, algorithm, "0")
					}
				}
				r.with("NCCL_ALGO", "ring;allreduce:tree", "GOCCL_REPRODUCIBLE", "1") // naming them alone keeps the fixed order
				calls += w.everyCollective(shared, true, 1021)
				try("Simple", "direct", "1")
				r.note("%d calls compared with the host's", calls)
			})
		})
	}
}

// This one is short enough for `make sanitize-gpu`.
func TestPeersBriefly(t *testing.T) {
	t.Setenv("GOCCL_REGISTER_ALL", "1")
	for name, j := range map[string]job{"threads": {processes: 1, threads: 3}, "processes": {processes: 2}} {
		t.Run(name, func(t *testing.T) {
			j.overPeers(t, func(r *rank) {
				w, shared := r.mirrored(plain, 1<<20), rand.New(rand.NewPCG(9, 0))
				for _, settings := range [][3]string{
					{"LL", "0", "butterfly"}, {"LL", "0", "direct"}, {"LL128", "0", "direct"}, {"Simple", "0", "butterfly"}, {"Simple", "1", "direct"},
				} {
					r.with("NCCL_PROTO", settings[0], "NCCL_LOCAL_REGISTER", settings[1], "NCCL_ALGO", settings[2])
					r.note("%v: %d calls", settings, w.everyCollective(shared, true, 3001))
				}
			})
		})
	}
}

func TestPeersEveryTypeAndOperator(t *testing.T) {
	job{processes: 1, threads: 5}.overPeers(t, func(r *rank) {
		w := r.mirrored(plain, 2<<20)
		for _, settings := range [][2]string{{"Simple", "direct"}, {"LL", "direct"}, {"LL", "butterfly"}} {
			r.with("NCCL_PROTO", settings[0], "NCCL_ALGO", settings[1])
			for typ := range core.Complex128 + 1 {
				for op := range core.PreMulSum + 1 {
					for _, tame := range []bool{false, true} {
						const count = 10_001
						w.scramble(16+count*typ.Size(), tame)
						w.compare(16+count*typ.Size(), func(v view) *core.Call {
							data := v(16, count, typ)
							return &core.Call{Kind: core.AllReduce, Op: op, Send: data, Recv: data, Scale: v(0, 1, typ)}
						})
					}
				}
			}
		}
	})
}

// Their sizes fill the queues many times over.
func TestPeersRandomCollectives(t *testing.T) {
	job{processes: 1, threads: 3}.overPeers(t, func(r *rank) {
		const longest = 24 << 20
		w := r.mirrored(plain, 2*r.size*longest+256)
		shared, own := rand.New(rand.NewPCG(1, 3)), rand.New(rand.NewPCG(2, uint64(r.rank)))
		for _, inPlace := range []string{"1", "0"} {
			r.with("NCCL_LOCAL_REGISTER", inPlace)
			for trial := range 100 {
				w.randomCollective(shared, own, longest>>min(trial/12*6, 6))
				r.do(&core.Call{Kind: core.Barrier, Send: onGPU(0, 0, core.Uint8)})
			}
		}
	})
}

// This has a process on every GPU, or two on the only one.
func TestPeersBetweenProcesses(t *testing.T) {
	t.Setenv("GOCCL_REGISTER_ALL", "1")
	job{processes: min(max(countGPUs(), 2), 16)}.overPeers(t, func(r *rank) {
		shared := rand.New(rand.NewPCG(5, 0))
		for _, m := range []memory{pooled, plain} {
			w := r.mirrored(m, 16*r.size*50_001+256)
			for _, protocol := range []string{"LL", "LL128", "Simple"} {
				r.with("NCCL_PROTO", protocol, "NCCL_DEBUG", "TRACE")
				w.everyCollective(shared, true, 50_001)
			}
			if offered := r.logged(`offered\W+true`); (offered > 0) != (m == plain) {
				t.Errorf("%v memory was offered %d times", m, offered)
			}
			v := r.vector(m, 1<<20, r.rank)
			r.joinAll(r.start(v.part(0, 1<<19).recv((r.rank+1)%r.size, 0)), r.start(v.part(1<<19, 1<<19).send((r.rank+r.size-1)%r.size, 0)))
			v.part(0, 1<<19).is((r.rank + 1) % r.size)
		}
	})
}

// Each call triples a prefix. That loses no bit, so one wrong word anywhere shows in the end.
func TestPeersAMillionSmallCalls(t *testing.T) {
	job{processes: 1, threads: 3}.overPeers(t, func(r *rank) {
		const calls, longest = 250_000, 2048
		v := r.vector(plain, longest, 0)
		shared, own := rand.New(rand.NewPCG(7, 0)), rand.New(rand.NewPCG(8, uint64(r.rank)))
		for _, settings := range [][2]string{{"LL", "0"}, {"LL128", "0"}, {"Simple", "0"}, {"Simple", "1"}} {
			r.with("NCCL_PROTO", settings[0], "NCCL_LOCAL_REGISTER", settings[1])
			want, factors := make([]uint32, longest), slices.Repeat([]uint32{1}, longest)
			for i := range want {
				want[i] = shared.Uint32() | 1
			}
			r.upload(v.addr, unsafe.Slice((*byte)(unsafe.Pointer(&want[0])), 4*longest))
			start := time.Now()
			for range calls {
				if own.IntN(64) == 0 {
					r.delay(time.Duration(own.IntN(30_000)))
				}
				count := 1 + shared.IntN(longest>>shared.IntN(12))
				factors[count-1] *= 3
				r.do(v.part(0, count).sum())
			}
			got, factor := r.download(v.addr, 4*longest), uint32(1)
			for i := longest - 1; i >= 0; i-- {
				factor *= factors[i]
				want[i] *= factor
			}
			if !slices.Equal(unsafe.Slice((*uint32)(unsafe.Pointer(&got[0])), longest), want) {
				t.Errorf("rank %d has a wrong result with %v", r.rank, settings)
			}
			r.note("%v: %d calls in %v", settings, calls, time.Since(start).Round(time.Millisecond))
		}
	})
}

func TestPeersInGraphs(t *testing.T) {
	job{processes: 1, threads: 3}.overPeers(t, func(r *rank) {
		small, large, eager := r.vector(plain, 100, 0), r.vector(plain, 1<<20, 0), r.vector(plain, 5000, 0)
		other := r.another()
		r.barrier()
		for _, v := range []vector{small, large, eager} { // A call waits for its peers until its connections exist.
			r.do(v.sum())
		}
		r.finish()
		var g graph
		for turn := range r.size { // A capture forbids some calls to every thread.
			r.barrier()
			if turn == r.rank {
				g = r.capture(func() {
					r.do(small.sum())
					r.joinAll(r.start(large.sum()))
				})
			}
		}
		r.barrier()
		for turn := range 200 {
			small.fill(turn)
			large.fill(turn + r.rank)
			eager.fill(-turn)
			r.finish()
			other.delay(time.Duration(r.rank*(turn%3)) * 50 * time.Microsecond)
			g.replay(other)
			r.do(eager.sum()) // Nothing but goccl orders it after the replay.
			eager.is(-3 * turn)
			small.is(3 * turn)
			large.part(turn*5000, 5000).is(3*turn + 3)
		}
		other.finish()
		r.barrier()
		g.destroy()
	})
}

func TestPeersKeepOrderAcrossStreams(t *testing.T) {
	job{processes: 1, threads: 2}.overPeers(t, func(r *rank) {
		v, slow := r.vector(plain, 1<<16, 0), r.another()
		for turn := range 100 {
			v.fill(turn)
			r.finish()
			slow.delay(200 * time.Microsecond)
			first, last := v.sum(), v.sum()
			first.Stream, last.Stream = slow.handle, slow.handle
			r.do(first)
			r.do(v.sum())
			r.joinAll(r.start(last))
			v.is(8 * turn)
		}
	})
}

func TestPeersAllocateNothingInASteadyCall(t *testing.T) {
	job{processes: 2}.overPeers(t, func(r *rank) {
		ctx, sum := r.Context(), r.onStream(r.vector(plain, 1<<18, 0).sum())
		r.do(sum)
		if allocations := testing.AllocsPerRun(100, func() { r.must(r.Do(ctx, sum)) }); allocations > 0 {
			t.Errorf("a call makes %v allocations", allocations)
		}
	})
}

func TestPeersNoticeALostContext(t *testing.T) {
	job{processes: 2}.overPeers(t, func(r *rank) {
		v := r.vector(plain, 100, 1)
		r.do(v.sum())
		v.is(2)
		if r.rank == 0 {
			trap := strings.Replace(spinPTX, "  ret;", "  trap;", 1)
			module := get("cuModuleLoadData", uintptr(unsafe.Pointer(unsafe.StringData(trap))))
			r.spin = get("cuModuleGetFunction", module, uintptr(unsafe.Pointer(unsafe.StringData("spin\x00"))))
			r.delay(50 * time.Millisecond)
		}
		_ = r.start(v.sum()).Wait(r.Context())
		r.wantFailure(core.ErrCUDA, "the GPU has failed")
	})
}

func TestPeersAbortAndDisagreement(t *testing.T) {
	job{processes: 1, threads: 3}.overPeers(t, func(r *rank) {
		v := r.vector(plain, 1<<20, 1)
		for _, settings := range [][2]string{{"LL", "0"}, {"LL128", "0"}, {"Simple", "0"}, {"Simple", "1"}} {
			r.with("NCCL_PROTO", settings[0], "NCCL_LOCAL_REGISTER", settings[1])
			for aborter, failure := range []error{core.ErrAborted, core.ErrMismatch} {
				v.fill(1)
				r.do(v.sum())
				v.is(3)
				if r.rank != 2 {
					r.do(v.sum())
					r.do(v.sum())
					time.Sleep(20 * time.Millisecond)
					if r.idle() {
						t.Error("a call ended without rank 2")
					}
				}
				r.barrier()
				if r.rank == 2 && aborter != 0 {
					_ = r.Do(r.Context(), r.onStream(v.part(0, 5).sum()))
				} else if r.rank == 0 && aborter == 0 {
					r.Abort()
				}
				r.wantFailure(failure)
				if r.rank == 1 {
					r.wantHeld()
				}
				r.Revoke()
				r.finish()
				r.reconnect()
			}
		}
	})
}

func TestPeersKill(t *testing.T) {
	t.Setenv("GOCCL_REGISTER_ALL", "1")
	job{processes: 2, victim: 2}.overPeers(t, func(r *rank) {
		v := r.vector(plain, 1<<20, 0)
		for range 3 {
			r.do(v.sum())
			r.finish()
		}
		r.do(v.sum())
		if r.rank == 1 {
			die()
		}
		start := time.Now()
		_ = r.Do(r.Context(), r.onStream(v.sum()))
		r.wantFailure(core.ErrRankLost, "rank 1")
		r.note("the error came after %v", time.Since(start).Round(time.Millisecond))
		r.wantHeld()
	})
}

// In a single queue, one rank's kernel would hold up the other's, so neither may spin.
func TestPeersInOneQueue(t *testing.T) {
	t.Setenv("GOCCL_PEER_KERNELS", "1")
	job{processes: 1, threads: 2, oneQueue: true}.run(t, func(r *rank) {
		v := r.vector(plain, 1<<20, r.rank+1)
		r.finish()
		r.barrier()
		r.do(v.sum())
		v.is(3)
	})
}

// Nothing forces the choice here. Ranks that have a GPU each must use peer memory if they have access to it.
func TestPeersAreChosenByDefault(t *testing.T) {
	job{processes: 2}.onEveryGPU(t, func(r *rank) {
		r.mirrored(plain, 1<<20).everyCollective(rand.New(rand.NewPCG(1, 2)), true, 4099)
		want := `path="peer memory"|has no access`
		if countGPUs() == 1 {
			want = "use stream flags"
		}
		if r.logged(want) == 0 {
			t.Errorf("%q is missing from the log", want)
		}
	})
}
