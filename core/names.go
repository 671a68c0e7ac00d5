package core

import (
	"goccl/core/internal/call"
	"goccl/core/internal/fault"
	"goccl/core/internal/reduce"
)

// Kind is an operation. See [Call] for the buffers that each takes.
type Kind = call.Kind

// The operations.
const (
	AllReduce     = call.AllReduce
	Broadcast     = call.Broadcast
	Reduce        = call.Reduce
	AllGather     = call.AllGather
	ReduceScatter = call.ReduceScatter
	AllToAll      = call.AllToAll
	Gather        = call.Gather
	Scatter       = call.Scatter
	Barrier       = call.Barrier
	Send          = call.Send
	Recv          = call.Recv
	Put           = call.Put
	PutSignal     = call.PutSignal
	Signal        = call.Signal
	WaitSignal    = call.WaitSignal
)

// AnyRank as the Root of a Recv of host memory takes the first message with its tag.
const AnyRank = call.AnyRank

// Type is an element type.
type Type = reduce.Type

// The element types.
const (
	Int8       = reduce.Int8
	Uint8      = reduce.Uint8
	Int16      = reduce.Int16
	Uint16     = reduce.Uint16
	Int32      = reduce.Int32
	Uint32     = reduce.Uint32
	Int64      = reduce.Int64
	Uint64     = reduce.Uint64
	Float8E4M3 = reduce.Float8E4M3
	Float8E5M2 = reduce.Float8E5M2
	Float16    = reduce.Float16
	BFloat16   = reduce.BFloat16
	Float32    = reduce.Float32
	Float64    = reduce.Float64
	Complex64  = reduce.Complex64
	Complex128 = reduce.Complex128
	Bool       = reduce.Bool
)

// Op is a reduction operator.
type Op = reduce.Op

// The operators.
const (
	Sum       = reduce.Sum
	Product   = reduce.Product
	Max       = reduce.Max
	Min       = reduce.Min
	Average   = reduce.Average
	BitAnd    = reduce.BitAnd
	BitOr     = reduce.BitOr
	BitXor    = reduce.BitXor
	PreMulSum = reduce.PreMulSum
)

// Every error from this package matches one of these under errors.Is. ErrInvalidArgument and ErrInvalidUsage leave the
// communicator usable; the others end it.
var (
	ErrInvalidArgument error = fault.InvalidArgument
	ErrInvalidUsage    error = fault.InvalidUsage
	ErrMismatch        error = fault.Mismatch
	ErrRankLost        error = fault.RankLost
	ErrTimeout         error = fault.Timeout
	ErrAborted         error = fault.Aborted
	ErrSystem          error = fault.System
	ErrCUDA            error = fault.CUDA
	ErrInternal        error = fault.Internal
)
