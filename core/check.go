package core

// This file checks a user's Call, and describes it in the call.Call that executors run.

import (
	"math"
	"time"

	"goccl/core/internal/call"
	"goccl/core/internal/fault"
	"goccl/core/internal/reduce"
)

// checker holds what a communicator's calls are checked against.
type checker struct {
	rank, size int
	timeout    time.Duration // for a call that has none of its own
	windows    *windows
	crowding   *crowding
}

// maxBytes is beyond any address space, and far enough below the end of int that sizes cannot overflow.
const maxBytes = 1 << 56

func (in *Call) invalid(format string, args ...any) error {
	return fault.New(fault.InvalidArgument, "%v: "+format, append([]any{in.Kind}, args...)...)
}

// check fills in out, or returns an InvalidArgument error.
func (c *checker) check(in *Call, out *call.Call) error {
	err := c.checkOperation(in, out)
	if err == nil && (in.Bits != 0 || in.Feedback.count != 0) {
		err = in.checkQuantized(out, c.crowding)
	}
	if err == nil && len(in.Views) > 0 {
		out.Views, err = in.checkViews(in.Views, out.CUDA)
	}
	return err
}

func (c *checker) checkOperation(in *Call, out *call.Call) error {
	if in.Kind == 0 || in.Kind >= call.EndKind {
		return fault.New(fault.InvalidArgument, "kind %d is not an operation", uint8(in.Kind))
	}
	out.Reset()
	out.Kind, out.Stream, out.Timeout = in.Kind, in.Stream, in.Timeout
	if in.Timeout < 0 {
		return in.invalid("the timeout, %v, is negative", in.Timeout)
	}
	if in.Timeout == 0 {
		out.Timeout = c.timeout
	}
	if in.Kind == Barrier {
		out.CUDA = in.Send.cuda
		return nil
	}
	if err := c.checkRoot(in, out); err != nil {
		return err
	}
	if call.OneSided(in.Kind) {
		return c.checkOneSided(in, out)
	}
	if err := c.checkBuffers(in, out); err != nil {
		return err
	}
	if out.CUDA && in.Kind == Recv && in.Root == AnyRank {
		return in.invalid("a receive from any rank needs host memory")
	}
	if call.Reduces(in.Kind) {
		return checkOperator(in, out)
	}
	return nil
}

func (c *checker) checkRoot(in *Call, out *call.Call) error {
	role := "root"
	if call.PointToPoint(in.Kind) {
		if in.Tag < 0 || in.Tag > math.MaxInt32 {
			return in.invalid("tag %d is not from 0 to %d", in.Tag, math.MaxInt32)
		}
		role, out.Tag = "peer", int32(in.Tag)
	} else if !call.Rooted(in.Kind) {
		return nil
	}
	if (in.Root < 0 || in.Root >= c.size) && (in.Kind != Recv || in.Root != AnyRank) {
		return in.invalid("%s %d is not a rank from 0 to %d", role, in.Root, c.size-1)
	}
	out.Root = int32(in.Root)
	return nil
}

// checkPlain is checkBuffers' fast path, for an all-reduce in place. It reports false for any other call, and refuses nothing.
func checkPlain(in *Call, out *call.Call) bool {
	b := &in.Send
	if in.Kind != AllReduce || b.addr != in.Recv.addr || b.count != in.Recv.count || b.typ != in.Recv.typ || b.cuda != in.Recv.cuda ||
		b.list || in.Recv.list || b.addr == nil || uint(b.count) > math.MaxInt32 || b.typ >= reduce.NumTypes {
		return false
	}
	out.Type, out.CUDA, out.Count = b.typ, b.cuda, int64(b.count)
	out.In.First = call.Block{Addr: b.addr, Count: b.count}
	out.Out.First = out.In.First
	return true
}

