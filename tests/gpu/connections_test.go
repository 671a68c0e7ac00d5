//go:build gpu

package gpu

// These tests run over each kind of connection, and in each way that a call can wait.

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"goccl/core"
)

// layout is a job whose calls go over connections.
type layout struct {
	name string
	job
	hosts    int
	settings string // NAME=VALUE, with spaces between
	slowest  string // path, as the log has it
}

const spinning = "GOCCL_PEER_KERNELS=1 CUDA_DEVICE_MAX_CONNECTIONS=32"

// Threads that spin run as ranks with a GPU each would. Processes on one GPU wait in their streams instead.
var layouts = []layout{
	{"threads in peer memory", job{processes: 1, threads: 3}, 1, spinning, "peer memory"},
	{"threads in host memory", job{processes: 1, threads: 3}, 1, spinning + " NCCL_P2P_DISABLE=1", "host memory"},
	{"threads with a proxy", job{processes: 1, threads: 3}, 1, spinning + " NCCL_SHM_DISABLE=1", "proxy"},
	{"processes in host memory", job{processes: 2, oneQueue: true}, 1, "NCCL_P2P_DISABLE=1", "host memory"},
	{"processes on two hosts", job{processes: 2, oneQueue: true}, 2, "", "proxy"},
	{"a mixture", job{processes: 4}, 2, "", "proxy"},
	{"threads on two hosts", job{processes: 2, threads: 2}, 2, "", "proxy"},
}

func (l layout) run(t *testing.T, body func(*rank)) {
	for setting := range strings.FieldsSeq(l.settings) {
		name, value, _ := strings.Cut(setting, "=")
		t.Setenv(name, value)
	}
	if process, _ := strconv.Atoi(os.Getenv("TEST_PROCESS")); l.name == "a mixture" && process == 3 {
		t.Setenv("NCCL_P2P_DISABLE", "1") // One host's pair has peer access, and the other's has not.
	}
	l.onHosts(t, l.processes/l.hosts, func(r *rank) {
		v := r.vector(plain, 1, 1)
		r.finish()
		r.barrier()
		r.do(v.sum())
		v.is(r.size)
		if r.logged(`use kernels over connections.*path="?`+l.slowest) == 0 {
			t.Error("the calls took another path")
		}
		body(r)
	})
}

func everyLayout(t *testing.T, body func(*rank, layout)) {
	for _, l := range layouts {
		t.Run(l.name, func(t *testing.T) { l.run(t, func(r *rank) { body(r, l) }) })
	}
}

func (r *rank) group(calls ...*core.Call) {
	var g core.Group
	for _, c := range calls {
		r.must(g.Add(r.Comm, r.onStream(c)))
	}
	r.must(g.Do(r.Context()))
}

// This one is short enough for `make sanitize-gpu`.
func TestConnectionsBriefly(t *testing.T) {
	everyLayout(t, func(r *rank, _ layout) {
		w, shared := r.mirrored(plain, 4<<20), rand.New(rand.NewPCG(9, 0))
		mine, got := r.vector(plain, 100_000, r.rank), r.vector(plain, 100_000, -1)
		next, previous := (r.rank+1)%r.size, (r.rank+r.size-1)%r.size
		r.note("%d calls", w.everyCollective(shared, true, 3, 50_001))
		for _, count := range []int{5, mine.count} {
			r.barrier()
			r.joinAll(r.start(got.part(0, count).recv(previous, 0)), r.start(mine.part(0, count).send(next, 0)))
			r.barrier()
			got.part(0, count).is(previous)
		}
	})
}

func TestConnectionsCarryEveryTypeAndOperator(t *testing.T) {
	everyLayout(t, func(r *rank, _ layout) {
		w := r.mirrored(plain, 2<<20)
		for typ := range core.Complex128 + 1 {
			for op := range core.PreMulSum + 1 {
				count := []int{101, 30_001}[(int(typ)+int(op))%2]
				w.scramble(16+count*typ.Size(), false)
				w.compare(16+count*typ.Size(), func(v view) *core.Call {
					data := v(16, count, typ)
					return &core.Call{Kind: core.AllReduce, Op: op, Send: data, Recv: data, Scale: v(0, 1, typ)}
				})
			}
		}
	})
}

