package core

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"unsafe"

	"goccl/core/internal/config"
	"goccl/core/internal/cuda"
	"goccl/core/internal/topo"
)

// forceAlgorithm has reductions run a ring or a tree, which needs leave to change their order.
func forceAlgorithm(t *testing.T, algo string) {
	t.Setenv("NCCL_ALGO", algo)
	t.Setenv("GOCCL_REPRODUCIBLE", "0")
}

// The deterministic modes of vLLM and SGLang set NCCL_ALGO=allreduce:tree. The trials compare with the fixed order bit for bit.
func TestNamingARingOrATreeKeepsTheBitsOnEveryPath(t *testing.T) {
	floatTrials := func(ranks int) (trials []*trial) {
		rng := rand.New(rand.NewPCG(4, uint64(ranks)))
		for _, kind := range []Kind{AllReduce, ReduceScatter, Reduce} {
			for _, typ := range []Type{Float32, BFloat16} {
				tr := &trial{kind: kind, typ: typ, op: Sum}
				tr.fill(rng, ranks, slices.Repeat([]int{1500}, ranks*ranks))
				trials = append(trials, tr)
			}
		}
		return trials
	}
	for _, algo := range []string{"allreduce:tree", "ring"} {
		for path, hosts := range map[string][]int{"one host": {0, 0, 0, 0, 0}, "three hosts": {0, 0, 1, 1, 2}} {
			t.Run(algo+"/host memory on "+path, func(t *testing.T) {
				t.Setenv("NCCL_ALGO", algo)
				place(t, func(rank int) int { return hosts[rank] })
				comms := connect(t, len(hosts))
				for _, tr := range floatTrials(len(hosts)) {
					each(t, comms, tr.do)
				}
			})
		}
		for path, job := range map[string]struct {
			hosts []int
			gpus  []byte
		}{
			"peer kernels":    {[]int{0, 0, 0, 0}, []byte{0, 1, 2, 3}},
			"two hosts":       {[]int{0, 0, 0, 0, 1, 1, 1, 1}, []byte{0, 1, 2, 3, 0, 1, 2, 3}},
			"three on a host": {[]int{0, 0, 0, 1, 1, 1}, []byte{0, 1, 2, 0, 1, 2}},
		} {
			t.Run(algo+"/"+path, func(t *testing.T) {
				t.Setenv("NCCL_ALGO", algo)
				gpuRanks, _ := connectBox(t, nvswitchBox, cuda.ByNVLink, job.hosts, job.gpus)
				for i, tr := range floatTrials(len(job.hosts)) {
					tr.onGPUs(t, gpuRanks, i)
				}
			})
		}
	}
}

func TestChainsGiveRightResults(t *testing.T) {
	for _, job := range []struct {
		algorithm string
		hosts     []int
		gpus      []byte
	}{
		{"ring", []int{0, 0, 0, 0, 1, 1, 1, 1}, []byte{0, 1, 2, 3, 3, 3, 0, 1}},
		{"ring", []int{0, 0, 1, 1, 2, 2}, []byte{0, 1, 2, 2, 0, 3}},
		{"ring;allreduce:tree", []int{0, 0, 0, 1, 1, 1}, []byte{0, 1, 2, 0, 1, 2}},
		{"ring", []int{0, 0, 0}, []byte{0, 1, 1}},
	} {
		t.Run(fmt.Sprint(job), func(t *testing.T) {
			forceAlgorithm(t, job.algorithm)
			n := len(job.hosts)
			gpuRanks, log := connectBox(t, nvswitchBox, cuda.ByNVLink, job.hosts, job.gpus)
			rng := rand.New(rand.NewPCG(uint64(n), uint64(job.gpus[2])))
			for i := 0; i < 18; {
				tr := sizedTrial(rng, trainingKinds[i%3], n, rng.IntN(1<<rng.IntN(16)))
				if tr.op != PreMulSum && (tr.kind == AllGather || exactInAnyOrder(tr)) {
					launches := func() int { return strings.Count(log(), "algorithm=ring") + strings.Count(log(), "algorithm=tree") }
					before := launches()
					tr.onGPUs(t, gpuRanks, i)
					if i < 3 && launches() == before {
						t.Errorf("%v took the wrong path:\n%s", tr, log())
					}
					i++
				}
			}
		})
	}
}

