//go:build gpu

package gpu

import (
	"fmt"
	"syscall"
	"testing"
	"time"

	"goccl/core"
)

// settledMiB is the GPU's used memory while no rank is doing anything.
func (r *rank) settledMiB() int {
	r.finish()
	r.barrier()
	defer r.barrier()
	return usedMiB()
}

func TestFreedRegisteredMemoryIsGivenBack(t *testing.T) {
	t.Setenv("GOCCL_REGISTER_ALL", "1")
	job{processes: 2}.run(t, func(r *rank) {
		const gib = 1 << 10
		before, peak := r.settledMiB(), 0
		for i := range 200 {
			v := r.vector(plain, 1<<28, i)
			r.do(v.sum())
			v.part(v.count-1, 1).is(2 * i)
			v.free()
			peak = max(peak, usedMiB()-before)
		}
		r.note("at most %d MiB more were in use", peak)
		if peak > 4*gib+200 {
			t.Errorf("%d MiB were held", peak)
		}
		r.eventually("the memory is free", 5*time.Second, func() bool { return usedMiB()-before < 2*96 })
	})
}

// Rank 1 leads every call, and then waits in another, when it can close no mapping.
func TestFreedMemoryIsFreeAtOnce(t *testing.T) {
	const mib = 1 << 18 // elements
	for _, path := range paths {
		t.Run(path.name, func(t *testing.T) {
			path.run(t, job{processes: 2}, func(r *rank) {
				peer, token := 1-r.rank, r.vector(plain, 1, 0)
				r.do(token.sum())
				for _, kinds := range [][2]core.Kind{{core.AllReduce, core.AllReduce}, {core.Send, core.Recv}, {core.Recv, core.Send}} {
					for _, c := range []struct {
						mib      int
						captured bool
					}{{4, false}, {96, false}, {4, true}, {96, true}} {
						const allocated = 4 << 10
						v := r.vector(plain, allocated*mib, 0)
						step := func() {
							r.barrier()
							time.Sleep(time.Duration(r.rank) * 10 * time.Millisecond)
							r.do(v.part(0, c.mib*mib).call(kinds[r.rank], peer, 0))
						}
						var g graph
						if c.captured {
							g = r.capture(step)
							step = func() { g.replay(r.stream) }
						}
						for range 3 {
							step()
						}
						r.finish()
						if r.rank == 1 {
							r.do(token.sum())
						}
						r.barrier()
						if r.rank == 0 {
							if c.captured {
								g.destroy()
							}
							before := usedMiB()
							v.free()
							if freed := before - usedMiB(); freed < allocated-100 {
								t.Errorf("after %v, %+v, only %d MiB came back", kinds[0], c, freed)
							}
							r.do(token.sum())
						}
						r.finish()
						if r.rank == 1 {
							if c.captured {
								g.destroy()
							}
							v.free()
						}
						r.barrier()
						time.Sleep(150 * time.Millisecond) // for goccl to notice that the graphs are gone
					}
				}
			})
		})
	}
}

func TestMemoryAddedToAProcess(t *testing.T) {
	for _, n := range []int{2, 40} {
		t.Run(fmt.Sprint(n), func(t *testing.T) {
			job{processes: n}.run(t, func(r *rank) {
				count := 128 * large / n
				vectors := []vector{r.vector(plain, count, 0), r.vector(virtual, count, 0)}
				r.delay(0)
				r.capture(func() { r.delay(0) }).replay(r.stream)
				before := r.settledMiB()
				comms := []*core.Comm{r.Comm}
				for range 80/n - 1 {
					comms = append(comms, r.connect())
				}
				for i, comm := range comms {
					for _, v := range vectors {
						// Only a leader has pools, so some ranks take turns at being last.
						late := func() {
							r.barrier()
							if r.rank == i%n && i < 2 {
								time.Sleep(100 * time.Millisecond)
							}
							r.must(comm.Do(r.Context(), r.onStream(v.sum())))
						}
						v.fill(1)
						late()
						g := r.capture(late)
						g.replay(r.stream)
						v.part(count-100, 100).is(n * n)
						g.destroy()
					}
				}
				added := (r.settledMiB() - before) / n
				r.note("%d MiB a process, with %d communicators", added, len(comms))
				if added > 96 {
					t.Errorf("goccl added %d MiB to a process", added)
				}
				for _, comm := range comms[1:] {
					r.must(comm.Destroy())
				}
			})
		})
	}
}

func TestDestroyGivesMemoryBack(t *testing.T) {
	job{processes: 2}.run(t, func(r *rank) {
		vectors := []vector{r.vector(plain, large, 0), r.vector(virtual, large, 0)}
		cycle := func() {
			for _, v := range vectors {
				v.fill(1)
				r.do(v.sum())
				v.is(2)
			}
			r.reconnect()
		}
		before, start := r.settledMiB(), time.Now()
		cycle()
		r.note("the first communicator took %v", time.Since(start))
		start = time.Now()
		for range 20 {
			cycle()
		}
		r.note("each later one took %v", time.Since(start)/20)
		r.eventually("the memory is free", 5*time.Second, func() bool { return usedMiB()-before <= 16 })
		r.barrier()
	})
}

func TestASteadyCallAllocatesNothing(t *testing.T) {
	job{processes: 2}.run(t, func(r *rank) {
		ctx, sum := r.Context(), r.onStream(r.vector(plain, 1000, 0).sum())
		step := func() {
			r.must(r.Do(ctx, sum))
			time.Sleep(time.Millisecond) // Calls in flight each need a slot.
		}
		if allocations := testing.AllocsPerRun(300, step); allocations > 0 {
			t.Errorf("a call makes %v allocations", allocations)
		}
	})
}

func TestAWaitingRankSleeps(t *testing.T) {
	const wait = 10 * time.Second
	for _, m := range mappedAndStaged {
		t.Run(m.String(), func(t *testing.T) {
			t.Parallel()
			job{processes: 2}.run(t, func(r *rank) {
				used := func() time.Duration {
					var usage syscall.Rusage
					r.must(syscall.Getrusage(syscall.RUSAGE_SELF, &usage))
					return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
				}
				v := r.vector(m, large, 1)
				r.do(v.sum())
				v.is(2)
				r.barrier()
				time.Sleep(time.Duration(r.rank) * wait)
				before := used()
				r.must(r.start(v.sum()).Wait(r.Context()))
				share := 100 * float64(used()-before) / float64(wait)
				r.note("waiting with %v memory took %.2f%% of a core", m, share)
				if share > 1 {
					t.Errorf("a waiting rank used %.2f%% of a core", share)
				}
			})
		})
	}
}
