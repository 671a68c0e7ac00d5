package shared

import (
	"sync/atomic"
	"unsafe"

	"goccl/core/internal/call"
	"goccl/core/internal/cuda"
	"goccl/core/internal/gpu/kernels"
	"goccl/core/internal/gpu/sched"
	"goccl/internal/align"
)

// Limits for one rank of one communicator.
const (
	maxRanks     = kernels.MaxRanks
	maxSlots     = 1 << 14          // calls that are unfinished, or captured in a living graph
	segmentSlots = 1 << 7           // slots whose cells are pinned together
	meetings     = 1 << 10          // collectives that a rank may be ahead of another
	maxExports   = sched.MaxExports // allocations that peers can map; others are staged
	mailboxes    = 32
	mailboxBytes = 8 << 10 // the largest send that finishes without its receiver

	boardPage = 64 << 10 // a multiple of every page size
)

// name identifies a slot of a rank. No call has slot zero, so the zero name is none.
type name uint32

func nameOf(rank, slot int) name { return name(rank<<16 | slot) }
func (n name) rank() int         { return int(n >> 16) }
func (n name) slot() int         { return int(n & 0xffff) }

// flag is what a stream waits on. The GPU writes only value, so it cannot undo an abort's release.
type flag struct{ value, released atomic.Uint32 }

// cell is the part of a slot that the GPU sees. Each call in a slot has a higher value than the last, and "raises"
// ready and done to it, so a late wait still passes. A captured call lowers them again at every replay.
type cell struct {
	ready, done    flag
	filled, served flag          // staging: steps run by this rank, and by the leader
	delivered      flag          // the output has been copied out of the bounce buffer
	active         atomic.Uint32 // kernels of this call may be running
	replayed       atomic.Uint32 // set by each replay, cleared by the watchdog
	failed         atomic.Uint32 // in the zero name's cell only: a rank that aborted, plus one
	stopped        atomic.Uint32 // the slot's own rank has failed
	stamp          kernels.Stamp // of the leader's kernels, if this rank is traced
}

const (
	readyAt     = cuda.Ptr(unsafe.Offsetof(cell{}.ready))
	doneAt      = cuda.Ptr(unsafe.Offsetof(cell{}.done))
	filledAt    = cuda.Ptr(unsafe.Offsetof(cell{}.filled))
	servedAt    = cuda.Ptr(unsafe.Offsetof(cell{}.served))
	deliveredAt = cuda.Ptr(unsafe.Offsetof(cell{}.delivered))
	stoppedAt   = cuda.Ptr(unsafe.Offsetof(cell{}.stopped))
	activeAt    = cuda.Ptr(unsafe.Offsetof(cell{}.active))
	replayedAt  = cuda.Ptr(unsafe.Offsetof(cell{}.replayed))
	failedAt    = cuda.Ptr(unsafe.Offsetof(cell{}.failed))
	beganAt     = cuda.Ptr(unsafe.Offsetof(cell{}.stamp))
	endedAt     = beganAt + 8
)

// block is a run of elements, as its owner describes it.
type block struct {
	addr       cuda.Ptr // in the owner's process; for mail, the offset in its mailboxes
	count      int
	allocation uint64 // the driver's id, which tells this allocation from others that had its export
	export     int    // an index in the owner's exports, private or mail

	unregistered bool // it is exported, but another process may map it only while a call lasts
}

const (
	private = -1 // only the owner's process can reach it
	mail    = -2
)

// buffers are the memory of a call.
type buffers struct {
	in, out, scale    block // of a side with equal blocks, the first
	listsIn, listsOut bool
}

// entry is the part of a slot that hosts see. Its owner fills it before posting, and may reuse it once the call is
// done. In memory it is followed by the call's members, and by its lists of blocks.
type entry struct {
	call.Record
	buffers
	factor   uint64
	id       uint64 // counts the rank's calls
	flown    uint64 // counts its collectives over peer memory
	value    uint32
	captured bool
	traced   bool
	// Whether the ready flag was enqueued behind a join of an unlaunched call: of this communicator, or of another.
	behind, behindOther bool

	next     name          // among unmatched messages; the pair's lock guards it
	joinedAt atomic.Uint64 // if joined before its launch, the id of the rank's next call

	// The leader writes these. Launched and dropped become value.
	leader   atomic.Uint32
	launched atomic.Uint32 // all of the call's GPU work is enqueued
	dropped  atomic.Uint32 // the leader's graph is gone
	granted  atomic.Uint32 // staging: steps that this rank may enqueue

	steps   atomic.Uint32 // staging: steps that this rank has enqueued
	stagers atomic.Uint64 // in the leader's entry: a bit for each rank that stages
	pool    block         // in the leader's entry
}

// meeting is where ranks post one collective. In memory it is followed by each rank's name.
type meeting struct {
	turn    atomic.Uint64 // how many collectives have met here
	arrived atomic.Uint64 // a bit for each rank
}

// pair queues the unmatched sends from one rank to another, and the unmatched receives.
type pair struct {
	locked atomic.Uint32
	head   name
}

// export is an allocation that peers can map.
type export struct {
	allocation atomic.Uint64 // zero once freed
	base       cuda.Ptr
	bytes      uint64
	handle     cuda.Handle
}

type header struct {
	retracted atomic.Uint64 // counts exports that were freed
	way       atomic.Uint32
	bell      bell          // rings when a call finds its match, and at an abort
	bound     atomic.Uint64 // a bit for each rank that has written its gpu
	ranks     [maxRanks]struct {
		gpu   [16]byte
		slots atomic.Uint32 // the highest that it has used
	}
}