func (c *checker) checkBuffers(in *Call, out *call.Call) error {
	if checkPlain(in, out) {
		return nil
	}
	isRoot := in.Root == c.rank
	hasIn, hasOut := call.HasInput(in.Kind, isRoot), call.HasOutput(in.Kind, isRoot)
	first, side := &in.Send, &out.In
	if !hasIn {
		first, side = &in.Recv, &out.Out
	}
	out.Type, out.CUDA = first.typ, first.cuda
	if out.Type >= reduce.NumTypes {
		return in.invalid("%v is not an element type", out.Type)
	}
	if hasIn {
		if err := c.checkSide(in, "send", &in.Send, call.SplitsInput(in.Kind), out, &out.In); err != nil {
			return err
		}
	}
	if hasOut {
		if err := c.checkSide(in, "receive", &in.Recv, call.SplitsOutput(in.Kind), out, &out.Out); err != nil {
			return err
		}
	}
	count := side.CountOf(c.rank)
	out.Count = int64(count)
	if !out.In.Even(count) || !out.Out.Even(count) {
		out.Count = call.Uneven
	}
	if !hasIn || !hasOut {
		return nil
	}
	if received := out.Out.CountOf(c.rank); received != count {
		return in.invalid("this rank's block has %d elements in the send buffer and %d in the receive buffer",
			count, received)
	}
	return c.checkOverlap(in, out)
}

func (c *checker) checkSide(in *Call, name string, b *Buffer, split bool, out *call.Call, side *call.Side) error {
	switch {
	case !b.list:
		if err := in.checkBuffer(name, b, out); err != nil {
			return err
		}
		side.First = call.Block{Addr: b.addr, Count: b.count}
		if !split {
			return nil
		}
		side.First.Count /= c.size
		if side.First.Count*c.size != b.count {
			return in.invalid("the %s buffer's count, %d, cannot be split evenly among %d ranks", name, b.count, c.size)
		}
	case !split:
		return in.invalid("the %s buffer cannot be a list", name)
	case b.count != c.size:
		return in.invalid("the %s buffer is a list of %d blocks, but there are %d ranks", name, b.count, c.size)
	default:
		side.List = out.NewList(c.size)
		for i := range b.count {
			block := &b.blocks()[i]
			if err := in.checkBuffer(name, block, out); err != nil {
				return fault.Wrap(fault.InvalidArgument, err, "block %d", i)
			}
			side.List[i] = call.Block{Addr: block.addr, Count: block.count}
		}
	}
	return nil
}

func (in *Call) checkBuffer(name string, b *Buffer, out *call.Call) error {
	switch {
	case b.list:
		return in.invalid("the %s buffer is a list of lists", name)
	case b.typ != out.Type:
		return in.invalid("the %s buffer has type %v, but the call's first buffer has %v", name, b.typ, out.Type)
	case b.cuda != out.CUDA:
		return in.invalid("the %s buffer and the call's first buffer must both be CUDA memory, or both host memory", name)
	case b.count < 0 || b.count > maxBytes || b.count*b.typ.Size() > maxBytes:
		return in.invalid("the %s buffer's count, %d, is out of range", name, b.count)
	case b.addr == nil && b.count > 0:
		return in.invalid("the %s buffer is NULL, but has a count of %d", name, b.count)
	default:
		return nil
	}
}

// checkOverlap refuses buffers that overlap in any way but in place, where the result would depend on the schedule.
func (c *checker) checkOverlap(in *Call, out *call.Call) error {
	size := out.Type.Size()
	if in.Send.list || in.Recv.list {
		return c.checkListOverlap(in, out, size)
	}
	send, recv := uintptr(in.Send.addr), uintptr(in.Recv.addr)
	if send+uintptr(in.Send.count*size) <= recv || recv+uintptr(in.Recv.count*size) <= send {
		return nil
	}
	if call.SplitsInput(in.Kind) {
		send = uintptr(out.In.Block(c.rank, size).Addr)
	}
	if call.SplitsOutput(in.Kind) {
		recv = uintptr(out.Out.Block(c.rank, size).Addr)
	}
	if send != recv {
		return in.invalid("the send and receive buffers overlap, but this rank's block is not at the same place in both")
	}
	return nil
}

