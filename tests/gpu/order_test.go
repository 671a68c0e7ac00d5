//go:build gpu

package gpu

import (
	"fmt"
	"testing"
	"time"

	"goccl/core"
)

const large = 1 << 20

func eitherQueue(t *testing.T, processes int, body func(*rank)) {
	for _, oneQueue := range []bool{false, true} {
		t.Run(fmt.Sprint("oneQueue=", oneQueue), func(t *testing.T) {
			job{processes: processes, oneQueue: oneQueue}.run(t, body)
		})
	}
}

// Rank 0 makes all its calls before rank 1 makes any.
func TestHostsDoNotWait(t *testing.T) {
	t.Run("registered", func(t *testing.T) { hostsDoNotWait(t, true) })
	t.Run("bounced", func(t *testing.T) { hostsDoNotWait(t, false) })
}

func hostsDoNotWait(t *testing.T, registered bool) {
	t.Setenv("GOCCL_REGISTER_ALL", fmt.Sprint(registered))
	eitherQueue(t, 2, func(r *rank) {
		v, got, peer := r.vector(plain, large, 1), r.vector(plain, large, 0), 1-r.rank
		if r.rank == 1 {
			r.barrier()
		}
		for range 10 {
			r.do(v.sum())
			if registered {
				r.joinAll(r.start(v.sum()))
			} else {
				r.do(v.sum())
			}
			r.joinAll(r.start(got.recv(peer, 0)), r.start(v.send(peer, 0)))
		}
		if r.rank == 0 {
			if r.idle() {
				r.Error("the stream did not wait for the other rank")
			}
			r.barrier()
		}
		got.is(1 << 20)
	})
}

// Pinning and allocating must not wait for a stream that is itself waiting for a peer.
func TestFirstUsesDoNotWait(t *testing.T) {
	job{processes: 2}.run(t, func(r *rank) {
		v, fresh, staged := r.vector(plain, 1000, 1), r.vector(plain, large, 1), r.vector(virtual, large, 1)
		first, second := r.Comm, r.connect()
		r.finish()
		if r.rank == 0 {
			r.do(v.part(0, 1).sum())
			r.Comm = second
			for i := range 300 {
				r.do(v.part(1+i, 1).sum())
			}
			r.do(v.part(1, 1).send(1, 0))
			r.barrier()
			r.barrier()
			r.start(fresh.recv(1, 1))
			work := r.start(staged.recv(1, 2))
			time.Sleep(100 * time.Millisecond)
			r.barrier()
			r.joinAll(work)
		} else {
			r.barrier()
			r.Comm = second
			r.start(fresh.send(0, 1))
			work := r.start(staged.send(0, 2))
			r.barrier()
			r.barrier()
			r.must(first.Do(r.Context(), r.onStream(v.part(0, 1).sum())))
			for i := range 300 {
				r.do(v.part(1+i, 1).sum())
			}
			r.do(v.part(301, 1).recv(0, 0))
			r.joinAll(work)
		}
		v.part(0, 301+r.rank).is(2)
		r.must(first.Destroy())
	})
}

func TestTwoStreamsTheFirstDelayed(t *testing.T) {
	eitherQueue(t, 2, func(r *rank) {
		for _, m := range mappedAndStaged {
			v, own := r.vector(m, large, 0), r.stream
			r.finish()
			r.stream = own.another()
			r.delay(50 * time.Millisecond)
			v.fill(r.rank + 1)
			r.start(v.sum())
			r.stream = own
			r.do(v.sum())
			v.is(6)
		}
	})
}

func TestMessages(t *testing.T) {
	eitherQueue(t, 2, func(r *rank) {
		peer := 1 - r.rank
		for _, m := range mappedAndStaged {
			mine, theirs := r.vector(m, 64<<20, r.rank+5), r.vector(m, 64<<20, 0)
			r.do(mine.part(0, 256).send(peer, 0))
			r.do(theirs.part(0, 256).recv(peer, 0))
			theirs.part(0, 256).is(peer + 5)

			r.joinAll(r.start(theirs.recv(peer, 0)), r.start(mine.send(peer, 0)))
			theirs.is(peer + 5)

			for _, count := range []int{3, large} {
				a, b := mine.part(0, count), mine.part(large, count)
				if r.rank == 0 {
					a.fill(70)
					b.fill(30)
					r.start(a.send(1, 7)) // and dropped
					r.joinAll(r.start(b.send(1, 3)))
				} else {
					r.do(b.recv(0, 3))
					r.do(a.recv(0, 7))
				}
				a.is(70)
				b.is(30)
				r.barrier()

				var group core.Group
				r.must(group.Add(r.Comm, r.onStream(a.send(r.rank, 0))))
				r.must(group.Add(r.Comm, r.onStream(b.recv(r.rank, 0))))
				r.must(group.Do(r.Context()))
				b.is(70)
			}
		}
	})
}

