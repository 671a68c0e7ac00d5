//go:build gpu

package gpu

import (
	"cmp"
	"context"
	"encoding/hex"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"runtime"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"
	"unsafe"

	"goccl/core"
)

// job runs a function on several ranks. A test may run only one, since each process starts the test again.
type job struct {
	processes int
	threads   int // ranks in each process; one if zero
	oneQueue  bool
	everyGPU  bool
	victim    int // a rank that kills itself, plus one
}

var (
	patience  = flag.Duration("patience", time.Minute, "how long a job may take")
	sanitizer = flag.String("sanitizer", "", "run the ranks under this tool of compute-sanitizer")
)

type rank struct {
	*testing.T
	*core.Comm
	stream
	rank, size int
	control    *core.Comm // for host calls that must work whatever becomes of Comm
}

func (j job) run(t *testing.T, body func(*rank)) {
	j.threads = max(j.threads, 1)
	process, err := strconv.Atoi(os.Getenv("TEST_PROCESS"))
	if err != nil {
		j.spawn(t)
		return
	}
	var id core.UniqueID
	if _, err := hex.Decode(id[:], []byte(os.Getenv("TEST_ID"))); err != nil {
		t.Fatal(err)
	}
	var running sync.WaitGroup
	for thread := range j.threads {
		running.Go(func() {
			runtime.LockOSThread()
			r := &rank{T: t, stream: newStream(), rank: process*j.threads + thread, size: j.processes * j.threads}
			r.control = r.join(id)
			r.Comm = r.connect()
			body(r)
			r.must(r.Destroy())
			_ = r.control.Destroy()
		})
	}
	running.Wait()
}

func (j job) spawn(t *testing.T) {
	id, err := core.NewUniqueID()
	if err != nil {
		t.Fatal(err)
	}
	pattern := "^" + strings.ReplaceAll(regexp.QuoteMeta(t.Name()), "/", "$/^") + "$"
	limit, command := *patience, []string{os.Args[0]}
	if *sanitizer != "" { // goccl learns some things from calls that the driver refuses
		limit, command = 4*limit, []string{"compute-sanitizer", "--tool", *sanitizer, "--report-api-errors=no", "--error-exitcode=1",
			os.Args[0], "-sanitizer=" + *sanitizer}
	}
	command = append(command, "-test.run="+pattern, "-test.v", "-test.timeout="+limit.String())
	ctx, cancel := context.WithTimeout(t.Context(), limit+5*time.Second)
	defer cancel()
	var running sync.WaitGroup
	for process := range j.processes {
		child := exec.CommandContext(ctx, command[0], command[1:]...)
		child.WaitDelay = time.Second
		child.Env = append(os.Environ(), fmt.Sprint("TEST_PROCESS=", process), fmt.Sprintf("TEST_ID=%x", id[:]))
		if !j.everyGPU { // These ranks share one GPU, and must know it.
			first, _, _ := strings.Cut(cmp.Or(os.Getenv("CUDA_VISIBLE_DEVICES"), "0"), ",")
			child.Env = append(child.Env, "CUDA_VISIBLE_DEVICES="+first)
		}
		if j.oneQueue {
			child.Env = append(child.Env, "CUDA_DEVICE_MAX_CONNECTIONS=1")
		}
		running.Go(func() {
			output, err := child.CombinedOutput()
			switch {
			case process == j.victim-1 && strings.Contains(fmt.Sprint(err), "killed") && ctx.Err() == nil:
			case err != nil || !strings.Contains(string(output), "--- PASS: "+t.Name()+" "):
				t.Errorf("process %d: %v\n%s", process, err, output)
				time.AfterFunc(3*time.Second, cancel)
			default:
				for _, line := range regexp.MustCompile(`(note|\w+ SUMMARY): .*`).FindAll(output, -1) {
					t.Logf("%s", line)
				}
			}
		})
	}
	running.Wait()
}

// must ends the process, since other threads may be waiting for this one.
func (r *rank) must(err error) {
	if err != nil {
		panic(fmt.Sprintf("rank %d: %v", r.rank, err))
	}
}

// note shows a measurement in the parent's log.
func (r *rank) note(format string, arguments ...any) {
	if r.rank == 0 {
		r.Logf("note: "+format, arguments...)
	}
}

func (r *rank) join(id core.UniqueID) *core.Comm {
	comm, err := core.Init(r.Context(), id, r.rank, r.size, core.Config{})
	r.must(err)
	return comm
}

// connect makes another communicator of all ranks.
func (r *rank) connect() *core.Comm {
	var id core.UniqueID
	if r.rank == 0 {
		var err error
		id, err = core.NewUniqueID()
		r.must(err)
	}
	buffer := core.Slice(id[:])
	r.must(r.control.Do(r.Context(), &core.Call{Kind: core.Broadcast, Send: buffer, Recv: buffer}))
	return r.join(id)
}

