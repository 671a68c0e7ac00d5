package gpu

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	"goccl/core/internal/call"
	"goccl/core/internal/cuda"
	"goccl/core/internal/fault"
	"goccl/core/internal/reduce"
)

// layout says where some ranks are. Each list is by process.
type layout struct {
	name    string
	hosts   []int32
	gpus    []byte // each has its own if this is nil
	denied  []int  // peer access
	threads []int  // the process of each rank, unless each has its own
}

// layouts have every kind of connection, and every way to wait.
var layouts = []layout{
	{name: "peer memory", hosts: []int32{0, 0, 0}},
	{name: "host memory", hosts: []int32{0, 0, 0}, denied: []int{0, 1, 2}},
	{name: "proxy", hosts: []int32{0, 1, 2}},
	{name: "long link", hosts: []int32{0, 1}},
	{name: "a mixture", hosts: []int32{0, 0, 1, 1}, denied: []int{3}},
	{name: "processes share a GPU", hosts: []int32{0, 0, 0}, gpus: []byte{0, 0, 1}},
	{name: "hosts share a GPU", hosts: []int32{0, 0, 1}, gpus: []byte{0, 0, 0}, denied: []int{0}},
	{name: "threads share a GPU", hosts: []int32{0, 0}, threads: []int{0, 0, 1}},
}

func (l layout) connect(t *testing.T, settings ...string) *box {
	b := newUnconnectedBox(t, len(l.hosts), settings...)
	b.hosts, b.denied = l.hosts, l.denied
	for i, gpu := range l.gpus {
		b.apps[i].UUID, b.apps[i].BusID = gpu, fmt.Sprintf("00ff:%02x:00.0", gpu)
	}
	b.ranks = b.connectPeers(l.threads...)
	return b
}

// hostsWait reports whether its ranks wait for their calls on the host, so that one goroutine cannot play several in turn.
func (l layout) hostsWait() bool { return l.threads != nil }

func everyLayout(t *testing.T, test func(t *testing.T, l layout)) {
	for _, l := range layouts {
		t.Run(l.name, func(t *testing.T) { test(t, l) })
	}
}

func TestRandomCollectivesOnEveryPath(t *testing.T) {
	everyLayout(t, func(t *testing.T, l layout) {
		b := l.connect(t).start()
		b.playAll(b.ranks, randomTrials(uint64(len(l.name)), b.ranks, 30, 600_000))
	})
}

func TestEveryAlgorithmOnSeveralHosts(t *testing.T) {
	l := layout{hosts: []int32{0, 0, 0, 1, 1, 2}, denied: []int{0, 1, 2}}
	for _, algorithm := range []string{"butterfly", "doubling", "direct", "binomial", "eighths", "halving", "ring", "tree"} {
		for _, form := range []string{"flat", "hierarchical"} {
			t.Run(algorithm+" "+form, func(t *testing.T) {
				loose := algorithm == "ring" || algorithm == "tree"
				b := l.connect(t, "NCCL_ALGO", algorithm+","+form, "GOCCL_REPRODUCIBLE", map[bool]string{true: "0", false: "1"}[loose]).start()
				rng := rand.New(rand.NewPCG(uint64(len(algorithm)), uint64(len(form))))
				var trials []*trial
				for kind := call.AllReduce; kind <= call.ReduceScatter; kind++ {
					s := randomShape(rng, len(b.ranks), 50_000)
					for s.Kind != kind {
						s = randomShape(rng, len(b.ranks), 50_000)
					}
					if loose {
						s = anyOrder(rng, s)
					}
					trials = append(trials, newTrial(rng, b.ranks, s))
				}
				b.playAll(b.ranks, trials)
				if !strings.Contains(fmt.Sprint(b.logs.FilterMessage("launch").All()), algorithm) {
					t.Error("it never ran")
				}
			})
		}
	}
}

func TestTwentyFourRanksOnThreeHosts(t *testing.T) {
	l := layout{hosts: slices.Sorted(slices.Values(slices.Repeat([]int32{0, 1, 2}, 8))), denied: []int{9}}
	b := l.connect(t, "NCCL_MAX_NCHANNELS", "1").start()
	rng := rand.New(rand.NewPCG(24, 3))
	var trials []*trial
	for kind := call.AllReduce; kind <= call.Scatter; kind++ {
		s := shape{Signature: call.Signature{Kind: kind, Type: reduce.BFloat16, Count: 700}, uneven: kind >= call.AllToAll}
		trials = append(trials, newTrial(rng, b.ranks, s))
	}
	trials = append(trials, newTrial(rng, b.ranks, shape{Signature: call.Signature{Kind: call.AllReduce, Type: reduce.Float32, Count: 90_000}}))
	b.playAll(b.ranks, trials)
}

