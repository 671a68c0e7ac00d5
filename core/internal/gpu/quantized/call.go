package quantized

import (
	"cmp"
	"unsafe"

	"goccl/core/internal/call"
	"goccl/core/internal/cuda"
	"goccl/core/internal/fault"
	"goccl/core/internal/gpu/device"
	"goccl/core/internal/gpu/kernels"
	"goccl/core/internal/quantize"
	"goccl/core/internal/reduce"
	"goccl/internal/align"
)

// Call is a quantized reduction while it is being enqueued. Its methods are called outside a Session.
type Call struct {
	whole    *call.Call
	comm     *device.Comm
	space    *Workspace
	argument kernels.Quantize
	started  bool
}

// Check refuses a call whose memory the kernels cannot use. It enqueues nothing.
func (w *Workspace) Check(c *device.Comm, whole *call.Call) (*Call, error) {
	q := &Call{whole: whole, comm: c, space: w}
	a := &q.argument
	*a = kernels.Quantize{
		Input: device.Address(whole.In.First.Addr), Output: device.Address(whole.Out.First.Addr), Feedback: device.Address(whole.Feedback),
		Scale: whole.Scale, Rank: uint32(c.Rank), Ranks: uint32(c.Size), Bits: whole.Bits, Op: whole.Op,
	}
	a.Count, a.Piece = uint64(whole.Count), uint64(align.Up(align.Units(int(whole.Count), c.Size), quantize.BlockLen))
	if whole.Kind == call.ReduceScatter {
		a.Count, a.Piece = uint64(whole.Count)*uint64(c.Size), uint64(whole.Count)
	}
	if whole.ScaleAddr != nil {
		a.Scale, a.ScaleIsAddress = uint64(device.Address(whole.ScaleAddr)), true
	}
	if q.segmentLen() == 0 || c.Size > kernels.MostQuantizedRanks {
		return nil, fault.New(fault.InvalidArgument, "%d ranks are too many for a quantized call on CUDA memory", c.Size)
	}
	return q, q.inSession(func(d *device.Device, capture cuda.Capture) error {
		inspect := func(what string, addr unsafe.Pointer, count uint64, size int) (err error) {
			if uintptr(addr)%uintptr(size) != 0 {
				return fault.New(fault.InvalidArgument, "%s of a quantized call must be aligned to its elements", what)
			}
			if addr != nil && count > 0 {
				_, err = d.Inspect(what, device.Address(addr), int(count)*size, capture.ID != 0)
			}
			return err
		}
		size := whole.Type.Size()
		return cmp.Or(inspect("the send buffer", whole.In.First.Addr, a.Count, size),
			inspect("the receive buffer", whole.Out.First.Addr, uint64(whole.Count), size),
			inspect("the feedback buffer", whole.Feedback, a.Count, 4), inspect("the scale", whole.ScaleAddr, 1, size))
	})
}

func (q *Call) inSession(f func(*device.Device, cuda.Capture) error) error {
	if err := q.comm.AddUser(); err != nil {
		return err
	}
	defer q.comm.RemoveUser()
	d, err := q.comm.Bind(q.whole)
	if err != nil {
		return err
	}
	return d.Do(false, func() error {
		capture, err := d.Capturing(cuda.Stream(q.whole.Stream))
		if err != nil {
			return err
		}
		return f(d, capture)
	})
}

// segmentLen is how many elements of each piece fit the workspace.
func (q *Call) segmentLen() uint64 {
	return uint64(bufferBytes / q.comm.Size / 16 * 16 / quantize.Bytes(1, int(q.whole.Bits)) * quantize.BlockLen)
}

// Next enqueues the kernels that come before the next call between the ranks, and describes that call. The last is a barrier.
func (q *Call) Next(part *call.Call) error {
	return q.inSession(func(d *device.Device, capture cuda.Capture) error {
		graph, err := q.comm.GraphOf(capture)
		stream, w := cuda.Stream(q.whole.Stream), q.space
		if err := cmp.Or(err, w.open(q.comm)); err != nil {
			return err
		}
		if err := q.comm.Begin(graph, stream); err != nil {
			return err
		}
		if !q.started && (graph == nil || graph.ID != w.graph) { // An earlier call or replay may be using the workspace.
			err = d.Await(stream, w.tail, graph != nil)
		}
		kind, launchErr := q.launch(d, stream)
		if kind == call.Barrier {
			w.graph, err = capture.ID, cmp.Or(err, d.Record(stream, w.tail, graph != nil))
		}
		q.describe(kind, part)
		return cmp.Or(err, launchErr, graph.End(d, stream))
	})
}

// launch goes on from the call that was described last, and returns the kind of the next.
func (q *Call) launch(d *device.Device, stream cuda.Stream) (next call.Kind, err error) {
	a := &q.argument
	run := func(step kernels.QuantizeStep) error {
		const warps, waves = kernels.Threads / 32, 8
		a.Step = step
		grid := cuda.Grid{X: min(align.Units(int(a.Blocks*a.Ranks), warps), waves*d.Multiprocessors), Y: 1, Threads: kernels.Threads}
		return d.LaunchGrid(stream, kernels.Quantizer(q.whole.Type), grid, kernels.Bytes(a))
	}
	switch {
	case !q.started:
		q.started, a.Sent, a.Received = true, q.space.memory, q.space.memory+bufferBytes
	case a.Step == kernels.SumAndEncode:
		err = run(kernels.DecodeToOutput)
	case q.whole.Kind == call.AllReduce:
		return call.AllGather, run(kernels.SumAndEncode)
	default:
		err = run(kernels.SumToOutput)
	}
	a.First += uint64(a.Blocks) * quantize.BlockLen
	if err != nil || a.First >= a.Piece {
		return call.Barrier, err
	}
	elements := int(min(a.Piece-a.First, q.segmentLen()))
	a.Blocks, a.Stride = uint32(align.Units(elements, quantize.BlockLen)), uint32(align.Up(quantize.Bytes(elements, int(a.Bits)), 16))
	return call.AllToAll, run(kernels.EncodeInput)
}

func (q *Call) describe(kind call.Kind, part *call.Call) {
	a := &q.argument
	*part = call.Call{Signature: q.whole.Part(kind), Stream: q.whole.Stream, Timeout: q.whole.Timeout}
	if kind == call.Barrier {
		return
	}
	block := func(at cuda.Ptr) call.Block {
		return call.Block{Addr: unsafe.Pointer(uintptr(at)), Count: int(a.Stride)}
	}
	part.Type, part.Count = reduce.Uint8, int64(a.Stride)
	part.In.First, part.Out.First = block(a.Sent), block(a.Received)
	if kind == call.AllGather {
		part.In.First, part.Out.First = block(a.Sent+cuda.Ptr(a.Rank*a.Stride)), block(a.Sent)
	}
}
