package gpu

import (
	"context"
	"slices"
	"testing"
	"time"
	"unsafe"

	"goccl/core/internal/call"
	"goccl/core/internal/fault"
	"goccl/core/internal/reduce"
)

var errStop = fault.New(fault.Aborted, "stop")

func TestRanksThatDisagree(t *testing.T) {
	with := func(c *call.Call, change func(*call.Call)) *call.Call { change(c); return c }
	splits := func(v vector, counts ...int) *call.Call {
		c := v.call(call.AllToAll, 0, 0)
		c.Count, c.In, c.Out = call.Uneven, call.Side{}, call.Side{}
		for i, count := range counts {
			c.In.List = append(c.In.List, v[10*i:][:count].side().First)
			c.Out.List = append(c.Out.List, v[50+10*i:][:count].side().First)
		}
		return c
	}
	for _, c := range []struct {
		make func(v vector, rank int) *call.Call
		want []string
	}{
		{func(v vector, r int) *call.Call { return v[:4+4*r].sum() }, []string{"count=4", "count=8"}},
		{func(v vector, r int) *call.Call { return v[:4*r].sum() }, []string{"count=0", "count=4"}},
		{func(v vector, r int) *call.Call {
			return with(v.sum(), func(c *call.Call) { c.Type = []reduce.Type{reduce.Int32, reduce.Float32}[r] })
		}, []string{"int32", "float32"}},
		{func(v vector, r int) *call.Call {
			return with(v.sum(), func(c *call.Call) { c.Op = []reduce.Op{reduce.Sum, reduce.Max}[r] })
		}, []string{"op=sum", "op=max"}},
		{func(v vector, r int) *call.Call { return v.call(call.Broadcast, r, 0) }, []string{"root=0", "root=1"}},
		{func(v vector, r int) *call.Call { return v.call(call.Broadcast, 1-r, 0) }, []string{"root=0", "root=1"}},
		{func(v vector, r int) *call.Call { return v.call(call.AllReduce+call.Kind(r), 0, 0) },
			[]string{"AllReduce(", "Broadcast("}},
		{func(v vector, r int) *call.Call { return v[:8-4*r].call(call.Send+call.Kind(r), 1-r, 0) },
			[]string{"Send(count=8", "Recv(count=4"}},
		{func(v vector, r int) *call.Call { return v[:4+4*r].call(call.Send+call.Kind(r), 1-r, 0) },
			[]string{"Send(count=4", "Recv(count=8"}},
		{func(v vector, r int) *call.Call { return v[:4+4*r].call(call.Gather, 0, 0) }, []string{"count=4", "count=8"}},
		{func(v vector, r int) *call.Call { return splits(v, 2, 3) }, []string{"count=2", "count=3"}},
	} {
		eitherMemory(t, func(t *testing.T, private bool) {
			w := newWorld(t, 2, true)
			w.each(w.connect(), func(r *rank) {
				v := r.vector(100, private, 1)
				_ = r.tryRun(c.make(v, r.rank))
				r.expect(v, 1)
				w.eventually("the rank fails", func() bool { return r.failure.Err() != nil })
				w.wantError(r.failure.Err(), fault.Mismatch, append(c.want, "rank 0:", "rank 1:")...)
			})
		})
	}
}

func TestDisagreementNeedsNoThirdRank(t *testing.T) {
	w := newWorld(t, 3, false)
	ranks := w.connect()
	ranks[0].run(ranks[0].vector(4, false, 0).sum())
	w.wantError(ranks[2].tryRun(ranks[2].vector(8, false, 0).sum()), fault.Mismatch, "rank 0:", "rank 2:")
}

func TestRanksOnDifferentGPUs(t *testing.T) {
	w := newWorld(t, 2, false)
	w.apps[1].UUID = 1
	ranks := w.connect()
	ranks[0].run(ranks[0].vector(4, false, 0).sum())
	err := ranks[1].tryRun(ranks[1].vector(4, false, 0).sum())
	w.wantError(err, fault.CUDA, "rank 0 and rank 1 are on different GPUs")
}

func TestBadArgumentsLeaveTheCommunicatorUsable(t *testing.T) {
	w := newWorld(t, 2, false)
	w.each(w.connect(), func(r *rank) {
		v := r.vector(10, false, 1)
		w.wantError(r.tryRun(v.sum(), make(vector, 10).sum()), fault.InvalidArgument, "send buffer", "not CUDA memory")
		overlong := v.sum()
		overlong.Out.First.Addr = unsafe.Pointer(&v[1])
		w.wantError(r.tryRun(overlong), fault.InvalidArgument, "receive buffer", "past the end")
		r.run(v.sum())
		r.expect(v, 2)
	})
}

func (r *rank) awaits(peers ...int) {
	r.w.Helper()
	r.w.eventually("the rank needs just those peers", func() bool {
		waiting := r.waiting(nil)
		return len(waiting) == 1 && slices.Equal(waiting[0].Peers, peers)
	})
}

func TestWaitingNamesTheRanksStillNeeded(t *testing.T) {
	w := newWorld(t, 3, false)
	ranks := w.connect()
	sum := func(r *rank) { r.run(r.vector(4, false, 0).sum()) }
	sum(ranks[0])
	ranks[0].awaits(1, 2)
	resume := ranks[1].Hold(ranks[1].stream)
	sum(ranks[1])
	ranks[0].awaits(2)
	sum(ranks[2])
	ranks[0].awaits(1, 2) // one that is not ready, and the leader
	ranks[1].awaits(2)
	ranks[2].awaits(1)
	resume()
	ranks[0].Finish(ranks[0].stream)
	ranks[0].run(ranks[0].vector(4, false, 0).recv(2, 0))
	ranks[0].awaits(2)
	ranks[0].fail(errStop)
}

