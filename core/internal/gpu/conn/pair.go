package conn

// Two ranks of one host choose their path in three exchanges. Each rank says:
//
//  1. Hello: its GPU and its settings.
//  2. A decision on its own direction: whether it may map the peer's memory, and has stored to it and loaded from it.
//  3. If neither has refused, a decision on the other direction: whether the peer's stores have arrived.

import (
	"slices"
	"unsafe"

	"goccl/core/internal/config"
	"goccl/core/internal/cuda"
	"goccl/core/internal/fault"
	"goccl/core/internal/gpu/device"
	"goccl/core/internal/gpu/kernels"
	"goccl/core/internal/topo"
	"goccl/internal/memfile"
)

// mostSharedBytes is more than any connection in host memory takes. Under a lower limit on a file's size, ranks use the proxy.
const mostSharedBytes = 64 << 20

// hello comes with a page for the sender's bell.
type hello struct {
	GPU        GPU
	Level      config.Level
	NoP2P      bool
	SmallFiles bool

	Probe, Handshakes location
	CannotExport      string // why those are zero
}

// Pair is the path between this rank and another of its host, or itself.
type Pair struct {
	Rank       int
	Path       Path
	Refusal    string // why the path is not Peer
	Unexpected bool   // and whether the hardware should have allowed it
	GPU        GPU    // the other rank's

	// These are for the path Peer.
	Level      config.Level
	WholeLines bool     // a warp's store of 128 bytes arrives whole
	Handshakes cuda.Ptr // the other rank's

	set       *Set
	stage     int
	theirs    *hello
	decisions []decision // theirs
	own       decision
	mustMap   bool // the driver or NVML says that the GPUs can reach each other
	test      selfTest
	ownBell   []byte
	theirBell []byte // until it is pinned
	bell      cuda.Ptr
}

const (
	ungreeted = iota
	greeted
	storing
	stored
	checking
	checked
	settled
)

func (s *Set) describeSelf(d *device.Device) hello {
	own := hello{GPU: GPU{Properties: d.Properties()}, Level: s.Level, NoP2P: s.NoP2P, SmallFiles: memfile.Limit() < mostSharedBytes}
	if !s.NoP2P && len(s.Neighbours()) > 1 {
		own.GPU.NVLinks, _ = topo.OwnLinks(d.UUID, own.GPU.busID())
	}
	return own
}

// Neighbours lists the ranks of this one's host, itself included. It needs no lock.
func (s *Set) Neighbours() (ranks []int) {
	for rank, host := range s.Cluster.Hosts {
		if host == s.Cluster.Hosts[s.comm.Rank] {
			ranks = append(ranks, rank)
		}
	}
	return ranks
}

// IsNeighbour reports whether a rank is on this one's host. It needs no lock.
func (s *Set) IsNeighbour(rank int) bool {
	return s.Cluster.Hosts[rank] == s.Cluster.Hosts[s.comm.Rank]
}

// Pair returns nil until the path to a neighbour is chosen. Advance does that.
func (s *Set) Pair(rank int) *Pair {
	if p := s.pairWith(rank); p.stage == settled {
		return p
	}
	return nil
}

// HasPeerAccess takes a step in choosing the path to a neighbour, for a caller whose own kernels would reach its memory. It needs no
// OpenFor.
func (s *Set) HasPeerAccess(rank int) (has, chosen bool, err error) {
	if err := s.open(); err != nil {
		return false, false, err
	}
	s.Pair(rank) // begins it
	err = s.Advance()
	path, chosen := s.PathTo(rank)
	return chosen && path == Peer, chosen, err
}

// PathTo is Pair for any rank.
func (s *Set) PathTo(rank int) (path Path, chosen bool) {
	if rank == s.comm.Size || !s.IsNeighbour(rank) {
		return Proxy, true
	}
	if p := s.Pair(rank); p != nil {
		return p.Path, true
	}
	return 0, false
}

func (s *Set) pairWith(rank int) *Pair {
	if p := s.pairs[rank]; p != nil {
		return p
	}
	p := &Pair{Rank: rank, set: s}
	s.pairs[rank] = p
	if rank == s.comm.Rank {
		p.GPU, p.WholeLines, p.Handshakes, p.stage = s.own.GPU, true, s.first.Addr, settled
		p.bell = s.StatusAddr + cuda.Ptr(unsafe.Offsetof(s.Status.Bell))
	} else {
		s.begin(p)
	}
	return p
}

func (p *Pair) peer() int { return p.Rank }

