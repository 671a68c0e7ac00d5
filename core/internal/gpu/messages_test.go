package gpu

import (
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"goccl/core/internal/call"
	"goccl/core/internal/cuda/cudatest"
	"goccl/core/internal/fault"
	"goccl/core/internal/gpu/kernels"
)

const huge = 1_300_000 // elements that are more than any connection holds

func TestAGroupOfMessagesIsOneLaunch(t *testing.T) {
	everyLayout(t, func(t *testing.T, l layout) {
		b := l.connect(t)
		b.each(b.ranks, func(r *rank) {
			for _, count := range []int{0, 5, kernels.SmallBytes / 4, kernels.SmallBytes/4 + 1, large} {
				var calls []*call.Call
				var got []vector
				for peer := range r.peers {
					for i := range 5 { // Messages with one tag keep their order.
						got = append(got, r.vector(count+1, true, -1)[:count])
						sent := r.vector(count+1, true, int32(100*peer+5*r.rank+i))[:count]
						calls = append(calls, sent.send(peer, 0), got[len(got)-1].recv(peer, 0))
					}
				}
				before := r.Launches()
				r.run(calls...)
				if launches := r.Launches() - before; count == large && l.gpus == nil && l.threads == nil && launches != 1 {
					t.Errorf("rank %d made %d launches", r.rank, launches)
				}
				for i, v := range got {
					r.expect(v, int32(100*r.rank+i))
					v[count:][:1].is(t, -1)
				}
			}
		})
	})
}

// All streams share a queue, so a kernel that waits for one message must move the other.
func TestLargeMessagesWithReversedTags(t *testing.T) {
	everyLayout(t, func(t *testing.T, l layout) {
		b := l.connect(t)
		last := len(b.ranks) - 1
		b.each([]*rank{b.ranks[0], b.ranks[last]}, func(r *rank) {
			if r.rank == 0 {
				r.join(r.start(r.vector(huge, true, 70).send(last, 7)), r.start(r.vector(huge, true, 30).send(last, 3)))
				r.Finish(r.stream)
				return
			}
			first, second := r.vector(huge, true, 0), r.vector(huge, true, 0)
			r.run(first.recv(0, 3))
			r.run(second.recv(0, 7))
			r.expect(first, 30)
			r.expect(second, 70)
		})
	})
}

func TestRandomMessagesOnEveryPath(t *testing.T) {
	type message struct{ from, to, tag, count int }
	everyLayout(t, func(t *testing.T, l layout) {
		b := l.connect(t)
		rng := rand.New(rand.NewPCG(uint64(len(l.name)), 2))
		var messages []message
		for range 60 {
			messages = append(messages, message{rng.IntN(len(b.ranks)), rng.IntN(len(b.ranks)), rng.IntN(3), 1 + rng.IntN(1<<rng.IntN(17))})
		}
		b.each(b.ranks, func(r *rank) {
			// Each rank makes its calls by another order of tags, which keeps the order within each tag.
			rng := rand.New(rand.NewPCG(uint64(r.rank), 3))
			got := map[int]vector{}
			var started []*ops
			for _, tag := range rng.Perm(3) {
				for i, m := range messages {
					if m.tag == tag && m.from == r.rank {
						started = append(started, r.start(r.vector(m.count, true, int32(i)).send(m.to, tag)))
					}
					if m.tag == tag && m.to == r.rank {
						got[i] = r.vector(m.count, true, -1)
						started = append(started, r.start(got[i].recv(m.from, tag)))
					}
				}
			}
			rng.Shuffle(len(started), func(i, j int) { started[i], started[j] = started[j], started[i] })
			r.join(started...)
			for i, v := range got {
				r.expect(v, int32(i))
			}
			r.Finish(r.stream)
		})
	})
}

func TestStartedMessagesMoveWithNoJoin(t *testing.T) {
	everyLayout(t, func(t *testing.T, l layout) {
		b := l.connect(t)
		sender, receiver := b.ranks[0], b.ranks[len(b.ranks)-1]
		got := receiver.vector(huge, true, 0)
		receive := receiver.start(got.recv(0, 0))
		b.still("the receive waits", func() bool { return !receive.Done() })
		send := sender.start(sender.vector(huge, true, 9).send(receiver.rank, 0))
		b.eventually("both are done", func() bool { return send.Done() && receive.Done() })
		got.is(t, 9)
	})
}

