package kernels

// These mirror collective.h, channel.h, inplace.h and oneshot.h, which explain them.

import (
	_ "embed"
	"sync/atomic"
	"time"

	"goccl/core/internal/cuda"
	"goccl/core/internal/reduce"
)

// PeerPTX is peer.cu. Ranks that all share one GPU never load it.
//
//go:embed peer.ptx
var PeerPTX string

// PeerKernel indexes PeerNames.
type PeerKernel uint8

// The kernels of peer.cu. They take a Call, a OneShotCall and a MessageCall.
const (
	RunChannels PeerKernel = iota
	RunOneShot
	RunMessages
)

// PeerNames are the entry points.
var PeerNames = []string{"runChannels", "runOneShot", "runMessages"}

// What peer.cu is compiled with.
const (
	PeerThreads  = 512
	MaxChannels  = 64
	MaxOperands  = 16
	MaxVersions  = 8
	MaxInPlace   = 16
	MostHeld     = 8
	StagingBytes = 44 << 10
	InlineBytes  = 2304
)

// Runs is a communicator's state on its GPU.
type Runs struct {
	_ [3 + 2*MaxChannels]uint64
}

// Durations has those of the latest calls, each at its sequence number modulo the length.
type Durations [256]atomic.Uint64

// Of reports whether it has that of a call.
func (d *Durations) Of(seq uint64) (_ time.Duration, known bool) {
	word := d[seq%uint64(len(d))].Load()
	return time.Duration(uint32(word)) * time.Microsecond, uint32(word>>32) == uint32(seq)
}

// ChannelStamp is what a block of a traced call tells the host.
type ChannelStamp struct {
	Stamp
	Mode atomic.Uint64 // path in collective.h; zero until it is known
}

// InPlace is the Mode of a call whose ranks have all offered their buffers.
const InPlace = 2

// Collective is what both kernels for collectives need.
type Collective struct {
	Status, Runs, Stamps cuda.Ptr
	Durations, Table     cuda.Ptr
	Hold                 Hold
	Seq                  uint64
	Stamp, Tiles, Lap    uint32
	LinesAt              [Protocols]uint32
	Rank, Ranks          uint32
	Channels             uint8
	Eager                bool
	format               uint8
	Op                   reduce.Op
	flavor               Flavor
}

// SetReduction says how the call's elements combine.
func (c *Collective) SetReduction(t reduce.Type, op reduce.Op) {
	c.format, c.Op, c.flavor = uint8(reductions[t].kernel-reduceInt8), operator(t, op), reductions[t].flavor
}

// OneShotCall is the argument of RunOneShot.
type OneShotCall struct {
	Collective
	In, Out         cuda.Ptr
	Bytes           uint64
	TileBytes       uint32
	Protocol, Fills uint16
	Connections     [2 * MostHeld]Connection
}

// Scale is an action beyond those of package plan. It multiplies by PreMulSum's factor.
const Scale = 3

// The flags of an Operand.
const (
	Partial = 1 << iota
	SharesSlot
	EveryChannel
)

// Operand is a plan.Operand.
type Operand struct {
	Index        uint16
	Place, Flags uint8
}

// Step is a plan.Step.
type Step struct {
	Operands                         uint32
	Like                             Operand
	Sources, Destinations, Action, _ uint8
}

// Block is one of a call's inputs or outputs.
type Block struct {
	Addr       cuda.Ptr
	Bytes, Cut uint64
}

// Side is all of them.
type Side struct {
	First Block
	Bytes uint64
	List  cuda.Ptr
}

// Offer is where a peer finds this rank's buffers.
type Offer struct{ In, Out cuda.Ptr }

// Handshakes is one channel's memory for one peer's offers.
type Handshakes struct{ _ [128]byte }

// Share is this rank's part of a call that runs on every rank's own buffers.
type Share struct {
	Handshakes                         [MaxInPlace]cuda.Ptr
	Offers                             [MaxInPlace]Offer
	InOffset, OutOffset, Bytes, Stride uint64
	From, To                           uint16
	Reduces                            bool
	Handshake                          bool // the ranks first tell each other whether they offer their buffers
	OffersBuffers                      bool
}

// Call is the argument of RunChannels.
type Call struct {
	Collective
	Round                                  Round
	Sides                                  [2]Side
	Scale                                  uint64
	Scratch                                cuda.Ptr
	ScratchBytes, ScratchCell, StagingCell uint32
	ScaleIsAddress                         bool
	Widening, Blocks, Versions             uint8
	Starts                                 [MaxVersions + 1]uint32
	Proxied, StepsAt, OperandsAt           uint32
	Spilled, Messages                      cuda.Ptr
	MessageCount, Paired                   uint32
	Share                                  Share
	Program                                [InlineBytes]byte
}
