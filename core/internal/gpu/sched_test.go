package gpu

import (
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"time"
	"unsafe"

	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"

	"goccl/core/internal/call"
	"goccl/core/internal/config"
	"goccl/core/internal/cuda"
	"goccl/core/internal/cuda/cudatest"
	"goccl/core/internal/fault"
	"goccl/core/internal/gpu/device"
	"goccl/core/internal/gpu/kernels"
	"goccl/core/internal/gpu/sched"
	"goccl/core/internal/plan"
	"goccl/core/internal/reduce"
)

// box is ranks with a GPU each, all joined by NVLink. Their flags wrap around every 32 messages.
type box struct {
	*world
	ranks []*rank
	logs  *observer.ObservedLogs
}

// newBox takes settings as names and values. Each GPU has one queue, which is the harder case.
func newBox(t *testing.T, size int, settings ...string) *box {
	b := newUnconnectedBox(t, size, settings...)
	b.ranks = b.connectPeers()
	return b
}

func newUnconnectedBox(t *testing.T, size int, settings ...string) *box {
	for pair := range slices.Chunk(settings, 2) {
		t.Setenv(pair[0], pair[1])
	}
	b, described := &box{world: newWorld(t, size, true)}, ""
	for i, a := range b.apps {
		described += fmt.Sprintf(`<pci busid="00ff:%02x:00.0" class="0x030200"><gpu>`+
			`<nvlink target="fffffff:ffff:ff" count="12" tclass="0x068000"/></gpu></pci>`, i)
		a.UUID, a.Others, a.Reaches, a.Multiprocessors, a.BusID = byte(i), size, cuda.ByNVLink, 8, fmt.Sprintf("00ff:%02x:00.0", i)
	}
	b.paths.TopologyFile = filepath.Join(t.TempDir(), "box.xml")
	b.must(os.WriteFile(b.paths.TopologyFile, []byte(`<system version="1"><cpu numaid="0">`+described+"</cpu></system>"), 0o600))
	return b
}

func (b *box) connectPeers(processes ...int) []*rank {
	s, err := config.Load()
	b.must(err)
	core, logs := observer.New(zap.DebugLevel)
	b.options, b.rules = sched.Options{Peers: s.Peers, NoPXN: s.Routing.NoPXN, FlagBits: 5}, plan.RulesOf(s.Algo, s.Reproducible)
	b.paths.Level = s.Routing.PeerLevel
	b.log, b.logs = zap.New(core), logs
	return b.connect(processes...)
}

// start has the ranks choose their executor.
func (b *box) start() *box {
	b.Helper()
	b.each(b.ranks, func(r *rank) {
		r.run(&call.Call{Signature: call.Signature{Kind: call.Barrier}})
		r.Finish(r.stream)
		if _, ok := r.all[r.choiceFor(call.Barrier).Load()-1].(*sched.Comm); !ok {
			b.Errorf("rank %d has another executor: %v", r.rank, b.logs.All())
		}
	})
	b.logs.TakeAll()
	return b
}

// launches counts those since the last time that had a field.
func (b *box) launches(key string, value any) (count int) {
	for _, entry := range b.logs.TakeAll() {
		if entry.Message == "launch" && fmt.Sprint(entry.ContextMap()[key]) == fmt.Sprint(value) {
			count++
		}
	}
	return count
}

func (b *box) oneProcess() *box {
	b.threads = true
	for _, r := range b.ranks {
		r.LocalRanks, r.NearRanks, r.HasLocalPeer = r.Everyone, r.Everyone, true
		for _, other := range b.apps {
			if other != r.app {
				r.Siblings = append(r.Siblings, other.Process)
			}
		}
	}
	return b
}

// anyOrder makes a trial's result the same in every order of reduction.
func anyOrder(rng *rand.Rand, s shape) shape {
	if s.Type != reduce.Accumulator(s.Type) || s.Type == reduce.Float32 || s.Type == reduce.Float64 {
		if call.Reduces(s.Kind) {
			s.Op = []reduce.Op{reduce.Min, reduce.Max}[rng.IntN(2)]
		}
	} else if s.Type >= reduce.Complex64 {
		s.Type = reduce.Int64
	}
	return s
}

