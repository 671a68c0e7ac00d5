package transport

import "unsafe"

// Direct is a Link on which a frame can be a reference: its payload stays in the sender's memory, where the receiver reads it. That
// memory must come from package sharedmem. A reference may also name a place there for the receiver to write its answer.
//
// A reference is sent and received as a Slot, with the payload's address. It takes none of the link's slots, so MayHold does not count it.
type Direct interface {
	Link

	// Refer is Reserve for n bytes at from, which must stay as they are until the reference is Returned or recalled. answer may be nil,
	// or have room for n bytes. Refer reports false if the peer cannot reach that memory yet, or the link has no room.
	Refer(from, answer unsafe.Pointer, n int) (Slot, bool)

	// Returned reports, only once, that the peer is through with a reference which this end has sent.
	Returned(Slot) bool

	// Recall takes back such a reference at once, whatever the peer is doing. From then on the peer changes none of this process's
	// memory. The whole pages around the answer's place may lose the answers to other references.
	Recall(Slot)

	// IsReference reports whether a slot is one.
	IsReference(Slot) bool

	// WantsAnswer reports whether a received reference has a place for the answer.
	WantsAnswer(Slot) bool

	// BeginAnswer returns that place, which may be written until Return. It returns nil if the reference has been recalled.
	BeginAnswer(Slot) unsafe.Pointer

	// Return is Release for a received reference. It reports false if that has been recalled: what was read from it is then worthless.
	Return(Slot) (intact bool)
}
