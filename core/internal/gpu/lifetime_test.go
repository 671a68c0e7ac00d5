package gpu

import (
	"runtime"
	"testing"

	"goccl/core/internal/call"
	"goccl/core/internal/cuda"
	"goccl/core/internal/cuda/cudatest"
	"goccl/core/internal/fault"
)

// capture stays on one thread, as CUDA requires.
func (r *rank) capture(record func(), others ...cuda.Stream) *cudatest.Graph {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	return r.Capture(r.stream, record, others...)
}

func TestFreedMemoryIsUnmapped(t *testing.T) {
	const bytes = 4 * large
	w := newWorld(t, 2, true)
	w.each(w.connect(), func(r *rank) {
		for i := range int32(60) {
			v := r.vector(large, false, i) // usually at the address of the last
			r.run(v.sum())
			r.expect(v, 2*i)
			r.Release(v.bytes())
			if held := w.gpu.Allocated(); held > 5*bytes {
				t.Errorf("after %d rounds, %d buffers are held", i, held/bytes)
			}
		}
	})
	w.eventually("all is unmapped", func() bool { return w.gpu.Allocated() < bytes })
}

func TestNothingIsUnmappedWhileAStreamWaits(t *testing.T) {
	w := newWorld(t, 2, true)
	ranks, brief := w.connect(), w.connect()
	freed, v := ranks[0].vector(large, false, 1), ranks[1].vector(large, false, 1)
	ranks[0].run(freed.sum())
	ranks[1].run(v.sum())
	brief[1].run(v[:1].send(0, 0))
	ranks[1].run(v.sum()) // waits for rank 0
	ranks[0].Release(freed.bytes())
	brief[1].Destroy()
	w.eventually("rank 0 retracts", func() bool { return ranks[0].Header.Retracted.Load() > 0 })
	ranks[1].Device().SweepNow()
	ranks[1].run(v.sum())
	if ranks[1].Waits() != 0 || brief[1].unmapped.Load() {
		t.Error("rank 1 freed something while its stream waited")
	}
	fresh := ranks[0].vector(large, false, 0)
	ranks[0].run(fresh.sum())
	ranks[0].run(fresh.sum())
	ranks[0].expect(fresh, 4)
}

func TestCommunicatorsShareOnePool(t *testing.T) {
	w := newWorld(t, 2, false)
	var comms [][]*rank
	for range 10 {
		comms = append(comms, w.connect())
	}
	w.each(comms[0], func(r *rank) {
		v := r.vector(10*large, true, 1)
		var started []*ops
		for i := range comms {
			i = []int{i, len(comms) - 1 - i}[r.rank]
			started = append(started, comms[i][r.rank].start(v[i*large:][:large].sum()))
		}
		r.join(started...)
		r.expect(v, 2)
	})
	if added := w.gpu.Allocated() - 2*4*10*large; added > 2*(smallLimits.Pool+1024) {
		t.Errorf("two processes hold %d bytes", added)
	}
}

func TestCapturedMessagesAndStreams(t *testing.T) {
	eitherMemory(t, func(t *testing.T, private bool) {
		w := newWorld(t, 2, true)
		w.each(w.connect(), func(r *rank) {
			mine, theirs, peer, other := r.vector(large, private, 0), r.vector(large, private, 0), 1-r.rank, r.Stream()
			graph := r.capture(func() {
				r.join(r.start(theirs.recv(peer, 0)), r.start(mine.send(peer, 0)))
				sum := theirs.sum()
				sum.Stream = uintptr(other)
				r.join(r.start(sum))
			}, other)
			defer graph.Destroy()
			if !r.Active() {
				t.Error("a communicator with a graph is not busy")
			}
			for i := range int32(10) {
				r.Do(r.stream, func() { mine.fill(i + int32(r.rank)) })
				graph.Replay(r.stream)
				r.expect(theirs, 2*i+1)
			}
		})
	})
}

