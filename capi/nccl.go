package main

// #include "bridge.h"
import "C"

import (
	"context"
	"math"
	"sync"
	"sync/atomic"
	"unsafe"

	"goccl/core"
)

const (
	ncclTypes      = 12
	ncclBuiltInOps = 5
)

// ncclState is what NCCL's interface adds to a communicator.
type ncclState struct {
	operators     sync.Map    // from C.int to *preMulSum
	lastCUDA      atomic.Bool // the last collective with elements was on CUDA memory
	hasCUDAWindow atomic.Bool
	hostWindows   atomic.Int32 // how many are open
	ncclConfig
	device     int
	revoked    atomic.Bool
	unfinished atomic.Int32                  // calls that have returned ncclInProgress
	lastChild  atomic.Pointer[chan struct{}] // closed when the latest split, shrink or grow has ended
}

type preMulSum struct {
	typ   core.Type
	scale core.Buffer
	host  uint64 // holds the scale, unless that is on the GPU
}

// operatorsMade numbers operators across all communicators, so that one used with the wrong communicator is refused.
var operatorsMade atomic.Int64

func ncclType(t C.int) (core.Type, error) {
	if t < 0 || t >= ncclTypes {
		return 0, badArgument("%d is not one of NCCL's types", t)
	}
	return core.Type(t), nil
}

func unknownOperator(op C.int) error {
	return badArgument("operator %d is not built in, and this communicator has no such PreMulSum operator", op)
}

// translateNccl fills out from in, and returns the communicator that it is for.
func translateNccl(out *core.Call, in *cNcclCall) (*core.Comm, error) {
	c, err := comms.get(uint64(in.comm))
	if err != nil {
		return nil, err
	}
	live, err := c.usable()
	if err != nil {
		return nil, err
	}
	t, err := ncclType(in._type)
	if err != nil {
		return nil, err
	}
	out.Kind, out.Op, out.Root, out.Stream = core.Kind(in.kind), core.Op(in.op), int(in.root), uintptr(in.stream)
	if in.op < 0 || in.op >= ncclBuiltInOps {
		if err := c.nccl.applyOperator(out, in.op, t); err != nil {
			return nil, err
		}
	}
	if out.Kind == core.Recv && out.Root == core.AnyRank {
		return nil, badArgument("Recv: peer %d is not a rank from 0 to %d", out.Root, c.size-1)
	}

	if in.count > math.MaxInt {
		return nil, badArgument("%v: a count of %d is too large", out.Kind, in.count)
	}
	if out.Kind >= core.Put {
		return live, c.nccl.translateOneSided(out, in, t)
	}
	sendCount, recvCount := int(in.count), int(in.count)
	if splitsSend(out.Kind) {
		sendCount, err = totalCount(sendCount, c.size)
	}
	if splitsRecv(out.Kind) {
		recvCount, err = totalCount(recvCount, c.size)
	}
	sendCUDA, recvCUDA := c.nccl.detect(in, c.rank)
	out.Send, out.Recv = memoryAt(in.send, sendCount, t, sendCUDA), memoryAt(in.recv, recvCount, t, recvCUDA)
	return live, err
}

// signalsOnGPU reports whether a signal or wait runs on the GPU. Those calls have no buffer to tell by. A program reads
// a host window as soon as a wait returns. So while one is open, the call runs on the GPU only if it names a stream and
// the communicator also has a CUDA window.
func (s *ncclState) signalsOnGPU(hasStream bool) bool {
	if s.hostWindows.Load() > 0 {
		return hasStream && s.hasCUDAWindow.Load()
	}
	return hasStream || s.lastCUDA.Load() || s.hasCUDAWindow.Load()
}

func (s *ncclState) translateOneSided(out *core.Call, in *cNcclCall, t core.Type) error {
	if out.Kind != core.PutSignal {
		cuda := in.driverIsLoaded != 0 && s.signalsOnGPU(in.stream != nil)
		out.Signals, out.Send = int(in.count), memoryAt(nil, 0, t, cuda)
		return nil
	}
	out.Send = memoryAt(in.send, int(in.count), t, in.driverIsLoaded != 0 && new(detector).isCUDA(in.send))
	return setPutTarget(out, in.window, int(min(in.offset, math.MaxInt)))
}

