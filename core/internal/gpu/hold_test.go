package gpu

import (
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"

	"goccl/core/internal/call"
	"goccl/core/internal/gpu/hold"
)

// failingCall enqueues a call on rank 0's stream that rank 1 never completes. It returns what makes the call fail.
type failingCall func(w *world, ranks []*rank) (fail func())

// failingCalls has a case for each place where a stream can leave a failed call.
var failingCalls = map[string]failingCall{
	"a wait for the leader": waitsAlone(func(r *rank) { r.run(r.vector(large, false, 1).sum()) }),
	"a bounced output":      waitsAlone(func(r *rank) { r.run(r.vector(5000, true, 1).sum()) }),
	"a small bounced output": waitsAlone(func(r *rank) {
		r.run(r.vector(10, true, 1).recv(1, 0))
	}),
	"a started receive": waitsAlone(func(r *rank) { r.join(r.start(r.vector(10, true, 1).recv(1, 0))) }),
	"a join on another stream": waitsAlone(func(r *rank) {
		c, other := r.vector(10, true, 1).recv(1, 0), r.Stream()
		c.Stream = uintptr(other)
		op := r.start(c)
		r.w.must(op.Join(uintptr(other)))
		r.join(op)
	}),
	"a started collective": waitsAlone(func(r *rank) {
		c := r.vector(10, false, 1).sum()
		c.Stream = uintptr(r.Stream())
		r.join(r.start(c))
	}),
	"a replay": func(w *world, ranks []*rank) func() {
		graphs, _ := capturedSums(w, ranks)
		graphs[0].Replay(ranks[0].stream)
		return func() { ranks[0].fail(errStop) }
	},
	"the leader's one kernel":    leadsALateRank(10, false),
	"the leader's three kernels": leadsALateRank(large, false),
	"the leader's rounds":        leadsALateRank(large, true),
	"a call after the failure": func(_ *world, ranks []*rank) func() {
		r := ranks[0]
		r.fail(errStop)
		c := r.vector(10, false, 1).sum()
		if r.tryRun(c) == nil {
			r.w.Error("a call succeeded after the failure")
		}
		r.HoldStream(c, r.stream)
		return func() {}
	},
}

func waitsAlone(enqueue func(*rank)) failingCall {
	return func(_ *world, ranks []*rank) func() {
		enqueue(ranks[0])
		return func() { ranks[0].fail(errStop) }
	}
}

// leadsALateRank has rank 1 make the call, and fail before its stream gets there.
func leadsALateRank(count int, private bool) failingCall {
	return func(w *world, ranks []*rank) func() {
		w.Cleanup(ranks[1].Hold(ranks[1].stream))
		ranks[1].start(ranks[1].vector(count, private, 1).sum())
		ranks[0].run(ranks[0].vector(count, private, 1).sum())
		return func() { ranks[1].fail(errStop) }
	}
}

// onEveryPath gives test a rank whose stream has a failed call, and behind it work that sets ran. Prepare comes before the failure.
func onEveryPath(t *testing.T, limit time.Duration, prepare func(*rank), test func(r *rank, ran *atomic.Bool, logs *observer.ObservedLogs)) {
	for name, enqueue := range failingCalls {
		for _, path := range []string{"shared GPU", "peers"} {
			if path == "peers" && strings.Contains(name, "leader's") {
				continue
			}
			t.Run(path+"/"+name, func(t *testing.T) {
				var (
					w     *world
					ranks []*rank
				)
				if path == "peers" {
					b := newBox(t, 2)
					w, ranks = b.world, b.ranks
				} else {
					w = newWorld(t, 2, false)
					ranks = w.connect()
				}
				r := ranks[0]
				core, logs := observer.New(zap.ErrorLevel)
				r.Holds, r.OneQueue = hold.New(limit, zap.New(core)), false
				r.keepsHolding.Store(true)
				w.each(ranks, func(r *rank) { r.run(&call.Call{Signature: call.Signature{Kind: call.Barrier}}) })
				w.each(ranks, func(r *rank) { r.Finish(r.stream) })

				fail, ran := enqueue(w, ranks), new(atomic.Bool)
				r.Do(r.stream, func() { ran.Store(true) })
				prepare(r)
				fail()
				test(r, ran, logs)
			})
		}
	}
}