func TestEveryCollectiveProtocolAndAlgorithmOverPeers(t *testing.T) {
	for _, size := range []int{2, 3, 4, 8} {
		for _, protocol := range []string{"Simple", "LL", "LL128"} {
			for _, algorithm := range []string{"butterfly,binomial", "direct", "ring", "tree"} {
				t.Run(fmt.Sprint(size, protocol, algorithm), func(t *testing.T) {
					if algorithm == "ring" || algorithm == "tree" {
						t.Setenv("GOCCL_REPRODUCIBLE", "0")
					}
					b := newBox(t, size, "NCCL_PROTO", protocol, "NCCL_ALGO", algorithm, "NCCL_LOCAL_REGISTER", "0").start()
					rng := rand.New(rand.NewPCG(uint64(size), uint64(len(t.Name()))))
					var trials []*trial
					for kind := call.AllReduce; kind <= call.ReduceScatter || kind <= call.Scatter && algorithm == "direct"; kind++ {
						s := randomShape(rng, size, 40_000/size)
						for s.Kind != kind || s.Count == 0 {
							s = randomShape(rng, size, 40_000/size)
						}
						if algorithm == "ring" || algorithm == "tree" {
							s = anyOrder(rng, s)
						}
						trials = append(trials, newTrial(rng, b.ranks, s))
					}
					b.playAll(b.ranks, trials)
					if got := b.launches("protocol", protocol); got != size*len(trials) {
						t.Errorf("%d of %d launches used it", got, size*len(trials))
					}
				})
			}
		}
	}
}

func TestRandomCollectivesOverPeers(t *testing.T) {
	for _, c := range []struct{ size, trials, longest int }{{2, 60, 1 << 20}, {3, 45, 200_000}, {7, 18, 20_000}, {13, 9, 3000}, {16, 6, 2000}} {
		t.Run(fmt.Sprint(c.size), func(t *testing.T) {
			b := newBox(t, c.size)
			if c.size == 3 {
				b.oneProcess()
			}
			b.start().playAll(b.ranks, randomTrials(uint64(c.size), b.ranks, c.trials, c.longest))
		})
	}
}

func TestEveryTypeAndOperatorOverPeers(t *testing.T) {
	b := newBox(t, 2, "GOCCL_PEER_KERNELS", "1")
	b.apps[0].OneQueue, b.ranks = false, b.connectPeers(0, 0, 0) // threads on one GPU
	rng := rand.New(rand.NewPCG(1, 0))
	var trials []*trial
	for typ := range reduce.NumTypes {
		for op := range reduce.NumOps {
			if reduce.Defined(typ, op) {
				trials = append(trials, newTrial(rng, b.ranks, shape{Signature: call.Signature{Kind: call.AllReduce, Type: typ, Op: op, Count: 301}}))
			}
		}
	}
	b.start().playAll(b.ranks, trials)
}

func TestTheFixedOrderInPlaceAtEveryRankCount(t *testing.T) {
	for _, size := range []int{5, 6, 9, 11, 12, 13, 15, 16} {
		t.Run(fmt.Sprint(size), func(t *testing.T) {
			b := newBox(t, size, "NCCL_PROTO", "Simple", "NCCL_MAX_NCHANNELS", "1").oneProcess().start()
			s := shape{Signature: call.Signature{Kind: call.AllReduce, Type: reduce.Float32, Count: 900}}
			b.playAll(b.ranks, []*trial{newTrial(rand.New(rand.NewPCG(1, 0)), b.ranks, s)})
			if b.launches("offered", true) != size {
				t.Error("it did not run in place")
			}
		})
	}
}

