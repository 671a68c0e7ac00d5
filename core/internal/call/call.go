package call

import (
	"fmt"
	"slices"
	"time"
	"unsafe"
)

// Kind is an operation.
type Kind uint8

// The operations. Zero is none, so that a forgotten Kind is an error.
const (
	AllReduce Kind = iota + 1
	Broadcast
	Reduce
	AllGather
	ReduceScatter
	AllToAll
	Gather
	Scatter
	Barrier
	Send
	Recv
	Put
	PutSignal
	Signal
	WaitSignal
	EndKind
)

var kindNames = [EndKind]string{"", "AllReduce", "Broadcast", "Reduce", "AllGather", "ReduceScatter", "AllToAll",
	"Gather", "Scatter", "Barrier", "Send", "Recv", "Put", "PutSignal", "Signal", "WaitSignal"}

func (k Kind) String() string {
	if k == 0 || k >= EndKind {
		return fmt.Sprintf("operation %d", uint8(k))
	}
	return kindNames[k]
}

// Reduces reports whether k takes an operator.
func Reduces(k Kind) bool { return k == AllReduce || k == Reduce || k == ReduceScatter }

// Rooted reports whether k takes a root.
func Rooted(k Kind) bool { return k == Broadcast || k == Reduce || k == Gather || k == Scatter }

// PointToPoint reports whether k involves two ranks, not the whole communicator.
func PointToPoint(k Kind) bool { return k >= Send }

// OneSided reports whether k needs no matching call of its peer's.
func OneSided(k Kind) bool { return k >= Put }

// Delivers reports whether k sends data or a signal to one peer.
func Delivers(k Kind) bool { return k >= Send && k != Recv && k != WaitSignal }

// Answers reports whether calls of the two kinds, in either order, can match: a Send and a Recv, or a signal and a WaitSignal.
func Answers(a, b Kind) bool {
	a, b = min(a, b), max(a, b)
	return a == Send && b == Recv || b == WaitSignal && (a == PutSignal || a == Signal)
}

// HasInput reports whether a rank gives data to k.
func HasInput(k Kind, isRoot bool) bool {
	return k != Barrier && k != Recv && k < Signal && (isRoot || k != Broadcast && k != Scatter)
}

// HasOutput reports whether a rank gets data from k.
func HasOutput(k Kind, isRoot bool) bool {
	return k != Barrier && k != Send && !OneSided(k) && (isRoot || k != Reduce && k != Gather)
}

// SplitsInput reports whether k's input has a block for each rank.
func SplitsInput(k Kind) bool { return k == ReduceScatter || k == AllToAll || k == Scatter }

// SplitsOutput reports whether k's output has a block for each rank.
func SplitsOutput(k Kind) bool { return k == AllGather || k == AllToAll || k == Gather }

// AnyRank as the peer of a Recv takes the first message with its tag.
const AnyRank = -1

// Block is a run of elements.
type Block struct {
	Addr  unsafe.Pointer
	Count int
}

// Side is a call's input or output: one block, equal blocks back to back, or a list of blocks anywhere.
type Side struct {
	First Block   // the only block, or the first of the equal ones
	List  []Block // if not nil, a block for each rank
}

// Block returns block i, whose elements have the given size.
func (s *Side) Block(i, elementSize int) Block {
	if s.List != nil {
		return s.List[i]
	}
	return Block{Addr: unsafe.Add(s.First.Addr, i*s.First.Count*elementSize), Count: s.First.Count}
}

// CountOf is the count of block i.
func (s *Side) CountOf(i int) int {
	if s.List != nil {
		return s.List[i].Count
	}
	return s.First.Count
}

// Even reports whether every listed block has the given count.
func (s *Side) Even(count int) bool {
	for _, b := range s.List {
		if b.Count != count {
			return false
		}
	}
	return true
}

// Longest is the count of the longest block.
func (s *Side) Longest() int {
	longest := s.First.Count
	for _, b := range s.List {
		longest = max(longest, b.Count)
	}
	return longest
}

// Call is one rank's part in an operation. A side that this rank does not use is empty.
type Call struct {
	Signature
	In, Out Side
	Timeout time.Duration // zero is none

	Scale     uint64         // PreMulSum's factor, as the bits of one reduce.Accumulator(Type)
	ScaleAddr unsafe.Pointer // if not nil, CUDA memory with the factor as one Type, read when the kernel runs
	Stream    uintptr        // a CUstream
	Feedback  unsafe.Pointer // nil, or a float32 for each element of a quantized reduction's input

	Window uint32 // the id of the window that a put writes to
	Offset int    // and the offset in it, in bytes

	Views []View // to pack when the call's turn comes, and to unpack before it is complete

	lists []Block // backs the sides' lists from one use of the Call to the next
}

// Reset empties c for another use.
func (c *Call) Reset() { *c = Call{lists: c.lists[:0]} }

// Clone returns a copy that shares no list with c.
func (c *Call) Clone() Call {
	other := *c
	other.In.List, other.Out.List, other.lists = slices.Clone(c.In.List), slices.Clone(c.Out.List), nil
	return other
}

// NewList returns room for one side's list, valid until Reset.
func (c *Call) NewList(n int) []Block {
	if len(c.lists)+n > cap(c.lists) {
		c.lists = make([]Block, 0, 2*n)
	}
	c.lists = c.lists[:len(c.lists)+n]
	return c.lists[len(c.lists)-n:]
}

// A communicator numbers its CUDA calls in several series. A [Waiting]'s ID has one of these in its top bits, so that no two
// calls share an ID.
const (
	SharedGPUIDs uint64 = iota << 60
	FirstCallIDs
	MessageIDs
	PeerIDs
	PeerReplayIDs
	OneSidedIDs
)

// Waiting is an unfinished call, as the watchdog sees it.
type Waiting struct {
	Record
	ID      uint64 // unique among this rank's calls on the same kind of memory
	Timeout time.Duration

	// Peers are the ranks without which the call cannot finish, given everything that has arrived. It is empty for a
	// call that waits only for this rank, or that any rank can complete. Calls may share it, so it is read only.
	Peers []int

	// Leaving are those of a collective's Peers that lack nothing but frames which have been sent, and have not yet left. Ranks that
	// this one hears from only through reducing servers count too.
	Leaving []int

	// AtServer marks a collective whose results may yet come from reducing servers, even if one of the Leaving ranks has gone.
	AtServer bool
	// Reduced marks one that uses such servers or stands in for them. A Leaving rank that has completed it has sent all that it needs.
	Reduced bool

	// Blocks marks a call that a thread is waiting for.
	Blocks bool

	// Threads are the kernel's ids of such threads, as far as they are known.
	Threads []int32

	// Queued marks a call on CUDA memory that its stream has not reached.
	Queued bool

	// Granted marks a receive that has matched a large message, and has asked for its body.
	Granted bool

	// Alone marks a message on CUDA memory that has seen no sign of a matching call.
	Alone bool
}