func TestAFailedCallHoldsItsStreamUntilItIsReleased(t *testing.T) {
	onEveryPath(t, patience, func(*rank) {}, func(r *rank, ran *atomic.Bool, logs *observer.ObservedLogs) {
		r.w.eventually("a kernel holds the stream", r.Holds.Holding)
		r.w.still("the work behind the call has not run", func() bool { return !ran.Load() })
		r.ReleaseStreams()
		r.w.eventually("that work runs", ran.Load)
		if r.Faulted() || logs.Len() > 0 {
			r.w.Errorf("the context was faulted: %v", logs.All())
		}
	})
}

func wantTrap(r *rank, ran *atomic.Bool, logs *observer.ObservedLogs, why string) {
	r.w.Helper()
	r.w.eventually("the context is faulted", r.Faulted)
	if ran.Load() {
		r.w.Error("work ran behind the failed call")
	}
	if logs.FilterMessageSnippet(why).FilterMessageSnippet("The cause: stop").Len() != 1 {
		r.w.Errorf("the log does not explain the fault: %v", logs.All())
	}
}

func TestAStreamThatNobodyReleasesTraps(t *testing.T) {
	onEveryPath(t, 10*time.Millisecond, func(*rank) {}, func(r *rank, ran *atomic.Bool, logs *observer.ObservedLogs) {
		wantTrap(r, ran, logs, "has held its stream for 10ms")
	})
}

func TestACallThatMustTrapDoesSoDespiteARelease(t *testing.T) {
	trapAll := func(r *rank) { r.Holds.TrapFirst(r.Holds.Calls()) }
	onEveryPath(t, patience, trapAll, func(r *rank, ran *atomic.Bool, logs *observer.ObservedLogs) {
		r.w.eventually("the rank fails", r.Aborted)
		r.ReleaseStreams()
		wantTrap(r, ran, logs, "enqueued work behind a failed call")
	})
}

func TestOnlyTheCallsThatWereNamedTrap(t *testing.T) {
	w := newWorld(t, 2, false)
	ranks := w.connect()
	r := ranks[0]
	r.keepsHolding.Store(true)
	w.each(ranks, func(r *rank) {
		v := r.vector(10, true, 1)
		r.run(v.sum())
		r.expect(v, 2)
	})
	r.Holds.TrapFirst(r.Holds.Calls())
	v := r.vector(10, true, 1)
	r.run(v.sum())
	r.fail(errStop)
	w.eventually("a kernel holds the stream", r.Holds.Holding)
	r.ReleaseStreams()
	r.expect(v, 1)
	if r.Faulted() || r.Holds.TrapFirst(r.Holds.Calls()) {
		t.Error("the later call trapped, or could still be made to")
	}
}

// Rank 0's stream is late to leave a call that is done, and its communicator fails meanwhile.
func TestACallThatSucceededHoldsNothing(t *testing.T) {
	w := newWorld(t, 2, false)
	ranks := w.connect()
	r := ranks[0]
	r.keepsHolding.Store(true)
	v := r.vector(10, false, 1)
	op := r.start(v.sum())
	resume := r.Hold(r.stream)
	r.join(op)
	r.Holds.TrapFirst(r.Holds.Calls())
	ranks[1].run(ranks[1].vector(10, false, 1).sum())
	w.eventually("the call is done", op.Done)
	r.fail(errStop)
	resume()
	r.expect(v, 2)
	if r.Faulted() {
		t.Error("the context was faulted")
	}
}

func TestAReleaseCoversOnlyTheReplaysBeforeIt(t *testing.T) {
	for _, path := range []string{"shared GPU", "peers"} {
		t.Run(path, func(t *testing.T) {
			w := newWorld(t, 2, false)
			ranks := w.connect()
			if path == "peers" {
				b := newBox(t, 2).start()
				w, ranks = b.world, b.ranks
			}
			graphs, _ := capturedSums(w, ranks)
			r := ranks[0]
			r.keepsHolding.Store(true)
			var ran atomic.Int32
			replay := func() {
				graphs[0].Replay(r.stream)
				r.Do(r.stream, func() { ran.Add(1) })
			}
			resume := r.Hold(r.stream)
			replay()
			replay()
			r.failAlone(errStop)
			r.ReleaseStreams()
			replay()
			resume()
			w.eventually("the context is faulted", r.Faulted)
			if ran.Load() != 2 {
				t.Errorf("the work behind %d replays ran, want 2", ran.Load())
			}
		})
	}
}
