//go:build gpu

package gpu

import (
	"errors"
	"fmt"
	"testing"
	"time"
	"unsafe"

	"goccl/core"
)

func TestRanksThatDisagree(t *testing.T) {
	job{processes: 2}.run(t, func(r *rank) {
		me, peer := r.rank, 1-r.rank
		for _, m := range mappedAndStaged {
			v := r.vector(m, 100, 1)
			four, splits := v.part(0, 4), core.Blocks(v.part(0, 2).buffer(), v.part(10, 3).buffer())
			typed := onGPU(v.addr, 4, []core.Type{core.Int32, core.Float32}[me])
			op, collective := []core.Op{core.Sum, core.Max}[me], []core.Kind{core.Broadcast, core.AllReduce}[me]
			message := []core.Kind{core.Send, core.Recv}[me]
			for _, c := range []struct {
				call *core.Call
				want []string
			}{
				{v.part(0, 4+4*me).sum(), []string{"count=4", "count=8"}},
				{v.part(0, 4*me).sum(), []string{"count=0", "count=4"}},
				{&core.Call{Kind: core.AllReduce, Send: typed, Recv: typed}, []string{"int32", "float32"}},
				{&core.Call{Kind: core.AllReduce, Send: four.buffer(), Recv: four.buffer(), Op: op},
					[]string{"op=sum", "op=max"}},
				{four.call(core.Broadcast, me, 0), []string{"root=0", "root=1"}},
				{four.call(core.Broadcast, peer, 0), []string{"root=0", "root=1"}},
				{four.call(collective, 0, 0), []string{"Broadcast(", "AllReduce("}},
				{v.part(0, 8-4*me).call(message, peer, 0), []string{"Send(count=8", "Recv(count=4"}},
				{v.part(0, 4+4*me).call(message, peer, 0), []string{"Send(count=4", "Recv(count=8"}},
				{&core.Call{Kind: core.AllToAll, Send: splits, Recv: splits}, []string{"count=2", "count=3"}},
			} {
				_ = r.Do(r.Context(), r.onStream(c.call))
				r.wantFailure(core.ErrMismatch, append(c.want, "rank 0:", "rank 1:")...)
				if c.call.Kind != core.Send { // A small one is complete without its receiver.
					r.wantHeld()
				}
				r.Revoke()
				v.is(1)
				r.reconnect()
			}
		}
	})
}

func TestBadArguments(t *testing.T) {
	job{processes: 2}.run(t, func(r *rank) {
		v, host := r.vector(plain, large, 1), make([]int32, 4)
		if !core.IsCUDA(unsafe.Pointer(v.addr)) || core.IsCUDA(unsafe.Pointer(&host[0])) {
			t.Error("IsCUDA is wrong")
		}
		for _, bad := range []vector{{r, uintptr(unsafe.Pointer(&host[0])), 4, nil}, v.part(1, large)} {
			if err := r.Do(r.Context(), r.onStream(bad.sum())); !errors.Is(err, core.ErrInvalidArgument) {
				t.Errorf("a bad buffer gave %v", err)
			}
		}
		r.do(v.sum())
		v.is(2)
	})
}

func TestAbort(t *testing.T) {
	eitherQueue(t, 2, func(r *rank) {
		for _, m := range mappedAndStaged {
			// A call that no peer joins.
			v := r.vector(m, large, 1)
			r.do(v.sum())
			v.is(2)
			if r.rank == 0 {
				time.AfterFunc(100*time.Millisecond, r.Abort)
				_ = r.Do(r.Context(), r.onStream(v.sum()))
				v.is(2)
				r.wantFailure(core.ErrAborted)
			}
			r.reconnect()

			// A call whose kernel is enqueued, behind a slow one. It must not run once rank 0 has gone on.
			r.do(v.part(0, 0).sum()) // Loading the kernels would wait for the slow one.
			r.finish()
			if r.rank == 0 {
				work := r.start(v.sum())
				r.barrier()
				r.barrier()
				r.Abort()
				if err := work.Wait(r.Context()); !errors.Is(err, core.ErrAborted) {
					r.Errorf("an aborted call gave %v", err)
				}
			} else {
				r.barrier()
				r.delay(400 * time.Millisecond)
				work := r.start(v.sum())
				r.barrier()
				if work.Wait(r.Context()) == nil {
					r.Error("a call that a peer aborted succeeded")
				}
				r.Revoke()
			}
			r.finish()
			r.reconnect()
			v.is(2)

			// Replays, before and after.
			g := r.capture(func() { r.do(v.sum()) })
			r.barrier()
			if r.rank == 0 {
				g.replay(r.stream)
				time.AfterFunc(100*time.Millisecond, r.Abort)
				g.replay(r.stream)
				v.is(2)
			}
			g.destroy()
			r.reconnect()
		}
	})
}

func TestKill(t *testing.T) {
	for i, c := range []struct {
		victim        int
		memory        memory
		during, graph bool
	}{{0, plain, false, false}, {2, plain, true, false}, {0, virtual, true, false}, {1, plain, true, true}} {
		t.Run(fmt.Sprint(i), func(t *testing.T) {
			job{processes: 3, victim: c.victim + 1}.run(t, func(r *rank) {
				const after = 200 * time.Millisecond
				v := r.vector(c.memory, 16*large, 0)
				step := func() { _ = r.Do(r.Context(), r.onStream(v.sum())) }
				step()
				if c.graph {
					g := r.capture(step)
					step = func() { g.replay(r.stream) }
				}
				r.finish()
				r.barrier()
				start := time.Now()
				if r.rank == c.victim {
					time.AfterFunc(after, die)
					if !c.during {
						time.Sleep(*patience)
					}
				}
				for i := 0; r.Err() == nil; i++ {
					v.fill(i)
					step()
					if r.finishStream() {
						v.part(v.count-10, 10).is(3 * i)
					}
				}
				r.wantFailure(core.ErrRankLost, fmt.Sprint("rank ", c.victim))
				r.Logf("note: rank %d had its error %v after the kill", r.rank, time.Since(start)-after)
				r.Revoke()
				v.fill(5)
				v.is(5)
			})
		})
	}
}
