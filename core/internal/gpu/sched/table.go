package sched

import (
	"sync/atomic"
	"unsafe"

	"goccl/core/internal/call"
	"goccl/core/internal/cuda"
	"goccl/core/internal/gpu/kernels"
)

// Limits of this path.
const (
	MaxRanks   = kernels.MaxPeers
	MaxExports = 1 << 12

	postsKept = 1 << 10 // collectives that a rank may be ahead of another
	inFlight  = 1 << 8  // unfinished calls: with more, a launch could block inside the driver, where no abort reaches

	page = 64 << 10 // a multiple of every page size
)

// table is followed by a seat for each rank.
type table struct {
	refused atomic.Bool // some rank has given this path up
	routed  atomic.Bool
	route   route
}

// seat is written by one rank, apart from the mappings of its wishes.
type seat struct {
	pinned struct {
		status kernels.Status
		probe  [probeRounds][probeWords]uint32
	}
	_ [page - unsafe.Sizeof(kernels.Status{}) - probeBytes]byte

	stage   atomic.Uint32
	retired atomic.Bool // its kernels will never touch an arena again
	Facts
	arena  cuda.Ptr
	handle cuda.Handle
	arenas [MaxRanks]cuda.Ptr // as mapped in its process

	_       [64]byte
	posted  atomic.Uint64
	cleared atomic.Uint64 // its last call that no wait of its process can hold up
	posts   [postsKept]post

	wishesMade, wishesUsed atomic.Uint32
	wishes                 [MaxExports]wish
}

// post is a call, as other ranks check it.
type post struct {
	call.Record
	captured bool
	in, out  [MaxRanks]int64 // counts, if they are uneven
}

// wish asks the other processes to map one of a rank's exports.
type wish struct {
	allocation atomic.Uint64
	mappings   [MaxRanks]struct {
		allocation atomic.Uint64
		shift      cuda.Ptr // from the owner's addresses to that rank's
	}
}

const seatBytes = (int(unsafe.Sizeof(seat{})) + page - 1) / page * page

// TableSize is the bytes that the ranks must share. Few of its pages are ever touched.
func TableSize(ranks int) int {
	if ranks > MaxRanks {
		return 0
	}
	return page + ranks*seatBytes
}

func layOut(memory []byte, ranks int) (*table, []*seat) {
	seats := make([]*seat, ranks)
	for rank := range seats {
		seats[rank] = (*seat)(unsafe.Pointer(&memory[page+rank*seatBytes]))
	}
	return (*table)(unsafe.Pointer(&memory[0])), seats
}

func (s *seat) pinnedPage() []byte { return unsafe.Slice((*byte)(unsafe.Pointer(s)), page) }
