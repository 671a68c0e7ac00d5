package kernels

// These mirror messages.h, mover.h and started.h, which explain them.

import (
	"sync/atomic"

	"goccl/core/internal/cuda"
	"goccl/core/internal/reduce"
)

// What the kernels are compiled with.
const (
	SmallLanes     = 32
	SmallBytes     = 8 << 10
	FewTags        = 128
	InlineMessages = 24
	MessageThreads = 256
	MostInTable    = 128
)

// MessagePlaces is one end's state in a connection for messages.
type MessagePlaces struct {
	_ [MaxLanes]Place
	_ [SmallLanes + 3 + MaxTags]uint32
}

// MessageState is how far a message has come. It has a further word for each lane after the first.
type MessageState struct{ _ [5]uint64 }

// Report is what the kernels tell the host of a message.
type Report struct {
	phase, waited, stray, Runs atomic.Uint64
	Stamp
}

// Phase is how far the message with an id has come.
type Phase uint64

// The phases.
const (
	Queued  Phase = iota // its stream has not reached it
	Reached              // it has begun
	Over
)

// Phase is that of the message with an id.
func (r *Report) Phase(id uint64) Phase {
	if word := r.phase.Load(); word>>2 == id {
		return Phase(word % 4)
	}
	return Queued
}

// Waited reports whether a kernel has found that the message needs its peer. If so, it also gives the low 31 bits of the question that
// the kernel had seen then, and whether nothing of the message had moved.
func (r *Report) Waited(id uint64) (question uint32, unmoved, waited bool) {
	word := r.waited.Load()
	return uint32(word) >> 1, word%2 == 1, uint32(word>>32) == uint32(id) && word != 0
}

// Stray describes a message that has met a receive and does not fit it.
func (r *Report) Stray() (bytes uint64, t reduce.Type, found bool) {
	word := r.stray.Load()
	return word << 16 >> 16, reduce.Type(word >> 48), word != 0
}

// Message is a send or a receive.
type Message struct {
	Connection                     Connection
	Status, State, Earlier, Report cuda.Ptr
	Addr                           cuda.Ptr
	Bytes, ID, EarlierID           uint64
	Tag, TileBytes, FirstLane      uint32
	Entry                          uint16
	Lanes                          uint8
	Type                           reduce.Type
	Sends, Own, Started, Captured  bool
}

// StartedTable lists the messages that the kernels of graphs move beside their own work.
type StartedTable struct {
	state    atomic.Uint64
	messages [MostInTable]Message
}

// Rewrite has fill append the new list to an empty slice, and count it. Kernels may be reading meanwhile.
func (t *StartedTable) Rewrite(fill func(room []Message) int) {
	version := t.state.Add(1<<32) >> 32
	count := fill(t.messages[:0])
	t.state.Store((version+1)<<32 | uint64(count))
}

// MessageCall is the argument of RunMessages.
type MessageCall struct {
	Tally, Ended            cuda.Ptr
	Hold                    Hold
	Round                   Round
	Spilled, Table          cuda.Ptr
	Count                   uint32
	Posts, Waits, HasOthers bool
	Messages                [InlineMessages]Message
}