func (c *checker) checkListOverlap(in *Call, out *call.Call, size int) error {
	inputs, outputs := 1, 1
	if call.SplitsInput(in.Kind) {
		inputs = c.size
	}
	if call.SplitsOutput(in.Kind) {
		outputs = c.size
	}
	span := func(b call.Block) (start, end uintptr) {
		return uintptr(b.Addr), uintptr(b.Addr) + uintptr(b.Count*size)
	}
	for i := range inputs {
		send := out.In.Block(i, size)
		sendStart, sendEnd := span(send)
		for j := range outputs {
			recv := out.Out.Block(j, size)
			recvStart, recvEnd := span(recv)
			inPlace := send == recv && (inputs == outputs && i == j || inputs != outputs && i+j == c.rank)
			if max(sendStart, recvStart) < min(sendEnd, recvEnd) && !inPlace {
				return in.invalid("block %d of the send buffer overlaps block %d of the receive buffer", i, j)
			}
		}
	}
	return nil
}

func checkOperator(in *Call, out *call.Call) (err error) {
	out.Op = in.Op
	if !reduce.Defined(out.Type, in.Op) {
		return in.invalid("op=%v is not defined for type=%v", in.Op, out.Type)
	}
	switch scale := &in.Scale; {
	case in.Op != PreMulSum:
	case scale.list || scale.count != 1 || scale.addr == nil:
		return in.invalid("PreMulSum's scale must be one element")
	case !scale.cuda:
		if out.Scale, err = reduce.ScaleBits(out.Type, scale.typ, scale.addr); err != nil {
			return fault.Wrap(fault.InvalidArgument, err, "%v", in.Kind)
		}
	case !out.CUDA || scale.typ != out.Type:
		return in.invalid("a scale in CUDA memory needs buffers in CUDA memory, of its own type")
	default:
		out.ScaleAddr = scale.addr
	}
	return nil
}

func (c *checker) checkOneSided(in *Call, out *call.Call) error {
	out.CUDA = in.Send.cuda
	switch in.Kind {
	case Signal:
		out.Type = Uint8
		return nil
	case WaitSignal:
		if in.Signals < 0 || in.Signals > math.MaxInt32 {
			return in.invalid("%d is not a number of signals", in.Signals)
		}
		out.Type, out.Count = Uint8, int64(max(in.Signals, 1))
		return nil
	default:
	}
	if err := c.checkBuffers(in, out); err != nil {
		return err
	}
	w, bytes := in.Window, int(out.Count)*out.Type.Size()
	switch {
	case w == nil || w.table != c.windows:
		return in.invalid("the window is not one of this communicator's")
	case w.closed.Load():
		return in.invalid("the window has been deregistered")
	case (w.cuda != nil) != out.CUDA:
		return in.invalid("the send buffer and the window must both be CUDA memory, or both host memory")
	case in.Offset < 0 || in.Offset > w.sizes[in.Root]-bytes:
		return in.invalid("%d bytes at offset %d are outside the window, which has %d bytes on rank %d",
			bytes, in.Offset, w.sizes[in.Root], in.Root)
	case in.Root == c.rank && shifted(uintptr(in.Send.addr), w.start+uintptr(in.Offset), bytes):
		return in.invalid("the send buffer overlaps its target in this rank's own window, but is not at the same place")
	}
	out.Window, out.Offset = w.id, in.Offset
	return nil
}

// shifted reports whether two spans of one length share some of their bytes, but not all.
func shifted(a, b uintptr, bytes int) bool { return a != b && max(a, b)-min(a, b) < uintptr(bytes) }

// checkViews returns a copy of a call's views, for a call that is otherwise valid.
func (in *Call) checkViews(views []View, cuda bool) ([]View, error) {
	if cuda {
		return nil, in.invalid("views need a call on host memory")
	}
	copies := make([]View, len(views))
	for i := range views {
		if err := views[i].Check(); err != nil {
			return nil, in.invalid("view %d: %v", i, err)
		}
		copies[i] = views[i].Clone()
	}
	return copies, nil
}
