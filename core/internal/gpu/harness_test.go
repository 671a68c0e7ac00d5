package gpu

import (
	"context"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"
	"unsafe"

	"github.com/pkg/errors"
	"go.uber.org/zap"
	"golang.org/x/sys/unix"

	"goccl/core/internal/call"
	"goccl/core/internal/cuda"
	"goccl/core/internal/cuda/cudatest"
	"goccl/core/internal/exec"
	"goccl/core/internal/fault"
	"goccl/core/internal/gpu/conn"
	"goccl/core/internal/gpu/device"
	"goccl/core/internal/gpu/kernels/simulate"
	"goccl/core/internal/gpu/proxy"
	"goccl/core/internal/gpu/sched"
	"goccl/core/internal/gpu/shared"
	"goccl/core/internal/host"
	"goccl/core/internal/plan"
	"goccl/core/internal/reduce"
	"goccl/internal/fork"
	"goccl/internal/handshake"
	"goccl/transport"
	"goccl/transport/shm"
)

// Small pools give small calls several rounds, and a vector of large elements does not fit the bounce buffer. Only the doorbell ends
// a sleep, so one that is not rung shows as a hang.
var smallLimits = shared.Limits{Bounce: 64 << 10, GraphBounce: 32 << 10, Pool: 48 << 10, GraphPool: 40 << 10, LongestSleep: time.Hour}

const patience = 30 * time.Second

// world is some processes on a pretend GPU.
type world struct {
	*testing.T
	gpu     *cudatest.GPU
	apps    []*app
	ranks   []*rank                    // of every communicator
	kernels map[string]cudatest.Kernel // which a test may replace before the first call

	// These are for the next communicator.
	log     *zap.Logger
	options sched.Options
	paths   conn.Options
	rules   plan.Rules
	hosts   []int32 // by process; all are on one if it is nil
	denied  []int   // the processes that have NCCL_P2P_DISABLE

	threads bool // the processes stand for the GPUs of one
	engine  *host.Engine
	link    transport.Link // carries every rank's frames
}

type app struct {
	*cudatest.Process
	library *device.Process
	killed  atomic.Bool
}

// rank plays the part of package core.
type rank struct {
	*executors
	*app
	w        *world
	rank     int
	peers    []*rank
	host     *host.Comm
	proxy    *proxy.Proxy
	inbox    conn.Inbox
	stream   cuda.Stream
	failure  fault.Latch
	deaf     atomic.Bool // it does not hear of other ranks' failures
	unmapped atomic.Bool

	closeOnce    sync.Once
	keepsHolding atomic.Bool // its program never looks for a failure
}

// newWorld checks in the end that closing every communicator gives everything back.
func newWorld(t *testing.T, processes int, oneQueue bool) *world {
	var seed uint64
	for _, b := range []byte(t.Name()) {
		seed = seed*31 + uint64(b)
	}
	w := &world{T: t, log: zap.NewNop(), kernels: simulate.Kernels()}
	w.gpu = cudatest.New(seed, w.kernels, func(problem string) { t.Error(problem) })
	for range processes {
		p := w.gpu.NewProcess()
		p.OneQueue = oneQueue
		library := &device.Process{Load: func() (cuda.Driver, error) { return p, nil }, NewEngine: smallLimits.NewEngine}
		w.apps = append(w.apps, &app{Process: p, library: library})
	}
	endpoint, err := shm.Open(func() {})
	w.must(err)
	defer endpoint.Admit(handshake.Secret{}, 0)()
	w.link, err = endpoint.Connect(t.Context(), endpoint.Address(), handshake.Secret{})
	w.must(err)
	w.engine = host.NewEngine(endpoint.Doorbell())
	t.Cleanup(func() {
		defer w.gpu.Stop()
		if t.Failed() {
			return
		}
		w.each(w.ranks, func(r *rank) {
			w.eventually("the calls end", func() bool { return len(r.waiting(nil)) == 0 })
			r.Destroy()
			w.eventually("the control block is unmapped", r.unmapped.Load)
		})
		for _, a := range w.apps {
			w.eventually("the driver's objects are given back", func() bool { return a.Objects() == 0 })
		}
		w.engine.Close()
		w.link.Close()
		endpoint.Close()
	})
	return w
}