func TestAFusedOneShotAtEveryRankCount(t *testing.T) {
	for i := range 14 {
		size, protocol, inHostMemory := 2+i/2, [...]string{"LL", "Simple"}[i%2], fmt.Sprint(i/2%2)
		t.Run(fmt.Sprint(size, protocol), func(t *testing.T) {
			b := newBox(t, size, "NCCL_PROTO", protocol, "NCCL_ALGO", "butterfly", "NCCL_LOCAL_REGISTER", "0", "NCCL_P2P_DISABLE", inHostMemory).start()
			rng := rand.New(rand.NewPCG(1, uint64(size)))
			var trials []*trial
			for i, s := range []call.Signature{
				{Type: reduce.Float32, Count: 1}, {Type: reduce.BFloat16, Op: reduce.Average, Count: 5001}, {Type: reduce.Float32, Count: 4099},
			} {
				s.Kind = call.AllReduce
				trials = append(trials, newTrial(rng, b.ranks, shape{Signature: s, inPlace: i == 1}))
			}
			b.playAll(b.ranks, trials)
			if b.launches("fused", true) != size*len(trials) {
				t.Error("the steps were not fused")
			}
		})
	}
}

// The sum of these passes the largest float16, so partial results must travel as float32.
func TestAnAverageOfHalvesRoundARing(t *testing.T) {
	for _, settings := range [][]string{{"ring", "Simple"}, {"tree", "LL"}, {"ring", "LL128"}} {
		t.Run(fmt.Sprint(settings), func(t *testing.T) {
			b := newBox(t, 4, "NCCL_ALGO", settings[0], "NCCL_PROTO", settings[1], "GOCCL_REPRODUCIBLE", "0").start()
			b.each(b.ranks, func(r *rank) {
				v := r.vector(30_001, true, 0x7b53_7b53+int32(2*r.rank-3)*0x1_0001)
				c := v.sum()
				c.Type, c.Op, c.Count = reduce.Float16, reduce.Average, 2*c.Count
				c.In.First.Count, c.Out.First.Count = int(c.Count), int(c.Count)
				r.run(c)
				r.expect(v, 0x7b53_7b53)
			})
			if b.launches("algorithm", settings[0]) != 4 {
				t.Error("another algorithm ran")
			}
		})
	}
}

func TestRepeatedBuffersAreUsedInPlace(t *testing.T) {
	for kind := call.AllReduce; kind <= call.ReduceScatter; kind++ {
		t.Run(kind.String(), func(t *testing.T) {
			b := newBox(t, 3, "NCCL_PROTO", "Simple").start()
			before := b.gpu.Allocated()
			for i, privateOdds := range []int{0, 0, 2} {
				s := shape{Signature: call.Signature{Kind: kind, Type: reduce.BFloat16, Count: 9001}, inPlace: i == 1, privateOdds: privateOdds}
				tr := newTrial(rand.New(rand.NewPCG(uint64(kind), uint64(i))), b.ranks, s)
				for turn := range 3 {
					b.each(b.ranks, func(r *rank) {
						tr.load(r)
						r.run(tr.calls[r.rank])
						tr.check(r)
						r.Finish(r.stream)
					})
					if offers := b.launches("offered", true); turn != 1 && (offers == 3) != (turn == 2 && privateOdds == 0) {
						t.Errorf("%d ranks offered their buffers in turn %d", offers, turn)
					}
				}
				for i, r := range b.ranks {
					r.Release(tr.memory[i])
				}
			}
			b.eventually("the buffers are unmapped", func() bool { return b.gpu.Allocated() == before })
		})
	}
}

// Every replay has the same flags but for their count, and the short one leaves most of the long one's lines as they are.
func TestFlagsSurviveWrapAroundAndReplay(t *testing.T) {
	for _, protocol := range []string{"Simple", "LL", "LL128"} {
		t.Run(protocol, func(t *testing.T) {
			b := newBox(t, 2, "NCCL_PROTO", protocol, "NCCL_ALGO", "butterfly", "NCCL_MAX_NCHANNELS", "1", "NCCL_LOCAL_REGISTER", "0").start()
			b.each(b.ranks, func(r *rank) {
				long, short := r.vector(500, true, 0), r.vector(1, true, 0)
				graph := r.capture(func() { r.run(long.sum()) })
				defer graph.Destroy()
				for lap := range int32(3) {
					r.Finish(r.stream)
					time.Sleep(time.Duration(r.rank) * 5 * time.Millisecond)
					long.fill(lap + 1)
					graph.Replay(r.stream)
					r.expect(long, 2*lap+2)
					for range 31 {
						r.run(short.sum())
					}
				}
			})
		})
	}
}

