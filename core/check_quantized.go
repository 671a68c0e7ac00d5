package core

import (
	"slices"
	"sync"

	"go.uber.org/zap"

	"goccl/core/internal/call"
)

// checkQuantized is for a call that is otherwise valid, and has Bits or Feedback.
func (in *Call) checkQuantized(out *call.Call, crowded *crowding) error {
	switch {
	case in.Bits == 0:
		return in.invalid("a feedback buffer needs bits of 8 or 4")
	case in.Bits != 8 && in.Bits != 4:
		return in.invalid("bits is %d; it must be 8 or 4, or 0 for an exact call", in.Bits)
	case in.Kind != AllReduce && in.Kind != ReduceScatter:
		return in.invalid("only AllReduce and ReduceScatter take bits")
	case out.Type != Float32 && out.Type != Float16 && out.Type != BFloat16:
		return in.invalid("bits needs float32, float16 or bfloat16, not %v", out.Type)
	case in.Op != Sum && in.Op != Average && in.Op != PreMulSum:
		return in.invalid("bits needs a sum or an average, not op=%v", in.Op)
	case in.Send.list:
		return in.invalid("bits needs a send buffer that is not a list")
	}
	out.Bits = uint8(in.Bits)
	crowded.check(out)
	f := &in.Feedback
	switch {
	case f.addr == nil && f.count == 0:
		return nil
	case f.list || f.typ != Float32 || f.addr == nil || uintptr(f.addr)%4 != 0:
		return in.invalid("the feedback buffer must be one aligned run of float32")
	case f.count != in.Send.count:
		return in.invalid("the feedback buffer has %d elements, and the send buffer %d", f.count, in.Send.count)
	case f.cuda != out.CUDA:
		return in.invalid("the feedback buffer and the send buffer must both be CUDA memory, or both host memory")
	case f.overlaps(&in.Send) || f.overlaps(&in.Recv):
		return in.invalid("the feedback buffer overlaps the send or the receive buffer")
	}
	out.Feedback = f.addr
	return nil
}

func (b *Buffer) overlaps(other *Buffer) bool {
	end := func(b *Buffer) uintptr { return uintptr(b.addr) + uintptr(b.count*b.typ.Size()) }
	return max(uintptr(b.addr), uintptr(other.addr)) < min(end(b), end(other))
}

// crowding warns once if quantizing sends more over the network than an exact call would. That adds up a host's ranks first, whereas each
// rank sends its own quantized values.
type crowding struct {
	ranks  int // of this host, if there are other hosts
	log    *zap.Logger
	warned sync.Once
}

func (c *crowding) check(quantized *call.Call) {
	if c != nil && c.ranks*int(quantized.Bits) >= 8*quantized.Type.Size() {
		c.warned.Do(func() {
			c.log.Sugar().Warnf("with %d ranks on this host, %d bits of %v send no less over the network than an exact call; "+
				"quantize only between hosts, as HSDP does", c.ranks, quantized.Bits, quantized.Type)
		})
	}
}

func crowdingOf(hosts []int32, rank int, log *zap.Logger) *crowding {
	others := len(slices.DeleteFunc(slices.Clone(hosts), func(host int32) bool { return host == hosts[rank] }))
	if others == 0 || rank != 0 {
		return nil
	}
	return &crowding{ranks: len(hosts) - others, log: log}
}
