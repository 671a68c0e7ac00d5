package shared

// This file lays out the control block: the host memory that all of a communicator's ranks share.

import (
	"iter"
	"sync/atomic"
	"unsafe"

	"goccl/core/internal/call"
	"goccl/core/internal/cuda"
	"goccl/core/internal/gpu/device"
	"goccl/core/internal/gpu/kernels"
	"goccl/internal/align"
)

// Limits for one rank of one communicator.
const (
	maxSlots = 1 << 14 // calls that are unfinished, or captured in a living graph

	SegmentSlots  = 1 << 7  // slots whose cells are pinned together
	MaxAhead      = 1 << 10 // collectives that a rank may be ahead of another
	InlineBuffers = 32      // small sends whose data can wait in the control block at once
	InlineBytes   = 8 << 10 // the largest such send, which finishes without its receiver

	sectionAlignment = 64 << 10 // a multiple of every page size
)

// slotID names a rank's slot, which holds one call at a time. No call has index zero, so the zero slotID means none.
type slotID uint32

func slotOf(rank, index int) slotID { return slotID(rank<<16 | index) }
func (n slotID) rank() int          { return int(n >> 16) }
func (n slotID) index() int         { return int(n & 0xffff) }

// flag is what a stream waits on. The GPU writes only value, so it cannot undo an abort's release.
type flag struct{ value, released atomic.Uint32 }