func TestGraphsOverPeersMixWithEagerCalls(t *testing.T) {
	b := newBox(t, 3).start()
	captured, eager := randomTrials(1, b.ranks, 9, 20_000), randomTrials(2, b.ranks, 3, 20_000)
	b.each(b.ranks, func(r *rank) {
		r.OneQueue = false
		rng, other := rand.New(rand.NewPCG(uint64(r.rank), 0)), r.Stream()
		graph := r.capture(func() { play(r, captured, rng) })
		defer graph.Destroy()
		for range 2 { // Nothing but goccl orders the two streams.
			time.AfterFunc(time.Duration(r.rank)*10*time.Millisecond, r.Hold(other))
			graph.Replay(other)
			play(r, eager, rng)
		}
		r.Synchronize()
	})
}

func TestCollectivesOverPeersRunInOrderAcrossStreams(t *testing.T) {
	b := newBox(t, 2).start()
	var vectors [2][]vector
	for _, r := range b.ranks { // one after the other: a host does not wait
		r.OneQueue = false
		v, first := r.vector(100, true, 1), r.Stream()
		time.AfterFunc(20*time.Millisecond, r.Hold(first))
		c := v.sum()
		c.Stream = uintptr(first)
		r.run(c)
		r.run(v.sum())
		last := r.vector(100, true, 3)
		c = last.sum()
		c.Stream = uintptr(first)
		r.join(r.start(c))
		vectors[r.rank] = []vector{v, last}
	}
	b.each(b.ranks, func(r *rank) {
		r.expect(vectors[r.rank][0], 4)
		r.expect(vectors[r.rank][1], 6)
	})
}

func TestOneThreadStartsAndDrivesPeers(t *testing.T) {
	b := newBox(t, 2).oneProcess()
	var group []groupCall
	var vectors []vector
	for _, r := range b.ranks {
		vectors = append(vectors, r.vector(1, false, int32(r.rank)))
		for range 300 { // more than can be unfinished
			c := vectors[r.rank].sum()
			c.Op = reduce.Max
			group = append(group, r.requests([]*call.Call{c})...)
		}
	}
	b.must(runGroup(t.Context(), group))
	b.each(b.ranks, func(r *rank) { r.expect(vectors[r.rank], 1) })
}

// Each rank starts its message at another side of a collective.
func TestMessagesAmongCollectivesOverPeers(t *testing.T) {
	for _, style := range []string{"processes", "threads", "graph"} {
		eitherMemory(t, func(t *testing.T, private bool) {
			b := newBox(t, 2)
			if style == "threads" {
				b.oneProcess()
			}
			b.start().each(b.ranks, func(r *rank) {
				for turn := range 8 {
					data, sum := r.vector(large, private, int32(r.rank+turn)), r.vector(10, private, 1)
					message := []*call.Call{data.send(1, 0), data.recv(0, 0)}[r.rank]
					calls := func() {
						time.Sleep(time.Duration((r.rank+turn)%2) * 3 * time.Millisecond)
						if (r.rank+turn/2)%2 == 0 {
							r.run(sum.sum())
							r.run(message)
						} else {
							started := r.start(message)
							r.run(sum.sum())
							r.join(started)
						}
					}
					if turn >= 4 { // or one has ended its message before its collective
						calls = func() {
							time.Sleep(time.Duration((r.rank+turn)%2) * 3 * time.Millisecond)
							started := r.start(message)
							if (r.rank+turn/2)%2 == 0 {
								r.join(started)
							}
							r.run(sum.sum())
							r.join(started)
						}
					}
					if style == "graph" {
						graph := r.capture(calls)
						graph.Replay(r.stream)
						graph.Destroy()
					} else {
						calls()
					}
					r.expect(data, int32(turn))
					r.expect(sum, 2)
				}
			})
		})
	}
}