func TestGraphsReplayedAtOnceShareAPool(t *testing.T) {
	w := newWorld(t, 2, false)
	x, y := w.connect(), w.connect()
	w.each(x, func(r *rank) {
		var graphs []*cudatest.Graph
		var vectors []vector
		both := []*rank{r, y[r.rank]}
		for i, r := range both {
			v := r.vector(large, true, int32(1+i))
			w.eventually("rank 1 can lead", func() bool { return r.rank == 0 || r.peers[0].History().Until == 1 })
			graphs, vectors = append(graphs, r.capture(func() { r.run(v.sum()) })), append(vectors, v)
		}
		for range 10 {
			for i, r := range both {
				graphs[i].Replay(r.stream)
			}
		}
		for i, r := range both {
			r.expect(vectors[i], int32(1+i)<<10)
			graphs[i].Destroy()
		}
	})
}

func TestSlotsOfDestroyedGraphsAreReused(t *testing.T) {
	w := newWorld(t, 2, false)
	w.each(w.connect(), func(r *rank) {
		v := r.vector(10, false, 1)
		for range 15 {
			graph := r.capture(func() { r.run(v.sum()) })
			graph.Replay(r.stream)
			graph.Destroy()
			r.run(v.sum())
			r.Synchronize()
		}
		r.expect(v, 1<<30)
		if slots := r.Header.Ranks[r.rank].Slots.Load(); slots > 6 {
			t.Errorf("rank %d has used %d slots", r.rank, slots)
		}
		w.eventually("no graph is left", func() bool { return !r.Active() })
	})
}

func capturedSums(w *world, ranks []*rank) (graphs []*cudatest.Graph, vectors []vector) {
	for _, r := range ranks {
		v := r.vector(10, false, 1)
		graphs, vectors = append(graphs, r.capture(func() { r.run(v.sum()) })), append(vectors, v)
		w.Cleanup(graphs[r.rank].Destroy)
	}
	return graphs, vectors
}

func TestTheMonitorSeesReplays(t *testing.T) {
	w := newWorld(t, 2, false)
	ranks := w.connect()
	graphs, vectors := capturedSums(w, ranks)
	r := ranks[0]
	if waiting := r.waiting(nil); len(waiting) != 0 {
		t.Errorf("a graph that is not running waits: %v", waiting)
	}
	graphs[0].Replay(r.stream)
	r.awaits(1)
	first := r.waiting(nil)[0].ID
	graphs[1].Replay(ranks[1].stream)
	r.expect(vectors[0], 2)
	graphs[0].Replay(r.stream)
	r.awaits(1)
	if second := r.waiting(nil)[0].ID; second == first || second != r.waiting(nil)[0].ID {
		t.Error("each replay must have one id of its own")
	}
	r.fail(errStop)
	r.expect(vectors[0], 2)
}

func TestCloseWhileAGraphLives(t *testing.T) {
	w := newWorld(t, 2, false)
	ranks := w.connect()
	graphs, vectors := capturedSums(w, ranks)
	for i, r := range ranks {
		resume := r.Hold(r.stream)
		graphs[i].Replay(r.stream)
		r.Destroy()
		resume()
	}
	ranks[0].expect(vectors[0], 2)
	graphs[0].Replay(ranks[0].stream) // alone, and with no monitor
	ranks[0].Do(ranks[0].stream, func() { t.Error("work ran behind a replay that had no peer") })
	w.eventually("the context is faulted", ranks[0].Faulted)
}

func TestCapturedOnOneRankOnly(t *testing.T) {
	w := newWorld(t, 2, false)
	ranks := w.connect()
	capturedSums(w, ranks[:1])
	w.wantError(ranks[1].tryRun(ranks[1].vector(10, false, 0).sum()), fault.Mismatch, "graph capture")
}

func TestStagedCallMustBeJoinedInItsCapture(t *testing.T) {
	w := newWorld(t, 2, false)
	r := w.connect()[0]
	var op *ops
	graph := r.capture(func() { op = r.start(r.vector(10, true, 0).call(call.Recv, 1, 0)) })
	defer graph.Destroy()
	w.wantError(op.Join(uintptr(r.stream)), fault.CUDA, "capture ended")
}
