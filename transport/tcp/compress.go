package tcp

// This file compresses frames as they are queued, and decodes them as they are received. A kept frame stays compressed. Every link can
// decode, so the two ends need not agree on anything.

import (
	"time"
	"unsafe"

	"goccl/internal/codec"
	"goccl/transport"
)

// ExpectSpeed gives the bytes a second that were measured between the hosts of one of the network's links. It holds until the link has
// seen better evidence.
func (n *Network) ExpectSpeed(to transport.Remote, speed float64) {
	if policy := &to.(*link).compression; policy.LinkSpeed() == 0 {
		policy.SetLinkSpeed(speed)
	}
}

// sendCompressed reports whether it has queued the frame. The link must have room.
func (l *link) sendCompressed(h transport.Header, from unsafe.Pointer, n int) bool {
	return l.compression.Compress(unsafe.Slice((*byte)(from), n), func(encoded []byte) {
		s := transport.NewHeapSlot(len(encoded))
		copy(unsafe.Slice((*byte)(s.Addr), len(encoded)), encoded)
		l.queue(prefix{header: h, length: uint32(len(encoded)), compressed: true}, s)
	})
}

// decompress replaces a frame's payload with what it encodes.
func decompress(f *transport.Frame, place transport.Placer) error {
	encoded, in := unsafe.Slice((*byte)(f.Payload()), f.Len), f.Slot
	defer transport.FreeHeapSlot(in)
	n, err := codec.DecodedLen(encoded)
	if err != nil || n <= transport.InlineSize || n > transport.SlotSize {
		return codec.ErrInvalid
	}
	f.Len, f.Slot = n, transport.Slot{}
	if place != nil {
		f.Slot.Addr = place(f.Header, n)
	}
	if f.Slot.Addr == nil {
		f.Slot = transport.NewHeapSlot(n)
	}
	return codec.Decode(unsafe.Slice((*byte)(f.Slot.Addr), n), encoded)
}

// noteLoad tells the policy how fast the link can go, from the bytes that it has delivered in a time. That is only a lower bound, unless
// the network has held data up throughout. It needs l.mu.
//
// The busy links share the host's cable and the encoder's thread, so each counts as if the others were as fast.
func (l *link) noteLoad(bytes uint64, elapsed time.Duration, saturated bool) {
	const weight = 0.25 // of the latest figure
	speed, known := float64(bytes)/elapsed.Seconds()*float64(max(l.network.busyLinks.Load(), 1)), l.compression.LinkSpeed()
	switch {
	case known == 0 && saturated:
		l.compression.SetLinkSpeed(speed)
	case known > 0 && (saturated || speed > known):
		l.compression.SetLinkSpeed(known + weight*(speed-known))
	}
}
