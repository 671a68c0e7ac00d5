package fabric

import (
	"bytes"

	"github.com/pkg/errors"

	"goccl/internal/handshake"
	"goccl/transport"
)

// An RDMA adapter checks each packet with a CRC of its own. A provider that runs over TCP has only TCP's weak checksum, so
// on those goccl adds a CRC32C to each frame.

// checksumOf covers a frame's prefix and payload. It leaves zero in the prefix's own field.
func checksumOf(slot transport.Slot) uint32 {
	prefixOf(slot).checksum = 0
	return handshake.Checksum(0, frameBytes(slot))
}

// verify returns an error unless a received buffer of so many bytes is a whole, unchanged frame.
func (n *Network) verify(slot transport.Slot, length int) error {
	p := prefixOf(slot)
	if length != prefixSize+int(p.length) {
		return transport.ErrDamaged
	}
	if claimed := p.checksum; n.checksums && claimed != checksumOf(slot) {
		return transport.ErrDamaged
	}
	return nil
}

// failLinkOf fails the link of a frame that cannot be used, since its sender may count it as delivered. The damage may be in
// the token, so a match of either half is enough. A frame that matches no link is from outside the job, or is a hello that
// will be repeated.
func (n *Network) failLinkOf(t token, cause error) {
	const half = len(t) / 2
	for _, links := range []map[token]*link{n.inward, n.outward} {
		for known, l := range links {
			if bytes.Equal(known[:half], t[:half]) || bytes.Equal(known[half:], t[half:]) {
				l.lost = errors.Wrap(cause, "a frame from it was lost")
			}
		}
	}
}
