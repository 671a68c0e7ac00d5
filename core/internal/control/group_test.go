package control

import (
	"context"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"os"
	"runtime"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/pkg/errors"

	"goccl/core/internal/fault"
	"goccl/internal/netif"
)

// overTCP stands for processes on different hosts, which reach each other at the given addresses.
func overTCP(n int, addresses ...string) []*process {
	all := processes(n)
	for i, p := range all {
		p.adjust = func(e *endpoint) {
			var ips []netip.Addr
			for _, address := range addresses {
				ips = append(ips, netip.MustParseAddr(address))
			}
			e.Address = netif.MakeAddress(netif.NetworkID{byte(i)}, e.Port, ips...)
		}
	}
	return all
}

func TestLifeOfACommunicator(t *testing.T) {
	a, b := &process{}, &process{}
	for name, homes := range map[string][]*process{
		"one rank": processes(1), "two": processes(2), "twelve": processes(12), "TCP": overTCP(5, "127.0.0.1"),
		"one process": {a, a, a}, "two processes": {a, b, a, b, b},
	} {
		t.Run(name, func(t *testing.T) {
			noLeaks(t)
			members := form(t, homes...)
			for from, m := range members {
				for to := range members {
					got := m.Member(to)
					if string(got.PeerInfo) != fmt.Sprint("peer info ", to) || got.PID != os.Getpid() || got.HostID == "" {
						t.Errorf("rank %d sees rank %d as %+v", from, to, got)
					}
					answer, err := m.Ask(t.Context(), to, []byte("well?"))
					if want := fmt.Sprintf("%d answers %d: well?", to, from); string(answer) != want {
						t.Errorf("got %q, %v; want %q", answer, err, want)
					}
				}
			}
			members[0].Fail(fault.New(fault.Mismatch, "100%% wrong \xff"))
			for rank, m := range members {
				m.Leave(fmt.Append(nil, "from ", rank))
				for _, other := range members[rank+1:] {
					left := other.expect(t, fmt.Sprintf("left %d: from %d", rank, rank))
					failed := other.expect(t, "failed 0: ranks disagree: 100% wrong \xff")
					if failed > left || len(other.read()) != rank+2 {
						t.Fatalf("heard %q", other.read())
					}
					if _, err := other.Ask(t.Context(), rank, nil); !errors.Is(err, fault.RankLost) {
						t.Errorf("asking a rank that left: %v", err)
					}
				}
			}
			members[0].forbid(t, "failed")
		})
	}
}

func TestAnAllGatherFailsOnlyOnceTheHandlerKnowsWhy(t *testing.T) {
	noLeaks(t)
	members := form(t, processes(2)...)
	waiting, other := members[0], members[1]
	waiting.transcript.mu.Lock() // The Handler is slow.
	other.Fail(fault.New(fault.Mismatch, "the cause"))
	other.Leave([]byte("bye"))
	var unblocked atomic.Bool
	time.AfterFunc(20*time.Millisecond, func() {
		unblocked.Store(true)
		waiting.transcript.mu.Unlock()
	})
	_, err := waiting.AllGather(t.Context(), "test", nil, patience)
	if !errors.Is(err, fault.RankLost) || !unblocked.Load() || waiting.find("failed 1", "the cause") < 0 {
		t.Errorf("got %v, before the Handler had heard %q", err, waiting.read())
	}
	waiting.Leave([]byte("bye"))
}

func TestAnAllGatherNamesTheProcessThatGaveUp(t *testing.T) {
	noLeaks(t)
	members := form(t, processes(2)...)
	defer leaveAll(members)
	ended, cancel := context.WithCancel(t.Context())
	cancel()
	_, _ = members[1].AllGather(ended, "test", nil, patience)
	_, err := members[0].AllGather(t.Context(), "test", nil, patience)
	if want := fmt.Sprintf("rank 1 (host %s, pid %d) gave up", members[0].Member(1).Host, os.Getpid()); !containsAll(fmt.Sprint(err), want) {
		t.Errorf("got %v, want %q", err, want)
	}
}

// Ranks that leave together take their listeners with them, just as the rest look for new neighbours.
func TestLeavingIsNeverTakenForAnExit(t *testing.T) {
	noLeaks(t)
	const size = 14
	for seed := range uint64(9) {
		random := rand.New(rand.NewPCG(seed, 0))
		homes := processes(size)
		var anchor []member
		if seed%3 == 0 { // the nodes outlive the communicator
			anchor = form(t, homes...)
		}
		members := form(t, homes...)
		order, stay := random.Perm(size), 1+random.IntN(3)
		each(size-stay, func(i int) { members[order[i]].Leave([]byte("bye")) })
		for _, rank := range order[size-stay:] {
			for _, other := range order[:size-stay] {
				members[rank].expect(t, fmt.Sprintf("left %d: bye", other))
			}
		}
		leaveAll(members)
		leaveAll(anchor)
		for _, m := range slices.Concat(members, anchor) {
			m.forbid(t, "exited")
			m.forbid(t, "failed")
		}
	}
}