// cell is the part of a slot that the GPU sees. Each call in a slot has a higher value than the last, and raises the ready and
// done flags to that value, so a late wait still passes. A captured call lowers them again at every replay.
type cell struct {
	ready, done    flag
	filled, served flag          // staging: steps run by this rank, and by the leader
	delivered      flag          // the output has been copied out of the bounce buffer
	active         atomic.Uint32 // kernels of this call may be running
	replayed       atomic.Uint32 // set by each replay, cleared by the monitor
	failed         atomic.Uint32 // in the zero slotID's cell only: a rank that aborted, plus one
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

// inlined is the Export of a block whose data lies in the control block. Its Addr is an offset in its rank's inline buffers.
const inlined = device.Private - 1

// entry is the part of a slot that hosts see. Its owner fills it before posting, and may reuse it once the call is
// done. In memory it is followed by the call's members, and by its lists of blocks.
type entry struct {
	call.Record
	device.Buffers
	factor uint64 // PreMulSum's, unless Scale says where it lies
	id     uint64 // counts the rank's calls

	value    uint32 // to which the call raises its flags
	captured bool
	traced   bool
	// Whether the ready flag was enqueued behind a join of an unlaunched call: of this communicator, or of another.
	behind, behindOther bool

	next     slotID        // among unmatched messages; the pair's lock guards it
	joinedAt atomic.Uint64 // if joined before its launch, the id of the rank's next call

	// The leader writes these. It sets launched and dropped to the call's value.
	leader   atomic.Uint32
	launched atomic.Uint32 // all of the call's GPU work is enqueued
	dropped  atomic.Uint32 // the leader's graph is gone
	granted  atomic.Uint32 // staging: steps that this rank may enqueue

	steps   atomic.Uint32 // staging: steps that this rank has enqueued
	stagers atomic.Uint64 // in the leader's entry: a bit for each rank that stages
	pool    device.Block  // in the leader's entry
}

// rendezvous is where ranks post one collective. In memory it is followed by each rank's slotID.
type rendezvous struct {
	turn    atomic.Uint64 // how many collectives have been matched here
	arrived atomic.Uint64 // a bit for each rank
}

// pair queues the unmatched sends from one rank to another, and the unmatched receives.
type pair struct {
	locked atomic.Uint32
	head   slotID
}

// controlBlock is the memory that a communicator's ranks share. They all run one release of goccl, so it has no version.
type controlBlock struct {
	memory []byte
	size   int

	segmentBytes, rendezvousBytes, membersBytes, entryBytes        int
	cellsAt, inlineAt, rendezvousAt, pairsAt, exportsAt, entriesAt int
	end                                                            int
}

func sizeOf[T any]() int { return int(unsafe.Sizeof(*(*T)(nil))) }

func layOut(memory []byte, size int) controlBlock {
	b := controlBlock{memory: memory, size: size}
	section := func(bytes int) (at int) {
		at, b.end = b.end, b.end+align.Up(bytes, sectionAlignment)
		return at
	}
	b.segmentBytes = align.Up(size*SegmentSlots*sizeOf[cell](), device.PageSize)
	b.rendezvousBytes = align.Up(sizeOf[rendezvous]()+size*sizeOf[slotID](), 64)
	b.membersBytes = align.Up(size*sizeOf[slotID](), 8)
	b.entryBytes = align.Up(sizeOf[entry]()+b.membersBytes+2*size*sizeOf[device.Block](), 64)
	section(sizeOf[device.Header]())
	b.cellsAt = section(maxSlots / SegmentSlots * b.segmentBytes)
	b.inlineAt = section(size * InlineBuffers * InlineBytes)
	b.rendezvousAt = section(MaxAhead * b.rendezvousBytes)
	b.pairsAt = section(size * size * sizeOf[pair]())
	b.exportsAt = section(size * device.MaxExports * sizeOf[device.Export]())
	b.entriesAt = section(size * maxSlots * b.entryBytes)
	return b
}

// ControlBytes is the size of this package's part of the control block, which comes first. Few of its pages are ever touched.
func ControlBytes(ranks int) int {
	if ranks > device.MaxRanks {
		return sectionAlignment
	}
	return layOut(nil, ranks).end
}

// Directory finds the sections of that part which all executors use.
func Directory(memory []byte, ranks int) device.Directory {
	b := layOut(memory, ranks)
	return device.Directory{Header: b.header(), Exports: unsafe.Slice(at[device.Export](&b, b.exportsAt), ranks*device.MaxExports)}
}

func at[T any](b *controlBlock, offset int) *T { return (*T)(unsafe.Pointer(&b.memory[offset])) }

func (b *controlBlock) header() *device.Header { return at[device.Header](b, 0) }

func (b *controlBlock) segment(index int) []byte {
	return b.memory[b.cellsAt+index*b.segmentBytes:][:b.segmentBytes]
}

// cellOffset is relative to the cell's segment.
func cellOffset(n slotID) int {
	return (n.rank()*SegmentSlots + n.index()%SegmentSlots) * sizeOf[cell]()
}

func (b *controlBlock) cell(n slotID) *cell {
	return at[cell](b, b.cellsAt+n.index()/SegmentSlots*b.segmentBytes+cellOffset(n))
}

// failed holds a rank that has aborted, plus one. Kernels do nothing once it is set.
func (b *controlBlock) failed() *atomic.Uint32 { return &b.cell(0).failed }

// slots yields every slot that a rank has used.
func (b *controlBlock) slots(rank int) iter.Seq[slotID] {
	return func(yield func(slotID) bool) {
		for index := range int(b.header().Ranks[rank].Slots.Load()) {
			if !yield(slotOf(rank, index+1)) {
				return
			}
		}
	}
}

func (b *controlBlock) inlineBuffers(rank int) []byte {
	return b.memory[b.inlineAt+rank*InlineBuffers*InlineBytes:][:InlineBuffers*InlineBytes]
}

// rendezvous returns where collective seq is posted. Collectives take turns there, and this one may be posted at the given turn.
func (b *controlBlock) rendezvous(seq uint64) (m *rendezvous, slots []slotID, turn uint64) {
	offset := b.rendezvousAt + int((seq-1)%MaxAhead)*b.rendezvousBytes
	return at[rendezvous](b, offset), unsafe.Slice(at[slotID](b, offset+sizeOf[rendezvous]()), b.size), (seq - 1) / MaxAhead
}

func (b *controlBlock) pair(from, to int) *pair {
	return at[pair](b, b.pairsAt+(from*b.size+to)*sizeOf[pair]())
}

func (b *controlBlock) entryOffset(n slotID) int {
	return b.entriesAt + (n.rank()*maxSlots+n.index())*b.entryBytes
}

func (b *controlBlock) entry(n slotID) *entry { return at[entry](b, b.entryOffset(n)) }

// members are the slots of the call that a leader leads: in rank order, or a send and its receive.
func (b *controlBlock) members(leader slotID, kind call.Kind) []slotID {
	count := b.size
	if call.PointToPoint(kind) {
		count = 2
	}
	return unsafe.Slice(at[slotID](b, b.entryOffset(leader)+sizeOf[entry]()), count)
}

// lists has a rank's input blocks, then its output blocks.
func (b *controlBlock) lists(n slotID) []device.Block {
	return unsafe.Slice(at[device.Block](b, b.entryOffset(n)+sizeOf[entry]()+b.membersBytes), 2*b.size)
}

// block returns block i of a slot's input or output.
func (b *controlBlock) block(n slotID, output bool, i int) device.Block {
	e := b.entry(n)
	switch {
	case output && e.ListsOut:
		return b.lists(n)[b.size+i]
	case !output && e.ListsIn:
		return b.lists(n)[i]
	}
	first := e.In
	if output {
		first = e.Out
	}
	first.Addr += cuda.Ptr(i * first.Count * e.Type.Size())
	return first
}

// launched reports whether all the GPU work of a slot's call has been enqueued.
func (b *controlBlock) launched(n slotID) bool {
	e := b.entry(n)
	return e.launched.Load() == e.value || !e.captured && b.cell(n).done.value.Load() == e.value
}

func (b *controlBlock) ready(n slotID) bool { return b.cell(n).ready.value.Load() == b.entry(n).value }
