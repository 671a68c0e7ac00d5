package fabric

import (
	"errors"
	"testing"
	"time"

	"goccl/internal/handshake"
	"goccl/transport"
	"goccl/transport/linktest"
)

// arrival is a network with two links, and a sound frame for the first.
func arrival() (n *Network, own, other *link, slot transport.Slot) {
	n = &Network{checksums: true}
	own, other = &link{network: n, issued: token{1, 15: 1}}, &link{network: n, issued: token{7, 15: 7}}
	n.inward = map[token]*link{own.issued: own, other.issued: other}
	slot = transport.NewHeapSlot(200)
	*prefixOf(slot) = prefix{token: own.issued, header: transport.Header{1, 2, 3}, kind: frameData, length: 200}
	sum := checksumOf(slot)
	prefixOf(slot).checksum = sum
	return n, own, other, slot
}

func TestEveryFlippedBitFailsItsLinkAlone(t *testing.T) {
	const length = prefixSize + 200
	n, own, _, slot := arrival()
	if l, data := n.handleArrival(slot, length, nil); l != own || !data || own.Err() != nil {
		t.Fatal("a sound frame was refused: ", own.Err())
	}
	for bit := range 8 * length {
		n, own, other, slot := arrival()
		frameBytes(slot)[bit/8] ^= 1 << (bit % 8)
		if _, data := n.handleArrival(slot, length, nil); data || !errors.Is(own.Err(), transport.ErrDamaged) || other.Err() != nil {
			t.Fatalf("with bit %d flipped: data %t; %v; %v", bit, data, own.Err(), other.Err())
		}
	}
}

func TestAFailedReceiveFailsItsLink(t *testing.T) {
	n, own, other, slot := arrival()
	cause := errors.New("the adapter gave up")
	if _, data := n.handleArrival(slot, 0, cause); data || !errors.Is(own.Err(), cause) || other.Err() != nil {
		t.Errorf("data %t; %v; %v", data, own.Err(), other.Err())
	}
}

func TestARoundTripNeedsAPeerAndIsNotSeenByIt(t *testing.T) {
	a, b, silent := linktest.NewEndpoint(t, open), linktest.NewEndpoint(t, open), linktest.NewEndpoint(t, open)
	network := a.Network.(*Network)
	_, toB := a.Reach(t, b, handshake.Secret{1})
	_, toA := b.Reach(t, a, handshake.Secret{1})
	if err := network.RoundTrip(t.Context(), toB, time.Minute); err != nil {
		t.Error(err)
	}
	if toA.Receive(new(transport.Frame)) || toB.Receive(new(transport.Frame)) {
		t.Error("a user got the test frame")
	}
	_, toSilent := a.Reach(t, silent, handshake.Secret{1})
	for _, limit := range []time.Duration{50 * time.Millisecond, time.Hour} { // the second remembers the first
		if network.RoundTrip(t.Context(), toSilent, limit) == nil {
			t.Error("a peer that has no such link answered")
		}
	}
}