// Their sizes fill the connections several times over.
func TestConnectionsCarryRandomCollectives(t *testing.T) {
	everyLayout(t, func(r *rank, _ layout) {
		const longest = 12 << 20
		w := r.mirrored(memory(r.rank%int(memories)), 2*r.size*longest+256)
		shared, own := rand.New(rand.NewPCG(1, 3)), rand.New(rand.NewPCG(2, uint64(r.rank)))
		for trial := range 48 {
			w.randomCollective(shared, own, longest>>min(trial/12*6, 6))
		}
	})
}

func TestConnectionsCarryMessages(t *testing.T) {
	everyLayout(t, func(r *rank, _ layout) {
		const huge = 64 << 20 // elements
		a, b, last := r.vector(plain, huge, 0), r.vector(plain, huge, 0), r.size-1
		for _, count := range []int{0, 3, 2048, 2049, 300_001} { // an all-to-all, to itself too
			var calls []*core.Call
			for peer := range r.size {
				a.part(peer*count, count).fill(10*r.rank + peer)
				calls = append(calls, a.part(peer*count, count).send(peer, 0), b.part(peer*count, count).recv(peer, 0))
			}
			r.group(calls...)
			for peer := 0; count > 0 && peer < r.size; peer++ {
				b.part(peer*count, count).is(10*peer + r.rank)
			}
		}
		r.barrier()
		start := time.Now()
		switch r.rank { // reversed tags
		case 0:
			a.fill(70)
			b.fill(30)
			r.joinAll(r.start(a.send(last, 7)), r.start(b.send(last, 3)))
			r.finish()
			r.note("two messages of 256 MiB took %v", time.Since(start).Round(time.Millisecond))
		case last:
			r.do(b.recv(0, 3))
			r.do(a.recv(0, 7))
			a.is(70)
			b.is(30)
		}
		r.barrier()
		if r.rank == 0 || r.rank == last { // with no join
			a.part(0, 8*large).fill(r.rank)
			r.must(r.start(a.part(0, 8*large).call(map[bool]core.Kind{true: core.Send, false: core.Recv}[r.rank == 0], last-r.rank, 1)).Wait(r.Context()))
			a.part(0, 8*large).is(0)
		}
	})
}

// Rank 1 needs rank 0's message before it replays. With one queue, only rank 0's replay can move that.
func TestConnectionsMoveStartedMessagesDuringAReplay(t *testing.T) {
	for name, count := range map[string]int{"small collective": 10, "large collective": large, "message": 0} {
		for _, spins := range []string{"0", "1"} {
			t.Run(name+", spinning "+spins, func(t *testing.T) {
				settings := "NCCL_P2P_DISABLE=1 GOCCL_PEER_KERNELS=" + spins
				layout{name, job{processes: 2, oneQueue: true}, 1, settings, "host memory"}.run(t, func(r *rank) {
					v, data := r.vector(plain, max(count, 1), 1), r.vector(plain, 4<<20, 0)
					call := func() { r.do(v.sum()) }
					if count == 0 {
						call = func() { r.do(v.call([]core.Kind{core.Recv, core.Send}[r.rank], 1-r.rank, 1)) }
					}
					exchange := func(round int, call func()) {
						v.fill(r.rank)
						data.fill(round + r.rank)
						if r.rank == 0 {
							send := r.start(data.send(1, 0))
							call()
							r.joinAll(send)
						} else {
							r.do(data.recv(0, 0))
							call()
						}
						v.is(1)
						data.is(round)
					}
					exchange(0, call)
					g := r.capture(call)
					for round := range 3 {
						exchange(round+1, func() { g.replay(r.stream) })
					}
					g.destroy()
				})
			})
		}
	}
}

