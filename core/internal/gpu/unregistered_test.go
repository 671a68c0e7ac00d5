package gpu

import (
	"fmt"
	"testing"

	"goccl/core/internal/call"
	"goccl/core/internal/cuda"
	"goccl/core/internal/cuda/cudatest"
)

// Each call is led by rank 1, which then waits in another call, and so can unmap nothing.
func TestFreedMemoryComesBackWhileAPeerWaits(t *testing.T) {
	calls := map[string]func(v vector, rank int) *call.Call{
		"collective": func(v vector, _ int) *call.Call { return v.sum() },
		"send":       func(v vector, rank int) *call.Call { return v.call(call.Send+call.Kind(rank), 1-rank, 0) },
		"receive":    func(v vector, rank int) *call.Call { return v.call(call.Recv-call.Kind(rank), 1-rank, 0) },
	}
	for _, path := range []string{"shared GPU", "peers"} {
		for name, made := range calls {
			for _, count := range []int{5000, large} {
				for _, captured := range []bool{false, true} {
					t.Run(fmt.Sprint("unregistered/", path, "/", name, "/", count, "/", captured), func(t *testing.T) {
						w := newWorld(t, 2, true)
						ranks := w.connect()
						if path == "peers" {
							b := newBox(t, 2, "NCCL_PROTO", "Simple").start()
							w, ranks = b.world, b.ranks
						}
						vectors, graphs := make([]vector, 2), make([]*cudatest.Graph, 2)
						w.each(ranks, func(r *rank) {
							v := r.vector(count, false, 0)
							thrice := func() {
								for range 3 {
									r.runAfterRank0(made(v, r.rank))
								}
							}
							if captured {
								graphs[r.rank] = r.capture(thrice)
								graphs[r.rank].Replay(r.stream)
							} else {
								thrice()
							}
							r.Finish(r.stream)
							vectors[r.rank] = v
						})
						ranks[1].run(ranks[1].vector(1, false, 0).recv(0, 1))
						if captured {
							graphs[0].Destroy()
							defer graphs[1].Destroy()
						}
						before := w.gpu.Allocated()
						ranks[0].Release(vectors[0].bytes())
						if freed := before - w.gpu.Allocated(); freed != 4*count {
							t.Errorf("%d of %d bytes came back", freed, 4*count)
						}
						ranks[0].run(ranks[0].vector(1, false, 0).send(1, 1))
					})
				}
			}
		}
	}
}

func (r *rank) runAfterRank0(c *call.Call) {
	r.w.Helper()
	if r.rank != 0 {
		made := r.History().Calls
		r.w.eventually("rank 0 has called", func() bool { return r.peers[0].History().Calls > made })
		r.peers[0].Device().SweepNow() // It runs once rank 0 has finished posting.
	}
	r.run(c)
}

func TestOnlyRegisteredMemoryStaysMapped(t *testing.T) {
	t.Run("unregistered", func(t *testing.T) {
		w := newWorld(t, 2, false)
		ranks := w.connect()
		vectors := []vector{ranks[0].vector(large, false, 1), ranks[1].vector(large, false, 1)}
		mappings := func() (count int) {
			w.each(ranks, func(r *rank) {
				r.runAfterRank0(vectors[r.rank].sum())
				r.Finish(r.stream)
			})
			ranks[1].Device().Locked(func() { count = ranks[1].Imports() })
			return count
		}
		deregister, err := ranks[0].Register(cudatest.Addr(vectors[0][1:].bytes()))
		w.must(err)
		if got := mappings(); got != 1 {
			t.Errorf("the leader keeps %d mappings after a call on registered memory", got)
		}
		deregister()
		if memory, err := ranks[0].Inspect(cudatest.Addr(vectors[0].bytes())); err != nil || ranks[0].Registry.Has(memory.ID) {
			t.Error("the registration is left")
		}
		vectors[0] = ranks[0].vector(large, false, 1)
		if got := mappings(); got != 1 {
			t.Errorf("the leader keeps %d mappings after a call on other memory", got)
		}
		vectors[0].is(t, 3)
	})
}

func TestHostsDoNotWaitForBouncedCalls(t *testing.T) {
	w := newWorld(t, 2, true)
	ranks := w.connect()
	var results []vector
	var resume []func()
	w.each(ranks[:1], func(*rank) {
		for _, r := range ranks {
			v, got, peer := r.vector(5000, true, 1), r.vector(5000, true, 0), 1-r.rank
			results, resume = append(results, got), append(resume, r.Hold(r.stream))
			for range 5 {
				r.run(v.sum())
				r.run(v.send(peer, 0), got.recv(peer, 0))
				r.join(r.start(v.send(peer, 0)), r.start(got.recv(peer, 0)))
			}
			if r.rank == 0 && len(r.waiting(nil)) != 25 {
				t.Errorf("rank 0 has %d calls enqueued", len(r.waiting(nil)))
			}
		}
	})
	for i := range ranks {
		resume[i]()
	}
	for i, r := range ranks {
		r.expect(results[i], 1<<5)
	}
}

