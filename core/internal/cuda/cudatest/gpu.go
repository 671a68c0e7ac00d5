package cudatest

import (
	"fmt"
	"math/rand/v2"
	"runtime"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"goccl/core/internal/cuda"
)

// Kernel runs a launch on the CPU. Before it touches memory it must ask reachable, and stop if the answer is no. One
// that waits for other kernels returns resume, which gives it a turn.
type Kernel func(grid cuda.Grid, argument []byte, reachable func(addr cuda.Ptr, bytes uint64) bool) (resume func() Progress)

// Progress is where a kernel's turn has left it.
type Progress int

// A kernel that has trapped faults its process's context.
const (
	Waiting Progress = iota
	Ended
	Trapped
)

// GPU runs the work of its processes, one piece at a time, on a goroutine of its own.
type GPU struct {
	kernels map[string]Kernel
	report  func(problem string)

	mu       sync.Mutex // guards everything in this package
	changed  *sync.Cond
	random   *rand.Rand
	runnable []*node
	exported map[cuda.Handle]*allocation
	living   map[*allocation]bool
	ids      uint64
	stopped  bool
}

// node is a piece of work in a stream or in a graph.
type node struct {
	process *Process
	try     func() bool // does the work, or returns false if it has to wait
	always  bool        // it is the driver's own, so it runs in a faulted context too

	after   []*node // in a graph
	blocked int     // by this many unfinished nodes
	blocks  []*node
	done    bool
}

// New starts a GPU. It calls report for each misuse that the real driver would punish.
func New(seed uint64, kernels map[string]Kernel, report func(problem string)) *GPU {
	g := &GPU{kernels: kernels, report: report, random: rand.New(rand.NewPCG(seed, 0)),
		exported: map[cuda.Handle]*allocation{}, living: map[*allocation]bool{}}
	g.changed = sync.NewCond(&g.mu)
	go g.run()
	return g
}

// Stop abandons all work. Memory stays mapped, but can be mapped no more.
func (g *GPU) Stop() {
	defer g.lock()()
	g.stopped = true
	for a := range g.living {
		g.forget(a)
	}
	g.changed.Broadcast()
}

// Allocated is the memory in use, in bytes. What its owner has freed counts until no process maps it.
func (g *GPU) Allocated() (bytes int) {
	defer g.lock()()
	for a := range g.living {
		bytes += a.bytes
	}
	return bytes
}

func (g *GPU) forget(a *allocation) {
	if g.living[a] {
		delete(g.living, a)
		must(0, unix.Close(a.fd))
	}
}

func (g *GPU) lock() (unlock func()) {
	g.mu.Lock()
	return g.mu.Unlock
}

func (g *GPU) nextID() uint64 {
	g.ids++
	return g.ids
}

func (g *GPU) complain(format string, args ...any) error {
	err := fmt.Errorf(format, args...)
	g.report(err.Error())
	return err
}

func (g *GPU) run() {
	runtime.LockOSThread() // for kernels that are resumed
	for {
		g.mu.Lock()
		for len(g.runnable) == 0 && !g.stopped {
			g.changed.Wait()
		}
		stopped := g.stopped
		ran := !stopped && g.runOne()
		g.mu.Unlock()
		if stopped {
			return
		}
		if !ran { // A host may write a flag at any time.
			_ = unix.Nanosleep(&unix.Timespec{Nsec: int64(50 * time.Microsecond)}, nil)
		}
	}
}

func (g *GPU) runOne() bool {
	start := g.random.IntN(len(g.runnable))
	for i := range g.runnable {
		i = (start + i) % len(g.runnable)
		n := g.runnable[i]
		if !n.process.killed && (n.always || !n.process.faulted) && !n.try() {
			continue
		}
		g.runnable = slices.Delete(g.runnable, i, i+1)
		for _, next := range n.blocks {
			next.blocked--
			if next.blocked == 0 {
				g.runnable = append(g.runnable, next)
			}
		}
		n.done, n.blocks, n.try = true, nil, nil
		n.process.unfinished--
		g.changed.Broadcast()
		return true
	}
	return false
}

// submit schedules work after some nodes, which may be nil.
func (p *Process) submit(try func() bool, after ...*node) *node {
	n := &node{process: p, try: try}
	if p.OneQueue {
		after = append(after, p.last)
	}
	for _, earlier := range after {
		if earlier != nil && !earlier.done {
			n.blocked++
			earlier.blocks = append(earlier.blocks, n)
		}
	}
	p.last = n
	p.unfinished++
	if n.blocked == 0 {
		p.gpu.runnable = append(p.gpu.runnable, n)
		p.gpu.changed.Broadcast()
	}
	return n
}
