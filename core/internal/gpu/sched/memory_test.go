package sched

import (
	"fmt"
	"os"
	"strings"
	"testing"
	"unsafe"

	"goccl/core/internal/call"
	"goccl/core/internal/config"
	"goccl/core/internal/cuda"
	"goccl/core/internal/gpu/conn"
	"goccl/core/internal/gpu/kernels"
	"goccl/core/internal/plan"
	"goccl/core/internal/reduce"
	"goccl/internal/align"
)

const gpusInHost = 8

func termsFor(ranks int, inHost conn.Path) *terms {
	cluster := plan.Cluster{Network: plan.TCP(100e9 / 8)}
	infos := make([]rankInfo, ranks)
	for rank := range infos {
		cluster.Hosts = append(cluster.Hosts, int32(rank/gpusInHost))
		infos[rank] = rankInfo{gpu: [16]byte{byte(rank), byte(rank >> 8)}, multiprocessors: 132, slowest: inHost, inHost: 1<<gpusInHost - 1}
		if info := &infos[rank]; inHost == conn.Peer {
			info.farthest, info.wholeLines, info.allNVLink, info.inHost = config.NVL, true, true, 0
		}
		infos[rank].places[0], infos[rank].orders = uint16(rank%gpusInHost), 1
	}
	return newTerms(infos, &Config{Cluster: cluster})
}

// memoryOf adds up a rank's connections and scratch memory, after calls of some kinds in every size.
func memoryOf(t *terms, rank int, inHost conn.Path, kinds []call.Kind) (onGPU, pinned int) {
	const creditBytes = int(unsafe.Sizeof(kernels.Credit{}))
	proxied := func(peer int) bool { return peer/gpusInHost != rank/gpusInHost }
	programs, keys, scratch, small := map[programKey]bool{}, map[conn.Key]bool{}, 0, 1
	for _, kind := range kinds {
		for i := range 2 * 28 {
			s := call.Signature{Kind: kind, Type: []reduce.Type{reduce.Float32, reduce.BFloat16}[i%2], CUDA: true}
			s.Count = 8 << (i / 2) / int64(s.Type.Size())
			load, _, multicast, _ := t.decide(&s)
			if key := (programKey{load.Shape, kernels.Widening(s.Type), multicast}); !programs[key] {
				programs[key] = true
				p := t.encode(&load, multicast, rank, proxied)
				scratch = max(scratch, p.lanes*p.scratchBytes)
				for _, key := range p.keys {
					if key.Sends && key.Readers != (conn.Readers{}) { // Its readers share one piece of memory.
						key.Peer = -1
					}
					keys[key] = true
				}
			}
		}
	}
	take := func(bytes int) {
		if bytes < cuda.Granule/2 {
			small += bytes
		} else {
			onGPU += align.Up(bytes, cuda.Granule)
		}
	}
	take(scratch)
	for key := range keys {
		take(key.PlacesBytes())
		switch {
		case inHost == conn.Host || proxied(key.Peer):
			pinned += key.Bytes() + creditBytes
		case key.Sends:
			take(creditBytes)
		default:
			take(key.Bytes())
		}
	}
	return onGPU + align.Up(small, cuda.Granule), pinned
}

func TestTheManualGivesTheMemoryOfConnections(t *testing.T) {
	manual, err := os.ReadFile("../../../../docs/reference/cuda.md")
	if err != nil {
		t.Fatal(err)
	}
	reducing := []call.Kind{call.AllReduce, call.AllGather, call.ReduceScatter}
	for _, row := range []struct {
		name   string
		ranks  int
		inHost conn.Path
	}{
		{"8 on one host, in peer memory", 8, conn.Peer}, {"8 on one host, without peer access", 8, conn.Host},
		{"64, on 8 hosts of 8", 64, conn.Peer}, {"1,024, on 128 hosts of 8", 1024, conn.Peer},
	} {
		terms, want := termsFor(row.ranks, row.inHost), "| "+row.name+" |"
		for _, kinds := range [][]call.Kind{reducing, {call.AllToAll}, append(reducing, call.AllToAll)} {
			var onGPU, pinned int
			for _, rank := range []int{0, 1, row.ranks - 1} {
				gpu, host := memoryOf(terms, rank, row.inHost, kinds)
				onGPU, pinned = max(onGPU, gpu), max(pinned, host)
			}
			want += fmt.Sprintf(" %d on the GPU", align.Units(onGPU, 1<<20))
			if pinned > 0 {
				want += fmt.Sprintf(", %d pinned", align.Units(pinned, 1<<20))
			}
			want += " |"
		}
		if !strings.Contains(string(manual), want) {
			t.Errorf("the manual lacks the row\n%s", want)
		}
	}
}

func TestAConnectionCoversALongLinkWithinABound(t *testing.T) {
	for roundTrip, least := range map[float64]int{0.1: 10e6, 10: 16 << 20} {
		cluster := plan.Cluster{Hosts: []int32{0, 1}, Network: plan.TCP(50e6)}
		cluster.Network.Latency = roundTrip / 2
		terms := newTerms([]rankInfo{{multiprocessors: 132, orders: 1}, {gpu: [16]byte{1}, multiprocessors: 132, orders: 1}}, &Config{Cluster: cluster})
		load, _, _, _ := terms.decide(&call.Signature{Kind: call.AllReduce, Type: reduce.Float32, Count: 1 << 26, CUDA: true})
		for _, key := range terms.encode(&load, false, 0, func(int) bool { return true }).keys {
			if data := key.Lanes * key.Depth * terms.tileBytes[kernels.Simple]; data < least || key.Bytes() > 64<<20 {
				t.Errorf("with a round trip of %v s: %+v", roundTrip, key)
			}
		}
	}
}