func TestPeersThatDisagree(t *testing.T) {
	lists := func(r *rank, counts ...int) (side call.Side) {
		for _, count := range counts {
			side.List = append(side.List, r.vector(count, true, 0).side().First)
		}
		return side
	}
	for name, made := range map[string]func(r *rank) *call.Call{
		"the count":     func(r *rank) *call.Call { return r.vector(100+r.rank, true, 1).sum() },
		"the root":      func(r *rank) *call.Call { return r.vector(100, true, 1).call(call.Broadcast, r.rank, 0) },
		"the operation": func(r *rank) *call.Call { return r.vector(100, true, 1).call(call.AllReduce+call.Kind(r.rank), 0, 0) },
		"the counts": func(r *rank) *call.Call {
			return &call.Call{Signature: call.Signature{Kind: call.AllToAll, Type: reduce.Int32, Count: call.Uneven},
				In: lists(r, 1, 2), Out: lists(r, 1, 2)}
		},
	} {
		t.Run(name, func(t *testing.T) {
			b := newBox(t, 2).start()
			b.each(b.ranks, func(r *rank) {
				_ = r.tryRun(made(r), r.vector(1, true, 0).sum()) // Two roots notice only at their next call.
				b.wantError(r.watch(), fault.Mismatch, "disagree on "+name+" at call 2")
				r.Finish(r.stream)
			})
		})
	}
}

func TestPeersThatReplayDifferentGraphs(t *testing.T) {
	b := newBox(t, 2).start()
	b.each(b.ranks, func(r *rank) {
		v := r.vector(10, true, 1)
		for i := range 2 {
			graph := r.capture(func() { r.run(v.sum()) })
			defer graph.Destroy()
			if i == r.rank {
				graph.Replay(r.stream)
			}
		}
		b.wantError(r.watch(), fault.Mismatch, "replay")
		r.Finish(r.stream)
	})
}

func TestEveryWaitForAPeerCanBeAborted(t *testing.T) {
	for _, c := range []struct {
		protocol, inPlace string
		kind              call.Kind
	}{
		{"Simple", "0", call.AllReduce}, {"LL", "0", call.AllReduce}, {"LL128", "0", call.AllReduce},
		{"Simple", "1", call.AllReduce}, {"LL", "0", call.Broadcast}, // the root waits for room
	} {
		t.Run(fmt.Sprint(c), func(t *testing.T) {
			b := newBox(t, 3, "NCCL_PROTO", c.protocol, "NCCL_LOCAL_REGISTER", c.inPlace).oneProcess().start()
			var started []*ops
			for _, r := range b.ranks[:2] {
				v := r.vector(large, false, 1)
				started = append(started, r.start(v.call(c.kind, 0, 0)), r.start(v.sum()))
			}
			first := b.ranks[0]
			b.still("the call waits", func() bool { return !started[0].Done() })
			waits := func(rank, peer int) bool {
				w := b.ranks[rank].waiting(nil)
				return len(w) == 1 && w[0].Seq == 2 && slices.Contains(w[0].Peers, peer)
			}
			b.eventually("rank 0 waits for rank 2, or for rank 1 which does", func() bool { return waits(0, 2) || waits(0, 1) && waits(1, 2) })
			first.fail(fault.New(fault.Aborted, "stop"))
			for _, op := range started {
				b.wantError(op.Wait(t.Context()), fault.Aborted)
			}
		})
	}
}

// misplaceLines has rank 0 store its LL and LL128 lines in the wrong part of each slot. So its peers get the slots' headers, and then wait
// for the lines for ever.
func (b *box) misplaceLines() {
	for _, kernel := range []kernels.PeerKernel{kernels.RunChannels, kernels.RunOneShot} {
		name := kernels.PeerNames[kernel]
		launch := b.kernels[name]
		b.kernels[name] = func(grid cuda.Grid, argument []byte, reachable func(cuda.Ptr, uint64) bool) func() cudatest.Progress {
			if c := (*kernels.Collective)(unsafe.Pointer(&argument[0])); c.Rank == 0 {
				clear(c.LinesAt[:])
			}
			return launch(grid, argument, reachable)
		}
	}
}