// connect makes a communicator with a rank in each of the given processes, or by default in all. All memory counts as
// registered, except in tests that have "unregistered" in their names. Those with "long link" plan for one.
func (w *world) connect(processes ...int) []*rank {
	if processes == nil {
		for i := range w.apps {
			processes = append(processes, i)
		}
	}
	size := ControlBlockSize(len(processes))
	fd, err := unix.MemfdCreate("control block", unix.MFD_CLOEXEC)
	w.must(err)
	defer unix.Close(fd)
	w.must(unix.Ftruncate(fd, int64(size)))
	ranks, names := make([]*rank, len(processes)), make([]uint32, len(processes))
	cluster := plan.OneHost(len(processes))
	for i := 0; w.hosts != nil && i < len(processes); i++ {
		cluster.Hosts[i], cluster.Network = w.hosts[processes[i]], plan.Loopback
	}
	if strings.Contains(w.Name(), "long_link") {
		cluster.Network.Speed, cluster.Network.Latency = 50e6, 0.05
	}
	for i, process := range processes {
		memory, err := unix.Mmap(fd, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
		w.must(err)
		r := &rank{app: w.apps[process], w: w, rank: i, peers: ranks, stream: w.apps[process].Stream()}
		params := device.Params{
			Rank: i, Size: len(ranks), Log: w.log, Owner: owner{r}, Watch: func() {},
			Local:     func(other int) bool { return processes[other] == process || w.threads },
			Exited:    func(other int) bool { return ranks[other].killed.Load() },
			Directory: shared.Directory(memory, len(ranks)), HoldLimit: patience, Registry: new(Registry),
			RegisterAll: !strings.Contains(w.Name(), "unregistered"),
			Unmap: func() {
				w.must(unix.Munmap(memory))
				r.unmapped.Store(true)
			},
		}
		if w.denied != nil || slices.Max(cluster.Hosts) > 0 {
			params.Directory = device.Directory{}
		}
		r.wire(r.library.NewComm(params), memory, cluster, slices.Contains(w.denied, process))
		ranks[i], names[i] = r, r.host.Name()
	}
	for _, r := range ranks {
		r.host.Connect(slices.Repeat([]transport.Link{w.link}, len(ranks)), names, plan.NewPlanner(plan.OneHost(len(ranks)), plan.Rules{}))
	}
	w.ranks = append(w.ranks, ranks...)
	return ranks
}

func (r *rank) wire(comm *device.Comm, controlBlock []byte, cluster plan.Cluster, denied bool) {
	w, options := r.w, r.w.paths
	r.host = w.engine.NewComm(host.Params{
		Rank: r.rank, Size: comm.Size, CUDA: true, Log: w.log, Failure: &r.failure, Failed: func() {}, Stalled: func() {},
	})
	r.proxy = proxy.New(r.host, func(err error) { w.must(err) })
	options.NoP2P, options.Spins = denied, w.options.Forced
	connections := conn.New(comm, conn.Params{
		Options: options, Cluster: cluster, Proxy: r.proxy, Inbox: &r.inbox, WarnOnce: func(_, text string) { w.log.Warn(text) },
		SendNote: func(to int, note []byte, file ...fork.File) error { return deliver(&r.peers[to].inbox, note, file...) },
		Departed: func(other int) bool { return r.peers[other].killed.Load() },
	})
	if !comm.HasControlBlock() {
		controlBlock = nil
	}
	r.executors = newExecutors(&wiring{comm: comm, controlBlock: controlBlock,
		sched: sched.Config{Options: w.options, Connections: connections, Cluster: cluster, Rules: w.rules, Host: r.host}})
}

// Destroy closes the links' channel first, as Comm.Close does.
func (r *rank) Destroy() {
	r.closeOnce.Do(func() {
		r.host.Close()
		r.proxy.Close()
		r.inbox.Close()
	})
	r.executors.Destroy()
}

// watch plays the monitor until the rank has failed: it lists the waiting calls, and compares them with the other ranks'.
func (r *rank) watch() error {
	r.w.eventually("the rank fails", func() bool {
		for _, waiting := range r.waiting(nil) {
			for _, peer := range waiting.Peers {
				theirs := r.peers[peer].status(r.rank, waiting.Seq)
				if err := r.compare(&theirs); err != nil {
					r.fail(err)
				}
			}
		}
		return r.failure.Err() != nil
	})
	return r.failure.Err()
}

// owner is a rank as its executors see it.
type owner struct{ *rank }

func (o owner) Fail(err error)         { o.fail(err) }
func (o owner) Interrupt(cause error)  { o.fail(cause) }
func (o owner) Failure() error         { return o.failure.Err() }
func (o owner) Result(err error) error { return err }

// fail ends the communicator on every rank that listens. Each then releases its streams, as a program that aborts does.
func (r *rank) fail(err error) {
	r.failAlone(err)
	for _, peer := range r.peers {
		if !peer.deaf.Load() {
			go peer.failAlone(err)
		}
	}
}

func (r *rank) failAlone(err error) {
	r.failure.Set(err)
	r.host.Abort()
	r.AbortAll()
	if !r.keepsHolding.Load() {
		r.ReleaseStreams()
	}
}

func (r *rank) kill() {
	r.Kill()
	r.killed.Store(true)
}

func (w *world) must(err error) {
	w.Helper()
	if err != nil {
		w.Errorf("unexpected error: %v", err)
	}
}

// each runs f for every rank at once.
func (w *world) each(ranks []*rank, f func(*rank)) {
	w.Helper()
	var running sync.WaitGroup
	for _, r := range ranks {
		running.Go(func() { f(r) })
	}
	done := make(chan struct{})
	go func() { running.Wait(); close(done) }()
	select {
	case <-done:
	case <-time.After(patience):
		for _, r := range w.ranks {
			for _, waiting := range r.waiting(nil) {
				w.Logf("rank %d needs %v for %v", r.rank, waiting.Peers, waiting.Record)
			}
		}
		w.Fatal("the ranks hang")
	}
}

func (w *world) eventually(what string, condition func() bool) {
	w.Helper()
	for start := time.Now(); !condition(); time.Sleep(200 * time.Microsecond) {
		if time.Since(start) > patience/2 {
			w.Errorf("gave up waiting until %s", what)
			return
		}
	}
}

// still checks that a condition holds for a while.
func (w *world) still(what string, condition func() bool) {
	w.Helper()
	time.Sleep(30 * time.Millisecond)
	if !condition() {
		w.Errorf("it should still be true that %s", what)
	}
}

func (w *world) wantError(err error, code fault.Code, parts ...string) {
	w.Helper()
	if !errors.Is(err, code) {
		w.Errorf("got error %v, want %v", err, code)
		return
	}
	for _, part := range parts {
		if !strings.Contains(err.Error(), part) {
			w.Errorf("error %q lacks %q", err, part)
		}
	}
}

func (r *rank) requests(calls []*call.Call) (requests []groupCall) {
	for _, c := range calls {
		c.CUDA = true
		if c.Stream == 0 {
			c.Stream = uintptr(r.stream)
		}
		requests = append(requests, groupCall{r.executors, &exec.Request{Call: *c}})
	}
	return requests
}

// runGroup does not fuse the calls' streams, so that tests can order those themselves.
func runGroup(ctx context.Context, calls []groupCall) error {
	_, err := enqueue(ctx, calls, true)
	return err
}

func (r *rank) tryRun(calls ...*call.Call) error {
	return runGroup(context.Background(), r.requests(calls))
}

func (r *rank) run(calls ...*call.Call) {
	r.w.Helper()
	r.w.must(r.tryRun(calls...))
}

func (r *rank) start(calls ...*call.Call) *ops {
	r.w.Helper()
	op, err := enqueue(context.Background(), r.requests(calls), false)
	r.w.must(err)
	return &op
}

func (r *rank) join(started ...*ops) {
	r.w.Helper()
	for _, op := range started {
		r.w.must(op.Join(uintptr(r.stream)))
	}
}

func (r *rank) idle() bool { return r.app.Idle(r.stream) }

// Do is the application's, not the communicator's.
func (r *rank) Do(s cuda.Stream, work func()) { r.app.Do(s, work) }

// ready reports whether the rank's one unfinished call has raised its ready flag.
func (r *rank) ready() bool {
	waiting := r.waiting(nil)
	return len(waiting) == 1 && !waiting[0].Queued
}

// vector is int32 elements on the GPU.
type vector []int32

func (r *rank) vector(count int, private bool, value int32) vector {
	memory := r.Malloc(4*count, private)
	v := vector(unsafe.Slice((*int32)(unsafe.Pointer(&memory[0])), count))
	v.fill(value)
	return v
}

func (v vector) fill(value int32) {
	for i := range v {
		v[i] = value
	}
}

func (v vector) bytes() []byte { return unsafe.Slice((*byte)(unsafe.Pointer(&v[0])), 4*len(v)) }

func (v vector) side() call.Side {
	return call.Side{First: call.Block{Addr: unsafe.Pointer(unsafe.SliceData(v)), Count: len(v)}}
}

func (v vector) call(kind call.Kind, root, tag int) *call.Call {
	c := &call.Call{Signature: call.Signature{Kind: kind, Type: reduce.Int32, Count: int64(len(v)), Root: int32(root),
		Tag: int32(tag)}}
	if kind != call.Recv {
		c.In = v.side()
	}
	if kind != call.Send {
		c.Out = v.side()
	}
	return c
}

func (v vector) sum() *call.Call               { return v.call(call.AllReduce, 0, 0) }
func (v vector) send(to, tag int) *call.Call   { return v.call(call.Send, to, tag) }
func (v vector) recv(from, tag int) *call.Call { return v.call(call.Recv, from, tag) }

func (v vector) is(t *testing.T, want int32) {
	t.Helper()
	for i, got := range v {
		if got != want {
			t.Errorf("element %d of %d is %d, want %d", i, len(v), got, want)
			return
		}
	}
}

// expect checks a vector after the work that is on the rank's stream.
func (r *rank) expect(v vector, want int32) {
	r.w.Helper()
	r.Finish(r.stream)
	v.is(r.w.T, want)
}

// eitherMemory runs a test with memory that stays mapped, memory that may be mapped only during a call, and memory that must be
// staged.
func eitherMemory(t *testing.T, test func(t *testing.T, private bool)) {
	t.Run("mapped", func(t *testing.T) { test(t, false) })
	t.Run("unregistered", func(t *testing.T) { test(t, false) })
	t.Run("staged", func(t *testing.T) { test(t, true) })
}

// hostsWait reports whether, under eitherMemory, a join of a large call waits until the peer has made it too.
func hostsWait(t *testing.T, private bool) bool {
	return private || strings.Contains(t.Name(), "unregistered")
}

const large = 30_000 // elements that are too many for an inline buffer, for the bounce buffer, or for one round
