package chaos_test

import (
	"cmp"
	"fmt"
	"math"
	"math/rand/v2"
	"os"
	"slices"
	"sync/atomic"

	"goccl/core"
)

// A scenario is a job and a fault. The test and each of its ranks derive the same one from the seed.
type scenario struct {
	seed       uint64
	size       int
	transport  string
	hosts      []int   // by rank
	groups     [][]int // the first is the world
	steps      []step
	compresses bool
	servers    int // reducing ones, which every all-reduce then uses

	fault  string
	victim int
	phase  int // when the fault comes: 0 is joining, 1 making groups, then each step, and last destroying
	delay  int // microseconds after the victim enters that phase

	second, secondDelay int // a rank that is killed during recovery, or -1

	landed atomic.Bool // a reset or a flip has hit something
}

type step struct {
	kind               core.Kind // Send stands for a ring of sends and receives
	group, root, count int
	async              bool
	bits               int // of a quantized sum, whose elements are then the bits of float32
}

func pick[T any](r *rand.Rand, from ...T) T { return from[r.IntN(len(from))] }

// logUniform is from 0 to most.
func logUniform(r *rand.Rand, most float64) int { return int(math.Pow(most+1, r.Float64())) - 1 }

func newScenario(seed uint64) *scenario {
	r := rand.New(rand.NewPCG(seed, 0))
	s := &scenario{seed: seed, size: 2 + r.IntN(4), second: -1}
	s.fault = pick(r, "kill", "kill", "kill", "kill", "kill", "abort", "abort", "abort", "stop", "cut", "reset", "flip", "pull")
	s.fault = cmp.Or(os.Getenv("GOCCL_TEST_FAULT"), s.fault)
	s.transport = pick(r, "shm", "shm", "shm", "shm", "tcp", "tcp", "no shm", "tls", "libfabric")
	if s.fault == "cut" || s.isHarmless() {
		s.transport = "namespaces"
	}
	world := make([]int, s.size)
	for rank := range world {
		world[rank] = rank
		s.hosts = append(s.hosts, 0)
		if s.transport != "shm" && rank > 0 {
			s.hosts[rank] = pick(r, 1, r.IntN(3))
		}
	}
	if s.transport == "namespaces" {
		s.hosts[1] = 1
	}
	for s.groups = [][]int{world}; r.IntN(3) > 0 && len(s.groups) < 4; {
		s.groups = append(s.groups, r.Perm(s.size)[:2+r.IntN(s.size-1)])
	}
	for range 10 {
		group := r.IntN(len(s.groups))
		s.steps = append(s.steps, step{kind: core.AllReduce + core.Kind(r.IntN(10)), group: group, root: r.IntN(len(s.groups[group])),
			count: logUniform(r, 300_000), async: r.IntN(3) == 0})
	}
	last := len(s.steps) + 2
	s.victim, s.phase, s.delay = r.IntN(s.size), pick(r, 0, 1, last, 2+r.IntN(10), 2+r.IntN(10), 2+r.IntN(10), 2+r.IntN(10)), logUniform(r, 5000)
	if s.size > 2 && r.IntN(4) == 0 {
		s.second, s.secondDelay = (s.victim+1+r.IntN(s.size-1))%s.size, logUniform(r, 10_000)
	}
	if adapters != nil {
		adapters.reshape(s, r)
	} else {
		s.sendFewerBytes(r)
	}
	return s
}

// isHarmless reports whether every call must succeed in spite of the fault.
func (s *scenario) isHarmless() bool {
	return slices.Contains([]string{"none", "loss", "outage", "reset", "flip", "pull"}, s.fault) || s.hitsServers()
}

// checksNothing reports whether the ranks use the result of every call on a GPU without ever asking for an error.
func (s *scenario) checksNothing() bool { return newStream != nil && s.seed%3 == 0 }

func (s *scenario) String() string {
	return fmt.Sprintf("seed %d: %d ranks over %s on hosts %v with %d servers, groups %v; %s rank %d, %d µs into phase %d; second victim %d",
		s.seed, s.size, s.transport, s.hosts, s.servers, s.groups[1:], s.fault, s.victim, s.delay, s.phase, s.second)
}

// input is what a rank, numbered in the step's group, gives for one block.
func (s *scenario) input(at, rank, block int) []int32 {
	data, base := make([]int32, s.steps[at].count), int32(s.seed)+int32(1000003*at+7919*rank+104729*block)
	for i := range data {
		data[i] = base ^ int32(i*31)
		if s.steps[at].bits != 0 { // A block whose values are all equal loses nothing.
			data[i] = int32(math.Float32bits(float32((int(base) + i/128) % 1000)))
		}
	}
	return data
}

// model returns a rank's input for a step, and the output that it must get. It does not use goccl.
func (s *scenario) model(at, rank int) (send, want []int32) {
	st, n := s.steps[at], len(s.groups[s.steps[at].group])
	join := func(block func(i int) []int32) (all []int32) {
		for i := range n {
			all = append(all, block(i)...)
		}
		return all
	}
	total := func(block int) []int32 {
		sum := make([]int32, st.count)
		for other := range n {
			for i, value := range s.input(at, other, block) {
				if st.bits != 0 {
					sum[i] = int32(math.Float32bits(math.Float32frombits(uint32(sum[i])) + math.Float32frombits(uint32(value))))
				} else {
					sum[i] += value
				}
			}
		}
		return sum
	}
	send = s.input(at, rank, 0)
	if slices.Contains([]core.Kind{core.ReduceScatter, core.AllToAll, core.Scatter}, st.kind) {
		send = join(func(block int) []int32 { return s.input(at, rank, block) })
	}
	switch isRoot := rank == st.root; {
	case st.kind == core.AllReduce, st.kind == core.Reduce && isRoot:
		want = total(0)
	case st.kind == core.ReduceScatter:
		want = total(rank)
	case st.kind == core.AllGather, st.kind == core.Gather && isRoot:
		want = join(func(other int) []int32 { return s.input(at, other, 0) })
	case st.kind == core.AllToAll:
		want = join(func(other int) []int32 { return s.input(at, other, rank) })
	case st.kind == core.Broadcast:
		want = s.input(at, st.root, 0)
	case st.kind == core.Scatter:
		want = s.input(at, st.root, rank)
	case st.kind == core.Send:
		want = s.input(at, (rank+n-1)%n, 0)
	}
	return send, want
}
