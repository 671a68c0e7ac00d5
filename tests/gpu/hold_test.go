//go:build gpu

package gpu

import (
	"fmt"
	"testing"
	"time"
	"unsafe"

	"goccl/core"
)

// paths are the ways that calls between processes can take.
var paths = []struct {
	name string
	run  func(*testing.T, job, func(*rank))
}{
	{"shared GPU", func(t *testing.T, j job, body func(*rank)) { j.run(t, body) }},
	{"peers", func(t *testing.T, j job, body func(*rank)) { j.overPeers(t, body) }},
	{"host memory", func(t *testing.T, j job, body func(*rank)) {
		t.Setenv("NCCL_P2P_DISABLE", "1")
		j.onEveryGPU(t, body)
	}},
	{"hosts", func(t *testing.T, j job, body func(*rank)) { j.onHosts(t, j.processes/2, body) }},
}

// wantTrap checks that the work behind what enqueue puts on the stream never runs, and that waiting for it fails.
func (r *rank) wantTrap(enqueue func()) {
	r.Helper()
	marker := r.vector(pinned, 1, 0)
	r.finish()
	enqueue()
	_ = try("cuMemsetD32Async", marker.addr, 1, 1, r.handle) // the context may have faulted already
	start := time.Now()
	if code := try("cuStreamSynchronize", r.handle); code != illegalAddress {
		r.Errorf("rank %d's wait for its stream gave CUDA error %d", r.rank, code)
	}
	r.note("the wait failed after %v", time.Since(start).Round(time.Millisecond))
	if *(*int32)(unsafe.Pointer(marker.addr)) != 0 {
		r.Errorf("rank %d ran work behind a failed call", r.rank)
	}
}

func TestAProgramThatChecksNothingGetsAFault(t *testing.T) {
	type attempt struct {
		name       string
		registered bool
		count      int
		kind       core.Kind
		captured   bool
	}
	for _, path := range paths {
		for _, a := range []attempt{
			{"small", false, 100, core.AllReduce, false},
			{"large", false, 16 * large, core.AllReduce, false},
			{"registered", true, large, core.AllReduce, false},
			{"receive", false, large, core.Recv, false},
			{"graph", false, 100, core.AllReduce, true},
			{"large graph", false, 4 * large, core.AllReduce, true},
		} {
			if a.registered && path.name != "shared GPU" && path.name != "peers" { // It makes no difference there.
				continue
			}
			t.Run(path.name+"/"+a.name, func(t *testing.T) {
				t.Setenv("GOCCL_REGISTER_ALL", fmt.Sprint(a.registered))
				j := job{processes: 2, victim: 2}
				if path.name == "hosts" && a.name == "large" {
					j.processes = 4
				}
				path.run(t, j, func(r *rank) {
					r.SetHoldTimeout(100 * time.Millisecond)
					v := r.vector(plain, a.count, 1)
					step := func() { _ = r.Do(r.Context(), r.onStream(v.call(a.kind, 1, 0))) }
					for range 2 {
						r.do(v.sum())
					}
					if a.captured {
						g := r.capture(step)
						step = func() { g.replay(r.stream) }
					}
					r.finish()
					r.barrier()
					if r.rank == 1 {
						time.Sleep(50 * time.Millisecond)
						die()
					}
					r.wantTrap(step)
					r.wantFailure(core.ErrRankLost, "rank 1")
				})
			})
		}
	}
}

func TestAReplayAfterAnAbortGetsAFault(t *testing.T) {
	for _, path := range paths {
		t.Run(path.name, func(t *testing.T) {
			path.run(t, job{processes: 2}, func(r *rank) {
				v := r.vector(plain, 100, 1)
				r.do(v.sum())
				g := r.capture(func() { r.do(v.sum()) })
				r.finish()
				r.barrier()
				if r.rank == 0 {
					g.replay(r.stream)
					g.replay(r.stream)
					r.Abort()
					v.is(2)
					r.wantTrap(func() { g.replay(r.stream) })
				}
				r.barrier()
				r.Abort()
			})
		})
	}
}

func TestAWaitForALostPeersSignalGetsAFault(t *testing.T) {
	for name, wait := range map[string]func(kernelTrial){
		"on the stream": func(tr kernelTrial) { _ = tr.Do(tr.Context(), tr.onStream(signalling(core.WaitSignal, 1, 1))) },
		"in a kernel":   func(tr kernelTrial) { tr.enqueue("passAround", 10, 1) },
	} {
		t.Run(name, func(t *testing.T) {
			job{processes: 2, victim: 2}.run(t, func(r *rank) {
				r.SetHoldTimeout(100 * time.Millisecond)
				tr := r.newTrial()
				if r.rank == 1 {
					time.Sleep(50 * time.Millisecond)
					die()
				}
				r.wantTrap(func() { wait(tr) })
				r.wantFailure(core.ErrRankLost, "rank 1")
			})
		})
	}
}

// The driver can lose a fault when several processes cause theirs at once. goccl must also learn of each, or it would end the process.
func TestManyProcessesTrapAtOnce(t *testing.T) {
	job{processes: 7, victim: 2}.onHosts(t, 4, func(r *rank) {
		r.SetHoldTimeout(100 * time.Millisecond)
		v := r.vector(plain, large, 1)
		r.do(v.sum())
		r.finish()
		r.barrier()
		if r.rank == 1 {
			time.Sleep(50 * time.Millisecond)
			die()
		}
		awaitReport := func() {
			r.eventually("goccl knows of the fault", 20*time.Second, func() bool { return r.logged("the driver has reported the fault") > 0 })
		}
		r.wantTrap(func() {
			_ = r.Do(r.Context(), r.onStream(v.sum()))
			if r.rank%2 == 0 { // These make no CUDA call of their own meanwhile.
				awaitReport()
			}
		})
		awaitReport()
		r.wantFailure(core.ErrRankLost, "rank 1")
	})
}
