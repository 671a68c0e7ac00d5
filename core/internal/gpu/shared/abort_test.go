package shared

import (
	"context"
	"sync/atomic"
	"testing"
	"time"
	"unsafe"

	"go.uber.org/zap"
	"golang.org/x/sys/unix"

	"goccl/core/internal/call"
	"goccl/core/internal/cuda"
	"goccl/core/internal/cuda/cudatest"
	"goccl/core/internal/exec"
	"goccl/core/internal/fault"
	"goccl/core/internal/gpu/device"
	"goccl/core/internal/gpu/kernels"
	"goccl/core/internal/gpu/kernels/simulate"
	"goccl/core/internal/gpu/poll"
	"goccl/core/internal/reduce"
)

// The tests of whole calls are in package gpu, which drives this executor together with the others. This one must write in the
// control block, to stand in for a kernel that is running.

// rank has a process of its own, and hears of no other rank's failure.
type rank struct {
	comm    *Comm
	process *cudatest.Process
	stream  cuda.Stream
	failure fault.Latch
	exited  atomic.Bool
}

func (r *rank) Interrupt(cause error)  { r.Fail(cause) }
func (r *rank) Failure() error         { return r.failure.Err() }
func (r *rank) Result(err error) error { return err }

func (r *rank) Fail(err error) {
	r.failure.Set(err)
	r.comm.AbortAll()
	r.comm.ReleaseStreams()
}

// connect checks in the end that destroying the communicator gives everything back.
func connect(t *testing.T) (ranks [2]*rank) {
	gpu := cudatest.New(1, simulate.Kernels(), func(problem string) { t.Error(problem) })
	t.Cleanup(gpu.Stop)
	memory, err := unix.Mmap(-1, 0, ControlBytes(2), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED|unix.MAP_ANONYMOUS)
	if err != nil {
		t.Fatal(err)
	}
	for i := range ranks {
		r := &rank{process: gpu.NewProcess()}
		devices := &device.Process{Load: func() (cuda.Driver, error) { return r.process, nil }, NewEngine: DefaultLimits().NewEngine}
		r.comm = New(devices.NewComm(device.Params{
			Rank: i, Size: 2, Log: zap.NewNop(), Owner: r, Local: func(int) bool { return false },
			Exited:    func(other int) bool { return ranks[other].exited.Load() },
			Directory: Directory(memory, 2), Unmap: func() {}, HoldLimit: time.Minute, RegisterAll: true,
		}), memory)
		r.stream, ranks[i] = r.process.Stream(), r
		t.Cleanup(func() {
			r.comm.Destroy()
			ctx, cancel := context.WithTimeout(context.Background(), 15*time.Second)
			defer cancel()
			if err := poll.Until(ctx, time.Millisecond, func() bool { return r.process.Objects() == 0 }); err != nil {
				t.Errorf("rank %d keeps %d objects of the driver", i, r.process.Objects())
			}
		})
	}
	return ranks
}

// run makes a blocking all-reduce, or a send to rank 0.
func (r *rank) run(t *testing.T, kind call.Kind) {
	t.Helper()
	must := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	side := call.Side{First: call.Block{Addr: unsafe.Pointer(&r.process.Malloc(40, false)[0]), Count: 10}}
	request := exec.Request{Call: call.Call{Signature: call.Signature{Kind: kind, Type: reduce.Int32, Count: 10, CUDA: true}, In: side}}
	request.Stream = uintptr(r.stream)
	if kind != call.Send {
		request.Out = side
	}
	_, err := r.comm.Bind(&request.Call)
	must(err)
	_, err = r.comm.Start()
	must(err)
	g := device.NewGroup(true)
	defer g.End()
	must(g.Add(r.comm.Comm, &request))
	must(g.Calls[0].Prepare())
	op, err := r.comm.Post(&g.Calls[0].Request, nil)
	must(err)
	must(op.Launch(t.Context()))
	must(op.Finish(t.Context()))
}

func TestAbortWaitsForARunningKernel(t *testing.T) {
	errStop := fault.New(fault.Aborted, "stop")
	for _, exits := range []bool{false, true} {
		ranks := connect(t)
		aborter, other := ranks[0], ranks[1]
		other.run(t, call.Send)
		active := &aborter.comm.control.cell(slotOf(1, 1)).active
		active.Store(1)
		aborter.run(t, call.AllReduce)
		aborter.Fail(errStop)
		time.Sleep(30 * time.Millisecond)
		if aborter.process.Idle(aborter.stream) {
			t.Error("the stream went on while another rank's kernel could touch its buffers")
		}
		if exits {
			other.process.Kill()
			other.exited.Store(true)
		} else {
			active.Store(0)
		}
		start := time.Now()
		aborter.process.Finish(aborter.stream)
		if time.Since(start) > kernels.Longest/2 {
			t.Error("only the time limit released the stream")
		}
		other.Fail(errStop)
	}
}
