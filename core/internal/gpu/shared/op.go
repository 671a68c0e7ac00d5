package shared

import (
	"math"
	"slices"
	"sync/atomic"
	"time"

	"goccl/core/internal/call"
	"goccl/core/internal/cuda"
	"goccl/internal/clock"
)

// op is one of this rank's slots, and the call that is in it.
type op struct {
	comm  *Comm
	name  name
	cell  *cell
	entry *entry

	handedOver atomic.Bool // the call is pending, and the background polls for it

	// These are written with both the device's and the communicator's mu, and read with either.
	value uint32 // grows when the slot is freed
	use

	copiesIn, copiesOut []byteCopy // to and from the bounce buffer; guarded by the device's mu
}

// use is what an op knows about its present call.
type use struct {
	stream  cuda.Stream
	timeout time.Duration
	number  uint64   // among all of the communicator's CUDA calls
	capture *capture // nil for an eager call
	mailbox uint32   // a bit, if this is a send whose data is on the board
	posted  bool     // a message has looked for its match
	orphan  bool     // its graph is gone
	suspect uint64   // ranks whose memory could not be mapped

	bounced  bool // it has a region of the bounce buffer
	delivers bool // its output must be copied out of that

	// The communicator's mu alone guards these.
	watchID uint64
	times   *stamped // if it is traced, for a witness that comes after the slot is reused

	// The device's mu alone guards the rest.
	pending     bool // this rank has, or may get, steps to enqueue
	undelivered bool // that copy has yet to be enqueued
	checked     bool
	dueSince    clock.Time // when a leader first could have launched, but for unregistered memory
	previous    ref        // the collective that must finish first
	follows     bool       // the ready flag already follows previous
	settled     cuda.Stream
	isSettled   bool // later work on settled follows this call
	steps       uint32
	fill        cursor
	drain       cursor
	giveUp      clock.Time
}

// ref names one call in an op, and outlives it.
type ref struct {
	op    *op
	value uint32
}

func (o *op) ref() ref { return ref{o, o.value} }

// current is nil if the call is long done.
func (r ref) current() *op {
	if r.op == nil || r.op.value != r.value {
		return nil
	}
	return r.op
}

func (o *op) leads() bool    { return name(o.entry.leader.Load()) == o.name }
func (o *op) launched() bool { return o.comm.board.launched(o.name) }
func (o *op) done() bool     { return o.cell.done.value.Load() == o.value }

// ended reports whether an eager call is done, and its output is in the caller's buffer.
func (o *op) ended() bool {
	return o.done() && (!o.delivers || o.cell.delivered.value.Load() == o.value)
}

// lastFlag is the flag that tells another stream that the call has ended. In a graph, the chain of nodes covers the delivery.
func (o *op) lastFlag() cuda.Ptr {
	if o.delivers && o.capture == nil {
		return deliveredAt
	}
	return doneAt
}

// finished reports whether an eager call needs this rank's buffers, and its process, no longer.
func (o *op) finished() bool {
	if o.mailbox != 0 && (!o.leads() || !o.launched()) {
		return o.cell.ready.value.Load() == o.value
	}
	return o.ended()
}

// unfinished is also true of a finished send that this rank has yet to deliver.
func (o *op) unfinished() bool { return !o.ended() && (o.leads() || !o.finished()) }

// needs has a bit for each rank in the call.
func (o *op) needs() uint64 {
	if call.PointToPoint(o.entry.Kind) {
		return 1<<o.name.rank() | 1<<o.entry.Root
	}
	return o.comm.everyone
}

// precedes reports whether later work on s follows the call.
func (o *op) precedes(s cuda.Stream) bool { return o.isSettled && o.settled.Same(s) }

// reap frees the slots of eager calls that are done. It needs both locks.
func (c *Comm) reap() {
	c.live = slices.DeleteFunc(c.live, func(o *op) bool {
		if over := o.ended() || c.freed && o.finished(); o.pending || !over {
			return false
		}
		c.recycle(o)
		return true
	})
}

// recycle needs both locks.
func (c *Comm) recycle(o *op) {
	c.mailUsed &^= o.mailbox
	if o.times != nil {
		*o.times = o.stamped()
	}
	o.value++
	if o.value < math.MaxUint32 { // Flags cannot wrap around, so a worn slot retires.
		c.free = append(c.free, o)
	}
}

// takeSlot returns nil if all slots are in use. It needs both locks.
func (c *Comm) takeSlot() *op {
	if len(c.free) == 0 || len(c.live) < 16 { // A long list is scanned only when that is of use.
		c.reap()
	}
	if last := len(c.free) - 1; last >= 0 {
		o := c.free[last]
		c.free = c.free[:last]
		return o
	}
	used := &c.board.header().ranks[c.params.Rank].slots
	if used.Load() == maxSlots-1 {
		return nil
	}
	n := nameOf(c.params.Rank, int(used.Add(1)))
	return &op{comm: c, name: n, cell: c.board.cell(n), entry: c.board.entry(n), value: 1}
}
