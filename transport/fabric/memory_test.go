package fabric

import (
	"testing"

	"goccl/internal/handshake"
	"goccl/transport"
	"goccl/transport/linktest"
)

// Sends to a peer that has stopped or died may never complete, and so may keep their buffers for good.
func TestSilentPeersDoNotStarveTheOthers(t *testing.T) {
	a, _, sender, receiver := linked(t)
	var silent []transport.Remote
	for range largeBuffers / mostInFlight {
		peer := linktest.NewEndpoint(t, open)
		_, to := a.Reach(t, peer, handshake.Secret{1})
		_, from := peer.Reach(t, a, handshake.Secret{1})
		sendEmpty(to)
		eventually(t, "a peer answered", func() bool { return from.Receive(new(transport.Frame)) })
		eventually(t, "its frame left", func() bool { return to.Pending() == 0 })
		defer from.(*link).lock()()
		silent = append(silent, to)
	}
	for _, to := range silent {
		for range mostInFlight + mostQueued {
			sendLarge(to)
		}
	}
	sendLarge(sender)
	eventually(t, "a frame reached the peer that answers", func() bool { return receiver.Receive(new(transport.Frame)) })
}
