package core

import (
	"bytes"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"testing"
	"time"
)

func onOneHostAndMany(t *testing.T, test func(t *testing.T)) {
	for name, placement := range map[string]func(int) int{"one host": func(int) int { return 0 }, "hosts": func(rank int) int { return rank % 2 }} {
		t.Run(name, func(t *testing.T) {
			place(t, placement)
			test(t)
		})
	}
}

func windowsOf(t testing.TB, comms []*Comm, size func(rank int) int) ([]*Window, [][]byte) {
	windows, memory := make([]*Window, len(comms)), make([][]byte, len(comms))
	each(t, comms, func(c *Comm) (err error) {
		memory[c.Rank()] = make([]byte, size(c.Rank()))
		windows[c.Rank()], err = c.RegisterWindow(ctx, Slice(memory[c.Rank()]))
		return err
	})
	return windows, memory
}

func put(kind Kind, data []byte, to int, w *Window, offset int) *Call {
	return &Call{Kind: kind, Send: Slice(data), Root: to, Window: w, Offset: offset}
}

func waitSignal(from, count int) *Call { return &Call{Kind: WaitSignal, Root: from, Signals: count} }

// Each rank owns a part of every window, and overwrites pieces of it. The reference does the same with copy.
func TestASignalFollowsEveryEarlierPut(t *testing.T) {
	onOneHostAndMany(t, func(t *testing.T) {
		const size, part = 3, 600_000
		comms := connect(t, size)
		windows, memory := windowsOf(t, comms, func(int) int { return size * part })
		want := [size][size * part]byte{}
		for round := range 12 {
			var calls [size][]*Call
			rng := rand.NewChaCha8([32]byte{byte(round)})
			for from := range size {
				for random := rand.New(rng); len(calls[from]) < 30; {
					data, to := make([]byte, random.IntN(part>>random.IntN(20)+1)), random.IntN(size)
					offset := from*part + random.IntN(part-len(data)+1)
					_, _ = rng.Read(data)
					copy(want[to][offset:], data)
					calls[from] = append(calls[from], put(Put, data, to, windows[from], offset))
				}
				for peer := range size {
					calls[from] = append(calls[from], put(PutSignal, nil, peer, windows[from], 0), &Call{Kind: Signal, Root: peer})
				}
				for peer := range size {
					calls[from] = append(calls[from], waitSignal(peer, 2))
				}
			}
			each(t, comms, func(c *Comm) error {
				err := []func(*Comm, ...*Call) error{doAll, doGroup}[(round+c.Rank())%2](c, calls[c.Rank()]...)
				if err == nil && !bytes.Equal(memory[c.Rank()], want[c.Rank()][:]) {
					err = fmt.Errorf("round %d is wrong", round)
				}
				unfinished(c) // takes the engine's lock: the race detector cannot see that TCP orders the next puts after this read
				return err
			})
		}
		each(t, comms, (*Comm).Destroy)
	})
}

func TestALargePutNeedsNoCallOfItsTarget(t *testing.T) {
	onOneHostAndMany(t, func(t *testing.T) {
		comms, data := connect(t, 2), bytes.Repeat([]byte{7}, 48<<20)
		windows, memory := windowsOf(t, comms, func(rank int) int { return rank * len(data) })
		if err := errors.Join(comms[0].Do(ctx, put(PutSignal, data, 1, windows[0], 0)), comms[0].Destroy(),
			comms[1].Do(ctx, waitSignal(0, 1))); err != nil || !bytes.Equal(memory[1], data) {
			t.Error("the data differs, or", err)
		}
	})
}

func TestSignalsAreCountedByPeerAndTag(t *testing.T) {
	comms := connect(t, 3)
	signal := func(tag int) *Call { return &Call{Kind: Signal, Tag: tag} }
	wait := &Call{Kind: WaitSignal, Root: 1, Tag: 5, Signals: 3}
	work, err := comms[0].Start(wait)
	if err := errors.Join(err, doAll(comms[2], signal(5)), doAll(comms[1], signal(5), signal(5), signal(0)),
		doAll(comms[0], waitSignal(1, 1))); err != nil || work.Done() {
		t.Fatal("it took another's signal, or", err)
	}
	if err := errors.Join(doAll(comms[1], signal(5), signal(5), signal(5), signal(5)), work.Wait(ctx), comms[0].Do(ctx, wait)); err != nil {
		t.Fatal(err)
	}
	wait.Signals, wait.Timeout = 1, 100*time.Millisecond
	wantError(t, comms[0].Do(ctx, wait), ErrTimeout, "WaitSignal(count=1, from=1, tag=5)", "waiting for rank 1")
}

