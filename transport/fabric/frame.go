package fabric

import (
	"unsafe"

	"goccl/transport"
)

type frameKind uint32

const (
	frameHello frameKind = iota + 1
	frameHelloReply
	frameData
	frameAck
	frameProbe
	frameEcho
	frameFIN
)

// prefix goes before each payload, in the byte order that every supported CPU has.
type prefix struct {
	token  token
	header transport.Header
	kind   frameKind
	length uint32
	number uint32 // of a data frame, since they may complete in any order; in a FIN, how many have arrived
	taken  uint32 // the cost of all frames that the sender's user has received

	checksum uint32 // if the network has them
	_        [4]byte
}

const prefixSize = transport.Headroom

var _ [prefixSize]byte = [unsafe.Sizeof(prefix{})]byte{}

func prefixOf(slot transport.Slot) *prefix { return (*prefix)(unsafe.Add(slot.Addr, -prefixSize)) }

// frameBytes is a slot's prefix and payload.
func frameBytes(slot transport.Slot) []byte {
	p := prefixOf(slot)
	return unsafe.Slice((*byte)(unsafe.Pointer(p)), prefixSize+int(p.length))
}

// copyFrame copies a frame into another slot, and returns that.
func copyFrame(from, to transport.Slot) transport.Slot {
	*prefixOf(to) = *prefixOf(from)
	copy(frameBytes(to), frameBytes(from))
	return to
}
