package transport

import "goccl/internal/handshake"

// MaxAddress is the longest address of a Network.
const MaxAddress = 320

// Network makes links to endpoints that share no memory with this one. Its methods are safe for concurrent use.
type Network interface {
	// Address is what peers pass to Connect.
	Address() []byte

	// Admit lets peers that know secret reach this endpoint, and lets Connect use it, until stop is called.
	Admit(secret handshake.Secret) (stop func())

	// Connect returns the link to a peer that admits secret too; all who ask for one peer get the same link. It does
	// not block, and the link takes no socket or buffer until a frame is sent on it, by either end. It fails only for
	// an address that this network can never use.
	Connect(peer []byte, secret handshake.Secret) (Remote, error)

	// Watch makes the network ring its bell when a frame can next be received, room returns, a frame leaves or a link
	// breaks; at once if that has happened already. A driver calls it between arming the bell and waiting for it, so
	// that one that is awake shares its core with no poller.
	Watch()

	// Close frees the network and its links, which nobody may still use. Frames that have left still arrive.
	Close()
}

// Remote is a link of a Network. Frames that were sent leave by themselves, but sooner if any method is called.
type Remote interface {
	Link

	// Pending is how many of the latest frames that were sent have not left. One that has left arrives even if this
	// process now ends.
	Pending() int

	// Err says why frames cannot be sent, with the addresses that were tried. It is final, and the frames that had not
	// left stay pending. Any goroutine may call it.
	Err() error

	// Inbound reports whether more frames may be on their way, if the peer's process has ended: its stream is open, or
	// some are yet to be received. Any goroutine may call it.
	Inbound() bool
}
