package core

import (
	"reflect"
	"unsafe"

	"goccl/core/internal/gpu"
)

// Buffer is memory that a call reads or writes. The zero value has no elements.
type Buffer struct {
	// Go keeps a struct of up to four fields in registers. Any other is written in pieces and then copied, which stalls.
	addr  unsafe.Pointer
	count int
	typ   Type
	form
}

type form struct {
	cuda bool
	list bool // the elements are Buffers
}

func (b *Buffer) blocks() []Buffer { return unsafe.Slice((*Buffer)(b.addr), b.count) }

// Element is a Go type that goccl can reduce. For 16- and 8-bit floats, use [HostMemory].
type Element interface {
	~int8 | ~uint8 | ~int16 | ~uint16 | ~int32 | ~uint32 | ~int64 | ~uint64 |
		~float32 | ~float64 | ~complex64 | ~complex128 | ~bool
}

var typeOfKind = [...]Type{
	reflect.Int8: Int8, reflect.Uint8: Uint8, reflect.Int16: Int16, reflect.Uint16: Uint16,
	reflect.Int32: Int32, reflect.Uint32: Uint32, reflect.Int64: Int64, reflect.Uint64: Uint64,
	reflect.Float32: Float32, reflect.Float64: Float64, reflect.Complex64: Complex64, reflect.Complex128: Complex128,
	reflect.Bool: Bool,
}

// Slice is the memory of s.
func Slice[T Element](s []T) Buffer {
	return HostMemory(unsafe.Pointer(unsafe.SliceData(s)), len(s), typeOfKind[reflect.TypeFor[T]().Kind()])
}

// HostMemory is count elements at addr, which the CPU can reach.
func HostMemory(addr unsafe.Pointer, count int, t Type) Buffer {
	return Buffer{addr: addr, count: count, typ: t}
}

// CUDAMemory is count elements at addr, on a GPU.
func CUDAMemory(addr unsafe.Pointer, count int, t Type) Buffer {
	return Buffer{addr: addr, count: count, typ: t, form: form{cuda: true}}
}

// IsCUDA reports whether the CUDA driver is loaded in this process and knows addr.
func IsCUDA(addr unsafe.Pointer) bool { return gpu.Knows(addr) }

// Blocks is a list of separate buffers, one for each rank, whose lengths may differ. It can stand wherever an operation
// splits a buffer among the ranks.
func Blocks(blocks ...Buffer) Buffer {
	if len(blocks) == 0 {
		return Buffer{form: form{list: true}}
	}
	return Buffer{unsafe.Pointer(&blocks[0]), len(blocks), blocks[0].typ, form{cuda: blocks[0].cuda, list: true}}
}