// A step of these has more operands than the kernel takes.
func TestTheFixedOrderBeyondSixteenRanks(t *testing.T) {
	b := newBox(t, 19, "NCCL_ALGO", "direct", "NCCL_MAX_NCHANNELS", "1").start()
	rng := rand.New(rand.NewPCG(19, 1))
	var trials []*trial
	for _, s := range []call.Signature{{Type: reduce.Float32}, {Type: reduce.Float8E4M3, Op: reduce.Average}, {Type: reduce.Float16, Op: reduce.PreMulSum}} {
		s.Kind, s.Count = call.AllReduce, 3000
		trials = append(trials, newTrial(rng, b.ranks, shape{Signature: s}))
	}
	b.playAll(b.ranks, trials)
}

func TestPXNForwardsBlocksOfAnyLength(t *testing.T) {
	for _, disabled := range []string{"0", "1"} {
		b := layout{hosts: []int32{0, 0, 0, 1, 1}}.connect(t, "NCCL_PXN_DISABLE", disabled).start()
		rng := rand.New(rand.NewPCG(5, 1))
		var trials []*trial
		for i, count := range []int64{0, 3, 200_000, 100_000} {
			s := shape{Signature: call.Signature{Kind: call.AllToAll, Type: reduce.Int32, Count: count}, uneven: i == 2, inPlace: i == 3}
			trials = append(trials, newTrial(rng, b.ranks, s))
		}
		b.playAll(b.ranks, trials)
		if got := b.launches("algorithm", "pxn"); (got == len(b.ranks)*len(trials)) != (disabled == "0") {
			t.Errorf("with NCCL_PXN_DISABLE=%s, %d launches used it", disabled, got)
		}
	}
}

func TestABlockForAllRanksIsWrittenOnceToHostMemory(t *testing.T) {
	b := layout{hosts: make([]int32, 4), denied: []int{0, 1, 2, 3}}.connect(t, "NCCL_PROTO", "Simple", "NCCL_ALGO", "direct").start()
	s := shape{Signature: call.Signature{Kind: call.AllGather, Type: reduce.Int32, Count: 300_000}}
	b.playAll(b.ranks, []*trial{newTrial(rand.New(rand.NewPCG(1, 1)), b.ranks, s)})
	if b.launches("multicast", true) != 4 {
		t.Error("each reader got a copy")
	}
}

func TestGraphsOnEveryPath(t *testing.T) {
	everyLayout(t, func(t *testing.T, l layout) {
		b := l.connect(t)
		for _, a := range b.apps {
			a.OneQueue = !l.hostsWait() // Replays cannot wait on the host.
		}
		b.start()
		captured, eager := randomTrials(1, b.ranks, 6, 200_000), randomTrials(2, b.ranks, 3, 20_000)
		b.each(b.ranks, func(r *rank) {
			rng, next, previous := rand.New(rand.NewPCG(uint64(r.rank), 0)), (r.rank+1)%r.Size, (r.rank+r.Size-1)%r.Size
			mine, small, big := r.vector(large, true, 0), r.vector(5, true, 0), r.vector(large, true, 0)
			graph := r.capture(func() {
				receives := []*ops{r.start(big.recv(previous, 1)), r.start(small.recv(previous, 1))}
				play(r, captured, rng)
				r.run(mine.send(next, 1), mine[:5].send(next, 1))
				r.join(receives...)
			})
			defer graph.Destroy()
			for i := range int32(3) {
				r.Do(r.stream, func() { mine.fill(10*i + int32(r.rank)) })
				graph.Replay(r.stream)
				r.expect(big, 10*i+int32(previous))
				r.expect(small, 10*i+int32(previous))
				play(r, eager, rng)
				r.run(mine.send(next, 1), big.recv(previous, 1))
			}
			r.Finish(r.stream)
		})
	})
}

