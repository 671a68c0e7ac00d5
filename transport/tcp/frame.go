package tcp

import (
	"math/bits"
	"sync"
	"unsafe"

	"goccl/transport"
)

// prefix goes before each payload, in the byte order that every supported CPU has.
type prefix struct {
	header transport.Header
	length uint32
	next   uint32 // the stream that has the following frame
}

const prefixSize = int(unsafe.Sizeof(prefix{}))

// A slot is heap memory, with room before it for its prefix. Its ID is the base-2 logarithm of its size.
const (
	headroom      = 64 // keeps the payload on a cache line
	smallestClass = 10
	noSlot        = 0
)

var slots [bits.UintSize]sync.Pool

func newSlot(n int) transport.Slot {
	class := max(bits.Len(uint(max(n, 1)-1)), smallestClass)
	payload, _ := slots[class].Get().(*byte)
	if payload == nil {
		payload = &make([]byte, headroom+1<<class)[headroom]
	}
	return transport.Slot{Addr: unsafe.Pointer(payload), ID: class}
}

func freeSlot(s transport.Slot) {
	if s.ID != noSlot {
		slots[s.ID].Put((*byte)(s.Addr))
	}
}

func prefixOf(s transport.Slot) *prefix { return (*prefix)(unsafe.Add(s.Addr, -prefixSize)) }

// onWire is a sent slot's prefix and payload.
func onWire(s transport.Slot) []byte {
	p := prefixOf(s)
	return unsafe.Slice((*byte)(unsafe.Pointer(p)), prefixSize+int(p.length))
}