// board is the memory that a communicator's ranks share. They all run one release of goccl, so it has no version.
type board struct {
	memory []byte
	size   int

	segmentBytes, meetingBytes, membersBytes, entryBytes       int
	cellsAt, mailAt, meetingsAt, pairsAt, exportsAt, entriesAt int
	peersAt, end                                               int
}

func sizeOf[T any]() int { return int(unsafe.Sizeof(*(*T)(nil))) }

func layOut(size int) board {
	b := board{size: size}
	section := func(bytes int) (at int) {
		at, b.end = b.end, b.end+align.Up(bytes, boardPage)
		return at
	}
	b.segmentBytes = align.Up(size*segmentSlots*sizeOf[cell](), pageSize)
	b.meetingBytes = align.Up(sizeOf[meeting]()+size*sizeOf[name](), 64)
	b.membersBytes = align.Up(size*sizeOf[name](), 8)
	b.entryBytes = align.Up(sizeOf[entry]()+b.membersBytes+2*size*sizeOf[block](), 64)
	section(sizeOf[header]())
	b.cellsAt = section(maxSlots / segmentSlots * b.segmentBytes)
	b.mailAt = section(size * mailboxes * mailboxBytes)
	b.meetingsAt = section(meetings * b.meetingBytes)
	b.pairsAt = section(size * size * sizeOf[pair]())
	b.exportsAt = section(size * maxExports * sizeOf[export]())
	b.entriesAt = section(size * maxSlots * b.entryBytes)
	b.peersAt = section(sched.TableSize(size))
	return b
}

// BoardSize is the size in bytes of the memory that a communicator's ranks share. Few of its pages are ever touched.
func BoardSize(ranks int) int {
	if ranks > maxRanks {
		return boardPage
	}
	return layOut(ranks).end
}

func at[T any](b *board, offset int) *T { return (*T)(unsafe.Pointer(&b.memory[offset])) }

func (b *board) header() *header { return at[header](b, 0) }

func (b *board) peerTable() []byte { return b.memory[b.peersAt:b.end] }

func (b *board) segment(index int) []byte {
	return b.memory[b.cellsAt+index*b.segmentBytes:][:b.segmentBytes]
}

// cellOffset is relative to the cell's segment.
func cellOffset(n name) int { return (n.rank()*segmentSlots + n.slot()%segmentSlots) * sizeOf[cell]() }

func (b *board) cell(n name) *cell {
	return at[cell](b, b.cellsAt+n.slot()/segmentSlots*b.segmentBytes+cellOffset(n))
}

func (b *board) failed() *atomic.Uint32 { return &b.cell(0).failed }

// slots yields every slot that a rank has used.
func (b *board) slots(rank int) func(func(name) bool) {
	return func(yield func(name) bool) {
		for slot := range int(b.header().ranks[rank].slots.Load()) {
			if !yield(nameOf(rank, slot+1)) {
				return
			}
		}
	}
}

func (b *board) mailboxes(rank int) []byte {
	return b.memory[b.mailAt+rank*mailboxes*mailboxBytes:][:mailboxes*mailboxBytes]
}

// meeting returns the place of collective seq, and the turn at which it is that collective's.
func (b *board) meeting(seq uint64) (m *meeting, names []name, turn uint64) {
	offset := b.meetingsAt + int((seq-1)%meetings)*b.meetingBytes
	return at[meeting](b, offset), unsafe.Slice(at[name](b, offset+sizeOf[meeting]()), b.size), (seq - 1) / meetings
}

func (b *board) pair(from, to int) *pair {
	return at[pair](b, b.pairsAt+(from*b.size+to)*sizeOf[pair]())
}

func (b *board) export(rank, index int) *export {
	return at[export](b, b.exportsAt+(rank*maxExports+index)*sizeOf[export]())
}

func (b *board) entryOffset(n name) int {
	return b.entriesAt + (n.rank()*maxSlots+n.slot())*b.entryBytes
}

func (b *board) entry(n name) *entry { return at[entry](b, b.entryOffset(n)) }

// members are the slots of the call that a leader leads: in rank order, or a send and its receive.
func (b *board) members(leader name, kind call.Kind) []name {
	count := b.size
	if call.PointToPoint(kind) {
		count = 2
	}
	return unsafe.Slice(at[name](b, b.entryOffset(leader)+sizeOf[entry]()), count)
}

// lists has a rank's input blocks, then its output blocks.
func (b *board) lists(n name) []block {
	return unsafe.Slice(at[block](b, b.entryOffset(n)+sizeOf[entry]()+b.membersBytes), 2*b.size)
}

// block returns block i of a slot's input or output.
func (b *board) block(n name, output bool, i int) block {
	e := b.entry(n)
	switch {
	case output && e.listsOut:
		return b.lists(n)[b.size+i]
	case !output && e.listsIn:
		return b.lists(n)[i]
	}
	first := e.in
	if output {
		first = e.out
	}
	first.addr += cuda.Ptr(i * first.count * e.Type.Size())
	return first
}

// launched reports whether all the GPU work of a slot's call has been enqueued.
func (b *board) launched(n name) bool {
	e := b.entry(n)
	return e.launched.Load() == e.value || !e.captured && b.cell(n).done.value.Load() == e.value
}

func (b *board) ready(n name) bool { return b.cell(n).ready.value.Load() == b.entry(n).value }
