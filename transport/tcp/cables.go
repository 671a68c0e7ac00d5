package tcp

// This file compares the cables that lead to a peer. That decides which of them a set keeps, and whether it is better than the present set.

import (
	"maps"
	"net"
	"net/netip"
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
	offered   bool          // at both ends, as far as the latest connection shows
	used      bool          // by some set of outward streams
}

// noteRoundTrip ignores zero, which means that the kernel would not say.
func (c *cable) noteRoundTrip(seen time.Duration) {
	if seen > 0 && (c.roundTrip == 0 || seen < c.roundTrip) {
		c.roundTrip = seen
	}
}

// isDetourBeside is true of a VPN beside a LAN, for example.
func (c cable) isDetourBeside(other cable) bool { return c.roundTrip > 2*other.roundTrip+farSlack }

// isFarWorseThan puts the user's choice of interfaces first. Distance comes before speed, since a tunnel does not know its true speed.
func (c cable) isFarWorseThan(other cable) bool {
	if c.offered != other.offered {
		return other.offered
	}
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
	offer, offeredHere := netif.OfferAt(offers, ipOf(c.socket.LocalAddr()))
	offeredThere := c.route.IsValid() || slices.Contains(l.address.IPs(), ipOf(c.socket.RemoteAddr()))
	roundTrip := c.roundTrip()
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.cables[offer.Name] == nil {
		l.cables[offer.Name] = new(cable)
	}
	c.cable = l.cables[offer.Name]
	c.cable.Offer, c.cable.offered = offer, offeredHere && offeredThere
	c.cable.noteRoundTrip(roundTrip)
	return *c.cable
}

func ipOf(a net.Addr) netip.Addr { return a.(*net.TCPAddr).AddrPort().Addr().Unmap() }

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

// isBetter compares two sets by the cables of their paths. It counts those that are not far worse than any in either set. So one good cable
// beats several poor ones, and a link does not swap a cable for its like.
func isBetter(these, those []*cable) bool {
	all := slices.Concat(these, those)
	countGood := func(cables []*cable) (count int) {
		for _, c := range cables {
			if !slices.ContainsFunc(all, func(other *cable) bool { return c.isFarWorseThan(*other) }) {
				count++
			}
		}
		return count
	}
	return countGood(these) > countGood(those)
}

// cables has one for each path.
func (s set) cables() []*cable {
	byPath := map[uint8]*cable{}
	for _, c := range s {
		byPath[c.Path] = c.cable
	}
	return slices.Collect(maps.Values(byPath))
}

// cablesInUse has one for each outward path. It needs l.mu.
func (l *link) cablesInUse() (cables []*cable) {
	for _, p := range l.paths {
		cables = append(cables, p.cable)
	}
	return cables
}

// isImprovedBy needs l.mu.
func (l *link) isImprovedBy(s set) bool {
	return !s[0].Relayed && (l.relayed || isBetter(s.cables(), l.cablesInUse()))
}

// hasLostCable reports whether the link has used a cable that it now lacks, and would be better for. It needs l.mu.
func (l *link) hasLostCable() bool {
	inUse := l.cablesInUse()
	for _, c := range l.cables {
		if c.used && !slices.Contains(inUse, c) && (l.relayed || isBetter(append(inUse, c), inUse)) {
			return true
		}
	}
	return false
}