func TestABadPutLeavesTheCommunicatorUsable(t *testing.T) {
	comms, data := connect(t, 2), []byte{1, 2, 3, 4}
	windows, memory := windowsOf(t, comms, func(rank int) int { return 100 - 92*rank })
	foreign, _ := windowsOf(t, connect(t, 1), func(int) int { return 100 })
	closed, _ := windowsOf(t, comms, func(int) int { return 100 })
	closed[0].Deregister()
	for _, offset := range []int{-1, 5, 50, math.MaxInt} {
		wantError(t, comms[0].Do(ctx, put(Put, data, 1, windows[0], offset)), ErrInvalidArgument, "outside the window", "8 bytes on rank 1")
	}
	for _, w := range []*Window{nil, foreign[0], windows[1], closed[0]} {
		wantError(t, comms[0].Do(ctx, put(Put, data, 1, w, 0)), ErrInvalidArgument, "the window")
	}
	wantError(t, comms[0].Do(ctx, put(Put, data, 2, windows[0], 0)), ErrInvalidArgument, "peer 2")
	wantError(t, comms[0].Do(ctx, waitSignal(AnyRank, 1)), ErrInvalidArgument, "peer -1")
	wantError(t, comms[0].Do(ctx, waitSignal(1, -1)), ErrInvalidArgument, "signals")
	wantError(t, comms[0].Do(ctx, &Call{Kind: Signal, Send: CUDAMemory(nil, 0, Uint8)}), ErrInvalidUsage, "CUDA")
	if err := errors.Join(comms[0].Do(ctx, put(PutSignal, data, 1, windows[0], 4)), comms[1].Do(ctx, waitSignal(0, 1))); err != nil ||
		!slices.Equal(memory[1], []byte{0, 0, 0, 0, 1, 2, 3, 4}) {
		t.Error(memory[1], err)
	}
}

func TestAPutToOneselfMustNotOverlapItsTarget(t *testing.T) {
	comms := connect(t, 1)
	windows, memory := windowsOf(t, comms, func(int) int { return 12 })
	data := memory[0][4:8]
	copy(data, "abcd")
	for offset := range 9 {
		if err := comms[0].Do(ctx, put(PutSignal, data, 0, windows[0], offset)); offset%4 != 0 {
			wantError(t, err, ErrInvalidArgument, "overlaps its target")
		} else if err := errors.Join(err, comms[0].Do(ctx, waitSignal(0, 1))); err != nil {
			t.Fatal(err)
		}
	}
	if string(memory[0]) != "abcdabcdabcd" {
		t.Errorf("%q", memory[0])
	}
}

func TestAWindowOfAnUnknownTypeIsRefused(t *testing.T) {
	_, err := connect(t, 1)[0].RegisterWindow(ctx, HostMemory(nil, 0, 200))
	wantError(t, err, ErrInvalidArgument, "type 200")
}

func TestTheTargetChecksAPutToo(t *testing.T) {
	for words, spoil := range map[string]func(windows []*Window){
		"had deregistered it":         func(windows []*Window) { windows[1].Deregister() },
		"which has 8 bytes on rank 1": func(windows []*Window) { windows[0].sizes[1] = 100 },
	} {
		comms := connect(t, 2)
		windows, memory := windowsOf(t, comms, func(int) int { return 8 })
		spoil(windows)
		_ = comms[0].Do(ctx, put(PutSignal, []byte{1, 1, 1, 1}, 1, windows[0], min(windows[0].sizes[1]-4, 6)))
		wantError(t, comms[1].Do(ctx, waitSignal(0, 1)), ErrMismatch, words)
		if slices.Max(memory[1]) != 0 {
			t.Error("it wrote", memory[1])
		}
	}
}

func TestALostPeerEndsOneSidedCalls(t *testing.T) {
	onOneHostAndMany(t, func(t *testing.T) {
		comms := connect(t, 2)
		time.AfterFunc(20*time.Millisecond, comms[1].Abort)
		wantError(t, comms[0].Do(ctx, waitSignal(1, 1)), ErrRankLost, "rank 1 (host", "WaitSignal(")
		comms = connect(t, 2)
		time.AfterFunc(20*time.Millisecond, comms[1].Abort)
		_, err := comms[0].RegisterWindow(ctx, floats(1))
		wantError(t, err, ErrRankLost, "rank 1 (host", "registration")
	})
}

func TestWaitsForEachOthersSignalsAreACycle(t *testing.T) {
	comms := connect(t, 2)
	for _, err := range parallel(2, func(rank int) error {
		return comms[rank].Do(ctx, &Call{Kind: WaitSignal, Root: 1 - rank, Timeout: time.Second})
	}) {
		wantError(t, err, ErrTimeout, "in a cycle", "Send a signal before")
	}
}

// Round trips of eight bytes, by each way in turn.
func BenchmarkPutBesideSend(b *testing.B) {
	comms := connect(b, 2)
	windows, memory := windowsOf(b, comms, func(int) int { return 16 })
	var took [2][2]time.Duration // by rank and way
	each(b, comms, func(c *Comm) (err error) {
		own, peer := memory[c.Rank()], 1-c.Rank()
		ways := [2][2]*Call{
			{send(Slice(own[8:]), peer, 0), receive(Slice(own[:8]), peer, 0)},
			{put(PutSignal, own[8:], peer, windows[c.Rank()], 0), waitSignal(peer, 1)},
		}
		for turn := range 2 * b.N {
			start, calls := time.Now(), ways[turn%2]
			for i := 0; i < 100 && err == nil; i++ {
				err = doAll(c, calls[c.Rank()], calls[peer])
			}
			took[c.Rank()][turn%2] += time.Since(start)
		}
		return err
	})
	b.ReportMetric(took[0][1].Seconds()/took[0][0].Seconds(), "put/send")
}
