package sched

import (
	"sync/atomic"
	"unsafe"

	"goccl/core/internal/call"
	"goccl/core/internal/cuda"
	"goccl/core/internal/gpu/device"
	"goccl/core/internal/gpu/kernels"
)

// Limits of this executor.
const (
	MaxRanks = kernels.MaxPeers

	postsKept = 1 << 10 // collectives that a rank may be ahead of another
	inFlight  = 1 << 8  // unfinished calls: with more, a launch could block inside the driver, where no abort reaches

	page = 64 << 10 // a multiple of every page size
)

// table is the start of this package's part of the control block. A rankState for each rank follows it.
type table struct {
	refused atomic.Bool // some rank has given this executor up
	routed  atomic.Bool
	route   route
}

// rankState is written by one rank, apart from the answers to its requests for mappings.
type rankState struct {
	pinned struct {
		status kernels.Status
		probe  [probeRounds][probeWords]uint32
	}
	_ [page - unsafe.Sizeof(kernels.Status{}) - probeBytes]byte

	stage   atomic.Uint32
	retired atomic.Bool // its kernels will never touch an arena again
	PeerInfo
	arena  cuda.Ptr
	handle cuda.Handle
	arenas [MaxRanks]cuda.Ptr // as mapped in its process

	_       [64]byte
	posted  atomic.Uint64
	cleared atomic.Uint64 // its last call that no wait of its process can hold up
	posts   [postsKept]post

	requestsMade, requestsUsed atomic.Uint32
	requests                   [device.MaxExports]mapRequest
}

// post is a call, as other ranks check it.
type post struct {
	call.Record
	captured bool
	in, out  [MaxRanks]int64 // counts, if they are uneven
}

// mapRequest asks the other processes to map one of a rank's exports.
type mapRequest struct {
	allocation atomic.Uint64
	mappings   [MaxRanks]struct {
		allocation atomic.Uint64
		shift      cuda.Ptr // from the owner's addresses to that rank's
	}
}

const rankStateBytes = (int(unsafe.Sizeof(rankState{})) + page - 1) / page * page

// ControlBytes is the size of this package's part of the control block. Few of its pages are ever touched.
func ControlBytes(ranks int) int {
	if ranks > MaxRanks {
		return 0
	}
	return page + ranks*rankStateBytes
}

func layOut(memory []byte, size int) (*table, []*rankState) {
	ranks := make([]*rankState, size)
	for rank := range ranks {
		ranks[rank] = (*rankState)(unsafe.Pointer(&memory[page+rank*rankStateBytes]))
	}
	return (*table)(unsafe.Pointer(&memory[0])), ranks
}

func (s *rankState) pinnedPage() []byte { return unsafe.Slice((*byte)(unsafe.Pointer(s)), page) }
