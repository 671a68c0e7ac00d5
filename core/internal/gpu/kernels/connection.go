package kernels

// These mirror connection.h, which explains them.

import (
	"sync/atomic"
	"unsafe"

	"goccl/core/internal/cuda"
	"goccl/internal/align"
)

// Limits that connection.h is compiled with.
const (
	MaxLanes = 128
	MaxTags  = 1024
	StopBit  = 1 << 31
)

// Protocol is how a tile crosses to a peer.
type Protocol uint32

// The protocols.
const (
	Simple Protocol = iota
	LL
	LL128
	Protocols
)

func (p Protocol) String() string { return [...]string{"Simple", "LL", "LL128"}[p] }

// Header describes the tile in a slot.
type Header struct{ stamp, length, seq, wire atomic.Uint64 }

// Tile is what a Header says.
type Tile struct {
	Length     uint64
	Stamp, Seq uint32
	Protocol   Protocol
	Bytes      int
}

const protocolShift = 28

// Read reports whether the header is that of a lane's tile with so many before it.
func (h *Header) Read(count uint32) (t Tile, ok bool) {
	stamp := h.stamp.Load()
	if uint32(stamp>>32) != count+1 {
		return t, false
	}
	length, seq, wire := h.length.Load(), h.seq.Load(), h.wire.Load()
	t = Tile{Length: length << 8 >> 8, Stamp: uint32(stamp), Seq: uint32(seq), Protocol: Protocol(uint32(wire) >> protocolShift),
		Bytes: int(wire % (1 << protocolShift))}
	return t, uint8(length>>56) == uint8(count+1) && seq>>32 == stamp>>32 && wire>>32 == stamp>>32
}

// Write is for a proxy that has filled the slot. It leaves out what only a proxy reads.
func (h *Header) Write(count uint32, t Tile) {
	number := uint64(count+1) << 32
	h.seq.Store(number | uint64(t.Seq))
	h.length.Store(number<<24 | t.Length)
	h.stamp.Store(number | uint64(t.Stamp))
}

// Need is what a kernel can wait for.
type Need int

// The needs.
const (
	Data Need = iota
	Room
	Needs
)

// Bell has a word for each need, which is set when that has been provided.
type Bell [Needs]atomic.Uint32

// Answer clears the bell, and returns a bit for each need that it had rung for.
func (b *Bell) Answer() (rung uint8) {
	for need := range b {
		if b[need].Load() != 0 && b[need].Swap(0) != 0 {
			rung |= 1 << need
		}
	}
	return rung
}

// Credit is what a connection's sender polls.
type Credit struct {
	Consumed, Flushed [MaxLanes]atomic.Uint32
	ProxyBell         Bell
	ManyTags          atomic.Uint32
	_                 [116]byte
	Posted            [MaxTags]atomic.Uint32
}

// Place is one end's in one lane.
type Place struct{ Count, Consumed uint32 }

// Connection is one end's view of a connection.
type Connection struct {
	Headers, Credit, Places, Bell cuda.Ptr
	Peer, SlotsAt, SlotBytes      uint32
	Depth                         uint16
	Lanes                         uint8
	Proxied                       bool
}

// Geometry is the size of a connection. Its headers and its slots lie in one piece of memory, and its Credit may lie in another.
type Geometry struct {
	Lanes, Depth int
	SlotBytes    int  // with the room for every protocol
	LinesAt      int  // where LL's part of a slot begins
	ForMessages  bool // it has small lanes too
}

// Covering makes a connection deep enough to keep so many bytes on their way, as far as 64 MiB of memory allows. That takes twice as
// many in its slots, since credit comes back for half a lane at a time.
func (g Geometry) Covering(inFlight, tileBytes int) Geometry {
	const mostBytes, mostDepth = 64 << 20, 256
	for g.Lanes*g.Depth*tileBytes < 2*inFlight && 2*g.Bytes() <= mostBytes && g.Depth < mostDepth {
		g.Depth *= 2
	}
	return g
}

// AllLanes counts the small lanes too.
func (g Geometry) AllLanes() int {
	if g.ForMessages {
		return g.Lanes + SmallLanes
	}
	return g.Lanes
}

// Index numbers the slot of a lane's tile with so many before it.
func (g Geometry) Index(lane int, count uint32) int {
	if lane >= g.Lanes {
		return g.Lanes*g.Depth + lane - g.Lanes
	}
	return lane*g.Depth + int(count)%g.Depth
}

// SlotAt is the offset of a slot from the first header.
func (g Geometry) SlotAt(index int) int {
	large := g.Lanes * g.Depth
	headers := align.Up((large+g.AllLanes()-g.Lanes)*int(unsafe.Sizeof(Header{})), 4096)
	return headers + min(index, large)*g.SlotBytes + max(index-large, 0)*SmallBytes
}

// Bytes is the size of the headers and the slots.
func (g Geometry) Bytes() int { return g.SlotAt(g.Lanes*g.Depth + g.AllLanes() - g.Lanes) }

// PlacesBytes is the size of what each end keeps to itself.
func (g Geometry) PlacesBytes() int {
	if g.ForMessages {
		return int(unsafe.Sizeof(MessagePlaces{}))
	}
	return g.Lanes * int(unsafe.Sizeof(Place{}))
}

// Wake is what a stream waits on between the rounds of a call.
type Wake struct {
	Go, Released atomic.Uint32
	Wants        [Needs]atomic.Uint32
	Outcome      atomic.Uint32
	_            uint32
}

// The values of Wake.Outcome.
const (
	Running = iota
	Done
	Paused
)

// Round is one launch of a call that takes several. The zero value is the only launch of a call.
type Round struct {
	Wake    cuda.Ptr
	Linger  uint32
	Resumes uint32
}

// Status is what a communicator's kernels and its host tell each other. It has a word of WaitsFor for each rank.
type Status struct {
	Stop, Question                  atomic.Uint32
	Bell                            Bell
	EndedRuns, Quit                 atomic.Uint32
	Waiting, Ended, Finished, Stray atomic.Uint64
	Wake                            Wake
	waitsFor                        [1]atomic.Uint64
}

// StatusBytes is the size of a Status.
func StatusBytes(ranks int) int { return int(unsafe.Offsetof(Status{}.waitsFor)) + 8*ranks }

// WaitsFor returns the last run that waited long for a rank, and the question that it had seen then.
func (s *Status) WaitsFor(rank int) (run, question uint32) {
	word := (*atomic.Uint64)(unsafe.Add(unsafe.Pointer(&s.waitsFor), 8*rank)).Load()
	return uint32(word >> 32), uint32(word)
}
