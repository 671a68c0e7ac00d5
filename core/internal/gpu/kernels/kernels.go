package kernels

// These mirror kernels.cu.

import (
	_ "embed"
	"math/bits"
	"sync/atomic"
	"time"
	"unsafe"

	"goccl/core/internal/cuda"
	"goccl/core/internal/reduce"
)

// PTX is for compute capability 7.0 and later, and CUDA 12.0's driver and later.
//
//go:embed kernels.ptx
var PTX string

// Limits that the kernels are compiled with.
const (
	MaxRanks         = 64
	SingleBlockRanks = 8
	TableWords       = 240
	Threads          = 256
)

// Longest is more than any kernel runs for, unless it waits.
const Longest = 10 * time.Second

// Kernel indexes Names.
type Kernel uint8

// The kernels. OpenGate takes a Gate, RaiseFlags a Signal, GuardStream a Guard, StampTime a Stamps, the next three a Quantize,
// and the rest a Work.
const (
	OpenGate Kernel = iota
	RaiseFlags
	GuardStream
	StampTime
	QuantizeFloat16
	QuantizeBFloat16
	QuantizeFloat32
	Copy
	Swap
	reduceInt8
	reduceInt16
	reduceInt32
	reduceInt64
	reduceFloat8E4M3
	reduceFloat8E5M2
	reduceFloat16
	reduceBFloat16
	reduceFloat32
	reduceFloat64
)

// Names are the entry points.
var Names = []string{"openGate", "raiseFlags", "guardStream", "stampTime",
	"quantizeFloat16", "quantizeBFloat16", "quantizeFloat32", "copyBytes", "swapBytes", "reduceInt8", "reduceInt16",
	"reduceInt32", "reduceInt64", "reduceFloat8E4M3", "reduceFloat8E5M2", "reduceFloat16", "reduceBFloat16", "reduceFloat32",
	"reduceFloat64"}

// Flavor tells an integer kernel how to read its elements.
type Flavor uint8

const (
	plain Flavor = iota
	signed
	boolean
)

var reductions = [reduce.NumTypes]struct {
	kernel Kernel
	flavor Flavor
}{
	reduce.Int8: {reduceInt8, signed}, reduce.Uint8: {reduceInt8, plain}, reduce.Bool: {reduceInt8, boolean},
	reduce.Int16: {reduceInt16, signed}, reduce.Uint16: {reduceInt16, plain},
	reduce.Int32: {reduceInt32, signed}, reduce.Uint32: {reduceInt32, plain},
	reduce.Int64: {reduceInt64, signed}, reduce.Uint64: {reduceInt64, plain},
	reduce.Float8E4M3: {reduceFloat8E4M3, plain}, reduce.Float8E5M2: {reduceFloat8E5M2, plain},
	reduce.Float16: {reduceFloat16, plain}, reduce.BFloat16: {reduceBFloat16, plain},
	reduce.Float32: {reduceFloat32, plain}, reduce.Complex64: {reduceFloat32, plain},
	reduce.Float64: {reduceFloat64, plain}, reduce.Complex128: {reduceFloat64, plain},
}

// Work is a table of jobs of one shape, one for each row of the grid. A job is its length in bytes, the addresses of
// its sources, and those of its destinations. For PreMulSum, the table ends with a factor for each source.
type Work struct {
	Decision        cuda.Ptr // the kernel does nothing if this word holds Refusal
	Refusal         uint64
	FactorIsAddress uint64 // a bit for each source
	Sources         uint8
	Destinations    uint8
	Op              reduce.Op
	Flavor          Flavor
	Widening        uint8       // not zero if a reduction writes accumulators
	SingleBlock     SingleBlock // if it has flags, the launch is one block that also does the work of OpenGate and RaiseFlags
	Table           [TableWords]uint64
}

// Reduction prepares w for a reduction, and returns the kernel that runs it.
func (w *Work) Reduction(t reduce.Type, op reduce.Op) Kernel {
	w.Op, w.Flavor, w.Widening = operator(t, op), reductions[t].flavor, 0
	return reductions[t].kernel
}

// Accumulation is Reduction for a partial result, which is neither divided nor rounded.
func (w *Work) Accumulation(t reduce.Type, op reduce.Op) Kernel {
	if op == reduce.Average {
		op = reduce.Sum
	}
	kernel := w.Reduction(t, op)
	w.Widening = Widening(t)
	return kernel
}

// Widening is the base-2 logarithm of an accumulator's size over an element's.
func Widening(t reduce.Type) uint8 {
	return uint8(bits.Len(uint(reduce.Accumulator(t).Size()/t.Size())) - 1)
}

func operator(t reduce.Type, op reduce.Op) reduce.Op {
	if t == reduce.Bool && op == reduce.Sum {
		return reduce.BitOr
	}
	return op
}

// Gate sets *Active, and then stores Refusal at Decision if *Failed is set.
type Gate struct {
	Active, Failed, Decision cuda.Ptr
	Refusal                  uint64
}

// Signal clears *Active, and then raises Count flags in order. If *Failed is set it holds its stream instead.
type Signal struct {
	Active, Failed cuda.Ptr
	Hold           Hold
	Count          uint64
	Flags          [MaxRanks]cuda.Ptr
	Values         [MaxRanks]uint32
}

// SingleBlock is a short Signal.
type SingleBlock struct {
	Active, Failed cuda.Ptr
	Hold           Hold
	Count          uint64
	Flags          [SingleBlockRanks]cuda.Ptr
	Values         [SingleBlockRanks]uint32
}

// SingleBlock drops the flags that do not fit.
func (s *Signal) SingleBlock() SingleBlock {
	return SingleBlock{s.Active, s.Failed, s.Hold, s.Count, [SingleBlockRanks]cuda.Ptr(s.Flags[:]), [SingleBlockRanks]uint32(s.Values[:])}
}

// Reset drops the flags and the hold.
func (s *Signal) Reset() { s.Count, s.Hold = 0, Hold{} }

// Add appends a flag.
func (s *Signal) Add(flag cuda.Ptr, value uint32) {
	s.Flags[s.Count], s.Values[s.Count] = flag, value
	s.Count++
}

// Stamps stores the GPU's time at Count addresses.
type Stamps struct {
	Count uint64
	At    [MaxRanks]cuda.Ptr
}

// Stamp is pinned memory for the GPU's times, in nanoseconds. Each is zero until then.
type Stamp struct{ began, ended atomic.Int64 }

// Times is a copy of a Stamp.
type Times struct{ Began, Ended int64 }

// Read never gives an end without a beginning.
func (s *Stamp) Read() Times {
	if began := s.began.Load(); began != 0 {
		return Times{began, s.ended.Load()}
	}
	return Times{}
}

// Bytes is the memory of a kernel's argument.
func Bytes[T Work | Quantize | Gate | Signal | Guard | Stamps | Call | OneShotCall | MessageCall | Put | Delivery | DeviceWindow | DeviceComm](
	argument *T,
) []byte {
	return unsafe.Slice((*byte)(unsafe.Pointer(argument)), unsafe.Sizeof(*argument))
}
