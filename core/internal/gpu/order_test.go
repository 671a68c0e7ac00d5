package gpu

import (
	"context"
	"errors"
	"testing"
	"time"

	"goccl/core/internal/call"
	"goccl/core/internal/gpu/shared"
)

// One goroutine plays both processes, so any wait on the host would hang it.
func TestHostsDoNotWait(t *testing.T) {
	w := newWorld(t, 2, true)
	ranks := w.connect()
	var vectors []vector
	var resume []func()
	w.each(ranks[:1], func(*rank) {
		for _, r := range ranks {
			v, got, peer := r.vector(large, false, 1), r.vector(large, false, 0), 1-r.rank
			vectors, resume = append(vectors, got), append(resume, r.Hold(r.stream))
			for range 5 {
				r.run(v.sum())
				r.join(r.start(v.sum()))
				r.run(v.send(peer, 0), got.recv(peer, 0))
			}
		}
	})
	for i, r := range ranks {
		resume[i]()
		if r.Waits() != 0 {
			t.Errorf("rank %d waited for the GPU", i)
		}
	}
	for i, r := range ranks {
		r.expect(vectors[i], 1<<10)
	}
}

func TestCollectivesRunInOrderAcrossStreams(t *testing.T) {
	eitherMemory(t, func(t *testing.T, private bool) {
		w := newWorld(t, 2, false)
		w.each(w.connect(), func(r *rank) {
			v, delayed := r.vector(large, private, 0), r.Stream()
			resume := r.Hold(delayed)
			r.Do(delayed, func() { v.fill(int32(r.rank + 1)) })
			first, second := v.sum(), v.sum()
			first.Stream = uintptr(delayed)
			r.start(first)
			r.run(second)
			w.still("the second call waits for the first", func() bool { return !r.idle() })
			resume()
			r.expect(v, 6)
		})
	})
}

func TestBackPressure(t *testing.T) {
	w := newWorld(t, 2, true)
	ranks := w.connect()
	w.each(ranks, func(r *rank) {
		if r.rank == 1 {
			w.eventually("rank 0 is far ahead", func() bool { return ranks[0].History().Until == shared.MaxAhead })
			w.still("rank 0 is held back", func() bool { return ranks[0].History().Until == shared.MaxAhead })
		}
		v := r.vector(1, false, 0)
		for i := range int32(2*shared.MaxAhead + 10) {
			r.Do(r.stream, func() { v[0] = i })
			r.run(v.sum())
			r.Do(r.stream, func() { v.is(t, 2*i) })
		}
		r.Finish(r.stream)
	})
}

func TestOneThreadDrivesRanksThroughALongGroup(t *testing.T) {
	w := newWorld(t, 1, true)
	ranks := w.connect(0, 0)
	var group []groupCall
	var vectors []vector
	for _, r := range ranks {
		v := r.vector(shared.MaxAhead+5, false, 3)
		for i := range v {
			group = append(group, r.requests([]*call.Call{v[i : i+1].sum()})...)
		}
		vectors = append(vectors, v)
	}
	w.each(ranks[:1], func(*rank) { w.must(runGroup(t.Context(), group)) })
	for i, r := range ranks {
		r.expect(vectors[i], 6)
	}
}

func TestCommunicatorsInOppositeOrders(t *testing.T) {
	eitherMemory(t, func(t *testing.T, private bool) {
		w := newWorld(t, 2, true)
		x, y := w.connect(), w.connect()
		w.each(x, func(r *rank) {
			other := y[r.rank]
			other.stream = r.stream
			a, b := r.vector(large, private, 1), r.vector(large, private, 5)
			if r.rank == 0 {
				other.run(b.sum())
				r.run(a.sum())
			} else {
				w.eventually("rank 0 is ahead", func() bool { return hostsWait(t, private) || x[0].History().Until == 1 })
				r.join(r.start(a.sum()), other.start(b.sum()))
			}
			r.expect(a, 2)
			r.expect(b, 10)
		})
	})
}

func TestReceiveThenSendInOneQueue(t *testing.T) {
	eitherMemory(t, func(t *testing.T, private bool) {
		w := newWorld(t, 2, true)
		w.each(w.connect(), func(r *rank) {
			peer := 1 - r.rank
			for i := range int32(10) {
				mine, theirs := r.vector(large, private, i+int32(r.rank)), r.vector(large, private, -1)
				r.join(r.start(theirs.recv(peer, 0)), r.start(mine.send(peer, 0)))
				r.expect(theirs, i+int32(peer))
			}
		})
	})
}

func TestSmallSendsNeedNoReceiver(t *testing.T) {
	eitherMemory(t, func(t *testing.T, private bool) {
		w := newWorld(t, 2, true)
		w.each(w.connect(), func(r *rank) {
			peer := 1 - r.rank
			v := r.vector(shared.InlineBytes/4, private, int32(r.rank))
			time.AfterFunc(20*time.Millisecond, r.Hold(r.stream)) // so that the hosts fill every inline buffer
			for range 2*shared.InlineBuffers + 1 {
				r.run(v.send(peer, 0))
				r.run(v[:0].send(peer, 0))
				r.run(v.recv(peer, 0))
				r.run(v[:0].recv(peer, 0))
			}
			r.expect(v, int32(peer))
		})
	})
}

