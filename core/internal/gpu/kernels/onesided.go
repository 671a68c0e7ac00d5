package kernels

// These mirror onesided.cu, goccl_device.h and goccl/detail.h. There a Delivery is a Land.

import (
	_ "embed"
	"sync/atomic"

	"goccl/core/internal/cuda"
)

// OneSidedPTX has the kernels of OneSidedNames.
//
//go:embed onesided.ptx
var OneSidedPTX string

// OneSidedNames are the entry points. The first two take a Put, and the last a Delivery.
var OneSidedNames = []string{"putDirectly", "putThroughHost", "land"}

// Indexes of OneSidedNames.
const PutDirectly, PutThroughHost, DeliverChunks = 0, 1, 2

// The shape of a Queue.
const ChunkBytes, QueueDepth = 128 << 10, 16

// None is no signal, or no counter.
const None = -1

// Label says what to do with a chunk.
type Label struct {
	Offset          uint64
	Bytes           uint64
	Value           uint64
	Rank, Window    uint32
	Signal, Counter int32
}

// Queue carries chunks from kernels to their host, or back.
type Queue struct {
	Taken  atomic.Uint64
	_      [56]byte
	Chunks [QueueDepth]struct {
		Ready atomic.Uint64
		Label
		_ [16]byte
	}
	_        [4096 - 64*(1+QueueDepth)]byte
	Payloads [QueueDepth][ChunkBytes]byte
}

// RankStatus is what a rank's host and its kernels tell each other.
type RankStatus struct {
	Failed, Awaited, Resumed, Refused, Accepted, Draining, Inbox, HoldState atomic.Uint64
}

// Awaited holds a rank plus AwaitedRank, or AwaitedAny.
const AwaitedAny, AwaitedRank = 1, 2

// Put is a put, a signal or both.
type Put struct {
	Status, BlocksDone, From cuda.Ptr
	Label
	Queue, Tickets           cuda.Ptr
	Gate                     cuda.Ptr
	Key                      uint64
	Active, Signal, Finished cuda.Ptr
	Number                   uint64
}

// Delivery moves the chunks that have reached the host into their windows.
type Delivery struct {
	Status, Drain cuda.Ptr
	Hold          Hold
}

// DeviceWindow is a gocclDeviceWindow.
type DeviceWindow struct {
	Data       cuda.Ptr
	Bytes      uint64
	Team       cuda.Ptr
	Stride, ID uint64
}

// DeviceComm is a gocclDeviceComm.
type DeviceComm struct {
	Rank, Size, TeamRank, TeamSize                          int32
	Barriers, Exchanges, Slots, Contexts, Signals, Counters uint32

	Team                                   cuda.Ptr
	Stride, BarriersAt, ExchangesAt        uint64
	Tickets, Status, Drain, Queues, Counts cuda.Ptr
}

// BarrierBytes is the memory of one barrier.
func BarrierBytes(teamSize int) int { return 4 * (4 + (teamSize+1)/2*2) }

// ExchangeBytes is the memory of one low-latency all-to-all.
func ExchangeBytes(teamSize, slots int) int { return 16 * (1 + 2*teamSize*slots) }