// One goroutine plays all ranks, so any wait on the host would hang it.
func TestCallsReturnOnceTheirConnectionsExist(t *testing.T) {
	everyLayout(t, func(t *testing.T, l layout) {
		if l.hostsWait() {
			return
		}
		b := l.connect(t)
		calls := func(r *rank) (sum, got vector) {
			sum, got = r.vector(large, true, 1), r.vector(large, true, 0)
			next, previous := (r.rank+1)%r.Size, (r.rank+r.Size-1)%r.Size
			r.run(sum.sum())
			r.join(r.start(sum.sum()))
			r.run(sum.send(next, 0), got.recv(previous, 0))
			r.join(r.start(got.recv(previous, 0)), r.start(sum.send(next, 0)))
			return sum, got
		}
		b.each(b.ranks, func(r *rank) { calls(r); r.Finish(r.stream) })
		var results []vector
		b.each(b.ranks[:1], func(*rank) {
			for _, r := range b.ranks {
				_, got := calls(r)
				results = append(results, got)
			}
		})
		b.each(b.ranks, func(r *rank) { r.expect(results[r.rank], int32(r.Size*r.Size)) })
	})
}

func TestOnlyASchedulesConnectionsAreMade(t *testing.T) {
	b := newBox(t, 6, "NCCL_ALGO", "ring", "GOCCL_REPRODUCIBLE", "0", "NCCL_MAX_NCHANNELS", "1")
	b.each(b.ranks, func(r *rank) {
		v := r.vector(large, true, 1)
		r.run(v.sum())
		r.expect(v, 6)
	})
	if made := b.logs.FilterMessageSnippet("connected to rank").Len(); made != 2*len(b.ranks) {
		t.Errorf("a ring has %d ends of connections", made)
	}
}

func TestEachPairHasItsOwnPath(t *testing.T) {
	for name, c := range map[string]struct {
		spoil   func(*app)
		warning string
	}{
		"no access":    {func(a *app) { a.Reaches = cuda.NoReach }, "has no access"},
		"maps nothing": {func(a *app) { a.MapsNothing = true }, "cannot map the memory"},
		"loses stores": {func(a *app) { a.LosesStores = true }, "gave wrong data"},
		"reads zeros":  {func(a *app) { a.ReadsZeros = true }, "gave wrong data"},
	} {
		t.Run(name, func(t *testing.T) {
			b := newBox(t, 3, "NCCL_ALGO", "direct")
			c.spoil(b.apps[2])
			b.playAll(b.ranks, randomTrials(3, b.ranks, 9, 100_000))
			connections := func(text string) int { return b.logs.FilterMessageSnippet("connected to rank " + text).Len() }
			if connections("1 in peer memory") == 0 || connections("2 in host memory") == 0 || connections("2 in peer memory") != 0 {
				t.Errorf("the paths are wrong: %v", b.logs.FilterMessageSnippet("connected").All())
			}
			if warned := b.logs.FilterMessageSnippet("slower than their GPUs allow"); warned.Len() == 0 ||
				warned.FilterMessageSnippet(c.warning).Len() != warned.Len() {
				t.Errorf("the warnings are %v", warned.All())
			}
		})
	}
}

func TestAnAbortEndsEveryWaitOnEveryPath(t *testing.T) {
	everyLayout(t, func(t *testing.T, l layout) {
		for _, kind := range []call.Kind{call.AllReduce, call.Send, call.Recv} {
			b := l.connect(t)
			made := func(r *rank, kind call.Kind, peer int) *call.Call {
				if kind == call.AllReduce {
					peer = 0
				}
				return r.vector(large, true, 1).call(kind, peer, 0)
			}
			b.each(b.ranks, func(r *rank) {
				next, previous := (r.rank+1)%r.Size, (r.rank+r.Size-1)%r.Size
				r.run(made(r, call.AllReduce, 0), made(r, call.Send, next), made(r, call.Recv, previous))
				r.Finish(r.stream)
			})
			r, peer := b.ranks[0], map[call.Kind]int{call.Send: 1, call.Recv: len(b.ranks) - 1}[kind]
			r.keepsHolding.Store(true)
			time.AfterFunc(50*time.Millisecond, func() { r.fail(errStop) })
			if err := r.tryRun(made(r, kind, peer)); err != nil {
				b.wantError(err, fault.Aborted)
				r.HoldStream(made(r, kind, peer), r.stream)
			}
			b.eventually("the stream is held", r.Holds.Holding)
			r.ReleaseStreams()
			r.Finish(r.stream)
		}
	})
}

func TestThePollerEndsWhenNoCallIsLeft(t *testing.T) {
	b := layout{hosts: []int32{0, 1}}.connect(t).start()
	b.eventually("no poller runs", func() bool { return !b.ranks[0].connections.Polling() && !b.ranks[1].connections.Polling() })
	b.playAll(b.ranks, randomTrials(1, b.ranks, 3, 1000))
}
