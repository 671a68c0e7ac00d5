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

func (h *header) raw() RawHeader {
	return RawHeader{uint64(h.count), [2]uint32{h.seq, uint32(h.root)}, [3]uint8{uint8(h.kind), uint8(h.typ), uint8(h.op)}}
}

// RawReceiver gets the raw frames. Whichever goroutine drives the engine calls it, under the engine's lock.
type RawReceiver interface {
	// Place may return memory for the payload of a rank's next frame. Some links then receive straight into that.
	Place(from int, h RawHeader, bytes int) []byte

	// Accept takes a frame. Its payload is valid only meanwhile.
	Accept(from int, h RawHeader, payload []byte)
}

// SetRawReceiver must come before other ranks know the Comm's Name.
func (c *Comm) SetRawReceiver(r RawReceiver) { c.rawReceiver = r }

// place is the transport.Placer of the engine's links.
func (e *Engine) place(wire transport.Header, n int) unsafe.Pointer {
	h := (*header)(unsafe.Pointer(&wire))
	if h.frame != frameRaw {
		return nil
	}
	ch := e.channels[h.channel]
	if ch == nil || ch.comm.ended || ch.comm.rawReceiver == nil {
		return nil
	}
	return unsafe.Pointer(unsafe.SliceData(ch.comm.rawReceiver.Place(ch.rank, h.raw(), n)))
}

func (ch *channel) takeRaw(a *arrival) {
	defer ch.comm.engine.discard(a)
	if receiver := ch.comm.rawReceiver; receiver != nil {
		receiver.Accept(ch.rank, a.header().raw(), unsafe.Slice((*byte)(a.Payload()), a.Len))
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

func (raw RawHeader) header() header {
	return header{frame: frameRaw, count: int64(raw.Long), seq: raw.Words[0], root: int32(raw.Words[1]),
		kind: call.Kind(raw.Bytes[0]), typ: reduce.Type(raw.Bytes[1]), op: reduce.Op(raw.Bytes[2])}
}

// Lend is Send for a payload that stays as it is until the rank has received it or the Comm has ended.
func (l RawLinks) Lend(rank int, raw RawHeader, payload []byte) (frame uint64, sent bool) {
	ch, h := &l.comm.channels[rank], raw.header()
	link, lends := ch.port.link.(transport.ZeroCopy)
	if !lends || len(payload) <= transport.InlineSize {
		return l.Send(rank, raw, payload)
	}
	h.channel = ch.remoteID
	if !link.Lend(h.wire(), unsafe.Pointer(&payload[0]), len(payload)) {
		return 0, false
	}
	ch.lender = link
	ch.sentRemotely(&h)
	return ch.lastSent, true
}

// Send reports whether the link had room. If so, it returns a number for HasLeft.
func (l RawLinks) Send(rank int, raw RawHeader, payload []byte) (frame uint64, sent bool) {
	ch, n := &l.comm.channels[rank], len(payload)
	slot, ok := ch.port.link.Reserve(n)
	if !ok {
		return 0, false
	}
	h := raw.header()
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
	ch := &l.comm.channels[rank]
	return ch.port.remote == nil || ch.hasLeft(frame)
}
