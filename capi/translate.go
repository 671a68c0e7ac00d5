package main

// #include "bridge.h"
import "C"

import (
	"math"
	"slices"
	"sync"
	"time"
	"unsafe"

	"goccl/core"
)

// These aliases are for tests, which cannot use cgo.
type (
	cInt       = C.int
	cKind      = C.gocclKind
	cStatus    = C.Status
	cSize      = C.size_t
	cUniqueID  = C.gocclUniqueId
	cNcclCall  = C.NcclCall
	cNcclGroup = C.NcclGroup
	cCall      = C.gocclCall
	cBuffer    = C.gocclBuffer
)

const (
	maxStructSize = 4096
	maxSeconds    = 50 * 365 * 24 * 3600 // longer than any job, and safe to add to the present
)

// These are the structSizes of a gocclCall from earlier headers.
const sizeWithoutViews, sizeWithoutBits = C.size_t(unsafe.Offsetof(cCall{}.views)), C.size_t(unsafe.Offsetof(cCall{}.bits))

// checkStruct accepts a structure from this release's header, or from a later one's if the new fields are unused.
func checkStruct(name string, p unsafe.Pointer, known C.size_t) error {
	size := *(*C.size_t)(p)
	if size == known {
		return nil
	}
	if size < known || size > maxStructSize || size%8 != 0 {
		return badArgument("structSize is %d; set it to sizeof(%s), which is %d", size, name, known)
	}
	if slices.Max(unsafe.Slice((*byte)(p), size)[known:]) != 0 {
		return badArgument("this %s sets fields that goccl %s does not have", name, core.Version)
	}
	return nil
}

func duration(seconds C.double) (time.Duration, error) {
	if seconds == 0 {
		return 0, nil
	}
	if seconds < 0 || math.IsNaN(float64(seconds)) {
		return 0, badArgument("the timeout is %v seconds; it must be 0 or more", seconds)
	}
	return time.Duration(math.Ceil(min(float64(seconds), maxSeconds) * float64(time.Second))), nil
}

// translate fills out from in, and returns the communicator that the call is for. It checks only what a core.Call
// cannot represent, and leaves the rest to package core.
func translate(out *core.Call, in *cCall, memory *detector) (*core.Comm, error) {
	hasBits := in.structSize != sizeWithoutViews && in.structSize != sizeWithoutBits
	if hasBits {
		if err := checkStruct("gocclCall", unsafe.Pointer(in), C.sizeof_gocclCall); err != nil {
			return nil, err
		}
	}
	if in.structSize != sizeWithoutViews && in.viewCount != 0 {
		if err := translateViews(out, in); err != nil {
			return nil, err
		}
	}
	c, err := comms.get(uint64(in.comm))
	if err != nil {
		return nil, err
	}
	if in.kind > math.MaxUint8 {
		return nil, badArgument("%d is not an operation", int32(in.kind))
	}
	if in.op > math.MaxUint8 {
		return nil, badArgument("%d is not an operator", int32(in.op))
	}
	out.Kind, out.Op = core.Kind(in.kind), core.Op(in.op)
	out.Root, out.Tag, out.Stream = int(in.root), int(in.tag), uintptr(in.stream)
	if out.Timeout, err = duration(in.timeout); err != nil {
		return nil, err
	}

	sendCount, recvCount := int(in.send.count), int(in.recv.count)
	if sendCount == C.GOCCL_IMPLIED_COUNT || recvCount == C.GOCCL_IMPLIED_COUNT {
		if sendCount, recvCount, err = impliedCounts(in, c.size); err != nil {
			return nil, err
		}
	}
	if err := memory.buffer(&out.Send, "send", &in.send, sendCount, c.size); err != nil {
		return nil, err
	}
	if err := memory.buffer(&out.Recv, "recv", &in.recv, recvCount, c.size); err != nil {
		return nil, err
	}
	if out.Op == core.PreMulSum {
		if err := memory.buffer(&out.Scale, "scale", &in.scale, int(in.scale.count), c.size); err != nil {
			return nil, err
		}
	}
	if hasBits && (in.bits != 0 || in.feedback.count != 0) {
		out.Bits = int(in.bits)
		if err := memory.buffer(&out.Feedback, "feedback", &in.feedback, int(in.feedback.count), c.size); err != nil {
			return nil, err
		}
	}
	out.Signals = int(in.signals)
	if out.Kind >= core.Put {
		if err := setPutTarget(out, in.window, int(in.offset)); err != nil {
			return nil, err
		}
	}
	return c.usable()
}

