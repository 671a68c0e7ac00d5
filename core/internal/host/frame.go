package host

import (
	"math/bits"
	"sync"
	"unsafe"

	"goccl/core/internal/call"
	"goccl/core/internal/plan"
	"goccl/core/internal/reduce"
	"goccl/transport"
)

// Protocol is the version of the frames below, of the schedules, and of what ranks tell each other at the rendezvous. Ranks must agree on it.
const Protocol = 10

type frameKind uint8

const (
	frameTile frameKind = 0 // a tile of a collective, sent against credit; the kind is this plus the tile's lane

	frameEager  frameKind = plan.MostLanes + iota // a whole small message, sent against credit
	frameOffer                                    // request to send: announces a message that is not eager
	frameGrant                                    // clear to send: the offer has matched a receive
	frameReady                                    // a receive has been posted; see ready.go
	frameBody                                     // part of a granted message
	frameCredit                                   // returns credit: count is the amount, and root is the account
	framePut                                      // part of a put: seq is the window, and count is the offset in it
	frameRaw                                      // the rest of the header is a RawHeader
)

// header is this package's layout of a transport.Header. Every frame of a call carries that call's signature, which is how a
// rank finds that its peer made another call.
type header struct {
	channel uint32 // the receiver's id for the channel, which stands for a communicator and a sender
	seq     uint32 // the low bits of a collective's sequence number, or of a send's id
	count   int64
	root    int32 // or a message's tag; or, in a collective with no root, the number of its schedule
	frame   frameKind
	kind    call.Kind
	typ     reduce.Type
	op      reduce.Op // the high half has the bits of a quantized call
}

const bitsShift = 4

var _ [1<<bitsShift - reduce.NumOps]struct{}

var _ [unsafe.Sizeof(transport.Header{})]byte = [unsafe.Sizeof(header{})]byte{}

func (h *header) wire() transport.Header { return *(*transport.Header)(unsafe.Pointer(h)) }

// signature recovers the sender's call from a frame that c received.
func (h *header) signature(c *Comm) call.Signature {
	s := call.Signature{Count: h.count, Root: h.root, Kind: h.kind, Type: h.typ, Op: h.op % (1 << bitsShift), Bits: uint8(h.op >> bitsShift), CUDA: c.CUDA}
	if h.kind == call.Send {
		s.Root, s.Tag = int32(c.Rank), h.root
	} else if !call.Rooted(h.kind) {
		s.Root = 0
	}
	return s
}

// arrival is a received frame that no call has consumed yet. Its payload stays in the link's slot unless that would
// stop the link; it is then evicted to the heap.
type arrival struct {
	transport.Frame
	port        *port
	inSlot      bool
	isReference bool // the payload is in its sender's memory, and has yet to be returned
	evicted     *byte
	next        *arrival // for a matchQueue
}

// Key is a message's tag.
func (a *arrival) Key() uint32 { return uint32(a.header().root) }

func (a *arrival) Next() **arrival { return &a.next }

func (a *arrival) header() *header { return (*header)(unsafe.Pointer(&a.Header)) }

// evictions pools buffers by the base-2 logarithm of their size. Credit bounds how many are in use.
var evictions [bits.UintSize]sync.Pool

func sizeClass(n int) int { return bits.Len(uint(n - 1)) }

// evict copies the payload to the heap, and gives the link back its slot.
func (a *arrival) evict() {
	class := sizeClass(a.Len)
	a.evicted, _ = evictions[class].Get().(*byte)
	if a.evicted == nil {
		a.evicted = &make([]byte, 1<<class)[0]
	}
	reduce.Copy(unsafe.Pointer(a.evicted), a.Slot.Addr, a.Len)
	a.port.link.Release(a.Slot)
	a.Slot, a.inSlot = transport.Slot{Addr: unsafe.Pointer(a.evicted)}, false
}
