package host

// One-sided calls. A put needs no credit and no grant: whoever takes its frames from the link copies them to their place.
// Links keep order, so a signal follows every earlier put.

import (
	"time"
	"unsafe"

	"goccl/core/internal/call"
	"goccl/core/internal/fault"
	"goccl/core/internal/reduce"
)

// serveFor is how long Serve goes on after the last frame of a put.
const serveFor = 2 * time.Millisecond

// target is a channel's one-sided state.
type target struct {
	signals tally // those that have arrived and that no wait has taken
	flowed  bool  // a put's frame has been sent since the last look
	bulky   bool  // in comm.bulky
}

// OpenWindow lets other ranks put into memory.
func (c *Comm) OpenWindow(id uint32, memory []byte) {
	c.engine.lock()
	defer c.engine.mu.Unlock()
	if c.windows == nil {
		c.windows = map[uint32][]byte{}
	}
	c.windows[id] = memory
}

// CloseWindow takes in the puts that have arrived. After it, nothing touches the memory.
func (c *Comm) CloseWindow(id uint32) {
	d := c.lookIn()
	defer d.leave()
	d.catchUp(c)
	delete(c.windows, id)
}

// sendPut sends one frame of a put or a signal.
func (ch *channel) sendPut(t *Task) bool {
	n := ch.frameBytes(t)
	slot, ok := ch.port.link.Reserve(n)
	if !ok {
		return false
	}
	h := header{frame: framePut, seq: t.Window, count: int64(t.Offset + t.moved), root: t.Tag}
	last := t.moved+n == t.bytes()
	if last {
		h.kind = t.Kind
	}
	ch.sendPart(&h, slot, t, n)
	ch.flowed = true
	if last {
		ch.sent++
	}
	return true
}

// land takes a put's frame. Only the last has a kind.
func (ch *channel) land(a *arrival) {
	c, h := ch.comm, a.header()
	defer c.engine.discard(a)
	c.engine.landed += uint(a.Len + frameCost)
	if a.Len > 0 {
		window, open := c.windows[h.seq]
		if !open {
			c.fail(fault.New(fault.Mismatch, "rank %d put data into window %d after rank %d had deregistered it. "+
				"Signal after the last put, and wait for that before deregistering.", ch.rank, h.seq, c.Rank))
			return
		} else if h.count < 0 || h.count > int64(len(window)-a.Len) {
			c.fail(fault.New(fault.Mismatch, "rank %d put %d bytes at offset %d of window %d, which has %d bytes on rank %d",
				ch.rank, a.Len, h.count, h.seq, len(window), c.Rank))
			return
		}
		reduce.Copy(unsafe.Pointer(&window[h.count]), a.Payload(), a.Len)
	}
	if h.kind == 0 {
		if !ch.bulky {
			ch.bulky, c.bulky = true, append(c.bulky, ch)
		}
		return
	}
	ch.matched++
	if h.kind != call.Put {
		ch.signalled(h.root)
	}
}

func (ch *channel) signalled(tag int32) {
	waits := &ch.unmatched[awaiting]
	var t *Task
	if waits.len() > 0 {
		t = waits.find(uint32(tag))
	}
	if t == nil {
		ch.signals.add(tag)
		return
	}
	t.moved++
	if int64(t.moved) == t.Count {
		ch.comm.finish(waits.take(uint32(tag)), nil)
	}
}

// postWait counts the signals that a wait has taken in its moved.
func (ch *channel) postWait(t *Task) {
	t.moved = int(ch.signals.take(t.Tag, t.Count))
	if int64(t.moved) == t.Count {
		ch.comm.finish(t, nil)
	} else {
		ch.awaitMatch(awaiting, t)
	}
}

// pollBulky keeps ranks that put to each other in a ring from each waiting for the next to fall asleep.
func (c *Comm) pollBulky() (moved bool) {
	for _, ch := range c.bulky {
		moved = c.engine.poll(ch.port) || moved
	}
	return moved
}

// knockIfStuck asks for help from the targets of puts that do not move. They may not be in any call.
func (c *Comm) knockIfStuck(idle bool) {
	for _, ch := range c.busy {
		last := ch.stages[leaving].first()
		if (ch.stages[putting].len() > 0 || last != nil && last.Kind != call.Send) && (idle || !ch.flowed) {
			c.Knock(ch.rank)
		}
		ch.flowed = false
	}
}

// Serve takes in puts for as long as they come. It answers a Knock.
func (c *Comm) Serve() {
	d := c.lookIn()
	defer d.leave()
	if c.serving {
		return
	}
	c.serving = true
	for last := uptime(); !c.ended && uptime()-last < serveFor; d.relock() {
		landed := d.landed
		d.catchUp(c)
		if d.landed != landed {
			last = uptime()
		}
		d.unlock()
		yield()
	}
	c.serving = false
}
