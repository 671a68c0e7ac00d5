package host

// This file lends a Comm's links to another package, which does its own flow control and gives the frames their meaning.

import (
	"unsafe"

	"goccl/core/internal/call"
	"goccl/core/internal/reduce"
	"goccl/transport"
)

// RawHeader is the part of a frame's header that is left to the sender.
type RawHeader struct {
	Long  uint64
	Words [2]uint32
	Bytes [3]uint8
}

// AcceptRaw must come before other ranks know the Comm's Name. Whichever goroutine drives the engine calls accept for each raw frame,
// under the engine's lock. The payload is valid only meanwhile.
func (c *Comm) AcceptRaw(accept func(from int, h RawHeader, payload []byte)) { c.acceptRaw = accept }

func (ch *channel) takeRaw(a *arrival) {
	defer ch.comm.engine.discard(a)
	if accept, h := ch.comm.acceptRaw, a.header(); accept != nil {
		raw := RawHeader{uint64(h.count), [2]uint32{h.seq, uint32(h.root)}, [3]uint8{uint8(h.kind), uint8(h.typ), uint8(h.op)}}
		accept(ch.rank, raw, unsafe.Slice((*byte)(a.Payload()), a.Len))
	}
}

// RawLinks is a Comm's links, while the engine's lock is held.
type RawLinks struct{ comm *Comm }

// WithRawLinks calls f, unless the Comm has ended, and then flushes what f has sent.
func (c *Comm) WithRawLinks(f func(RawLinks)) {
	d := c.enterPassively()
	defer d.leave()
	if c.ended {
		return
	}
	arrivals := d.arrivals
	f(RawLinks{c})
	d.passive = d.arrivals == arrivals // A frame may have been for a call whose driver sleeps.
}

// Receive takes in the next frame from a rank, and reports whether there was one. It may be of any communicator on that link.
func (l RawLinks) Receive(rank int) bool {
	p := l.comm.channels[rank].port
	if p.remote == nil {
		return l.comm.engine.drainLink(p)
	}
	return l.comm.engine.poll(p)
}

// Send reports whether the link had room. If so, it returns a number for HasLeft.
func (l RawLinks) Send(rank int, raw RawHeader, payload []byte) (frame uint64, sent bool) {
	ch, n := &l.comm.channels[rank], len(payload)
	slot, ok := ch.port.link.Reserve(n)
	if !ok {
		return 0, false
	}
	h := header{frame: frameRaw, count: int64(raw.Long), seq: raw.Words[0], root: int32(raw.Words[1]),
		kind: call.Kind(raw.Bytes[0]), typ: reduce.Type(raw.Bytes[1]), op: reduce.Op(raw.Bytes[2])}
	if ch.port.remote != nil && n > transport.InlineSize {
		ch.sendFrom(&h, slot, unsafe.Pointer(&payload[0]), n)
	} else {
		copy(unsafe.Slice((*byte)(slot.Addr), n), payload)
		ch.send(&h, slot, n)
	}
	return ch.lastSent, true
}

// HasLeft reports whether a frame would arrive even if this process ended now.
func (l RawLinks) HasLeft(rank int, frame uint64) bool {
	p := l.comm.channels[rank].port
	return p.remote == nil || p.hasLeft(frame)
}