// These fill each connection several times, and the last tile is short.
func TestLongCallsByChain(t *testing.T) {
	forceAlgorithm(t, "ring")
	gpuRanks, _ := connectBox(t, nvswitchBox, cuda.ByNVLink, []int{0, 0, 0, 1, 1, 1}, []byte{0, 1, 2, 1, 2, 3})
	rng := rand.New(rand.NewPCG(7, 7))
	for i, count := range []int{13<<17 + 77, 9<<16 + 77, 9<<16 + 77} {
		tr := &trial{kind: trainingKinds[i], typ: Int64, op: Average, inPlace: i != 1}
		tr.fill(rng, 6, slices.Repeat([]int{count}, 36))
		tr.onGPUs(t, gpuRanks, i)
	}
}

func TestAJobOnTwoHostsFollowsThePlannedChains(t *testing.T) {
	forceAlgorithm(t, "ring")
	box := strings.Replace(pcieBox, "</cpu>", `<nic><net name="eth"/></nic></cpu>`, 1)
	m, err := topo.Parse(box)
	if err != nil {
		t.Fatal(err)
	}
	channels, err := m.Route(2, config.Routing{PeerLevel: config.PXB})
	if err != nil || fmt.Sprint(channels[0].Ring) != "[GPU0 GPU3 GPU1 GPU2]" {
		t.Fatal(channels, err)
	}
	gpuRanks, log := connectBox(t, box, cuda.ByBus, []int{0, 0, 0, 0, 1, 1, 1, 1}, []byte{0, 1, 2, 3, 0, 1, 2, 3})
	warmed(t, gpuRanks, 100_000)
	for i, channel := range channels[:2] {
		var want []int
		for _, name := range slices.Concat(channel.Ring, channel.Ring) {
			want = append(want, int(name[len(name)-1]-'0')+len(want)/4*4)
		}
		if line := fmt.Sprintf("ring %d: %d", i, want); !strings.Contains(log(), line) {
			t.Errorf("%q is missing from:\n%s", line, log())
		}
	}
	if made := strings.Count(log(), "connected to rank"); made > 2*2*len(gpuRanks) {
		t.Errorf("two rings have %d ends of connections", made)
	}
}

// An average must not overflow on the way.
func TestChainsOfNarrowFloats(t *testing.T) {
	forceAlgorithm(t, "ring")
	gpuRanks, _ := connectBox(t, nvswitchBox, cuda.ByNVLink, []int{0, 0, 0, 0, 1, 1, 1, 1}, []byte{0, 1, 2, 3, 0, 1, 2, 3})
	const one, eight, largest = 0x3c00, 0x4800, 0x7bff
	eachGPURank(t, gpuRanks, func(c gpuRank) (err error) {
		for _, made := range []struct {
			op       Op
			in, want uint16
		}{{Sum, one, eight}, {Average, largest, largest}} {
			values := unsafe.Slice((*uint16)(unsafe.Pointer(&c.Malloc(2*999, true)[0])), 999)
			copy(values, slices.Repeat([]uint16{made.in}, 999))
			buffer := CUDAMemory(unsafe.Pointer(&values[0]), 999, Float16)
			err = errors.Join(err, c.Comm.Do(ctx, c.on(&Call{Kind: AllReduce, Op: made.op, Send: buffer, Recv: buffer})))
			c.Finish(c.stream)
			if slices.ContainsFunc(values, func(v uint16) bool { return v != made.want }) {
				t.Errorf("rank %d has %x for %v", c.Rank(), values, made.op)
			}
		}
		return err
	})
}