func TestCutLinksLoseNothing(t *testing.T) {
	noLeaks(t)
	homes := processes(6)
	members := form(t, homes...)
	cut := func(p *process) {
		inspect(p, func(n *node) {
			for _, p := range n.peers {
				if p.link != nil {
					p.link.close()
				}
			}
		})
	}
	for i := range 30 {
		each(3, func(part int) {
			if part > 0 {
				cut(homes[(i+3*part)%6])
			} else if _, err := members[i%6].Ask(t.Context(), (i+3)%6, nil); err != nil {
				t.Error(err)
			}
		})
	}
	members[2].Fail(fault.New(fault.Aborted, "stop"))
	cut(homes[2])
	members[2].Leave([]byte("bye"))
	for _, m := range slices.Delete(slices.Clone(members), 2, 3) {
		m.expect(t, "left 2")
		if want := []string{"failed 2: aborted: stop", "left 2: bye"}; !slices.Equal(m.read(), want) {
			t.Errorf("heard %q", m.read())
		}
	}
	leaveAll(members)
}

func TestCommunicatorsShareConnections(t *testing.T) {
	noLeaks(t)
	homes, before := processes(3), descriptors(t)
	world := form(t, homes...)
	const want = 3*2 + 3*2 // two listeners in each process, and two ends for each pair
	settled := func() bool { return descriptors(t) <= before+want }
	if !eventually(settled) {
		t.Fatalf("one communicator holds %d descriptors", descriptors(t)-before)
	}
	goroutines, heap := runtime.NumGoroutine(), liveHeap()
	groups := make([][]member, 200)
	for i := range groups {
		groups[i] = form(t, homes...)
	}
	if !eventually(func() bool { return settled() && runtime.NumGoroutine() <= goroutines }) {
		t.Errorf("%d descriptors; goroutines went from %d to %d",
			descriptors(t)-before, goroutines, runtime.NumGoroutine())
	}
	if perRank := (liveHeap() - heap) / int64(len(groups)*len(homes)); perRank > 8<<10 {
		t.Errorf("a communicator costs %d bytes a rank", perRank)
	}
	for _, members := range groups {
		leaveAll(members)
	}
	for _, p := range homes {
		if !eventually(func() (only bool) { inspect(p, func(n *node) { only = len(n.jobs) == 1 }); return only }) {
			t.Error("a communicator outlived Leave")
		}
	}
	if heard := world[0].read(); len(heard) > 0 {
		t.Errorf("another communicator heard %q", heard)
	}
	leaveAll(world)
}

func liveHeap() int64 {
	var stats runtime.MemStats
	runtime.GC()
	runtime.GC() // empties the pools
	runtime.ReadMemStats(&stats)
	return int64(stats.HeapAlloc)
}

func TestUnusedLinksClose(t *testing.T) {
	noLeaks(t)
	homes := processes(2)
	first, second := form(t, homes[0]), form(t, homes[1])
	before := descriptors(t)
	leaveAll(form(t, homes...))
	if !eventually(func() bool { return descriptors(t) <= before }) {
		t.Error("a link outlived its last communicator")
	}
	leaveAll(form(t, homes...))
	leaveAll(slices.Concat(first, second))
}

type panicky struct{ *transcript }

func (panicky) Answer(int, []byte) []byte { panic("oops") }

func TestAPanicFailsTheCommunicator(t *testing.T) {
	noLeaks(t)
	members := form(t, processes(2)...)
	g := members[1].Group
	g.node.locked(func() { g.handler = panicky{members[1].transcript} })
	ctx, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
	defer cancel()
	if _, err := members[0].Ask(ctx, 1, nil); !errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("got %v", err)
	}
	for _, m := range members {
		m.expect(t, "failed 1: internal error", "oops")
	}
	leaveAll(members)
}

func BenchmarkFurtherCommunicator(b *testing.B) {
	for _, size := range []int{2, 8, 40} {
		b.Run(fmt.Sprint(size, " ranks"), func(b *testing.B) {
			homes := processes(size)
			defer leaveAll(form(b, homes...))
			var leaving time.Duration
			for b.Loop() {
				members := form(b, homes...)
				start := time.Now()
				leaveAll(members)
				leaving += time.Since(start)
			}
			b.ReportMetric((b.Elapsed()-leaving).Seconds()*1e3/float64(b.N*size), "join-ms/rank")
			b.ReportMetric(leaving.Seconds()*1e3/float64(b.N*size), "leave-ms/rank")
		})
	}
}