// The second call reads the first one's output. Either may be bounced, and the first one's stream is late.
func TestBouncedCollectivesRunInOrderAcrossStreams(t *testing.T) {
	for _, counts := range [][2]int{{100, 100}, {100, large}, {large, 100}} {
		for _, grouped := range []bool{false, true} {
			t.Run(fmt.Sprint("unregistered/", counts, grouped), func(t *testing.T) {
				w := newWorld(t, 2, false)
				w.each(w.connect(), func(r *rank) {
					v, delayed := r.vector(large, false, 0), r.Stream()
					resume := r.Hold(delayed)
					r.Do(delayed, func() { v.fill(int32(r.rank + 1)) })
					first, second := v[:counts[0]].sum(), v[:counts[1]].sum()
					first.Stream = uintptr(delayed)
					if grouped {
						r.run(first, second)
					} else {
						r.runAfterRank0(first)
						r.runAfterRank0(second)
					}
					w.still("the second call waits for the first", func() bool { return !r.idle() })
					resume()
					r.expect(v[:100], 6)
				})
			})
		}
	}
}

func TestABouncedReceiveEndsWithoutAJoin(t *testing.T) {
	w := newWorld(t, 2, true)
	ranks := w.connect()
	got := ranks[1].vector(5000, true, 0)
	op := ranks[1].start(got.recv(0, 0))
	ranks[0].start(ranks[0].vector(5000, true, 9).send(1, 0))
	w.must(op.Wait(t.Context()))
	got.is(t, 9)
}

// Rank 1 has finished, and aborts before rank 0's stream has copied its output out.
func TestAPeersAbortDoesNotUndoABouncedCall(t *testing.T) {
	w := newWorld(t, 2, false)
	ranks := w.connect()
	r, got := ranks[0], ranks[0].vector(5000, true, 0)
	op := r.start(got.recv(1, 0))
	resume := r.Hold(r.stream)
	r.join(op)
	ranks[1].run(ranks[1].vector(5000, true, 9).send(0, 0))
	ranks[1].Finish(ranks[1].stream)
	ranks[1].run(ranks[1].vector(10, true, 0).sum())
	ranks[1].failAlone(errStop)
	resume()
	r.expect(got, 9)
	w.must(op.Wait(t.Context()))
}

// A failed call's copy into the bounce buffer is still queued when another communicator's call needs a region.
func TestAFailedCallKeepsItsRegionUntilItsCopiesHaveRun(t *testing.T) {
	w := newWorld(t, 2, false)
	failing, healthy := w.connect()[0], w.connect()
	resume := failing.Hold(failing.stream)
	failing.run(failing.vector(5000, true, 100).sum())
	failing.failAlone(errStop)
	w.eventually("the call has ended", failing.AbortFinished)
	v := healthy[0].vector(5000, true, 1)
	healthy[0].run(v.sum())
	w.eventually("the input is copied in", healthy[0].ready)
	resume()
	failing.Finish(failing.stream)
	healthy[1].run(healthy[1].vector(5000, true, 1).sum())
	healthy[0].expect(v, 2)
}

func TestJoiningTheLastOfAPeersMessagesJoinsAll(t *testing.T) {
	t.Run("unregistered", func(t *testing.T) {
		w := newWorld(t, 2, true)
		ranks := w.connect()
		r := ranks[0]
		first, last := r.vector(5000, false, 0), r.vector(5000, false, 0)
		r.start(first.recv(1, 0))
		r.join(r.start(last.recv(1, 0)))
		var seen [2]int32
		r.Do(r.stream, func() { seen = [2]int32{first[0], last[0]} })
		ranks[1].run(ranks[1].vector(5000, false, 5).send(0, 0))
		ranks[1].run(ranks[1].vector(5000, false, 6).send(0, 0))
		r.Finish(r.stream)
		if seen != [2]int32{5, 6} {
			t.Errorf("the stream saw %v", seen)
		}
	})
}

func TestASmallPartOfAnAllocationThatIsSlowToMapIsStaged(t *testing.T) {
	const granules = 40
	t.Run("unregistered", func(t *testing.T) {
		w := newWorld(t, 2, true)
		ranks := w.connect()
		w.each(ranks, func(r *rank) {
			v := r.vector(granules*cuda.Granule/4+1, false, 1)[:large]
			r.runAfterRank0(v.sum())
			r.Finish(r.stream)
			if v[large-1] != 2 {
				t.Errorf("the sum is %d", v[large-1])
			}
		})
		if ranks[1].TotalAllocated() != smallLimits.Pool {
			t.Error("the allocation was mapped")
		}
	})
}

func TestLargeBounceBuffersNeedRegisterAllAndAreBounded(t *testing.T) {
	const largest = 256 << 10
	cases := []struct {
		name      string
		counts    []int
		allocated int // by the rank that does not lead
	}{
		{"grows", []int{large, 2 * large, large}, largest/2 + largest},
		{"reuses a larger one", []int{2 * large, large}, largest},
		{"too large", []int{3 * large}, 0},
		{"unregistered", []int{large}, 0},
	}
	for _, c := range cases {
		t.Run(c.name, func(t *testing.T) {
			w := newWorld(t, 2, true)
			for _, a := range w.apps {
				a.Memory = 128 * largest
			}
			ranks := w.connect()
			w.each(ranks, func(r *rank) {
				for i, count := range c.counts {
					v := r.vector(count, true, int32(i+r.rank))
					r.runAfterRank0(v.sum())
					r.expect(v, int32(2*i+1))
				}
			})
			if got := ranks[0].TotalAllocated(); got != c.allocated {
				t.Errorf("rank 0 has allocated %d bytes, not %d", got, c.allocated)
			}
		})
	}
}