// Rank 0 starts a receive on one communicator and a send on another. Rank 1 needs the second before it does its part in the first.
func TestMessagesOfTwoCommunicatorsInOppositeOrders(t *testing.T) {
	everyLayout(t, func(t *testing.T, l layout) {
		b := l.connect(t)
		other := b.connectPeers(l.threads...)
		b.each(b.ranks[:2], func(r *rank) {
			second := other[r.rank]
			second.stream = r.stream
			for i := range int32(3) {
				mine, got := r.vector(large, true, i), r.vector(large, true, -1)
				if r.rank == 0 {
					r.join(r.start(got.recv(1, 0)), second.start(mine.send(1, 0)))
				} else {
					second.run(got.recv(0, 0))
					r.run(got.send(0, 0))
				}
				r.expect(got, i)
			}
		})
	})
}

func TestACollectiveMovesStartedMessages(t *testing.T) {
	everyLayout(t, func(t *testing.T, l layout) {
		b := l.connect(t).start()
		b.each(b.ranks, func(r *rank) {
			for range 2 { // The first time, the messages have no connection yet.
				sum, data := r.vector(10, true, 1), r.vector(huge, true, int32(r.rank))
				var started []*ops
				if r.rank == 0 {
					started = append(started, r.start(data.send(1, 0)))
				} else if r.rank == 1 {
					r.run(data.recv(0, 0))
				}
				r.run(sum.sum())
				r.join(started...)
				r.expect(sum, int32(r.Size))
				r.expect(data, []int32{0, 0, 2, 3}[r.rank])
			}
		})
	})
}

// Rank 1 needs rank 0's message before it replays. Rank 0's only queue is held up by its own replay, so nothing else can move that.
func TestAReplayMovesStartedMessages(t *testing.T) {
	for name, count := range map[string]int{"small collective": 10, "large collective": large, "message": 0} {
		t.Run(name, func(t *testing.T) {
			everyLayout(t, func(t *testing.T, l layout) {
				if l.hostsWait() {
					return
				}
				b := l.connect(t).start()
				b.each(b.ranks, func(r *rank) {
					v, data := r.vector(max(count, 1), true, 1), r.vector(huge, true, 0)
					call, want := func() { r.run(v.sum()) }, int32(r.Size)
					if count == 0 {
						call, want = func() { r.run(v.send((r.rank+r.Size-1)%r.Size, 1), v.recv((r.rank+1)%r.Size, 1)) }, 1
					}
					var graph *cudatest.Graph
					for round := range int32(3) { // The first is eager, and makes the connections.
						r.Do(r.stream, func() { v.fill(1); data.fill(round + int32(r.rank)) })
						var started []*ops
						if r.rank == 0 {
							started = append(started, r.start(data.send(1, 0)))
						} else if r.rank == 1 {
							r.run(data.recv(0, 0))
						}
						if graph == nil {
							call()
						} else {
							graph.Replay(r.stream)
						}
						r.join(started...)
						r.expect(v, want)
						r.expect(data, round+[]int32{0, 0, 2, 3}[r.rank])
						if graph == nil {
							graph = r.capture(call)
						}
					}
					graph.Destroy()
				})
			})
		})
	}
}

func TestSmallSendsNeedNoReceiveOnAnyPath(t *testing.T) {
	everyLayout(t, func(t *testing.T, l layout) {
		b := l.connect(t)
		b.each(b.ranks[:2], func(r *rank) {
			const count = kernels.SmallLanes
			mine, got := r.vector(count, true, int32(r.rank)), r.vector(count, true, -1)
			for range 3 {
				for tag := range count {
					r.run(mine[tag:][:1].send(1-r.rank, tag))
				}
				for tag := count - 1; tag >= 0; tag-- {
					r.run(got[tag:][:1].recv(1-r.rank, tag))
				}
				r.expect(got, int32(1-r.rank))
			}
		})
	})
}

