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
	"goccl/core/internal/gpu"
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

func (tr *trial) onGPUs(t *testing.T, gpuRanks []gpuRank, seed int) {
	t.Helper()
	eachGPURank(t, gpuRanks, func(c gpuRank) error {
		made, memory, check := tr.lay(c.Rank())
		return errors.Join(c.moveToGPU(made, memory, (seed+c.Rank())%3 == 0), check())
	})
}

// alwaysRails has calls of any size go by rail.
var alwaysRails = gpu.Limits{RailBytes: 1}

func TestRailsHaveTheHostsBits(t *testing.T) {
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
			gpuRanks, log := connectBoxWith(t, alwaysRails, nvswitchBox, cuda.ByNVLink, job.hosts, job.gpus, job.threads...)
			rng := rand.New(rand.NewPCG(uint64(n), uint64(job.gpus[2])))
			for i := range 40 {
				railTrial(rng, railKinds[i%len(railKinds)], n, rng.IntN(1<<rng.IntN(16))).onGPUs(t, gpuRanks, i)
			}
			if !strings.Contains(log(), "go by rail") {
				t.Errorf("it took the wrong path:\n%s", log())
			}
		})
	}
}

// These have more stretches than a box has slots.
func TestLongCallsByRail(t *testing.T) {
	gpuRanks, _ := connectBoxWith(t, alwaysRails, nvswitchBox, cuda.ByNVLink, []int{0, 0, 1, 1}, []byte{0, 1, 2, 3})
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
		tr.onGPUs(t, gpuRanks, i)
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
			if variable, value, ok := strings.Cut(job.setting, "="); ok {
				t.Setenv(variable, value)
			}
			gpuRanks, log := connectBoxWith(t, alwaysRails, job.box, job.reach, job.hosts, gpus)
			for i, kind := range railKinds {
				tr, count := &trial{kind: kind, typ: Int64}, 999
				if kind == AllToAll { // whose first part goes straight
					count += 64 << 10
				}
				tr.fill(rand.New(rand.NewPCG(1, 2)), 4, slices.Repeat([]int{count}, 16))
				before := strings.Count(log(), "along a rail")
				tr.onGPUs(t, gpuRanks, i)
				if strings.Count(log(), "along a rail") > before != slices.Contains(job.railed, kind) {
					t.Errorf("%v took the wrong path", kind)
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
	gpuRanks, log := connectBoxWith(t, alwaysRails, nvswitchBox, cuda.ByNVLink, []int{0, 0, 1, 1}, []byte{0, 1, 2, 3})
	tr, counts := &trial{kind: AllToAll, typ: Int64, uneven: true}, slices.Repeat([]int{140_000}, 16)
	counts[1*4+2] = 5
	tr.fill(rand.New(rand.NewPCG(1, 2)), 4, counts)
	tr.onGPUs(t, gpuRanks, 1)
	if strings.Contains(log(), "by rail") {
		t.Error("it went by rail")
	}
}

func connectRails(t *testing.T) []gpuRank {
	gpuRanks, _ := connectBoxWith(t, gpu.Limits{RailBytes: 1 << 10}, nvswitchBox, cuda.ByNVLink, []int{0, 0, 1, 1}, []byte{0, 1, 2, 3})
	eachGPURank(t, gpuRanks, func(c gpuRank) error {
		data, buffer := c.ints(1000, 1)
		return errors.Join(c.Comm.Do(ctx, c.on(sum(buffer))), c.wantAll(data, 4))
	})
	return gpuRanks
}

// One rank at a time is late, so that the others get as far ahead as they can.
func TestCallsByRailDoNotWaitOnTheHost(t *testing.T) {
	gpuRanks := connectRails(t)
	var results [4][][]int32
	for i := range 4 {
		for rank, c := range gpuRanks {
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
	eachGPURank(t, gpuRanks, func(c gpuRank) (err error) {
		for i, data := range results[c.Rank()] {
			err = errors.Join(err, c.wantAll(data, int32(4*(i+1))))
		}
		return err
	})
}

func TestCallsByRailThatDisagree(t *testing.T) {
	for _, other := range []int{8, 2000} { // The first does not go by rail.
		t.Run(fmt.Sprint(other), func(t *testing.T) {
			gpuRanks := connectRails(t)
			for _, err := range parallel(4, func(rank int) error {
				c := gpuRanks[rank]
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
	gpuRanks := connectRails(t)
	c := gpuRanks[0]
	_, buffer := c.ints(1000, 1)
	if err := c.Comm.Do(ctx, c.on(sum(buffer))); err != nil || c.Idle(c.stream) {
		t.Fatal("the call ended by itself: ", err)
	}
	gpuRanks[1].Abort()
	wantError(t, c.heldFailure(), ErrRankLost, "rank 1 (host", "needs it for call 2, AllReduce")
}

// Rank 1 is late for its last read of rank 0's boxes, which rank 0's next call would overwrite.
func TestAnAbortSpoilsNoCallThatSucceeds(t *testing.T) {
	for kind, counts := range map[Kind][2]int{ReduceScatter: {4000, 1000}, AllGather: {1000, 4000}} {
		t.Run(kind.String(), func(t *testing.T) {
			gpuRanks := connectRails(t)
			enqueue := func(c gpuRank) {
				_, in := c.ints(counts[0], 1)
				_, out := c.ints(counts[1], 0)
				if err := c.Comm.Do(ctx, c.on(&Call{Kind: kind, Send: in, Recv: out})); err != nil {
					t.Fatal(err)
				}
			}
			gpuRanks[1].countdown.Store(2)
			for _, c := range gpuRanks {
				enqueue(c)
			}
			time.Sleep(30 * time.Millisecond)
			gpuRanks[0].members.Latch().Set(errors.New("aborted")) // as Abort does, before the other ranks have heard of it
			gpuRanks[0].hooks().Abort()
			gpuRanks[0].gpu.ReleaseStreams()
			gpuRanks[0].Finish(gpuRanks[0].stream)
			(<-gpuRanks[1].resume)()
			time.AfterFunc(50*time.Millisecond, gpuRanks[0].Abort)
			wantError(t, gpuRanks[1].heldFailure(), ErrInternal, "aborted")
			for _, c := range gpuRanks {
				c.Abort()
			}
		})
	}
}

func TestAnAbortWhileThreadsSetUpRails(t *testing.T) {
	for i := range 8 {
		t.Run(fmt.Sprint(i), func(t *testing.T) { // The clean-up checks that all is given back.
			gpuRanks, _ := connectBoxWith(t, alwaysRails, nvswitchBox, cuda.ByNVLink, []int{0, 0, 1, 1}, []byte{0, 0, 1, 1}, 1, 3)
			time.AfterFunc(time.Duration(i*i)*500*time.Microsecond, gpuRanks[i%4].Abort)
			parallel(4, func(rank int) (err error) {
				c := gpuRanks[rank]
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
	for _, fault := range []string{"gave wrong data", "did not end"} {
		t.Run(fault, func(t *testing.T) {
			limits := alwaysRails
			if fault == "did not end" {
				limits.SelfTest = 100 * time.Millisecond
			}
			gpuRanks, log := connectBoxWith(t, limits, pcieBox, cuda.ByBus, []int{0, 0, 1, 1}, []byte{0, 3, 1, 2})
			gpuRanks[2].ReadsZeros = fault == "gave wrong data"
			if !gpuRanks[2].ReadsZeros {
				gpuRanks[2].countdown.Store(1)
				go func() {
					for !strings.Contains(log(), fault) && t.Context().Err() == nil {
						time.Sleep(5 * time.Millisecond)
					}
					select {
					case resume := <-gpuRanks[2].resume:
						resume()
					case <-t.Context().Done(): // A slow machine was late before the probe.
					}
				}()
			}
			railTrial(rand.New(rand.NewPCG(1, 2)), AllGather, 4, 1000).onGPUs(t, gpuRanks, 0)
			if text := log(); strings.Contains(text, "along a rail") || !regexp.MustCompile("WARN each GPU will send its own data.*"+fault).MatchString(text) {
				t.Errorf("it did not fall back with a warning:\n%s", text)
			}
			for start := time.Now(); gpuRanks[0].GPUMemory() > 0; time.Sleep(5 * time.Millisecond) {
				if time.Since(start) > 30*time.Second {
					t.Fatal("the rails' memory was kept")
				}
			}
		})
	}
}
