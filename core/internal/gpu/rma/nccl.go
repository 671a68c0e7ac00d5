package rma

// What kernels that were compiled with the device headers of NCCL 2.28.9 read.

import (
	"context"
	"math"
	"math/bits"
	"unsafe"

	"goccl/core/internal/cuda"
)

// descriptor is an ncclWindow_vidmem. Later releases begin theirs alike.
type descriptor struct {
	_              uint64
	flat           cuda.Ptr
	teamRank, rank int32
	strideUnits    uint32
	_              [11]uint32 // multimem and GIN
}

// entry is in the directory, a list of blocks that a kernel searches for the window of an address.
type entry struct {
	addr       cuda.Ptr
	bytes      uint64
	descriptor cuda.Ptr
}

const (
	descriptorBytes     = 128
	entriesPerBlock     = 32
	entryBytes          = 24
	directoryBlockBytes = entriesPerBlock*entryBytes + 8 // the last 8 point to the next
)

// ncclComm is an ncclDevComm.
type ncclComm struct {
	rank, size           int32
	sizeReciprocal       uint32
	teamRank, teamSize   int32
	teamSizeReciprocal   uint32
	directory, resources cuda.Ptr
	inlined              descriptor
	_                    uint64 // multimem
	barriersAt, barriers uint32
	_                    [9]uint64 // GIN
}

func bytesOf[T any](value *T) []byte {
	return unsafe.Slice((*byte)(unsafe.Pointer(value)), unsafe.Sizeof(*value))
}

// NCCLHandle is an ncclWindow_t: the address of its descriptor.
func (w *Window) NCCLHandle() cuda.Ptr {
	return w.comm.table + descriptorsAt + cuda.Ptr(w.slot*descriptorBytes)
}

func (w *Window) descriptor() descriptor {
	c := w.comm
	return descriptor{flat: w.flat, teamRank: int32(c.Rank - c.Team.First), rank: int32(c.Rank), strideUnits: uint32(w.stride / strideUnit)}
}

func (w *Window) directoryBlock() cuda.Ptr {
	return w.comm.table + directoryAt + cuda.Ptr(w.slot/entriesPerBlock*directoryBlockBytes)
}

func (w *Window) entry() cuda.Ptr {
	return w.directoryBlock() + cuda.Ptr(w.slot%entriesPerBlock*entryBytes)
}

func (w *Window) publish(ctx context.Context) error {
	c := w.comm
	err := c.GPU.Do(false, func(g cuda.Context) (err error) {
		c.mark(c.side)
		room := c.own.upload[:]
		upload := func(to cuda.Ptr, data []byte) {
			copy(room, data)
			if err == nil {
				err = g.Copy(c.side, to, onGPU(c.own.Pinned, &room[0]), len(data))
			}
			room = room[len(data):]
		}
		upload(w.NCCLHandle(), bytesOf(new(w.descriptor())))
		upload(w.entry(), bytesOf(&entry{w.addr, w.bytes, w.NCCLHandle()}))
		if w.slot >= entriesPerBlock {
			upload(w.directoryBlock()-8, bytesOf(new(w.directoryBlock())))
		}
		return err
	})
	if err != nil {
		return err
	}
	return c.awaitSide(ctx)
}

// unpublish need not wait: a later window at the same address is published behind it.
func (w *Window) unpublish(g cuda.Context) {
	w.comm.mark(w.comm.side)
	_ = g.Zero(w.comm.side, w.entry(), entryBytes) // it fails only if the context is lost
}

func reciprocal(n int) uint32 {
	if bits.OnesCount(uint(n)) == 1 {
		return math.MaxUint32/uint32(n) + 1
	}
	return math.MaxUint32 / uint32(n)
}

// NCCLArgument is an ncclDevComm, whose resource window begins with the NCCLBytes. The first of those are its barriers.
func (d *DeviceComm) NCCLArgument(barriers int) []byte {
	c, w := d.resources.comm, d.resources
	return bytesOf(&ncclComm{
		rank: int32(c.Rank), size: int32(c.Size), sizeReciprocal: reciprocal(c.Size),
		teamRank: int32(c.Rank - c.Team.First), teamSize: int32(c.Team.Size), teamSizeReciprocal: reciprocal(c.Team.Size),
		directory: c.table + directoryAt, resources: w.NCCLHandle(), inlined: w.descriptor(), barriers: uint32(barriers),
	})
}
