package transport

import (
	"time"
	"unsafe"
)

const (
	// InlineSize is the largest payload that travels inside its Frame, with no slot to release.
	InlineSize = 96

	// SlotSize is the largest payload of one frame.
	SlotSize = 128 << 10

	// MayHold is how many received slots an end may keep while it waits. If it keeps more, the link can stop in both
	// directions.
	MayHold = 2
)

// Header travels with each frame. Its meaning belongs to the link's user.
type Header [3]uint64

// Slot is memory for one payload. It belongs to whoever got it from Reserve or Receive, until Send or Release.
type Slot struct {
	Addr unsafe.Pointer
	ID   int // for the link's own use
}

// Frame is a received message.
type Frame struct {
	Header Header
	Len    int
	Slot   Slot // holds the payload if Len > InlineSize
	Inline [InlineSize]byte
}

// Payload is the address of the frame's Len bytes.
func (f *Frame) Payload() unsafe.Pointer {
	if f.Len <= InlineSize {
		return unsafe.Pointer(&f.Inline)
	}
	return f.Slot.Addr
}

// Link is one end of a connection. No method blocks, and one goroutine at a time may use it. When a frame arrives or
// room returns, the link rings its endpoint's Doorbell.
type Link interface {
	// Reserve returns room for n bytes, or false if the link is full. Send or release it before reserving again. Room may
	// return only through Receive, so a user that waits for it must go on receiving.
	Reserve(n int) (Slot, bool)

	// Send delivers the first n bytes of s, which was reserved for n bytes, or received on this link with n bytes. Sending in
	// a slot that has just been received is the fastest way, because this core has its cache lines already.
	Send(h Header, s Slot, n int)

	// Receive fills f with the next frame, or returns false. Frames sent before the peer ended are still received. A user
	// who waits for room must call it too, since a link may read its acknowledgements only then.
	Receive(f *Frame) bool

	// Release gives up a slot, in any order.
	Release(s Slot)

	// Dead reports whether the peer's process is known to have ended. Unlike the rest, any goroutine may call it.
	Dead() bool

	// Close ends this user's hold on the link, whose slots it must have released. It may not use the link again.
	Close()
}

// Doorbell wakes the goroutines that wait on an endpoint's links. To sleep without missing an event: Arm, look for work
// once more, then Wait.
type Doorbell interface {
	// Arm announces that the caller is about to wait. It returns the token to pass to Wait.
	Arm() (token uint32)

	// Wait returns once the doorbell has rung since Arm or the limit has passed, and sometimes sooner.
	Wait(token uint32, limit time.Duration)

	// Ring costs one load when nobody is armed.
	Ring()
}
