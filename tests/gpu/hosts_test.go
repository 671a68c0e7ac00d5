//go:build gpu

package gpu

import (
	"fmt"
	"math/rand/v2"
	"os"
	"strconv"
	"testing"

	"goccl/core"
)

// onHosts is run, with so many processes on each pretend host.
func (j job) onHosts(t *testing.T, each int, body func(*rank)) {
	process, _ := strconv.Atoi(os.Getenv("TEST_PROCESS"))
	t.Setenv("NCCL_HOSTID", fmt.Sprint("host", process/each))
	t.Setenv("NCCL_SOCKET_IFNAME", "lo")
	j.onEveryGPU(t, body)
}

func TestHostsOfSeveralRanks(t *testing.T) {
	for name, c := range map[string]struct {
		job
		each int
	}{
		"2 hosts of 4 processes": {job{processes: 8, oneQueue: true}, 4},
		"3 hosts of 2 threads":   {job{processes: 3, threads: 2}, 1},
	} {
		t.Run(name, func(t *testing.T) {
			t.Setenv("NCCL_ALGO", "allreduce:hierarchical") // Ranks that take turns on one GPU would choose fewer hops.
			c.onHosts(t, c.each, func(r *rank) {
				const least, most = 1 << 20, 44 << 20 // The second fills each connection.
				w, shared := r.mirrored(memory(r.rank%int(memories)), 2*most+1<<16), rand.New(rand.NewPCG(1, 2))
				for _, kind := range []core.Kind{core.AllReduce, core.ReduceScatter, core.AllGather, core.AllToAll} {
					for i, how := range reductions {
						count, skew := least/how.t.Size()+shared.IntN(999), []int{0, how.t.Size(), 1 + r.rank}[i%3]
						if how == (reduction{core.BFloat16, core.Sum}) {
							count += (most - least) / how.t.Size()
						}
						if kind != core.AllReduce {
							count = count/r.size + 1
						}
						w.collective(kind, how, count, 0, skew)
					}
				}
				if r.logged(`collective=AllReduce algorithm="hierarchical`) == 0 || r.logged("algorithm=pxn") == 0 && r.logged("PXN=false") == 0 {
					t.Error("the ranks of a host did not act as one")
				}
			})
		})
	}
}

func TestHostsInARingOrATree(t *testing.T) {
	for algorithm, each := range map[string]int{"ring": 4, "tree": 3} {
		t.Run(algorithm, func(t *testing.T) {
			t.Setenv("NCCL_ALGO", algorithm+";allgather:ring;reducescatter:ring")
			t.Setenv("GOCCL_REPRODUCIBLE", "0")
			job{processes: 2 * each, oneQueue: true}.onHosts(t, each, func(r *rank) {
				const least, most = 1 << 20, 12 << 20
				w := r.mirrored(memory(r.rank%int(memories)), 2*most+1<<16)
				for _, kind := range []core.Kind{core.AllReduce, core.ReduceScatter, core.AllGather} {
					for i, how := range []reduction{{core.Int32, core.Sum}, {core.BFloat16, core.Max}, {core.Int8, core.Average}} {
						count := []int{least, most, least}[i]/how.t.Size() + 999
						if kind != core.AllReduce {
							count = count/r.size + 1
						}
						w.collective(kind, how, count, 0, []int{0, how.t.Size(), 1 + r.rank}[i])
					}
					if r.logged(fmt.Sprintf(`collective=%v algorithm=(ring|tree)`, kind)) == 0 {
						t.Errorf("%v took another path", kind)
					}
				}
			})
		})
	}
}

func TestHostsKill(t *testing.T) {
	job{processes: 4, victim: 2}.onHosts(t, 2, func(r *rank) {
		addr, _ := r.allocate(plain, 32<<20)
		all := onGPU(addr, 8<<20, core.Int32)
		for i := 0; r.Do(r.Context(), r.onStream(&core.Call{Kind: core.AllReduce, Send: all, Recv: all})) == nil; i++ {
			if i == 2 && r.rank == 1 { // while the others' kernels store to its memory
				die()
			}
			r.finishStream()
		}
		r.wantFailure(core.ErrRankLost, "rank 1 (host")
		r.wantHeld()
		r.Abort()
	})
}
