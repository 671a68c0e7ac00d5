package conn

// This file says whether two GPUs may reach each other's memory, as far as that is known without trying.

import (
	"bytes"
	"fmt"
	"slices"

	"goccl/core/internal/config"
	"goccl/core/internal/cuda"
	"goccl/core/internal/topo"
)

// Path is where the connections between two ranks lie. A later one is slower.
type Path uint8

// The paths.
const (
	Peer Path = iota
	Host
	Proxy
)

func (p Path) String() string { return [...]string{"peer memory", "host memory", "proxy"}[p] }

// GPU is what a rank knows of its own.
type GPU struct {
	cuda.Properties
	NVLinks []topo.NVLink // from NVML, which names their other ends even if the rank cannot see those
}

func (g *GPU) busID() string { return topo.BusID(string(bytes.TrimRight(g.BusID[:], "\x00"))) }

// Topology lays out some GPUs of this host. Their NVLinks come from NVML or from the topology file. If those show none, linked is asked.
func Topology(file string, gpus []GPU, linked func(a, b int) bool) topo.GPUs {
	var infos []topo.GPUInfo
	var busIDs []string
	for i := range gpus {
		if id := gpus[i].busID(); !slices.Contains(busIDs, id) {
			infos = append(infos, topo.GPUInfo{BusID: id, NVLinks: gpus[i].NVLinks})
		}
		busIDs = append(busIDs, gpus[i].busID())
	}
	m, err := topo.Discover(file, infos)
	if err != nil { // A broken file had its warning when the communicator was made.
		m = topo.Probe("/sys", infos)
	}
	return m.Among(busIDs, linked)
}

// decision is what a rank has concluded about a pair's peer access. The zero value allows it.
type decision struct {
	Refusal    string
	Unexpected bool // the hardware should have allowed it
}

// survey fills in how far apart the two GPUs are.
func (p *Pair) survey() (decision, error) {
	s, theirs := p.set, p.theirs
	own, rank := &s.own, s.comm.Rank
	refuse := func(unexpected bool, format string, args ...any) (decision, error) {
		return decision{fmt.Sprintf(format, args...), unexpected}, nil
	}
	switch {
	case own.NoP2P || theirs.NoP2P:
		return refuse(false, "NCCL_P2P_DISABLE is set")
	case theirs.CannotExport != "":
		return refuse(true, "rank %d cannot share its GPU memory: %s", p.Rank, theirs.CannotExport)
	case own.GPU.UUID == theirs.GPU.UUID:
		p.WholeLines = true
		return decision{}, nil
	}
	reach, err := s.comm.Device().Reach(theirs.GPU.UUID)
	if err != nil {
		return decision{}, err
	}
	p.Level = Topology(s.TopologyFile, []GPU{own.GPU, theirs.GPU}, func(int, int) bool { return false }).Level(0, 1)
	p.WholeLines = p.Level == config.NVL && reach != cuda.ByBus && own.GPU.SM == theirs.GPU.SM
	if reach == cuda.ByNVLink && p.Level != config.LOC { // The driver only hints at it, which is not enough for LL128.
		p.Level = config.NVL
	}
	switch allowed := min(own.Level, theirs.Level); {
	case p.Level == config.LOC:
		return refuse(false, "the GPUs of rank %d and rank %d are MIG instances of one card", rank, p.Rank)
	case reach == cuda.NoReach:
		return refuse(p.Level == config.NVL, "the GPU of rank %d has no access to that of rank %d, and the path is %v", rank, p.Rank, p.Level)
	case p.Level > allowed:
		return refuse(false, "the path from rank %d to rank %d is %v, and NCCL_P2P_LEVEL is %v", rank, p.Rank, p.Level, allowed)
	}
	p.mustMap = reach != cuda.Hidden || p.Level == config.NVL
	return decision{}, nil
}
