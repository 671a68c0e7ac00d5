package transport

import (
	"time"
	"unsafe"

	"goccl/internal/handshake"
)

// ErrDamaged is the cause in a Remote's Err once bytes have changed on the way, and the link cannot mend that. No frame that had them,
// or that came after them, is received.
var ErrDamaged = handshake.ErrDamaged

// Network makes links to endpoints that share no memory with this one. Its methods are safe for concurrent use.
type Network interface {
	// Address is what peers pass to Connect. It has at most 320 bytes.
	Address() []byte

	// Admit lets links use secret, until stop is called.
	Admit(secret handshake.Secret) (stop func())

	// Connect returns the link to a peer, which must Connect with the same admitted secret. All who ask for one peer get
	// the same link. It does not block, and the link takes no socket or buffer until a frame is sent on it, by either
	// end. It fails only for an address that this network can never use.
	Connect(peer []byte, secret handshake.Name) (Remote, error)

	// Watch makes the network ring its doorbell when a frame can next be received. A driver calls it between arming the doorbell
	// and waiting for it, so that one that is awake shares its core with no poller.
	Watch()

	// Close frees the network and its links, which nobody may still use. Frames that have left still arrive.
	Close()
}

// Remote is a link of a Network. It may keep small frames until Flush, to send them together.
type Remote interface {
	Link

	// SendFrom is Send for n bytes that lie elsewhere. They are copied to s only if they cannot leave at once.
	SendFrom(h Header, s Slot, from unsafe.Pointer, n int)

	// Flush lets every frame go. Those that cannot leave at once do so by themselves, and ring the doorbell.
	Flush()

	// Pending is how many of the latest frames that were sent have not left. One that has left arrives even if this
	// process now ends.
	Pending() int

	// Err says why frames cannot pass, one way or the other, with the addresses that were tried. Any goroutine may call it.
	Err() error

	// Inbound reports whether frames may be on their way. It is false once the peer's process has ended and all of its frames
	// have been received. Any goroutine may call it.
	Inbound() bool
}

// ArrivesWithin bounds how long after it has left a frame may reach the peer's user. rxm hands a large frame over only once its reply to
// the sender has been acknowledged, and an RDMA adapter repeats a lost packet after about 2 s.
const ArrivesWithin = 5 * time.Second

// ZeroCopy is a Remote that can send from its user's memory, and receive into it.
type ZeroCopy interface {
	Remote

	// Lend sends n bytes that stay as they are until the peer has received them, or until Recall. It reports whether the link had room.
	Lend(h Header, from unsafe.Pointer, n int) bool

	// Recall ends the link's use of lent memory. The frames still go.
	Recall()

	// SetPlacer says where payloads of more than InlineSize bytes go. The Slot of such a frame is then that memory.
	SetPlacer(Placer)
}

// Placer returns the memory for a payload, or nil for a slot of the link's own. Each Receive asks again until the payload is whole, and
// must get the same answer. Only a user who will discard the frame may change its answer to nil.
type Placer func(h Header, n int) unsafe.Pointer

// Resuming is a Remote that connects again after a failure, and repeats what was lost. It can do that only while its process lives, so a
// user that is about to go asks its peer what has arrived. Any goroutine may call these methods.
type Resuming interface {
	Remote

	// Unconfirmed reports whether some frames may yet need repeating. They have all arrived once the peer's Received is sent.
	Unconfirmed() (sent uint64, some bool)

	// Received counts the frames that Receive has taken, from a base of the sender's choice.
	Received() uint64

	// Confirm takes the peer's Received.
	Confirm(received uint64)

	Stats() Stats
}

// Stats describe the outward direction of a link.
type Stats struct {
	Sent          uint64        // bytes
	Saved         uint64        // how many more they would have been without compression
	Speed         float64       // bytes a second, lately, while there was something to send; 0 if that is not known
	Busy          time.Duration // for how long large frames have been on their way
	RoundTrip     time.Duration
	Reconnections int
	Paths         int
	Relayed       bool
}