func splitsSend(k core.Kind) bool {
	return k == core.ReduceScatter || k == core.Scatter || k == core.AllToAll
}

func splitsRecv(k core.Kind) bool {
	return k == core.AllGather || k == core.Gather || k == core.AllToAll
}

// impliedCounts works out a count of GOCCL_IMPLIED_COUNT from the count of the call's other buffer.
func impliedCounts(in *cCall, ranks int) (send, recv int, err error) {
	send, recv = int(in.send.count), int(in.recv.count)
	switch kind := core.Kind(in.kind); {
	case splitsSend(kind) && in.send.blocks == nil && in.recv.blocks == nil && recv >= 0:
		send, err = totalCount(recv, ranks)
	case splitsRecv(kind) && in.send.blocks == nil && in.recv.blocks == nil && send >= 0:
		recv, err = totalCount(send, ranks)
	default:
		err = badArgument("%v: a count of -1 is GOCCL_IMPLIED_COUNT, which needs a buffer that the operation splits "+
			"among the ranks, and a plain count on the other buffer", kind)
	}
	return send, recv, err
}

func totalCount(count, ranks int) (int, error) {
	if count > math.MaxInt/ranks {
		return 0, badArgument("a count of %d for each of %d ranks is too large", count, ranks)
	}
	return count * ranks, nil
}

// detector tells CUDA memory from host memory. It asks the driver once for both buffers of a call made in place.
type detector struct {
	addr  unsafe.Pointer
	cuda  bool
	lists *[]core.Buffer // holds the blocks of the lists that it has translated, until release
}

var listPool = sync.Pool{New: func() any { return new([]core.Buffer) }}

func (d *detector) release() {
	if d.lists != nil {
		clear(*d.lists)
		*d.lists = (*d.lists)[:0]
		listPool.Put(d.lists)
	}
}

func (d *detector) isCUDA(addr unsafe.Pointer) bool {
	if addr != d.addr {
		d.addr, d.cuda = addr, addr != nil && core.IsCUDA(addr)
	}
	return d.cuda
}

func memoryAt(addr unsafe.Pointer, count int, t core.Type, cuda bool) core.Buffer {
	if cuda {
		return core.CUDAMemory(addr, count, t)
	}
	return core.HostMemory(addr, count, t)
}

func (d *detector) buffer(out *core.Buffer, name string, in *cBuffer, count, ranks int) error {
	if in.blocks != nil {
		return d.list(out, name, in, ranks)
	}
	if in._type > math.MaxUint8 {
		return badArgument("%s: %d is not a type", name, int32(in._type))
	}
	if in.memory > C.gocclDetectMemory {
		return badArgument("%s: %d is not a kind of memory", name, int32(in.memory))
	}
	*out = memoryAt(in.data, count, core.Type(in._type), d.onGPU(in))
	return nil
}

func (d *detector) onGPU(in *cBuffer) bool {
	return in.memory == C.gocclCudaMemory || in.memory == C.gocclDetectMemory && d.isCUDA(in.data)
}

func (d *detector) list(out *core.Buffer, name string, in *cBuffer, ranks int) error {
	if int(in.count) != ranks {
		return badArgument("%s is a list of %d blocks; it needs one for each of the %d ranks", name, in.count, ranks)
	}
	if d.lists == nil {
		d.lists = listPool.Get().(*[]core.Buffer)
	}
	used := len(*d.lists)
	*d.lists = slices.Grow(*d.lists, ranks)[:used+ranks]
	blocks := (*d.lists)[used:]
	for i := range blocks {
		block := &unsafe.Slice(in.blocks, ranks)[i]
		if block.blocks != nil {
			return badArgument("block %d of %s is itself a list", i, name)
		}
		if err := d.buffer(&blocks[i], name, block, int(block.count), ranks); err != nil {
			return err
		}
	}
	*out = core.Blocks(blocks...)
	return nil
}
