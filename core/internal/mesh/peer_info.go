package mesh

import (
	"crypto/sha256"
	"encoding/binary"
	"math/bits"
	"os"

	"golang.org/x/sys/unix"

	"goccl/core/internal/fault"
	"goccl/core/internal/gpu"
	"goccl/core/internal/host"
	"goccl/core/internal/plan"
	"goccl/internal/netif"
	"goccl/transport/shm"
)

// PeerInfo is what a rank tells the others at the rendezvous. A process may hold one for each rank of thousands of communicators, so
// its encoding is a packed struct. host.Protocol covers that format.
type PeerInfo struct {
	fixedInfo
	networks []networkInfo // in the order of the list of networks
}

// CommInfo is the part of a PeerInfo that the rest of the communicator fills in and reads. The mesh only carries it.
type CommInfo struct {
	Participant  uint64
	JobRank      int32
	Job          [16]byte // empty unless it is inherited
	HostCommName uint32
	Reducers     uint8 // how many GOCCL_REDUCERS names
	GPU          gpu.PeerInfo
}

type fixedInfo struct {
	Protocol uint32
	CommInfo
	Rules   plan.Rules
	Address shm.Address

	Machine        uint64 // identifies the kernel, whatever NCCL_HOSTID says
	Cores          cores
	Namespace      netif.NetworkID
	User           uint32
	NoSharedMemory bool // by NCCL_SHM_DISABLE
	NoRoomToShare  bool // the limit on a file's size is too low for a link
	Fabric         fabricUse
}

// networkInfo is zero for a network that the rank has not opened.
type networkInfo struct {
	address []byte
	speed   float32 // bytes a second; 0 if unknown
}

// networkHead precedes each address in an encoded PeerInfo.
type networkHead struct {
	Speed         float32
	AddressLength uint16
}

// PeerInfo returns this rank's, encoded.
func (m *Mesh) PeerInfo(comm CommInfo) []byte {
	settings, e := m.settings, m.endpoint
	own := PeerInfo{fixedInfo: fixedInfo{
		Protocol: host.Protocol, CommInfo: comm, Rules: plan.RulesOf(settings.Algo, settings.Reproducible), Address: e.Address(),
		Machine: machine(), Cores: allowedCores(), Namespace: netif.LocalNetwork(), User: uint32(os.Geteuid()),
		NoSharedMemory: settings.NoSharedMemory, NoRoomToShare: e.CannotShare() != nil, Fabric: e.options.fabricUse,
	}}
	own.networks = make([]networkInfo, len(e.networks))
	for i, n := range e.networks {
		if n.network != nil && n.kind.connect == nil {
			own.networks[i] = networkInfo{n.Address(), float32(n.Speed())}
		}
	}
	return own.encode()
}

func (info *PeerInfo) encode() []byte {
	text, _ := binary.Append(nil, binary.LittleEndian, info.fixedInfo) // only a type of no fixed size could make it fail
	for _, n := range info.networks {
		text, _ = binary.Append(text, binary.LittleEndian, networkHead{n.speed, uint16(len(n.address))})
		text = append(text, n.address...)
	}
	return text
}

// DecodePeerInfo reports false for one that another version of goccl has made.
func DecodePeerInfo(text []byte) (info PeerInfo, ok bool) {
	n, err := binary.Decode(text, binary.LittleEndian, &info.fixedInfo)
	if err != nil || info.Protocol != host.Protocol {
		return PeerInfo{}, false
	}
	for text = text[n:]; len(text) > 0; {
		var head networkHead
		n, err := binary.Decode(text, binary.LittleEndian, &head)
		end := n + int(head.AddressLength)
		if err != nil || end > len(text) {
			return PeerInfo{}, false
		}
		info.networks = append(info.networks, networkInfo{text[n:end], head.Speed})
		text = text[end:]
	}
	return info, true
}

// checkPeers finds ranks that cannot work together. It compares with rank 0, so that all report the same.
func (m *Mesh) checkPeers(peers []PeerInfo) error {
	for rank, info := range peers {
		switch {
		case info.Protocol != host.Protocol || len(info.networks) != len(m.endpoint.networks):
			return fault.New(fault.Mismatch, "%s and %s run versions of goccl that cannot talk to each other",
				m.ranks.Describe(m.rank), m.ranks.Describe(rank))
		case info.Rules != peers[0].Rules:
			return fault.New(fault.Mismatch, "rank 0 and rank %d have different values of NCCL_ALGO or GOCCL_REPRODUCIBLE", rank)
		}
	}
	return nil
}

func machine() uint64 {
	sum := sha256.Sum256([]byte(netif.KernelID()))
	return binary.LittleEndian.Uint64(sum[:])
}

// cores is a set of CPUs, folded to 128 bits to keep a PeerInfo small.
type cores [2]uint64

func allowedCores() (folded cores) {
	var allowed unix.CPUSet
	_ = unix.SchedGetaffinity(os.Getpid(), &allowed) // if it fails, the rank adds none
	for i, word := range allowed {
		folded[i%len(folded)] |= uint64(word)
	}
	return folded
}

// ranksPerCore is the most ranks that any machine has for each of the cores that they may use.
func ranksPerCore(peers []PeerInfo) (most float64) {
	ranks, usable := map[uint64]float64{}, map[uint64]cores{}
	for _, p := range peers {
		ranks[p.Machine]++
		usable[p.Machine] = cores{usable[p.Machine][0] | p.Cores[0], usable[p.Machine][1] | p.Cores[1]}
	}
	for m, set := range usable {
		most = max(most, ranks[m]/float64(max(bits.OnesCount64(set[0])+bits.OnesCount64(set[1]), 1)))
	}
	return most
}