// No fence follows the lines of LL and LL128, so a header can overtake them, and their sender can die in between.
func TestAWaitForLinesCanBeAborted(t *testing.T) {
	for _, protocol := range []string{"LL", "LL128"} {
		for _, kind := range []call.Kind{call.Broadcast, call.AllReduce} {
			for _, count := range []int{100, large} {
				t.Run(fmt.Sprint(protocol, " ", kind, " ", count), func(t *testing.T) {
					b := newUnconnectedBox(t, 3, "NCCL_PROTO", protocol, "NCCL_LOCAL_REGISTER", "0")
					b.misplaceLines()
					b.ranks = b.connectPeers()
					b.oneProcess().start()
					var started []*ops
					for _, r := range b.ranks {
						started = append(started, r.start(r.vector(count, false, 1).call(kind, 0, 0)))
					}
					b.still("the call waits", func() bool { return !started[1].Done() })
					b.ranks[1].fail(errStop)
					b.wantError(started[1].Wait(t.Context()), fault.Aborted)
				})
			}
		}
	}
}

func TestAnAbortWaitsForPeersThatHaveItsBuffers(t *testing.T) {
	for _, killed := range []bool{false, true} {
		b := newBox(t, 3, "NCCL_PROTO", "Simple").oneProcess().start()
		aborter, slow := b.ranks[0], b.ranks[1]
		slow.deaf.Store(true)
		for _, r := range b.ranks[:2] {
			r.run(r.vector(100, false, 1).sum())
		}
		b.still("the call waits", func() bool { return !aborter.idle() })
		aborter.fail(fault.New(fault.Aborted, "stop"))
		b.still("the stream is held", func() bool { return !aborter.idle() })
		if killed {
			slow.killed.Store(true)
			aborter.Finish(aborter.stream)
		}
		b.still("a stream is held until its own error is set", func() bool { return !slow.idle() })
		slow.failAlone(fault.New(fault.Aborted, "stop"))
		b.each(b.ranks, func(r *rank) { r.Finish(r.stream) })
	}
}

func TestAGraphThatOutlivesItsPeers(t *testing.T) {
	b := newBox(t, 2).start()
	b.each(b.ranks, func(r *rank) {
		v := r.vector(10, true, 1)
		graph := r.capture(func() { r.run(v.sum()) })
		defer graph.Destroy()
		r.Destroy()
		graph.Replay(r.stream)
		r.expect(v, 2)
		if r.rank == 0 {
			graph.Replay(r.stream)
			r.Do(r.stream, func() { t.Error("work ran behind a replay that had no peer") })
			b.eventually("the context is faulted", r.Faulted)
		}
	})
}

// In one process, nothing but goccl keeps the connections for the peers that still store to it.
func TestAConnectionOutlivesTheCallsOfItsProcess(t *testing.T) {
	b := newBox(t, 2).oneProcess().start()
	root, late := b.ranks[0], b.ranks[1]
	root.run(root.vector(10, true, 7).call(call.Broadcast, 0, 0))
	root.Finish(root.stream)
	root.Destroy()
	time.Sleep(3 * device.SweepEvery)
	v := late.vector(10, true, 0)
	late.run(v.call(call.Broadcast, 0, 0))
	late.expect(v, 7)
}

func TestChannelsAreBounded(t *testing.T) {
	for _, c := range []struct {
		least, most  string
		small, large int
	}{{"", "", 1, 2}, {"", "1", 1, 1}, {"5", "", 5, 5}, {"5", "3", 3, 3}, {"100", "", 8, 8}} {
		b := newBox(t, 2, "NCCL_MIN_NCHANNELS", c.least, "NCCL_MAX_NCHANNELS", c.most).start()
		for count, want := range map[int]int{256: c.small, large: c.large} {
			b.each(b.ranks, func(r *rank) {
				v := r.vector(count, true, 1)
				r.run(v.sum())
				r.expect(v, 2)
			})
			if b.launches("channels", want) != 2 {
				t.Errorf("%+v: %d elements did not get %d channels", c, count, want)
			}
		}
	}
}