// reconnect replaces a communicator that has failed.
func (r *rank) reconnect() {
	r.barrier()
	_ = r.Destroy()
	r.Comm = r.connect()
}

// barrier waits on the host for every rank.
func (r *rank) barrier() { r.must(r.control.Do(r.Context(), &core.Call{Kind: core.Barrier})) }

// doTogether keeps threads from waiting for a stream while another has yet to launch: compute-sanitizer can hold up a
// launch until that wait ends, which is never.
func (r *rank) doTogether(c *core.Call) {
	if *sanitizer != "" {
		r.barrier()
		defer r.barrier()
	}
	r.do(c)
}

func (r *rank) onStream(c *core.Call) *core.Call {
	if c.Stream == 0 {
		c.Stream = r.handle
	}
	return c
}

func (r *rank) do(c *core.Call) { r.must(r.Do(r.Context(), r.onStream(c))) }

func (r *rank) start(c *core.Call) *core.Work {
	work, err := r.Start(r.onStream(c))
	r.must(err)
	return work
}

func (r *rank) joinAll(works ...*core.Work) {
	for _, work := range works {
		r.must(work.Join(r.handle))
	}
}

func (r *rank) eventually(what string, limit time.Duration, condition func() bool) {
	for start := time.Now(); !condition(); time.Sleep(time.Millisecond) {
		if time.Since(start) > limit {
			r.must(fmt.Errorf("after %v, it is still not true that %s", limit, what))
		}
	}
}

func (r *rank) wantFailure(kind error, parts ...string) {
	r.Helper()
	r.eventually("the communicator fails", 5*time.Second, func() bool { return r.Err() != nil })
	err := r.Err()
	if !errors.Is(err, kind) {
		r.Errorf("rank %d got %v, want %v", r.rank, err, kind)
	}
	for _, part := range parts {
		if !strings.Contains(err.Error(), part) {
			r.Errorf("rank %d got %q, which lacks %q", r.rank, err, part)
		}
	}
}

// finishStream waits for the stream, and reports whether its calls have succeeded. If not, it may still be held.
func (r *rank) finishStream() bool {
	for !r.idle() && r.Err() == nil {
		time.Sleep(100 * time.Microsecond)
	}
	return r.Err() == nil
}

// wantHeld checks that a failed call keeps its stream from going on until the communicator is revoked.
func (r *rank) wantHeld() {
	r.Helper()
	if r.finishStream() {
		r.Errorf("rank %d's calls have succeeded", r.rank)
	}
	time.Sleep(30 * time.Millisecond)
	if r.idle() {
		r.Errorf("rank %d's stream went on past a failed call", r.rank)
	}
	r.Revoke()
	r.finish()
}

func die() { _ = syscall.Kill(os.Getpid(), syscall.SIGKILL) }

func onGPU(addr uintptr, count int, t core.Type) core.Buffer {
	return core.CUDAMemory(unsafe.Pointer(addr), count, t)
}

// vector is int32 elements on the GPU.
type vector struct {
	r     *rank
	addr  uintptr
	count int
	free  func()
}

func (r *rank) vector(m memory, count, value int) vector {
	v := vector{r: r, count: count}
	v.addr, v.free = r.allocate(m, 4*count)
	v.fill(value)
	return v
}

func (v vector) fill(value int) {
	cu("cuMemsetD32Async", v.addr, uintptr(uint32(value)), uintptr(v.count), v.r.handle)
}

func (v vector) part(first, count int) vector {
	return vector{v.r, v.addr + uintptr(4*first), count, nil}
}
func (v vector) buffer() core.Buffer { return onGPU(v.addr, v.count, core.Int32) }

func (v vector) call(kind core.Kind, root, tag int) *core.Call {
	return &core.Call{Kind: kind, Send: v.buffer(), Recv: v.buffer(), Root: root, Tag: tag}
}

func (v vector) sum() *core.Call               { return v.call(core.AllReduce, 0, 0) }
func (v vector) send(to, tag int) *core.Call   { return v.call(core.Send, to, tag) }
func (v vector) recv(from, tag int) *core.Call { return v.call(core.Recv, from, tag) }

// is checks the vector after the work on the rank's stream.
func (v vector) is(want int) {
	v.r.Helper()
	data := v.r.download(v.addr, 4*v.count)
	for i, got := range unsafe.Slice((*int32)(unsafe.Pointer(&data[0])), v.count) {
		if got != int32(want) {
			v.r.Errorf("rank %d: element %d of %d is %d, want %d", v.r.rank, i, v.count, got, want)
			return
		}
	}
}

// mappedAndStaged are the two ways in which memory travels.
var mappedAndStaged = []memory{plain, virtual}
