package shared

// Nothing can wake a host when the GPU writes a flag, so hosts poll. But a long wait is nearly always for another rank's
// host to make its call, and that host can wake this one.

import (
	"context"
	"math"
	"sync/atomic"
	"time"
	"unsafe"

	"goccl/internal/clock"
	"golang.org/x/sys/unix"
)

const (
	futexWait, futexWake = 0, 1
	dozeAfter            = time.Millisecond
)

// longestDoze serves contexts that tell of their end only through Err. Tests lengthen it.
var longestDoze = 500 * time.Millisecond

// bell is a futex on the board. Its low bit says that somebody may be asleep, and ringing adds one.
type bell struct{ word atomic.Uint32 }

func (b *bell) ring() {
	if armed := b.word.Load(); armed&1 != 0 && b.word.CompareAndSwap(armed, armed+1) {
		_, _, _ = unix.RawSyscall(unix.SYS_FUTEX, uintptr(unsafe.Pointer(&b.word)), futexWake, math.MaxInt32)
	}
}

// arm comes before the last look at what is awaited.
func (b *bell) arm() (ticket uint32) { return b.word.Or(1) | 1 }

func (b *bell) sleep(ticket uint32, limit time.Duration) {
	timeout := unix.NsecToTimespec(int64(limit))
	_, _, _ = unix.Syscall6(unix.SYS_FUTEX, uintptr(unsafe.Pointer(&b.word)), futexWait, uintptr(ticket),
		uintptr(unsafe.Pointer(&timeout)), 0, 0)
}

// wake is safe at any time, unlike ringing the board's bell.
func (c *Comm) wake() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if !c.freed && c.params.Board != nil {
		c.board.header().bell.ring()
	}
}

// unmatched reports whether only another rank's call, or a failure, can move a call on. It needs either lock.
func (o *op) unmatched() bool {
	return o.mailbox == 0 && o.capture == nil && o.entry.leader.Load() == 0 && !o.comm.aborted.Load()
}

func (r ref) unmatched() bool {
	r.op.comm.mu.Lock()
	defer r.op.comm.mu.Unlock()
	return !r.op.comm.freed && r.current() != nil && r.op.unmatched()
}

// waitOn is wait, for a loop that has nothing to do while idle holds. That may end only when c's bell rings.
func (p *pause) waitOn(c *Comm, idle func() bool) error {
	if p.start.IsZero() || time.Since(p.start) < dozeAfter || !idle() || c.enter() != nil {
		return p.wait()
	}
	defer c.leave()
	limit := longestDoze
	if left, ok := clock.Remaining(p.ctx); ok {
		limit = min(limit, left)
		if limit <= 0 {
			return context.DeadlineExceeded
		}
	}
	b := &c.board.header().bell
	ticket := b.arm()
	defer context.AfterFunc(p.ctx, c.wake)()
	if idle() {
		b.sleep(ticket, limit)
	}
	if !idle() {
		p.reset()
	}
	return p.ctx.Err()
}

// idleOn returns the communicator of the pending calls if they have only one, and all of them are unmatched. It needs d.mu.
func (d *device) idleOn() (c *Comm) {
	for _, o := range d.pending {
		if !o.pending {
			continue
		} else if c != nil && c != o.comm || !o.unmatched() {
			return nil
		}
		c = o.comm
	}
	return c
}

// idlesOn reports whether the pending calls, of which there are some, wait only for c's bell. The end of a session rings it
// if that has changed.
func (d *device) idlesOn(c *Comm) bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.idleOn() != c || d.relaying > 0 {
		return false
	}
	d.dozesOn = c
	return true
}
