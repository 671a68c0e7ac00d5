package core

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"goccl/core/internal/cuda"
	"goccl/core/internal/gpu/sched"
	"goccl/core/internal/gpu/shared"
)

var railKinds = []Kind{AllReduce, ReduceScatter, AllGather, AllToAll}

// railTrial has random types and operators, and about so many bytes in its larger buffer.
func railTrial(rng *rand.Rand, kind Kind, n, bytes int) *trial {
	random := randomTrial(rng, n, 0)
	tr := &trial{kind: kind, typ: random.typ, op: random.op, inPlace: rng.IntN(2) == 0}
	if kind != AllReduce {
		bytes /= n
	}
	tr.fill(rng, n, slices.Repeat([]int{bytes/tr.typ.Size() + 1 + rng.IntN(99)}, n*n))
	return tr
}

func (tr *trial) onCards(t *testing.T, cards []onCard, seed int) {
	t.Helper()
	eachCard(t, cards, func(c onCard) error {
		made, memory, check := tr.lay(c.Rank())
		return errors.Join(c.moveToCard(made, memory, (seed+c.Rank())%3 == 0), check())
	})
}

func railsFrom(t *testing.T, bytes int) {
	before := shared.RailBytes
	shared.RailBytes = bytes
	t.Cleanup(func() { shared.RailBytes = before })
}

func TestRailsHaveTheHostsBits(t *testing.T) {
	railsFrom(t, 1)
	for _, job := range []struct {
		hosts   []int
		gpus    []byte
		threads []int
	}{
		{[]int{0, 0, 0, 0, 1, 1, 1, 1}, []byte{0, 0, 1, 2, 3, 3, 3, 3}, []int{1, 5, 6, 7}},
		{[]int{0, 0, 1, 1, 2, 2}, []byte{0, 1, 2, 2, 0, 3}, nil},
		{[]int{0, 0, 0, 0, 1, 1, 1, 1}, []byte{0, 1, 2, 3, 0, 0, 1, 1}, nil},
		{[]int{0, 0, 0, 1, 1, 1}, []byte{0, 1, 2, 0, 1, 2}, nil},
		{[]int{0, 0, 0}, []byte{0, 1, 1}, nil},
	} {
		t.Run(fmt.Sprint(job), func(t *testing.T) {
			n := len(job.hosts)
			cards, log := connectBox(t, nvswitchBox, cuda.ByNVLink, job.hosts, job.gpus, job.threads...)
			rng := rand.New(rand.NewPCG(uint64(n), uint64(job.gpus[2])))
			for i := range 40 {
				railTrial(rng, railKinds[i%len(railKinds)], n, rng.IntN(1<<rng.IntN(16))).onCards(t, cards, i)
			}
			if !strings.Contains(log(), "go by rail") {
				t.Errorf("it went the wrong way:\n%s", log())
			}
		})
	}
}

// These have more stretches than a box has slots.
func TestLongCallsByRail(t *testing.T) {
	railsFrom(t, 1)
	cards, _ := connectBox(t, nvswitchBox, cuda.ByNVLink, []int{0, 0, 1, 1}, []byte{0, 1, 2, 3})
	rng := rand.New(rand.NewPCG(7, 7))
	for i, kind := range railKinds {
		tr, count := &trial{kind: kind, typ: BFloat16, op: Average, inPlace: i%2 == 1}, 5<<20+77
		if kind != AllReduce {
			count /= 4
		}
		if kind == AllGather {
			count *= 2
		}
		tr.fill(rng, 4, slices.Repeat([]int{count}, 16))
		tr.onCards(t, cards, i)
	}
}

