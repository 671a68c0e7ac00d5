package kernels

import (
	_ "embed"
	"sync/atomic"

	"goccl/core/internal/cuda"
	"goccl/core/internal/reduce"
)

// PeerPTX is peer.cu, whose one kernel is PeerName and takes a Call. Only ranks that have a GPU each load it.
//
//go:embed peer.ptx
var PeerPTX string

// What peer.cu is compiled with. It explains these and the structures below.
const (
	PeerName     = "runChannels"
	PeerThreads  = 512
	MaxPeers     = 16
	MostHeld     = 8
	MaxSteps     = 64
	MaxPrograms  = 4
	Slots        = 4
	StagingBytes = 44 << 10
	ArenaBytes   = 256
	LinkBytes    = 256
	NoBlock      = 0xff
	StopBit      = 1 << 31
)

// Protocol is how a tile crosses to a peer.
type Protocol uint32

// The protocols.
const (
	Simple Protocol = iota
	LL
	LL128
	Protocols
)

func (p Protocol) String() string { return [...]string{"Simple", "LL", "LL128"}[p] }

// Step is a plan.Step.
type Step struct {
	Order                       uint64
	From, To                    uint16
	Action, Like, Input, Output uint8
}

// Block is one of a call's inputs or outputs.
type Block struct {
	Addr  cuda.Ptr
	Bytes uint64
}

// Offer is where a peer finds this rank's buffers.
type Offer struct{ In, Out cuda.Ptr }

// Share is this rank's part of a call that runs on every rank's own buffers.
type Share struct {
	InOffset, OutOffset, Bytes, Stride uint64
	From, To                           uint16
	Reduces                            bool
	Handshake                          bool // the ranks first tell each other whether they offer their buffers
	Offers                             bool
}

// Status is what the kernel and the host tell each other.
type Status struct {
	Stop, EndedRuns, FinishedRuns, Quit atomic.Uint32
	Waiting, Ended, Finished            atomic.Uint64
}

// ChannelStamp is what a block of a traced call tells the host.
type ChannelStamp struct {
	Stamp
	Mode atomic.Uint64 // path in peer.cu; zero until it is known
}

// InPlace is the Mode of a call whose ranks have all offered their buffers.
const InPlace = 2

// Layout is where a link's slots lie in an arena.
type Layout struct {
	SlotBytes, SlotsAt              [Protocols]uint32
	QueueBytes, QueuesAt, CellBytes uint32
}

// Call is one rank's part in a collective.
type Call struct {
	Arenas         [MaxPeers]cuda.Ptr
	Status, Stamps cuda.Ptr
	Hold           Hold
	Seq, Scale     uint64
	Layout
	Lap, Tiles            uint32
	Rank, Ranks, Channels uint8
	Eager                 bool
	format                uint8
	Op                    reduce.Op
	flavor                Flavor
	ScaleIsAddress        bool
	Widening              uint8
	OneShot               bool
	Programs              uint8
	Starts                [MaxPrograms + 1]uint8
	Share                 Share
	Cuts                  [2 * MaxPeers]uint32
	Blocks                [2 * MaxPeers]Block
	Offers                [MaxPeers]Offer
	Steps                 [MaxSteps]Step
}

// SetReduction says how the call's elements combine.
func (c *Call) SetReduction(t reduce.Type, op reduce.Op) {
	c.format, c.Op, c.flavor = uint8(reductions[t].kernel-reduceInt8), operator(t, op), reductions[t].flavor
}