func TestManyTagsAtOnce(t *testing.T) {
	b := layout{hosts: []int32{0, 1}}.connect(t)
	b.each(b.ranks, func(r *rank) {
		v := r.vector(kernels.FewTags+40, true, int32(7*r.rank))
		var calls []*call.Call
		for tag := range v {
			calls = append(calls, v[tag:][:1].call(call.Recv-call.Kind(r.rank), 1-r.rank, tag))
		}
		if r.rank == 1 {
			slices.Reverse(calls)
		}
		r.run(calls...)
		r.expect(v, 7)
	})
}

func TestAGroupWithTooManyTagsIsRefused(t *testing.T) {
	r := newBox(t, 2).ranks[0]
	v := r.vector(1, true, 0)
	var calls []*call.Call
	for tag := range kernels.MaxTags + 1 {
		calls = append(calls, v.send(1, tag))
	}
	r.w.wantError(r.tryRun(calls...), fault.InvalidUsage, "1024 different tags")
}

func TestAMessageThatDoesNotFitItsReceive(t *testing.T) {
	everyLayout(t, func(t *testing.T, l layout) {
		for _, counts := range [][2]int{{4, 8}, {large, 8}, {8, large}, {large + 1, large}} {
			b := l.connect(t)
			b.each(b.ranks[:2], func(r *rank) {
				v := r.vector(large+1, true, int32(r.rank))
				r.start(v[:counts[r.rank]].call(call.Send+call.Kind(r.rank), 1-r.rank, 0))
				b.wantError(r.watch(), fault.Mismatch, "the count of a message", "rank 0: Send(", "rank 1: Recv(")
				r.expect(v, int32(r.rank))
			})
		}
	})
}

func TestALateSenderStillGetsPeerMemory(t *testing.T) {
	b := newBox(t, 3)
	b.each(b.ranks[:2], func(r *rank) {
		v := r.vector(large, true, int32(7*r.rank))
		time.Sleep(time.Duration(r.rank) * 300 * time.Millisecond)
		r.run(v.call(call.Recv-call.Kind(r.rank), 1-r.rank, 0))
		r.expect(v, 7)
	})
	if b.logs.FilterMessageSnippet("in peer memory").Len() != 2 {
		t.Errorf("the log is %v", b.logs.All())
	}
}

func TestACapturedMessageMustBeJoinedInItsCapture(t *testing.T) {
	b := newBox(t, 2)
	b.each(b.ranks, func(r *rank) {
		var op *ops
		graph := r.capture(func() { op = r.start(r.vector(large, true, 0).call(call.Send+call.Kind(r.rank), 1-r.rank, 0)) })
		defer graph.Destroy()
		b.wantError(op.Join(uintptr(r.stream)), fault.CUDA, "capture ended")
	})
}

// A large send is over once it is in the rings, so the small one that follows can arrive before the receiver has looked.
func TestASmallMessageDoesNotOvertakeALargeOneWithItsTag(t *testing.T) {
	everyLayout(t, func(t *testing.T, l layout) {
		b := l.connect(t)
		sender, receiver := b.ranks[0], b.ranks[len(b.ranks)-1]
		const justLarge = kernels.SmallBytes/4 + 1
		b.each([]*rank{sender, receiver}, func(r *rank) {
			for i := range int32(20) {
				first, second := r.vector(justLarge, true, -1), r.vector(4, true, -1)
				if r == sender {
					first.fill(i)
					second.fill(-i)
					r.run(first.send(receiver.rank, 0), second.send(receiver.rank, 0))
					r.Finish(r.stream)
				} else {
					r.run(first.recv(0, 0), second.recv(0, 0))
					r.expect(first, i)
					r.expect(second, -i)
				}
			}
		})
		// A receive that has met the wrong message says so in its report, which these unmatched ones take over.
		var receives []*ops
		for range 25 {
			receives = append(receives, receiver.start(receiver.vector(justLarge, true, 0).recv(0, 1)))
		}
		receiver.waiting(nil)
		b.still("the communicator works", func() bool { return receiver.failure.Err() == nil })
		b.each([]*rank{sender, receiver}, func(r *rank) {
			for _, receive := range receives {
				if r == sender {
					r.run(r.vector(justLarge, true, 0).send(receiver.rank, 1))
				} else {
					r.join(receive)
				}
			}
			r.Finish(r.stream)
		})
	})
}
