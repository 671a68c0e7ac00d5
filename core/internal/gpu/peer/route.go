package peer

import (
	"bytes"
	"cmp"
	"slices"

	"github.com/pkg/errors"

	"goccl/core/internal/config"
	"goccl/core/internal/cuda"
	"goccl/core/internal/gpu/kernels"
	"goccl/core/internal/plan"
	"goccl/core/internal/topo"
)

// Options are the user's settings. Rank 0's hold, but for the bounds on channels and on distance, where the tightest do.
type Options struct {
	config.Peers
	Level    config.Level
	Rules    plan.Rules
	FlagBits int // that count messages; 16 if zero. Tests take fewer, so that flags wrap around soon.
}

const usualChannels, mostChannels = 36, 64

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

func discover(file string, ranks []facts) *topo.Machine {
	var cards []topo.Card
	for i := range ranks {
		cards = append(cards, topo.Card{BusID: topo.BusID(busID(&ranks[i].gpu))})
	}
	m, err := topo.Discover(file, cards)
	if err != nil { // A broken file had its warning when the communicator was made.
		return topo.Probe("/sys", cards)
	}
	return m
}

// findRoute fails unless every pair of ranks may reach each other's memory.
func findRoute(m *topo.Machine, ranks []facts) (route, error) {
	var busIDs []string
	allowed := config.SYS
	for i := range ranks {
		busIDs, allowed = append(busIDs, busID(&ranks[i].gpu)), min(allowed, ranks[i].Level)
	}
	levels, rings := m.Among(busIDs, func(a, b int) bool { return ranks[a].reaches[b] == cuda.ByNVLink }, kernels.MaxPrograms)
	r := route{wholeLines: true, ringCount: len(rings), size: len(ranks)}
	for a := range ranks {
		for b := range ranks {
			level := levels[a][b]
			switch {
			case ranks[a].gpu.UUID == ranks[b].gpu.UUID:
				continue
			case ranks[a].reaches[b] == cuda.NoReach || level == config.LOC: // as between two MIG instances
				return r, errors.Errorf("the GPU of rank %d has no access to that of rank %d", a, b)
			case level > allowed:
				return r, errors.Errorf("the path from rank %d to rank %d is %v, and NCCL_P2P_LEVEL is %v", a, b, level, allowed)
			}
			r.farthest = max(r.farthest, level)
			r.wholeLines = r.wholeLines && level == config.NVL && ranks[a].reaches[b] != cuda.ByBus && ranks[a].gpu.SM == ranks[b].gpu.SM
		}
	}
	for i, ring := range rings {
		for place, rank := range ring {
			r.rings[i][place] = uint8(rank)
		}
	}
	r.fewest, r.most = countChannels(ranks)
	return r, nil
}

// countChannels leaves two thirds of a GPU to compute, unless the user asks for more. A block fills a multiprocessor,
// and all of a call's blocks must be able to run at once.
func countChannels(ranks []facts) (fewest, most int) {
	usual, limit := usualChannels, mostChannels
	for i := range ranks {
		own := &ranks[i]
		sharers := len(slices.DeleteFunc(slices.Clone(ranks), func(f facts) bool { return f.gpu.UUID != own.gpu.UUID }))
		usual, fewest = min(usual, own.gpu.Multiprocessors/3), max(fewest, own.MinChannels)
		limit = min(limit, own.gpu.Multiprocessors/sharers, cmp.Or(own.MaxChannels, limit))
	}
	most = max(min(max(usual, fewest), limit), 1)
	return max(min(fewest, most), 1), most
}

// arenaLayout returns the layout and the size of an arena. The self-test's memory comes last.
func arenaLayout(ranks, channels int) (l kernels.Layout, bytes int) {
	const onePass = 8 * (kernels.PeerThreads - 32) // the bytes of LL that a block's workers take at once
	l.CellBytes = uint32(min(kernels.StagingBytes/ranks/128*128, 16<<10))
	l.SlotBytes = [...]uint32{
		kernels.Simple: 32 << 10, kernels.LL: 2 * min(l.CellBytes, onePass), kernels.LL128: divideUp(l.CellBytes, 120) * 128,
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