// detect reports which of a call's buffers are CUDA memory. The addresses of an empty call mean nothing, yet its ranks
// must agree. So an empty collective uses the same kind of memory as the last collective, and an empty send or receive
// uses the host.
func (s *ncclState) detect(in *cNcclCall, rank int) (sendCUDA, recvCUDA bool) {
	if in.driverIsLoaded == 0 {
		return false, false
	}
	kind := core.Kind(in.kind)
	collective := kind != core.Send && kind != core.Recv
	if in.count == 0 {
		cuda := collective && s.lastCUDA.Load()
		return cuda, cuda
	}
	send, recv := in.send, in.recv
	switch notRoot := int(in.root) != rank; { // the buffer that this rank does not use may be anything
	case kind == core.Send, notRoot && (kind == core.Reduce || kind == core.Gather):
		recv = send
	case kind == core.Recv, notRoot && (kind == core.Broadcast || kind == core.Scatter):
		send = recv
	}
	var memory detector
	sendCUDA, recvCUDA = memory.isCUDA(send), memory.isCUDA(recv)
	if collective && s.lastCUDA.Load() != sendCUDA {
		s.lastCUDA.Store(sendCUDA)
	}
	return sendCUDA, recvCUDA
}

func (s *ncclState) applyOperator(out *core.Call, op C.int, t core.Type) error {
	found, ok := s.operators.Load(op)
	if !ok {
		return unknownOperator(op)
	}
	operator := found.(*preMulSum)
	if operator.typ != t {
		return badArgument("%v of %v has a PreMulSum operator that was made for %v", out.Kind, t, operator.typ)
	}
	out.Op, out.Scale = core.PreMulSum, operator.scale
	return nil
}

// goNcclCall serves all of NCCL's communication calls. It runs the call, or adds it to the thread's open group.
//
//export goNcclCall
func goNcclCall(open *C.NcclGroup, in *C.NcclCall) (status C.Status) {
	defer guard(&status)
	reserveStack(false)
	var call core.Call
	c, err := translateNccl(&call, in)
	if err != nil {
		return report(err)
	}
	toSelf := (call.Kind == core.Send || call.Kind == core.Recv) && call.Root == c.Rank()
	if open.depth == 0 && toSelf {
		return report(errUnpairedSelfCall)
	}
	if open.depth == 0 {
		return report(c.Do(context.Background(), &call))
	}
	group, err := groupOf(open)
	if err != nil {
		return report(err)
	}
	owner, err := comms.get(uint64(in.comm))
	if err == nil {
		err = group.checkBlockingMode(owner)
	}
	if err == nil {
		err = group.calls.Add(c, &call)
	}
	if err == nil && toSelf {
		group.countSelf(c, call.Kind)
	}
	return report(err)
}

//export goNcclOpCreate
func goNcclOpCreate(handle C.gocclComm, op *C.int, scalar unsafe.Pointer, typ, onDevice C.int) (status C.Status) {
	defer guard(&status)
	reserveStack(false)
	c, err := comms.get(uint64(handle))
	if err != nil {
		return report(err)
	}
	t, err := ncclType(typ)
	if err != nil {
		return report(err)
	}
	operator := &preMulSum{typ: t}
	if onDevice != 0 { // it is read when the call runs
		operator.scale = memoryAt(scalar, 1, t, core.IsCUDA(scalar))
	} else {
		copy(unsafe.Slice((*byte)(unsafe.Pointer(&operator.host)), t.Size()), unsafe.Slice((*byte)(scalar), t.Size()))
		operator.scale = core.HostMemory(unsafe.Pointer(&operator.host), 1, t)
	}
	for {
		number := C.int(ncclBuiltInOps + operatorsMade.Add(1)%(math.MaxInt32-ncclBuiltInOps))
		if _, taken := c.nccl.operators.LoadOrStore(number, operator); !taken {
			*op = number
			return 0
		}
	}
}

//export goNcclOpDestroy
func goNcclOpDestroy(handle C.gocclComm, op C.int) (status C.Status) {
	defer guard(&status)
	reserveStack(false)
	c, err := comms.get(uint64(handle))
	if err != nil {
		return report(err)
	}
	if op >= 0 && op < ncclBuiltInOps {
		return report(badArgument("the built-in operator %v cannot be destroyed", core.Op(op)))
	}
	if _, found := c.nccl.operators.LoadAndDelete(op); !found {
		return report(unknownOperator(op))
	}
	return 0
}