func (p *Pair) advance() (finished, working bool, err error) {
	stages := [...]func() (next bool, err error){p.greet, p.store, p.tellStored, p.check, p.tellChecked, p.settle}
	for p.stage < settled {
		stage := p.stage
		next, err := stages[stage]()
		if !next || err != nil {
			return false, stage == ungreeted || stage == storing || stage == checking, err
		}
		p.stage = max(p.stage, stage+1)
	}
	return true, false, nil
}

func (p *Pair) greet() (bool, error) {
	s, own := p.set, p.set.own
	if ready, err := p.test.prepare(s); !ready {
		return false, err
	}
	if ready, err := s.first.Ready(s.comm.Device()); !ready {
		return false, err
	}
	if !s.NoP2P {
		var err error
		if own.Probe, err = s.locate(p.test.inbox, p.Rank); err == nil {
			own.Handshakes, err = s.locate(s.first, p.Rank)
		}
		if err != nil {
			own.CannotExport = fault.From(err).Message
		}
	}
	bell, file, err := newSharedMemory(device.PageSize)
	if err != nil {
		return false, err
	}
	p.ownBell = bell
	s.listenTo((*kernels.Bell)(unsafe.Pointer(&bell[0])))
	s.send(p.Rank, note{Hello: &own}, file)
	return true, nil
}

// store begins the test of this rank's direction.
func (p *Pair) store() (_ bool, err error) {
	s := p.set
	if p.theirs == nil {
		return false, nil
	}
	p.GPU = p.theirs.GPU
	bell := p.theirBell
	p.theirBell = nil
	if p.bell, err = s.pin(bell); err != nil {
		return false, err
	}
	p.own, err = p.survey()
	if err != nil || p.own.Refusal != "" {
		return true, err
	}
	probe, err := s.reach(p.Rank, p.theirs.Probe)
	if err == nil {
		p.Handshakes, err = s.reach(p.Rank, p.theirs.Handshakes)
	}
	if err != nil {
		p.own = decision{fault.From(err).Message, p.mustMap || p.GPU.UUID == s.own.GPU.UUID}
		return true, nil
	}
	return true, p.test.storeTo(s, probe)
}

// tell sends this rank's decision, once the test that is on the GPU has ended.
func (p *Pair) tell(patternOf int) (bool, error) {
	if p.own.Refusal == "" {
		ended, right, err := p.test.result(p.set.comm.Device(), patternOf)
		if !ended {
			return false, err
		}
		if !right {
			p.own = wrongData(p.set.comm.Rank, p.Rank)
		}
	}
	p.set.send(p.Rank, note{Decision: &p.own})
	return true, nil
}

func (p *Pair) tellStored() (bool, error) { return p.tell(p.set.comm.Rank) }

// check begins the test of the peer's direction.
func (p *Pair) check() (bool, error) {
	if len(p.decisions) == 0 {
		return false, nil
	}
	if p.own.Refusal != "" || p.decisions[0].Refusal != "" {
		p.decisions, p.stage = append(p.decisions, decision{}), checked
		return true, nil
	}
	return true, p.test.readInbox(p.set)
}

func (p *Pair) tellChecked() (bool, error) { return p.tell(p.Rank) }

// settle waits until the peer has this rank's notes too, since this rank may then finish its call and exit.
func (p *Pair) settle() (bool, error) {
	s := p.set
	if len(p.decisions) < 2 || !s.hasDelivered(p.Rank) {
		return false, nil
	}
	s.NoteGPU(p.Rank, p.GPU.UUID)
	all := append([]decision{p.own}, p.decisions...)
	first := slices.IndexFunc(all, func(v decision) bool { return v.Refusal != "" })
	if first < 0 {
		return true, nil
	}
	p.Path, p.Refusal, p.Unexpected = Host, all[first].Refusal, all[first].Unexpected
	if s.own.SmallFiles || p.theirs.SmallFiles {
		p.Path = Proxy
		s.WarnOnce("connections", "CUDA calls inside this host go through a proxy, which is slower: they need files of up to 64 MiB, "+
			"and the limit on a file's size (ulimit -f) is lower")
	}
	if p.Unexpected {
		s.WarnOnce("peer access", "CUDA calls between some ranks go through host memory, which is slower than their GPUs allow: "+p.Refusal)
	} else {
		s.comm.Log.Named("GRAPH").Info("no peer access: " + p.Refusal)
	}
	return true, nil
}

func (p *Pair) free(gpu cuda.Context) {
	unmap(p.ownBell)
	unmap(p.theirBell)
	p.test.free(gpu)
}
