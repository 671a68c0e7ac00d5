package linktest

import (
	"sync"
	"testing"
	"time"

	"goccl/internal/handshake"
	"goccl/transport"
)

// Doorbell is a transport.Doorbell within one process.
type Doorbell struct {
	mu    sync.Mutex
	rings uint32
	rung  chan struct{}
}

func (b *Doorbell) Arm() uint32 {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.rung == nil {
		b.rung = make(chan struct{})
	}
	return b.rings
}

func (b *Doorbell) Wait(token uint32, limit time.Duration) {
	b.mu.Lock()
	rings, rung := b.rings, b.rung
	b.mu.Unlock()
	if rings == token {
		select {
		case <-rung:
		case <-time.After(limit):
		}
	}
}

func (b *Doorbell) Ring() {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.rung != nil {
		close(b.rung)
		b.rings, b.rung = b.rings+1, nil
	}
}

// Opener makes a network on loopback, which the suite closes.
type Opener func(t *testing.T, doorbell transport.Doorbell) transport.Network

// Endpoint is a network and its doorbell.
type Endpoint struct {
	transport.Network
	Doorbell transport.Doorbell
	Close    func() // may be called before the test ends
}

// NewEndpoint opens a network.
func NewEndpoint(t *testing.T, open Opener) Endpoint {
	doorbell := new(Doorbell)
	network := open(t, doorbell)
	s := Endpoint{network, doorbell, sync.OnceFunc(network.Close)}
	t.Cleanup(s.Close)
	return s
}

// Reach admits secret, and connects to peer with it.
func (s Endpoint) Reach(t *testing.T, peer Endpoint, secret handshake.Secret) (End, transport.Remote) {
	s.Admit(secret)
	link, err := s.Connect(peer.Address(), secret.Name())
	if err != nil {
		t.Fatal(err)
	}
	return End{link, s.Doorbell, s.Network}, link
}

// RunNetwork is Run, and what a Network promises beyond that.
func RunNetwork(t *testing.T, open Opener) {
	Run(t, func(t *testing.T) (a, b End) {
		first, second := NewEndpoint(t, open), NewEndpoint(t, open)
		a, _ = first.Reach(t, second, handshake.Secret{1})
		b, _ = second.Reach(t, first, handshake.Secret{1})
		return a, b
	})
	for name, test := range map[string]func(t *testing.T, a, b Endpoint){
		"frames that have left outlive their sender": framesOutliveTheSender,
		"frames wait for a peer that connects late":  latePeer,
		"one link serves one user after another":     successiveUsers,
		"another job's frames are not believed":      otherSecret,
		"recalled memory is not read again":          recalledMemory,
		"payloads go where the user says":            placedPayloads,
	} {
		t.Run(name, func(t *testing.T) { test(t, NewEndpoint(t, open), NewEndpoint(t, open)) })
	}
}

func framesOutliveTheSender(t *testing.T, a, b Endpoint) {
	const frames, n = 6, 5000
	from, sender := a.Reach(t, b, handshake.Secret{1})
	to, _ := b.Reach(t, a, handshake.Secret{1})
	to.send(t, 0, n) // which the sender never reads
	for number := range uint64(frames) {
		from.send(t, number, n)
	}
	from.await(t, func() bool { return sender.Pending() == 0 })
	a.Close()
	for number := range uint64(frames) {
		to.release(to.receive(t, number, n))
	}
}

func latePeer(t *testing.T, a, b Endpoint) {
	from, _ := a.Reach(t, b, handshake.Secret{1})
	from.send(t, 7, 200)
	time.Sleep(20 * time.Millisecond)
	to, _ := b.Reach(t, a, handshake.Secret{1})
	to.receive(t, 7, 200)
}

func successiveUsers(t *testing.T, a, b Endpoint) {
	var previous transport.Remote // b is a step behind a in letting go
	for number := range uint64(4) {
		secret := handshake.Secret{byte(number)}
		from, sender := a.Reach(t, b, secret)
		to, receiver := b.Reach(t, a, secret)
		if previous != nil {
			if previous != receiver {
				t.Error("two users got different links")
			}
			previous.Close()
		}
		from.send(t, number, 300)
		to.release(to.receive(t, number, 300))
		to.send(t, number, 30)
		from.receive(t, number, 30)
		sender.Close()
		previous = receiver
	}
}

func otherSecret(t *testing.T, a, b Endpoint) {
	from, _ := a.Reach(t, b, handshake.Secret{1})
	to, _ := b.Reach(t, a, handshake.Secret{2})
	b.Admit(handshake.Secret{1}) // for a communicator that a is not in
	from.send(t, 1, 200)
	for range 100 {
		if to.Receive(new(transport.Frame)) {
			t.Fatal("a frame came through")
		}
		time.Sleep(time.Millisecond)
	}
}