func TestJobsOnSeveralHostsTakeTheExpectedRoutes(t *testing.T) {
	inRows, gpus := []int{0, 0, 1, 1}, []byte{0, 3, 1, 2}
	for name, job := range map[string]struct {
		box, setting string
		reach        cuda.Reach
		hosts        []int
		railed       []Kind
		log          string
	}{
		"NVSwitch":       {nvswitchBox, "", cuda.ByNVLink, inRows, railKinds, "PXN=true"},
		"PXN disabled":   {nvswitchBox, "NCCL_PXN_DISABLE=1", cuda.ByNVLink, inRows, railKinds[:3], "PXN=false"},
		"PCIe":           {pcieBox, "", cuda.ByBus, inRows, railKinds[:3], "PXN=false"},
		"too far":        {pcieBox, "NCCL_P2P_LEVEL=NVL", cuda.ByBus, inRows, nil, "rank 2 to rank 3 is PIX"},
		"no peer access": {pcieBox, "", cuda.NoReach, inRows, nil, "has no access"},
		"disabled":       {nvswitchBox, "NCCL_P2P_DISABLE=1", cuda.ByNVLink, inRows, nil, ""},
		"flat":           {nvswitchBox, "NCCL_ALGO=allreduce:flat", cuda.ByNVLink, inRows, railKinds[1:], ""},
		"interleaved":    {nvswitchBox, "", cuda.ByNVLink, []int{0, 1, 0, 1}, nil, ""},
	} {
		t.Run(name, func(t *testing.T) {
			railsFrom(t, 1)
			if variable, value, ok := strings.Cut(job.setting, "="); ok {
				t.Setenv(variable, value)
			}
			cards, log := connectBox(t, job.box, job.reach, job.hosts, gpus)
			for i, kind := range railKinds {
				tr, count := &trial{kind: kind, typ: Int64}, 999
				if kind == AllToAll { // whose first part goes straight
					count += 64 << 10
				}
				tr.fill(rand.New(rand.NewPCG(1, 2)), 4, slices.Repeat([]int{count}, 16))
				before := strings.Count(log(), "along a rail")
				tr.onCards(t, cards, i)
				if strings.Count(log(), "along a rail") > before != slices.Contains(job.railed, kind) {
					t.Errorf("%v went the wrong way", kind)
				}
			}
			if !strings.Contains(log(), job.log) {
				t.Errorf("%q is missing from:\n%s", job.log, log())
			}
		})
	}
}

// Rank 0 alone cannot tell that the others' blocks are uneven.
func TestAnAllToAllThatIsEvenOnOneRank(t *testing.T) {
	railsFrom(t, 1)
	cards, log := connectBox(t, nvswitchBox, cuda.ByNVLink, []int{0, 0, 1, 1}, []byte{0, 1, 2, 3})
	tr, counts := &trial{kind: AllToAll, typ: Int64, uneven: true}, slices.Repeat([]int{140_000}, 16)
	counts[1*4+2] = 5
	tr.fill(rand.New(rand.NewPCG(1, 2)), 4, counts)
	tr.onCards(t, cards, 1)
	if strings.Contains(log(), "by rail") {
		t.Error("it went by rail")
	}
}

func connectRails(t *testing.T) []onCard {
	railsFrom(t, 1<<10)
	cards, _ := connectBox(t, nvswitchBox, cuda.ByNVLink, []int{0, 0, 1, 1}, []byte{0, 1, 2, 3})
	eachCard(t, cards, func(c onCard) error {
		data, buffer := c.ints(1000, 1)
		return errors.Join(c.Comm.Do(ctx, c.on(sum(buffer))), c.wantAll(data, 4))
	})
	return cards
}

// One rank at a time is late, so that the others get as far ahead as they can.
func TestCallsByRailDoNotWaitOnTheHost(t *testing.T) {
	cards := connectRails(t)
	var results [4][][]int32
	for i := range 4 {
		for rank, c := range cards {
			if rank == i {
				time.AfterFunc(time.Duration(i+1)*10*time.Millisecond, c.Hold(c.stream))
			}
			data, buffer := c.ints(5000, int32(i+1))
			results[rank] = append(results[rank], data)
			if c.Comm.Do(ctx, c.on(sum(buffer))) != nil {
				t.Fatal(c.Err())
			}
		}
	}
	eachCard(t, cards, func(c onCard) (err error) {
		for i, data := range results[c.Rank()] {
			err = errors.Join(err, c.wantAll(data, int32(4*(i+1))))
		}
		return err
	})
}

func TestCallsByRailThatDisagree(t *testing.T) {
	for _, other := range []int{8, 2000} { // The first does not go by rail.
		t.Run(fmt.Sprint(other), func(t *testing.T) {
			cards := connectRails(t)
			for _, err := range parallel(4, func(rank int) error {
				c := cards[rank]
				_, buffer := c.ints([]int{1000, other}[rank/2], 1)
				_ = c.Comm.Do(ctx, c.on(sum(buffer)))
				return c.heldFailure()
			}) {
				wantError(t, err, ErrMismatch, "at call 2\n", "AllReduce(count=1000,", fmt.Sprintf("AllReduce(count=%d,", other))
			}
		})
	}
}

