package shared

import (
	"math"
	"slices"
	"sync/atomic"
	"time"

	"goccl/core/internal/call"
	"goccl/core/internal/cuda"
	"goccl/core/internal/gpu/device"
	"goccl/core/internal/gpu/kernels"
	"goccl/internal/clock"
)

// op is one of this rank's slots, and the call that is in it.
type op struct {
	comm  *Comm
	slot  slotID
	cell  *cell
	entry *entry

	handedOver atomic.Bool // the call is pending, and the background goroutine polls for it

	// These are written with both the device's lock and the communicator's Mu, and read with either.
	value uint32 // grows when the slot is freed
	use

	copiesIn, copiesOut []byteCopy // to and from the bounce buffer; guarded by the device's lock
}

// use is what an op knows about its present call.
type use struct {
	stream     cuda.Stream
	timeout    time.Duration
	number     uint64        // among all of the communicator's CUDA calls
	graph      *device.Graph // nil for an eager call
	order      *order        // of the collectives of that graph, or of the eager ones
	inline     uint32        // the bit of its inline buffer, if it is a send whose data is in the control block
	posted     bool          // a message has looked for its match
	orphan     bool          // its graph is gone
	unmappable uint64        // ranks whose memory could not be mapped

	bounced  bool // it has a region of the bounce buffer
	delivers bool // its output must be copied out of that

	// The communicator's Mu alone guards these.
	watchID uint64   // for the monitor
	times   *stamped // if it is traced, for the tracker, which may look only after the slot is reused

	// The device's lock alone guards the rest.
	pending     bool       // this rank has, or may get, steps to enqueue
	undelivered bool       // the copy out of the bounce buffer has yet to be enqueued
	checked     bool       // the leader has compared the members' calls
	dueSince    clock.Time // when a leader first could have launched, but for unregistered memory
	previous    ref        // the collective that must finish first
	follows     bool       // the stream raises the ready flag only after that collective
	joinedOn    cuda.Stream
	joined      bool       // later work on joinedOn follows this call
	steps       uint32     // of staging, that have been enqueued
	fill        cursor     // where the next round that is computed, or copied into the pool, starts
	drain       cursor     // and the next that is copied out
	giveUp      clock.Time // when to stop trying to map the memory of unmappable
}

// ref names one call in an op. It stays valid after the op has been reused.
type ref struct {
	op    *op
	value uint32
}

func (o *op) ref() ref { return ref{o, o.value} }

// current is the call's op, or nil if the call is over and its slot has been freed. It needs either lock.
func (r ref) current() *op {
	if r.op == nil || r.op.value != r.value {
		return nil
	}
	return r.op
}

func (o *op) leads() bool    { return slotID(o.entry.leader.Load()) == o.slot }
func (o *op) launched() bool { return o.comm.control.launched(o.slot) }
func (o *op) done() bool     { return o.cell.done.value.Load() == o.value }

// ended reports whether an eager call is done, and its output is in the caller's buffer.
func (o *op) ended() bool {
	return o.done() && (!o.delivers || o.cell.delivered.value.Load() == o.value)
}

// lastFlag is the flag that tells another stream that the call has ended. In a graph, the chain of nodes covers the delivery.
func (o *op) lastFlag() cuda.Ptr {
	if o.delivers && o.graph == nil {
		return deliveredAt
	}
	return doneAt
}

// finished reports whether an eager call needs this rank's buffers, and its process, no longer.
func (o *op) finished() bool {
	if o.inline != 0 && (!o.leads() || !o.launched()) {
		return o.cell.ready.value.Load() == o.value
	}
	return o.ended()
}

// unfinished is the opposite of finished, except for an inline send that this rank leads, and so must still see through.
func (o *op) unfinished() bool { return !o.ended() && (o.leads() || !o.finished()) }

// needs has a bit for each rank in the call.
func (o *op) needs() uint64 {
	if call.PointToPoint(o.entry.Kind) {
		return 1<<o.slot.rank() | 1<<o.entry.Root
	}
	return o.comm.Everyone
}

// precedes reports whether later work on s follows the call.
func (o *op) precedes(s cuda.Stream) bool { return o.joined && o.joinedOn.Same(s) }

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
	c.inlineUsed &^= o.inline
	if o.times != nil {
		*o.times = o.stamped()
	}
	o.value++
	if o.value < math.MaxUint32 { // Flags cannot wrap around, so a slot is dropped after the highest value.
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
	used := &c.Header.Ranks[c.Rank].Slots
	if used.Load() == maxSlots-1 {
		return nil
	}
	n := slotOf(c.Rank, int(used.Add(1)))
	return &op{comm: c, slot: n, cell: c.control.cell(n), entry: c.control.entry(n), value: 1}
}

// holdOn is what the call's last kernel on a stream does if the call fails. The side stream is never held: other communicators
// use it, and the program's streams follow it only through a join, which has its own guard.
func (o *op) holdOn(d *engine, stream cuda.Stream) kernels.Hold {
	if stream == d.Side {
		return kernels.Hold{}
	}
	return o.comm.Holds.Argument(o.number, o.graph != nil)
}
