package tcp

import (
	"unsafe"

	"goccl/transport"
)

// prefix goes before each payload, in the byte order that every supported CPU has.
type prefix struct {
	header     transport.Header
	acked      uint64 // the sender has the frames of the other direction below this number
	length     uint32
	next       uint8 // the stream that has the following frame
	onlyAcks   bool  // the frame is the link's own, and not for its user
	compressed bool  // the payload is an encoding of package codec, and length is its length
	_          [1]byte
}

const prefixSize = int(unsafe.Sizeof(prefix{}))

func prefixOf(s transport.Slot) *prefix { return (*prefix)(unsafe.Add(s.Addr, -prefixSize)) }

// onWire is a sent slot's prefix and payload.
func onWire(s transport.Slot) []byte {
	p := prefixOf(s)
	return unsafe.Slice((*byte)(unsafe.Pointer(p)), prefixSize+int(p.length))
}
