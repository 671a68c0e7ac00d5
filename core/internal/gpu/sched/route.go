package sched

import (
	"bytes"
	"cmp"
	"slices"
	"time"

	"github.com/pkg/errors"

	"goccl/core/internal/config"
	"goccl/core/internal/cuda"
	"goccl/core/internal/gpu/kernels"
	"goccl/core/internal/plan"
	"goccl/core/internal/topo"
	"goccl/internal/align"
)

// Config is what an executor needs beside its Comm.
type Config struct {
	Options
	TopologyFile  string
	SelfTestLimit time.Duration // from when all ranks are ready to launch the self-test
}

// Options are the user's settings. Rank 0's apply, except that the tightest of all ranks' bounds on channels and on distance do.
type Options struct {
	config.Peers
	Level    config.Level
	Rules    plan.Rules
	FlagBits int // that count messages; 16 if zero. Tests take fewer, so that flags wrap around soon.
}

const usualChannels, mostChannels = 36, 64

// PeerInfo is what the choice of routes needs to know of a rank. It holds no pointer, so ranks can share it.
type PeerInfo struct {
	Options
	GPU     cuda.Properties
	reaches [MaxRanks]cuda.Reach
}

// QueryPeerAccess asks the driver about the paths to all ranks' GPUs.
func (f *PeerInfo) QueryPeerAccess(own cuda.Context, gpus [][16]byte) (err error) {
	for rank, gpu := range gpus {
		if gpu != f.GPU.UUID && err == nil {
			f.reaches[rank], err = own.Reach(gpu)
		}
	}
	return err
}

// Chains are the rails' paths inside a host: by place, the places from that one on. They hold no pointer.
type Chains [MaxRanks][MaxRanks]uint8

// Rails returns the longest path between the GPUs of some ranks in a row, and their chains. It fails unless every pair may
// reach each other's memory.
func Rails(topologyFile string, ranks []PeerInfo, firstRank int) (farthest config.Level, chains Chains, _ error) {
	gpus := among(topologyFile, ranks)
	r, err := findRoute(gpus, ranks, firstRank)
	if err == nil {
		copyPaths(chains[:], gpus.Chains(true))
	}
	return r.farthest, chains, err
}

func copyPaths(to [][MaxRanks]uint8, paths [][]int) {
	for i, path := range paths {
		for place, rank := range path {
			to[i][place] = uint8(rank)
		}
	}
}

// route is what rank 0 decides for all.
type route struct {
	farthest        config.Level
	wholeLines      bool // a warp's 128-byte store arrives whole
	fewest, most    int  // channels
	rings           [kernels.MaxPrograms][MaxRanks]uint8
	ringCount, size int
}

func (r *route) ring(i int) []uint8 { return r.rings[i][:r.size] }

func busID(gpu *cuda.Properties) string { return string(bytes.TrimRight(gpu.BusID[:], "\x00")) }

func discover(file string, ranks []PeerInfo) *topo.Machine {
	var gpus []topo.GPUInfo
	for i := range ranks {
		gpus = append(gpus, topo.GPUInfo{BusID: topo.BusID(busID(&ranks[i].GPU))})
	}
	m, err := topo.Discover(file, gpus)
	if err != nil { // A broken file had its warning when the communicator was made.
		return topo.Probe("/sys", gpus)
	}
	return m
}

func among(file string, ranks []PeerInfo) topo.GPUs {
	var busIDs []string
	for i := range ranks {
		busIDs = append(busIDs, busID(&ranks[i].GPU))
	}
	return discover(file, ranks).Among(busIDs, func(a, b int) bool { return ranks[a].reaches[b] == cuda.ByNVLink })
}

// findRoute fails unless every pair of ranks may reach each other's memory.
func findRoute(gpus topo.GPUs, ranks []PeerInfo, firstRank int) (route, error) {
	allowed := config.SYS
	for i := range ranks {
		allowed = min(allowed, ranks[i].Level)
	}
	rings := gpus.Rings(true, kernels.MaxPrograms)
	r := route{wholeLines: true, ringCount: len(rings), size: len(ranks)}
	for a := range ranks {
		for b := range ranks {
			level := gpus.Level(a, b)
			switch {
			case ranks[a].GPU.UUID == ranks[b].GPU.UUID:
				continue
			case ranks[a].reaches[b] == cuda.NoReach || level == config.LOC: // as between two MIG instances
				return r, errors.Errorf("the GPU of rank %d has no access to that of rank %d", firstRank+a, firstRank+b)
			case level > allowed:
				return r, errors.Errorf("the path from rank %d to rank %d is %v, and NCCL_P2P_LEVEL is %v",
					firstRank+a, firstRank+b, level, allowed)
			}
			r.farthest = max(r.farthest, level)
			r.wholeLines = r.wholeLines && level == config.NVL && ranks[a].reaches[b] != cuda.ByBus && ranks[a].GPU.SM == ranks[b].GPU.SM
		}
	}
	copyPaths(r.rings[:], rings)
	r.fewest, r.most = countChannels(ranks)
	return r, nil
}

// countChannels leaves two thirds of a GPU to compute, unless the user asks for more. A block fills a multiprocessor,
// and all of a call's blocks must be able to run at once.
func countChannels(ranks []PeerInfo) (fewest, most int) {
	usual, limit := usualChannels, mostChannels
	for i := range ranks {
		own := &ranks[i]
		sharers := len(slices.DeleteFunc(slices.Clone(ranks), func(f PeerInfo) bool { return f.GPU.UUID != own.GPU.UUID }))
		usual, fewest = min(usual, own.GPU.Multiprocessors/3), max(fewest, own.MinChannels)
		limit = min(limit, own.GPU.Multiprocessors/sharers, cmp.Or(own.MaxChannels, limit))
	}
	most = max(min(max(usual, fewest), limit), 1)
	return max(min(fewest, most), 1), most
}

// arenaLayout returns the layout and the size of an arena. The self-test's memory comes last.
func arenaLayout(ranks, channels int) (l kernels.Layout, bytes int) {
	const onePass = 8 * kernels.PeerThreads // the bytes of LL that a block takes at once
	l.CellBytes = uint32(min(kernels.StagingBytes/ranks/128*128, 16<<10))
	l.SlotBytes = [...]uint32{
		kernels.Simple: 32 << 10, kernels.LL: 2 * min(l.CellBytes, onePass), kernels.LL128: align.Units(l.CellBytes, 120) * 128,
	}
	if ranks <= 8 {
		l.SlotBytes[kernels.Simple] = 64 << 10
	}
	for p, slot := range l.SlotBytes {
		l.SlotsAt[p] = l.QueueBytes
		l.QueueBytes += kernels.Slots * slot
	}
	links := channels * (ranks - 1)
	l.QueuesAt = uint32(kernels.ArenaBytes + links*kernels.LinkBytes)
	return l, int(l.QueuesAt) + links*int(l.QueueBytes) + probeBytes
}