func TestConnectionsInGraphs(t *testing.T) {
	everyLayout(t, func(r *rank, _ layout) {
		next, previous := (r.rank+1)%r.size, (r.rank+r.size-1)%r.size
		small, big, eager := r.vector(plain, 100, 0), r.vector(plain, large, 0), r.vector(plain, 5000, 0)
		first, second := r.vector(plain, large, 0), r.vector(plain, 100, 0)
		calls := func() {
			sends := []*core.Work{r.start(big.send(next, 7)), r.start(small.send(next, 3))}
			r.do(second.recv(previous, 3))
			r.do(first.recv(previous, 7))
			r.joinAll(sends...)
			r.group(small.sum(), big.sum())
		}
		r.finish()
		r.barrier()
		calls()
		r.finish()
		var g graph
		for turn := range r.size { // A capture forbids some calls to every thread.
			r.barrier()
			if turn == r.rank {
				g = r.capture(calls)
			}
		}
		r.barrier()
		for turn := range 12 {
			small.fill(turn + r.rank)
			big.fill(2*turn + r.rank)
			eager.fill(turn)
			g.replay(r.stream)
			r.do(eager.sum())
			ranks := r.size * (r.size - 1) / 2
			eager.is(r.size * turn)
			small.is(r.size*turn + ranks)
			big.is(2*r.size*turn + ranks)
			second.is(turn + previous)
			first.is(2*turn + previous)
		}
		r.barrier()
		g.destroy()
	})
}

func TestConnectionsDoNotHoldUpTheHost(t *testing.T) {
	for _, l := range slices.DeleteFunc(slices.Clone(layouts), func(l layout) bool { return l.name == "threads on two hosts" }) {
		t.Run(l.name, func(t *testing.T) {
			l.run(t, func(r *rank) {
				v, got := r.vector(plain, large, 1), r.vector(plain, large, 0)
				next, previous := (r.rank+1)%r.size, (r.rank+r.size-1)%r.size
				calls := func() {
					r.do(v.sum())
					r.group(v.send(next, 0), got.recv(previous, 0))
					r.joinAll(r.start(got.recv(previous, 0)), r.start(v.send(next, 0)))
				}
				calls()
				r.finish()
				for turn := range r.size {
					r.barrier()
					if turn == r.rank {
						calls()
					}
				}
				r.barrier()
				got.is(r.size * r.size)
			})
		})
	}
}

func TestConnectionsReportDisagreementsAndAborts(t *testing.T) {
	everyLayout(t, func(r *rank, _ layout) {
		v, last := r.vector(plain, large, 1), r.size-1
		for _, c := range []struct {
			call *core.Call
			want error
		}{
			{v.part(0, 4+4*(r.rank/last)).sum(), core.ErrMismatch},
			{v.part(0, large>>(r.rank/last)).sum(), core.ErrMismatch},
			{v.part(0, 8+r.rank).call(map[bool]core.Kind{true: core.Send, false: core.Recv}[r.rank == last], map[bool]int{false: last}[r.rank == last], 0),
				core.ErrMismatch},
			{v.sum(), core.ErrRankLost},
		} {
			r.do(v.sum())
			r.finish()
			r.barrier()
			if errors.Is(c.want, core.ErrRankLost) && r.rank == last {
				time.Sleep(50 * time.Millisecond)
				r.Abort()
			} else {
				_ = r.Do(r.Context(), r.onStream(c.call))
				r.wantFailure(c.want, fmt.Sprint("rank ", last))
			}
			if r.rank == 0 {
				r.wantHeld()
			}
			r.Revoke()
			r.finish()
			r.reconnect()
		}
	})
}

func TestAProxySleepsWhenItHasNoWork(t *testing.T) {
	job{processes: 2}.onHosts(t, 1, func(r *rank) {
		const wait = 2 * time.Second
		share := func(during func()) float64 {
			var before, after syscall.Rusage
			r.must(syscall.Getrusage(syscall.RUSAGE_SELF, &before))
			during()
			r.must(syscall.Getrusage(syscall.RUSAGE_SELF, &after))
			return 100 * float64(after.Utime.Nano()+after.Stime.Nano()-before.Utime.Nano()-before.Stime.Nano()) / float64(wait)
		}
		v := r.vector(plain, large, 1)
		r.do(v.sum())
		v.is(2)
		time.Sleep(200 * time.Millisecond)
		idle := share(func() { time.Sleep(wait) })
		r.barrier()
		time.Sleep(time.Duration(r.rank) * wait)
		waiting := share(func() { r.must(r.start(v.sum()).Wait(r.Context())) })
		r.note("an idle rank took %.2f%% of a core, and a waiting one %.2f%%", idle, waiting)
		if idle > 2 || r.rank == 0 && waiting > 10 {
			t.Errorf("an idle rank took %.2f%% of a core, and a waiting one %.2f%%", idle, waiting)
		}
	})
}