func TestMoreSmallSendsThanInlineBuffers(t *testing.T) {
	w := newWorld(t, 2, true)
	ranks := w.connect()
	sent, got := ranks[0].vector(2*shared.InlineBuffers, false, 6), ranks[1].vector(2*shared.InlineBuffers, false, 0)
	w.each(ranks[:1], func(*rank) {
		for i := range sent {
			ranks[0].start(sent[i:i+1].send(1, i))
		}
		for i := len(got) - 1; i >= 0; i-- {
			ranks[1].run(got[i:i+1].recv(0, i))
		}
		ranks[1].expect(got, 6)
	})
}

func TestSmallSendOutlivesItsSender(t *testing.T) {
	w := newWorld(t, 2, false)
	ranks := w.connect()
	w.must(ranks[0].start(ranks[0].vector(10, false, 7).send(1, 0)).Wait(t.Context()))
	ranks[0].Destroy()
	w.eventually("the sender has gone", ranks[0].unmapped.Load)
	got := ranks[1].vector(10, false, 0)
	ranks[1].run(got.recv(0, 0))
	ranks[1].expect(got, 7)
}

func TestTagsInAnotherOrder(t *testing.T) {
	eitherMemory(t, func(t *testing.T, private bool) {
		for _, count := range []int{10, large} {
			for first := range 2 {
				w := newWorld(t, 2, true)
				ranks := w.connect()
				w.each(ranks, func(r *rank) {
					if r.rank != first {
						w.eventually("the other rank is ahead", func() bool {
							last, _ := ranks[first].Last()
							return last.Tag == [2]int32{3, 7}[first] || hostsWait(t, private) && last.Tag != 0
						})
					}
					if r.rank == 0 {
						a, b := r.vector(count, private, 70).send(1, 7), r.vector(count, private, 30).send(1, 3)
						r.join(r.start(a), r.start(b))
						return
					}
					a, b := r.vector(count, private, 0), r.vector(count, private, 0)
					r.run(b.recv(0, 3))
					r.run(a.recv(0, 7))
					r.expect(a, 70)
					r.expect(b, 30)
				})
			}
		}
	})
}

func TestGroupOfMessagesToAllAndSelf(t *testing.T) {
	eitherMemory(t, func(t *testing.T, private bool) {
		w := newWorld(t, 3, true)
		w.each(w.connect(0, 1, 2, 0), func(r *rank) {
			for _, count := range []int{5, large} {
				var calls []*call.Call
				var got []vector
				for peer := range r.peers {
					for i := range 2 { // Messages with one tag keep their order.
						got = append(got, r.vector(count, private, -1))
						sent := r.vector(count, private, int32(100*peer+2*r.rank+i))
						calls = append(calls, sent.send(peer, 0), got[len(got)-1].recv(peer, 0))
					}
				}
				r.run(calls...)
				for i, v := range got {
					r.expect(v, int32(100*r.rank+i))
				}
			}
		})
	})
}

func TestUnjoinedCallsAdvance(t *testing.T) {
	eitherMemory(t, func(t *testing.T, private bool) {
		w := newWorld(t, 2, true)
		ranks := w.connect()
		got := ranks[1].vector(large, private, 0)
		op := ranks[1].start(got.recv(0, 0))
		ended, cancel := context.WithCancel(t.Context())
		cancel()
		if err := op.Wait(ended); !errors.Is(err, context.Canceled) || op.Done() {
			t.Errorf("a receive with no send: Wait gave %v, and Done %v", err, op.Done())
		}
		ranks[0].start(ranks[0].vector(large, private, 9).send(1, 0))
		w.eventually("the receive is done", op.Done)
		got.is(t, 9)
	})
}

func TestSteadyStateHoldsFewObjects(t *testing.T) {
	w := newWorld(t, 2, false)
	ranks := w.connect()
	w.each(ranks, func(r *rank) {
		v := r.vector(100, false, 0)
		r.run(v.sum())
		for range 3 * shared.SegmentSlots {
			r.run(v.sum())
			r.Finish(r.stream)
		}
		// A segment of cells, a gate, a marker, the holds' page, at most one mapping; the context, module and side stream.
		if objects := r.Objects(); objects > 8 {
			t.Errorf("rank %d holds %d objects of the driver", r.rank, objects)
		}
	})
}

// Rank 1's receive could wait only for a send that is stuck behind rank 0's receive, and would hide that from rank 2.
func TestATokenGoesRoundARing(t *testing.T) {
	w := newWorld(t, 3, true)
	w.each(w.connect(), func(r *rank) {
		token, got := r.vector(large, false, int32(r.rank+1)), r.vector(large, false, 0)
		previous, next := (r.rank+2)%3, (r.rank+1)%3
		time.Sleep(time.Duration(r.rank) * 50 * time.Millisecond)
		if r.rank == 2 {
			r.run(got.recv(previous, 0), token.send(next, 0))
		} else {
			r.run(got.recv(previous, 0))
			r.run(token.send(next, 0))
		}
		r.expect(got, int32(previous+1))
	})
}