func TestManyCallsBackToBack(t *testing.T) {
	job{processes: 3}.run(t, func(r *rank) {
		const calls = 5000
		v := r.vector(plain, calls, r.rank)
		if r.rank == 2 {
			time.Sleep(200 * time.Millisecond) // so that the others meet back-pressure
		}
		for i := range calls {
			r.do(v.part(i, 1).sum())
		}
		v.is(3)
	})
}

func TestGraphs(t *testing.T) {
	eitherQueue(t, 3, func(r *rank) {
		next, previous := (r.rank+1)%r.size, (r.rank+r.size-1)%r.size
		for _, m := range mappedAndStaged {
			v, got, eager, other := r.vector(m, 3*large, 0), r.vector(m, 3*large, 0), r.vector(m, 10, 0), r.another()
			g := r.capture(func() { // The first time, this is the communicator's first call.
				r.joinAll(r.start(got.recv(previous, 0)), r.start(v.send(next, 0)))
				r.do(got.part(0, large).sum())
				sum := v.sum()
				sum.Stream = other.handle
				fork := get("cuEventCreate", 2)
				cu("cuEventRecord", fork, r.handle)
				cu("cuStreamWaitEvent", other.handle, fork, 0)
				r.joinAll(r.start(sum))
			})
			for i := range 100 {
				v.fill(i + r.rank)
				eager.fill(i)
				g.replay(r.stream)
				r.do(eager.sum())
				if i%33 == 0 {
					v.is(3*i + 3)
					got.part(0, large).is(3*i + 3)
					got.part(large, 2*large).is(i + previous)
					eager.is(3 * i)
				}
			}
			g.destroy()
		}
	})
}

func TestGraphOfItsOwnMemory(t *testing.T) {
	job{processes: 2}.run(t, func(r *rank) {
		result := r.vector(plain, large, 0)
		g := r.capture(func() {
			v := r.vector(pooled, large, r.rank+1)
			r.do(&core.Call{Kind: core.AllReduce, Send: v.buffer(), Recv: result.buffer()})
			v.free()
		})
		for range 3 {
			result.fill(0)
			g.replay(r.stream)
			result.is(3)
		}
		g.destroy()
	})
}

// torch frees its cache just before a capture, so a peer's mapping is often closed during one.
func TestCleaningUpLeavesACaptureAlone(t *testing.T) {
	t.Setenv("GOCCL_REGISTER_ALL", "1")
	job{processes: 2}.run(t, func(r *rank) {
		v, old, brief := r.vector(plain, large, 1), r.vector(plain, 16*large, 1), r.connect()
		time.Sleep(time.Duration(r.rank) * 300 * time.Millisecond) // so that rank 1 leads
		r.do(old.sum())
		r.must(brief.Do(r.Context(), r.onStream(v.sum())))
		old.is(2)
		if r.rank == 0 {
			r.barrier()
			old.free()
		}
		g := r.capture(func() {
			v.fill(3)
			if r.rank == 1 {
				r.barrier()
			}
			time.Sleep(500 * time.Millisecond)
			r.must(brief.Destroy())
			r.do(v.sum())
		})
		g.replay(r.stream)
		v.is(6)
		g.destroy()
	})
}

func TestDestroyWhileAGraphLives(t *testing.T) {
	job{processes: 2}.run(t, func(r *rank) {
		v := r.vector(plain, large, 1)
		g := r.capture(func() { r.do(v.sum()) })
		g.replay(r.stream)
		v.is(2)
		r.reconnect()
		r.do(v.sum())
		v.is(4)
		if r.rank == 0 { // Even a replay with no peer ends.
			r.wantTrap(func() { g.replay(r.stream) })
		}
	})
}