func TestAbortReleasesAnUnmatchedCall(t *testing.T) {
	eitherMemory(t, func(t *testing.T, private bool) {
		w := newWorld(t, 2, true)
		r := w.connect()[0]
		v := r.vector(large, private, 1)
		op := r.start(v.sum())
		time.AfterFunc(10*time.Millisecond, func() { r.failAlone(errStop) })
		_ = op.Join(uintptr(r.stream))
		r.expect(v, 1)
		w.wantError(op.Wait(t.Context()), fault.Aborted)
		w.wantError(r.tryRun(v.sum()), fault.Aborted)
	})
}

// Rank 0 aborts after rank 1 has enqueued the kernel, and frees its buffer.
func TestAbortStopsAnEnqueuedKernel(t *testing.T) {
	w := newWorld(t, 2, false)
	ranks := w.connect()
	mine, theirs := ranks[0].vector(10, false, 1), ranks[1].vector(10, false, 1)
	resume := ranks[1].Hold(ranks[1].stream)
	ranks[0].run(mine.sum())
	op := ranks[1].start(theirs.sum())
	ranks[0].failAlone(errStop)
	ranks[0].Finish(ranks[0].stream)
	resume()
	w.eventually("rank 1's stream is held", ranks[1].Holds.Holding)
	// Rank 1 is not told. It must not take the call for done, and must fail by itself.
	w.eventually("rank 1 fails", func() bool { ranks[1].waiting(nil); return op.Done() })
	w.wantError(op.Wait(t.Context()), fault.Aborted, "rank 0")
	ranks[1].expect(theirs, 1)
	mine.is(t, 1)
}

// The leader's stream has reached the refused kernel, and the rank has not been told.
func TestALeaderLearnsOfAnAbortWhenItAsks(t *testing.T) {
	w := newWorld(t, 2, false)
	ranks := w.connect()
	resume := ranks[1].Hold(ranks[1].stream)
	ranks[0].run(ranks[0].vector(10, false, 1).sum())
	ranks[1].run(ranks[1].vector(10, false, 1).sum())
	ranks[0].failAlone(errStop)
	ranks[0].Finish(ranks[0].stream)
	resume()
	w.eventually("rank 1's stream is held", ranks[1].Holds.Holding)
	ranks[1].check()
	w.wantError(ranks[1].Err(), fault.Aborted, "rank 0")
}

func TestAbortAfterTheLastCallHarmsNoOne(t *testing.T) {
	w := newWorld(t, 3, false)
	w.each(w.connect(), func(r *rank) {
		v := r.vector(large, false, 1)
		r.run(v.sum())
		r.expect(v, 3)
		if r.rank == 0 {
			r.failAlone(errStop)
			return
		}
		w.eventually("rank 0 aborts", r.peers[0].AbortFinished)
		r.run(v.call(call.Send+call.Kind(r.rank-1), 3-r.rank, 0))
		r.expect(v, 3)
	})
}

func TestAContextEndsABlockedRun(t *testing.T) {
	w := newWorld(t, 2, false)
	r := w.connect()[0]
	ctx, cancel := context.WithTimeout(t.Context(), 5*time.Millisecond)
	defer cancel()
	w.wantError(runGroup(ctx, r.requests([]*call.Call{r.vector(large, true, 0).sum()})), fault.Timeout)
	w.wantError(r.failure.Err(), fault.Timeout)
}

func TestMemoryOfAnExitedRank(t *testing.T) {
	w := newWorld(t, 2, false)
	ranks := w.connect()
	ranks[0].run(ranks[0].vector(10, false, 1).sum())
	w.eventually("rank 0 is ready", ranks[0].ready)
	ranks[0].kill()
	op := ranks[1].start(ranks[1].vector(10, false, 1).sum())
	w.wantError(op.Wait(t.Context()), fault.CUDA, "cannot map the CUDA memory of rank 0")
}

// A rank dies at some point of a busy loop. Meanwhile another communicator of the survivors shares their pools.
func TestDeathAtAnyMoment(t *testing.T) {
	eitherMemory(t, func(t *testing.T, private bool) {
		for delay := range 8 {
			w := newWorld(t, 3, delay%2 == 0)
			ranks, survivors := w.connect(), w.connect(0, 1)
			go func() {
				w.eventually("the loop runs", func() bool { return ranks[2].History().Until > 1 })
				time.Sleep(time.Duration(delay) * 700 * time.Microsecond)
				ranks[2].kill()
				ranks[0].fail(fault.New(fault.RankLost, "rank 2 exited"))
			}()
			w.each(ranks, func(r *rank) {
				v := r.vector(large, private, 0)
				for i := int32(0); r.failure.Err() == nil; i++ {
					r.Do(r.stream, func() { v.fill(i) })
					err := r.tryRun(v.sum())
					r.Finish(r.stream)
					if err == nil && r.failure.Err() == nil && r.rank != 2 {
						v.is(t, 3*i)
					}
				}
				if r.rank != 2 {
					other := survivors[r.rank]
					v.fill(4)
					other.run(v.sum())
					other.expect(v, 8)
				}
			})
		}
	})
}