func TestALostRankHoldsAStreamOnRails(t *testing.T) {
	cards := connectRails(t)
	c := cards[0]
	_, buffer := c.ints(1000, 1)
	if err := c.Comm.Do(ctx, c.on(sum(buffer))); err != nil || c.Idle(c.stream) {
		t.Fatal("the call ended by itself: ", err)
	}
	cards[1].Abort()
	wantError(t, c.heldFailure(), ErrRankLost, "rank 1 (host", "needs it for call 2, AllReduce")
}

// Rank 1 is late for its last read of rank 0's boxes, which rank 0's next call would overwrite.
func TestAnAbortSpoilsNoCallThatSucceeds(t *testing.T) {
	for kind, counts := range map[Kind][2]int{ReduceScatter: {4000, 1000}, AllGather: {1000, 4000}} {
		t.Run(kind.String(), func(t *testing.T) {
			cards := connectRails(t)
			enqueue := func(c onCard) {
				_, in := c.ints(counts[0], 1)
				_, out := c.ints(counts[1], 0)
				if err := c.Comm.Do(ctx, c.on(&Call{Kind: kind, Send: in, Recv: out})); err != nil {
					t.Fatal(err)
				}
			}
			cards[1].countdown.Store(2)
			for _, c := range cards {
				enqueue(c)
			}
			time.Sleep(30 * time.Millisecond)
			cards[0].members.Latch().Set(errors.New("aborted")) // as Abort does, while its news is still on the way
			cards[0].hooks().Abort()
			cards[0].gpu.ReleaseStreams()
			cards[0].Finish(cards[0].stream)
			(<-cards[1].resume)()
			time.AfterFunc(50*time.Millisecond, cards[0].Abort)
			wantError(t, cards[1].heldFailure(), ErrInternal, "aborted")
			for _, c := range cards {
				c.Abort()
			}
		})
	}
}

func TestAnAbortWhileThreadsSetUpRails(t *testing.T) {
	railsFrom(t, 1)
	for i := range 8 {
		t.Run(fmt.Sprint(i), func(t *testing.T) { // The clean-up checks that all is given back.
			cards, _ := connectBox(t, nvswitchBox, cuda.ByNVLink, []int{0, 0, 1, 1}, []byte{0, 0, 1, 1}, 1, 3)
			time.AfterFunc(time.Duration(i*i)*500*time.Microsecond, cards[i%4].Abort)
			parallel(4, func(rank int) (err error) {
				c := cards[rank]
				defer c.Abort()
				for _, buffer := c.ints(1000, 0); err == nil; {
					err = c.Comm.Do(ctx, c.on(sum(buffer)))
				}
				return err
			})
		})
	}
}

func TestRailsThatFailTheirTestAreGivenUp(t *testing.T) {
	defer func(limit time.Duration) { sched.SelfTestLimit = limit }(sched.SelfTestLimit)
	railsFrom(t, 1)
	for _, fault := range []string{"gave wrong data", "did not end"} {
		t.Run(fault, func(t *testing.T) {
			cards, log := connectBox(t, pcieBox, cuda.ByBus, []int{0, 0, 1, 1}, []byte{0, 3, 1, 2})
			cards[2].ReadsZeros = fault == "gave wrong data"
			if !cards[2].ReadsZeros {
				sched.SelfTestLimit = 100 * time.Millisecond
				cards[2].countdown.Store(1)
				go func() {
					for !strings.Contains(log(), fault) && t.Context().Err() == nil {
						time.Sleep(5 * time.Millisecond)
					}
					select {
					case resume := <-cards[2].resume:
						resume()
					case <-t.Context().Done(): // A slow machine was late before the probe.
					}
				}()
			}
			railTrial(rand.New(rand.NewPCG(1, 2)), AllGather, 4, 1000).onCards(t, cards, 0)
			if text := log(); strings.Contains(text, "along a rail") || !regexp.MustCompile("WARN each GPU will send its own data.*"+fault).MatchString(text) {
				t.Errorf("it did not fall back with a warning:\n%s", text)
			}
			for start := time.Now(); cards[0].GPUMemory() > 0; time.Sleep(5 * time.Millisecond) {
				if time.Since(start) > 30*time.Second {
					t.Fatal("the rails' memory was kept")
				}
			}
		})
	}
}
