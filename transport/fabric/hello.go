package fabric

import (
	"cmp"
	"crypto/hmac"
	"crypto/rand"
	"slices"
	"time"
	"unsafe"

	"goccl/internal/clock"
	"goccl/internal/handshake"
	"goccl/transport"
)

// token authenticates a link's frames. Anyone on the fabric can send to an endpoint, so a frame is accepted only if it carries
// the token that this end issued. A sender asks for one with a hello that proves a secret of the link. The reply that
// answers proves it too, and goes to the address from the rendezvous, so replaying a hello gains nothing.
type token [16]byte

// helloPayload is the payload of a hello or its reply.
type helloPayload struct {
	from   endpointID
	secret handshake.Name
	proof  handshake.Secret
}

const helloSize = int(unsafe.Sizeof(helloPayload{}))

func prove(secret handshake.Secret, kind frameKind, from, to endpointID, t token) handshake.Secret {
	return secret.Derive("fabric greeting", slices.Concat([]byte{byte(kind)}, from[:], to[:], t[:]))
}

// queueHello queues a hello or its reply.
func (l *link) queueHello(kind frameKind, name handshake.Name, t token) {
	n := l.network
	if secret, ok := n.keys.Find(name); ok && len(l.controlQueue) < mostInFlight {
		slot := transport.NewHeapSlot(helloSize)
		*prefixOf(slot) = prefix{token: t, kind: kind, length: uint32(helloSize)}
		*(*helloPayload)(slot.Addr) = helloPayload{n.id, name, prove(secret, kind, n.id, l.peer, t)}
		l.controlQueue = append(l.controlQueue, slot)
	}
}

// requestToken sends a hello with each secret in turn, less and less often. The peer may not know the link yet, or may no
// longer accept some of the secrets.
func (l *link) requestToken() {
	const longestPause = time.Second
	if now := time.Now(); len(l.controlQueue) == 0 && l.inFlight == 0 && now.After(l.helloAt) {
		l.queueHello(frameHello, l.secrets[len(l.secrets)-1-l.hellos%len(l.secrets)], token{})
		l.hellos++
		l.helloAt = now.Add(min(time.Duration(l.hellos)*5*time.Millisecond, longestPause))
	}
}

// handleArrival reads a received buffer. It deals with control frames itself, and returns the link of a data frame.
func (n *Network) handleArrival(slot transport.Slot, length int, err error) (l *link, data bool) {
	p := prefixOf(slot)
	if err == nil {
		err = n.verify(slot, length)
	}
	if err != nil {
		n.failLinkOf(p.token, err)
		return nil, false
	}
	switch p.kind {
	case frameData, frameProbe:
		l = n.inward[p.token]
	case frameAck, frameEcho:
		l = n.outward[p.token]
	case frameFIN:
		if from := cmp.Or(n.outward[p.token], n.inward[p.token]); from != nil {
			from.finArrived(p.number)
		}
	case frameHello, frameHelloReply:
		if int(p.length) == helloSize {
			n.handleHello(p, (*helloPayload)(slot.Addr))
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

// handleHello checks a hello or its reply. It answers a hello with a token, and keeps the token of a reply.
func (n *Network) handleHello(p *prefix, g *helloPayload) {
	l := n.links[g.from]
	secret, ok := n.keys.Find(g.secret)
	if want := prove(secret, p.kind, g.from, n.id, p.token); !ok || l == nil || !slices.Contains(l.secrets, g.secret) ||
		!hmac.Equal(g.proof[:], want[:]) {
		return
	}
	if p.kind == frameHello {
		if l.issued == (token{}) {
			_, _ = rand.Read(l.issued[:]) // documented never to fail
			n.inward[l.issued] = l
		}
		l.queueHello(frameHelloReply, g.secret, l.issued)
	} else if l.held == (token{}) {
		l.held, l.movedAt, l.lastErr = p.token, clock.Now(), nil
		n.outward[l.held] = l
	}
	l.pump()
}
