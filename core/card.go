package core

import (
	"crypto/sha256"
	"encoding/binary"
	"math/bits"
	"os"

	"golang.org/x/sys/unix"

	"goccl/core/internal/config"
	"goccl/core/internal/fault"
	"goccl/core/internal/host"
	"goccl/core/internal/plan"
	"goccl/internal/memfile"
	"goccl/internal/netif"
	"goccl/transport/shm"
)

// card is what a rank tells the others at the rendezvous. host.Protocol covers its format.
type card struct {
	facts
	tcp []byte // its address; empty if the rank has none
}

type facts struct {
	Protocol  uint32
	Address   shm.Address
	Name      uint32
	RelayName uint32
	Rules     plan.Rules
	Actor     actor
	JobRank   int32
	Job       [16]byte // empty unless it is inherited

	Machine        uint64 // whatever NCCL_HOSTID says
	Cores          cores
	Network        netif.NetworkID
	User           uint32
	NoSharedMemory bool  // by NCCL_SHM_DISABLE
	FileLimit      int64 // on the size of a file, which shared memory is
	NoRoomToShare  bool  // that limit is too low for a link
	NoP2P          bool
	MayHaveGPU     bool
	GPUView        uint64

	TCPSpeed float32 // bytes a second; 0 if unknown
	Fabric   fabricUse
}

func (c *Comm) ownCard(settings *config.Settings) *card {
	own := &card{facts: facts{
		Protocol: host.Protocol, Address: c.endpoint.Address(), Name: c.host.Name(), RelayName: c.relay.Name(),
		Rules: plan.RulesOf(settings.Algo, settings.Reproducible), Network: netif.LocalNetwork(),
		MayHaveGPU: mayHaveGPU(), GPUView: gpuView(), Machine: machine(), Cores: allowedCores(),
		User: uint32(os.Geteuid()), NoSharedMemory: settings.NoSharedMemory, NoP2P: settings.NoP2P,
		Actor: c.actor, JobRank: c.jobRank, Fabric: c.endpoint.options.fabricUse,
		FileLimit: memfile.Limit(), NoRoomToShare: c.endpoint.CannotShare() != nil,
	}}
	copy(own.Job[:], c.job)
	if n := c.endpoint.tcp; n != nil {
		own.tcp, own.TCPSpeed = n.Address(), float32(n.Speed())
	}
	return own
}

func (own *card) encode() []byte {
	text, _ := binary.Append(nil, binary.LittleEndian, own.facts) // its size is fixed
	return append(text, own.tcp...)
}

func decodeCard(text []byte) (read card, ok bool) {
	n, err := binary.Decode(text, binary.LittleEndian, &read.facts)
	if err != nil || read.Protocol != host.Protocol {
		return card{}, false
	}
	read.tcp = text[n:]
	return read, true
}

// readCards checks that the ranks can work together. It compares with rank 0, so that all report the same.
func (c *Comm) readCards() ([]card, error) {
	group, cards := c.group.Load(), make([]card, c.size)
	for rank := range cards {
		var ok bool
		cards[rank], ok = decodeCard(group.Member(rank).Card)
		switch {
		case !ok:
			return nil, fault.New(fault.Mismatch, "%s and %s run versions of goccl that cannot talk to each other",
				c.describe(c.rank), c.describe(rank))
		case cards[rank].Rules != cards[0].Rules:
			return nil, fault.New(fault.Mismatch,
				"rank 0 and rank %d have different values of NCCL_ALGO or GOCCL_REPRODUCIBLE", rank)
		}
	}
	return cards, nil
}

func machine() uint64 {
	sum := sha256.Sum256([]byte(netif.KernelID()))
	return binary.LittleEndian.Uint64(sum[:])
}

// cores is a set of CPUs, folded to keep cards small.
type cores [2]uint64

func allowedCores() (folded cores) {
	var allowed unix.CPUSet
	_ = unix.SchedGetaffinity(os.Getpid(), &allowed) // if it fails, the rank adds none
	for i, word := range allowed {
		folded[i%len(folded)] |= uint64(word)
	}
	return folded
}

// crowding is the most ranks that any machine has for each of the cores that they may use.
func crowding(cards []card) (most float64) {
	ranks, usable := map[uint64]float64{}, map[uint64]cores{}
	for _, c := range cards {
		ranks[c.Machine]++
		usable[c.Machine] = cores{usable[c.Machine][0] | c.Cores[0], usable[c.Machine][1] | c.Cores[1]}
	}
	for m, set := range usable {
		most = max(most, ranks[m]/float64(max(bits.OnesCount64(set[0])+bits.OnesCount64(set[1]), 1)))
	}
	return most
}
