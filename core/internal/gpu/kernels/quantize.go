package kernels

// These mirror quantize.h.

import (
	"goccl/core/internal/cuda"
	"goccl/core/internal/reduce"
)

// QuantizeStep is what one launch does.
type QuantizeStep uint8

// The steps. An all-reduce takes all but SumToOutput, and a reduce-scatter only that and the first.
const (
	EncodeInput QuantizeStep = iota
	SumAndEncode
	SumToOutput
	DecodeToOutput
)

// MostQuantizedRanks is how many sources the kernels can add.
const MostQuantizedRanks = 1 << 16

// Quantize is the argument of a quantizing kernel.
type Quantize struct {
	Input, Output, Feedback     cuda.Ptr
	Sent, Received              cuda.Ptr
	Scale                       uint64
	Count, Piece, First         uint64
	Blocks, Stride, Rank, Ranks uint32
	Bits                        uint8
	Step                        QuantizeStep
	Op                          reduce.Op
	ScaleIsAddress              bool
}

// Quantizer returns the kernel for a type that can be quantized.
func Quantizer(t reduce.Type) Kernel {
	switch t {
	case reduce.Float16:
		return QuantizeFloat16
	case reduce.BFloat16:
		return QuantizeBFloat16
	default:
		return QuantizeFloat32
	}
}
