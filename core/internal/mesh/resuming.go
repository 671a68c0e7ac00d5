package mesh

// This file has what a communicator does for links that connect again by themselves: it carries their requests to be called back, and
// their last acknowledgements.

import (
	"slices"

	"goccl/core/internal/call"
	"goccl/transport"
	"goccl/transport/tcp"
)

// allowIndirect follows the making of the links.
func (m *Mesh) allowIndirect() {
	ask := func(link transport.Remote, request []byte) {
		m.WithLinks(func(links []transport.Link) {
			if rank := slices.Index(links, transport.Link(link)); rank >= 0 {
				m.ranks.AskToCallBack(rank, request)
			}
		})
	}
	m.stopIndirect = m.tcp().AllowIndirect(m.secret.Name(), tcp.Indirect{Ask: ask, Relay: m.relay})
}

// CallBack takes what a rank has given to AskToCallBack. It does not block, and may come before Connect.
func (m *Mesh) CallBack(rank int, request []byte) {
	m.withResuming(rank, func(link transport.Resuming) { m.tcp().CallBack(link, m.secret, request) })
}

func (m *Mesh) withResuming(rank int, f func(transport.Resuming)) {
	m.withRemote(rank, func(link transport.Remote) {
		if resuming, ok := link.(transport.Resuming); ok {
			f(resuming)
		}
	})
}

// Unconfirmed reports whether frames to a rank may yet need repeating. They do not once its Received has reached sent.
func (m *Mesh) Unconfirmed(rank int) (sent uint64, some bool) {
	m.withResuming(rank, func(link transport.Resuming) { sent, some = link.Unconfirmed() })
	return sent, some
}

// Received counts the frames that have come from a rank.
func (m *Mesh) Received(rank int) (frames uint64) {
	m.withResuming(rank, func(link transport.Resuming) { frames = link.Received() })
	return frames
}

// Confirm takes a rank's Received.
func (m *Mesh) Confirm(rank int, received uint64) {
	m.withResuming(rank, func(link transport.Resuming) { link.Confirm(received) })
}

// Stats describes the links that have carried something to another machine, for any of the process's communicators.
func (m *Mesh) Stats() (all []call.Link) {
	m.WithLinks(func(links []transport.Link) {
		for rank, link := range links {
			resuming, ok := link.(transport.Resuming)
			if !ok {
				continue
			}
			if s := resuming.Stats(); s.Sent > 0 {
				all = append(all, call.Link{To: rank, Bytes: s.Sent, Saved: s.Saved, Speed: s.Speed, Busy: s.Busy.Seconds(),
					RoundTrip: s.RoundTrip.Seconds(), Reconnections: s.Reconnections, Paths: s.Paths, Relayed: s.Relayed})
			}
		}
	})
	return all
}
