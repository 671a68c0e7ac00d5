package host

// A quantized call runs the direct schedule, but its frames hold encoded values. A step that sends the input encodes it, the step that
// reduces works on encodings, and a step that receives the result decodes it.

import (
	"unsafe"

	"goccl/core/internal/plan"
	"goccl/core/internal/quantize"
	"goccl/core/internal/reduce"
)

// quantizer is a runner's state for such calls.
type quantizer struct {
	quantize.Job
	own     []byte // this rank's encoding of the tile that it reduces, and then that of the sum
	encoded []uintptr
}

// prepareQuantizing sizes the tiles so that their encodings fill a frame.
func (r *runner) prepareQuantizing(t *Task) {
	if r.quantizer == nil {
		r.quantizer = new(quantizer)
	}
	q := r.quantizer
	q.Bits, q.Type, q.Op, q.Ranks = int(t.Bits), t.Type, t.Op, r.comm.Size
	r.tileLen = r.tileLen * r.size / quantize.Bytes(1, q.Bits) * quantize.BlockLen
	if needed := quantize.Bytes(r.tileLen, q.Bits); len(q.own) < needed {
		q.own = make([]byte, needed)
	}
}

// feedback finds the error feedback of the lane's tile of an input block, or returns 0 if the call has none.
func (r *runner) feedback(l *lane, input plan.Operand) uintptr {
	if r.task.Feedback == nil {
		return 0
	}
	elements := (uintptr(r.local(l, input)) - uintptr(r.task.In.First.Addr)) / uintptr(r.size)
	return uintptr(r.task.Feedback) + 4*elements
}

// quantizeTile runs a step on n values. Like copyTile, it may return bytes that remote links have yet to take.
func (r *runner) quantizeTile(l *lane, s *step, n int) (from unsafe.Pointer) {
	q := r.quantizer
	q.Scale, q.encoded = r.task.Scale, q.encoded[:0]
	own := unsafe.Pointer(&q.own[0])
	if s.Action == plan.Copy && len(s.sends) > 0 {
		q.Encode(uintptr(r.comm.slots[0].Addr), uintptr(r.local(l, s.From[0])), r.feedback(l, s.From[0]), n)
		return nil
	}
	var feedback uintptr
	for _, o := range s.From {
		if o.Place == plan.Peer {
			q.encoded = append(q.encoded, uintptr(r.comm.channels[o.Index].lanes[l.number].tiles.first().Payload()))
			continue
		}
		feedback = r.feedback(l, o)
		q.Encode(uintptr(own), uintptr(r.local(l, o)), feedback, n)
		q.encoded = append(q.encoded, uintptr(own))
	}
	if s.Action == plan.Finish && r.program.Pieces > 0 { // an all-reduce
		q.SumAndEncode(uintptr(own), q.encoded, feedback, n)
		q.encoded = append(q.encoded[:0], uintptr(own))
	}
	q.Finish(uintptr(r.local(l, s.To[s.writes[0]])), q.encoded, n)
	for i, to := range s.sends {
		if to.port.remote == nil {
			reduce.Copy(r.comm.slots[i].Addr, own, quantize.Bytes(n, q.Bits))
		}
	}
	return own
}
