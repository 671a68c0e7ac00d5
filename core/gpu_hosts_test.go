package core

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	"goccl/core/internal/cuda"
)

var trainingKinds = []Kind{AllReduce, ReduceScatter, AllGather, AllToAll}

// sizedTrial has random types and operators, and about so many bytes in its larger buffer.
func sizedTrial(rng *rand.Rand, kind Kind, n, bytes int) *trial {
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

func TestHostsOfSeveralGPUsHaveTheHostsBits(t *testing.T) {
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
			gpuRanks, log := connectBox(t, nvswitchBox, cuda.ByNVLink, job.hosts, job.gpus, job.threads...)
			rng := rand.New(rand.NewPCG(uint64(n), uint64(job.gpus[2])))
			for i := range 16 {
				sizedTrial(rng, trainingKinds[i%len(trainingKinds)], n, rng.IntN(1<<rng.IntN(16))).onGPUs(t, gpuRanks, i)
			}
			if !strings.Contains(log(), "use kernels over connections") {
				t.Errorf("it took the wrong path:\n%s", log())
			}
		})
	}
}

// These fill each connection several times.
func TestLongCallsBetweenHosts(t *testing.T) {
	gpuRanks, _ := connectBox(t, nvswitchBox, cuda.ByNVLink, []int{0, 0, 1, 1}, []byte{0, 1, 2, 3})
	rng := rand.New(rand.NewPCG(7, 7))
	for i, kind := range trainingKinds {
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

// Rank 0 alone cannot tell that the others' blocks are uneven.
func TestAnAllToAllThatIsEvenOnOneRank(t *testing.T) {
	gpuRanks, log := connectBox(t, nvswitchBox, cuda.ByNVLink, []int{0, 0, 1, 1}, []byte{0, 1, 2, 3})
	tr, counts := &trial{kind: AllToAll, typ: Int64, uneven: true}, slices.Repeat([]int{140_000}, 16)
	counts[1*4+2] = 5
	tr.fill(rand.New(rand.NewPCG(1, 2)), 4, counts)
	tr.onGPUs(t, gpuRanks, 1)
	if !strings.Contains(log(), "algorithm=pxn") {
		t.Error("it was not forwarded")
	}
}

func connectTwoByTwo(t *testing.T) []gpuRank {
	gpuRanks, _ := connectBox(t, nvswitchBox, cuda.ByNVLink, []int{0, 0, 1, 1}, []byte{0, 1, 2, 3})
	eachGPURank(t, gpuRanks, func(c gpuRank) error {
		data, buffer := c.ints(1000, 1)
		return errors.Join(c.Comm.Do(ctx, c.on(sum(buffer))), c.wantAll(data, 4))
	})
	return gpuRanks
}

// One rank at a time is late, so that the others get as far ahead as they can.
func TestCallsBetweenHostsDoNotWaitOnTheHost(t *testing.T) {
	gpuRanks := connectTwoByTwo(t)
	var results [4][][]int32
	for i := range 4 {
		for rank, c := range gpuRanks {
			if rank == i {
				time.AfterFunc(time.Duration(i+1)*10*time.Millisecond, c.Hold(c.stream))
			}
			data, buffer := c.ints(1000, int32(i+1))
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

func TestHostsThatDisagree(t *testing.T) {
	for _, other := range []int{8, 2000} { // The first takes another schedule.
		t.Run(fmt.Sprint(other), func(t *testing.T) {
			gpuRanks := connectTwoByTwo(t)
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

func TestALostNeighbourHoldsAStream(t *testing.T) {
	gpuRanks := connectTwoByTwo(t)
	c := gpuRanks[0]
	_, buffer := c.ints(1000, 1)
	if err := c.Comm.Do(ctx, c.on(sum(buffer))); err != nil || c.Idle(c.stream) {
		t.Fatal("the call ended by itself: ", err)
	}
	gpuRanks[1].Abort()
	wantError(t, c.heldFailure(), ErrRankLost, "rank 1 (host", "needs it for call 2, AllReduce")
}

func TestAnAbortWhileThreadsConnect(t *testing.T) {
	for i := range 8 {
		t.Run(fmt.Sprint(i), func(t *testing.T) { // The clean-up checks that all is given back.
			gpuRanks, _ := connectBox(t, nvswitchBox, cuda.ByNVLink, []int{0, 0, 1, 1}, []byte{0, 0, 1, 1}, 1, 3)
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
