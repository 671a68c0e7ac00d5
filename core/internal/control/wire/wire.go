package wire

import (
	"google.golang.org/protobuf/proto"

	"goccl/core/internal/call"
	"goccl/core/internal/fault"
	"goccl/core/internal/reduce"
)

// Marshal encodes a message. Only invalid UTF-8 in a string field could make that fail, and such texts are bytes here.
func Marshal(m proto.Message) []byte {
	text, _ := proto.Marshal(m)
	return text
}

// FailureOf encodes an error, which may be nil.
func FailureOf(err *fault.Error) *Failure {
	if err == nil {
		return nil
	}
	return &Failure{Code: uint32(err.Code), Message: []byte(err.Message), Exited: Int32s(err.Exited), FirstCause: FailureOf(err.FirstCause)}
}

// Decode returns nil for a nil Failure.
func (f *Failure) Decode() *fault.Error {
	if f == nil {
		return nil
	}
	return &fault.Error{Code: fault.Code(f.Code), Message: string(f.Message), Exited: Ints(f.Exited), FirstCause: f.FirstCause.Decode()}
}

// RecordOf encodes a call.
func RecordOf(r call.Record) *Record {
	return &Record{
		Kind: uint32(r.Kind), Type: uint32(r.Type), Op: uint32(r.Op), Cuda: r.CUDA, Count: r.Count, Root: r.Root, Tag: r.Tag,
		Rank: int32(r.Rank), Seq: r.Seq, Bits: uint32(r.Bits), OfKind: uint32(r.Of.Kind), OfType: uint32(r.Of.Type), OfOp: uint32(r.Of.Op),
	}
}

// Decode returns the zero call for a nil Record.
func (r *Record) Decode() call.Record {
	return call.Record{Rank: int(r.GetRank()), Seq: r.GetSeq(), Signature: call.Signature{
		Kind: call.Kind(r.GetKind()), Type: reduce.Type(r.GetType()), Op: reduce.Op(r.GetOp()), CUDA: r.GetCuda(),
		Count: r.GetCount(), Root: r.GetRoot(), Tag: r.GetTag(), Bits: uint8(r.GetBits()),
		Of: call.Whole{Kind: call.Kind(r.GetOfKind()), Type: reduce.Type(r.GetOfType()), Op: reduce.Op(r.GetOfOp())},
	}}
}

// Map converts each item of a list. The result is nil for an empty one.
func Map[From, To any](items []From, convert func(From) To) (converted []To) {
	for _, item := range items {
		converted = append(converted, convert(item))
	}
	return converted
}

// Int32s encodes a list of ranks or process ids.
func Int32s(numbers []int) []int32 { return Map(numbers, func(n int) int32 { return int32(n) }) }

// Ints undoes Int32s.
func Ints(numbers []int32) []int { return Map(numbers, func(n int32) int { return int(n) }) }
