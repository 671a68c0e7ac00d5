package tcp

// This file compares the cables that lead to a peer. That decides which of them a set keeps, and whether it is better than the present set.

import (
	"net"
	"slices"
	"time"

	"goccl/internal/netif"
)

// farSlack allows for what a busy host adds to a round trip.
const farSlack = 5 * time.Millisecond

// cable is what a link knows of one of this host's interfaces. The link's mu guards it.
type cable struct {
	netif.Offer
	roundTrip time.Duration // the least on any connection so far, since a new one may have waited behind the link's own data
	used      bool          // by some set of outward streams
}

func (c *cable) noteRoundTrip(seen time.Duration) { c.roundTrip = min(c.roundTrip, seen) }

// isDetourBeside is true of a VPN beside a LAN, for example.
func (c cable) isDetourBeside(other cable) bool { return c.roundTrip > 2*other.roundTrip+farSlack }

// isFarWorseThan puts distance before speed, since a tunnel's interface does not know its true speed.
func (c cable) isFarWorseThan(other cable) bool {
	return c.isDetourBeside(other) || c.IsFarSlowerThan(other.Offer) && !other.isDetourBeside(c)
}

// offers lists the interfaces that may lead to the peer.
func (l *link) offers() []netif.Offer {
	if l.isLocal() {
		return nil
	}
	return l.network.Sockets.Offers()
}

// noteCable sets the cable of a direct connection, and returns a copy of it. Interfaces that are not offered count as one cable.
func (l *link) noteCable(c *connection, offers []netif.Offer) cable {
	offer, _ := netif.OfferAt(offers, c.socket.LocalAddr().(*net.TCPAddr).AddrPort().Addr())
	roundTrip := c.roundTrip()
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.cables[offer.Name] == nil {
		l.cables[offer.Name] = &cable{roundTrip: roundTrip}
	}
	c.cable = l.cables[offer.Name]
	c.cable.Offer = offer
	c.cable.noteRoundTrip(roundTrip)
	return *c.cable
}

// noteCables sets the cables of a set that the peer has dialed, or that is relayed.
func (l *link) noteCables(s set) {
	if s[0].cable != nil {
		return
	}
	offers := l.offers()
	for _, c := range s {
		if c.Relayed {
			c.cable = new(cable) // Its round trip is only to the relay, and must not be remembered.
		} else {
			l.noteCable(c, offers)
		}
	}
}

// wouldGain reports whether a cable is new to the outward streams, and not far worse than one of theirs. It needs l.mu.
func (l *link) wouldGain(c *cable) bool {
	return !slices.ContainsFunc(l.paths, func(p path) bool { return p.cable == c || c.isFarWorseThan(*p.cable) })
}

// isImprovedBy may be true of a set with no more paths, if the link has fallen back on a poor cable. It needs l.mu.
func (l *link) isImprovedBy(s set) bool {
	return !s[0].Relayed && (l.relayed || slices.ContainsFunc(s, func(c *connection) bool { return l.wouldGain(c.cable) }))
}

// hasLostCable needs l.mu.
func (l *link) hasLostCable() bool {
	for _, c := range l.cables {
		if c.used && (l.relayed || l.wouldGain(c)) {
			return true
		}
	}
	return false
}
