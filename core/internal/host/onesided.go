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

// oneSidedState is the puts and signals of one channel.
type oneSidedState struct {
	signals     signalCounts // signals that have arrived and that no wait has taken
	putMoved    bool         // a frame of a put has been sent since wakeStuckTargets last looked
	hasLongPuts bool         // the channel is in comm.longPuts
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
	d := c.enterPassively()
	defer d.leave()
	d.receiveAll(c)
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
	ch.putMoved = true
	if last {
		ch.sent++
	}
	return true
}

// applyPut copies a frame of a put to its window. Only a put's last frame has a kind, which says whether it also signals.
func (ch *channel) applyPut(a *arrival) {
	c, h := ch.comm, a.header()
	defer c.engine.discard(a)
	c.engine.putBytes += uint(a.Len + frameCost)
	if a.Len > 0 {
		memory, open := c.windows[h.seq]
		if !open {
			c.fail(fault.New(fault.Mismatch, "rank %d put data into window %d after rank %d had deregistered it. "+
				"Signal after the last put, and wait for that before deregistering.", ch.rank, h.seq, c.Rank))
			return
		}
		if h.count < 0 || h.count > int64(len(memory)-a.Len) {
			c.fail(fault.New(fault.Mismatch, "rank %d put %d bytes at offset %d of window %d, which has %d bytes on rank %d",
				ch.rank, a.Len, h.count, h.seq, len(memory), c.Rank))
			return
		}
		reduce.Copy(unsafe.Pointer(&memory[h.count]), a.Payload(), a.Len)
	}
	if h.kind == 0 {
		if !ch.hasLongPuts {
			ch.hasLongPuts = true
			c.longPuts = append(c.longPuts, ch)
		}
		return
	}
	ch.matched++
	if h.kind != call.Put {
		ch.signalled(h.root)
	}
}

// signalled gives a signal to the earliest wait with its tag, or counts it for a later one.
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

// postWait starts a WaitSignal with the signals that have arrived already. t.moved counts those that it has taken.
func (ch *channel) postWait(t *Task) {
	t.moved = int(ch.signals.take(t.Tag, t.Count))
	if int64(t.moved) == t.Count {
		ch.comm.finish(t, nil)
	} else {
		ch.awaitMatch(awaiting, t)
	}
}

// pollLongPuts polls the channels that have brought long puts, though no call here waits on them. Otherwise ranks that put to
// each other in a ring would each wait until the next fell asleep and swept its links.
func (c *Comm) pollLongPuts() (moved bool) {
	for _, ch := range c.longPuts {
		moved = c.engine.poll(ch.port) || moved
	}
	return moved
}

// wakeStuckTargets asks the targets of puts that do not move to take them in. A target that is in no call polls no link.
func (c *Comm) wakeStuckTargets(idle bool) {
	for _, ch := range c.busy {
		last := ch.stages[flushing].first()
		if (ch.stages[putting].len() > 0 || last != nil && last.Kind != call.Send) && (idle || !ch.putMoved) {
			c.WakeTarget(ch.rank)
		}
		ch.putMoved = false
	}
}

// Serve takes in puts for as long as they keep coming. A rank calls it when a peer asks through Params.WakeTarget.
func (c *Comm) Serve() {
	d := c.enterPassively()
	defer d.leave()
	if c.serving {
		return
	}
	c.serving = true
	for last := uptime(); !c.ended && uptime()-last < serveFor; {
		putBytes := d.putBytes
		d.receiveAll(c)
		if d.putBytes != putBytes {
			last = uptime()
		}
		d.unlock()
		yield()
		d.relock()
	}
	c.serving = false
}
