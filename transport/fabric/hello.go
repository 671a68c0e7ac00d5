package fabric

import (
	"crypto/hmac"
	"crypto/rand"
	"slices"
	"time"
	"unsafe"

	"goccl/internal/clock"
	"goccl/internal/handshake"
	"goccl/transport"
)

// Anyone on the fabric can send to an endpoint, so a frame is believed only if it has a ticket. A sender asks for one
// with a hello that proves a secret of the link. The welcome proves it too, and goes to the address from the
// rendezvous, so a hello that is replayed gains nothing.
type ticket [16]byte

// greeting is the payload of a hello or a welcome.
type greeting struct {
	from   endpointID
	secret handshake.Name
	proof  handshake.Secret
}

const greetingSize = int(unsafe.Sizeof(greeting{}))

func prove(secret handshake.Secret, kind frameKind, from, to endpointID, t ticket) handshake.Secret {
	return secret.Derive("fabric greeting", slices.Concat([]byte{byte(kind)}, from[:], to[:], t[:]))
}

func (l *link) greet(kind frameKind, name handshake.Name, t ticket) {
	n := l.network
	if secret, ok := n.keys.Find(name); ok && len(l.signals) < mostFlying {
		slot := transport.NewHeapSlot(greetingSize)
		*prefixOf(slot) = prefix{ticket: t, kind: kind, length: uint32(greetingSize)}
		*(*greeting)(slot.Addr) = greeting{n.id, name, prove(secret, kind, n.id, l.peer, t)}
		l.signals = append(l.signals, slot)
	}
}

// askForTicket says hello with each secret in turn, less and less often: the peer may not know the link yet, or may be
// done with some.
func (l *link) askForTicket() {
	const longestPause = time.Second
	if now := time.Now(); len(l.signals) == 0 && l.flying == 0 && now.After(l.helloAt) {
		l.greet(frameHello, l.secrets[len(l.secrets)-1-l.hellos%len(l.secrets)], ticket{})
		l.hellos++
		l.helloAt = now.Add(min(time.Duration(l.hellos)*5*time.Millisecond, longestPause))
	}
}

// arrived reads a received buffer, and reports whether it is a link's data.
func (n *Network) arrived(slot transport.Slot, length int, err error) (l *link, data bool) {
	p := prefixOf(slot)
	if err == nil {
		err = n.verify(slot, length)
	}
	if err != nil {
		n.lose(p.ticket, err)
		return nil, false
	}
	switch p.kind {
	case frameData, frameProbe:
		l = n.inward[p.ticket]
	case frameReceipt, frameEcho:
		l = n.outward[p.ticket]
	case frameHello, frameWelcome:
		if int(p.length) == greetingSize {
			n.greeted(p, (*greeting)(slot.Addr))
		}
	}
	if l == nil {
		return nil, false
	}
	if p.kind == frameProbe || p.kind == frameEcho {
		l.probeArrived(slot)
		return nil, false
	}
	l.confirm(p.taken)
	return l, p.kind == frameData && p.number-l.received < window
}

func (n *Network) greeted(p *prefix, g *greeting) {
	l := n.links[g.from]
	secret, ok := n.keys.Find(g.secret)
	if want := prove(secret, p.kind, g.from, n.id, p.ticket); !ok || l == nil || !slices.Contains(l.secrets, g.secret) ||
		!hmac.Equal(g.proof[:], want[:]) {
		return
	}
	if p.kind == frameHello {
		if l.issued == (ticket{}) {
			_, _ = rand.Read(l.issued[:]) // documented never to fail
			n.inward[l.issued] = l
		}
		l.greet(frameWelcome, g.secret, l.issued)
	} else if l.held == (ticket{}) {
		l.held, l.movedAt, l.trouble = p.ticket, clock.Now(), nil
		n.outward[l.held] = l
	}
	l.pump()
}
