package tcp

// This file reaches a peer that cannot be dialed. The end that needs a set asks the peer to call back, by some way that the link's
// user provides. If the peer cannot dial either, it asks in turn that both meet at a relay.

import (
	"context"
	"crypto/rand"
	"encoding/binary"
	"slices"
	"sync"
	"time"

	"github.com/pkg/errors"

	"goccl/internal/clock"
	"goccl/internal/handshake"
	"goccl/internal/relay"
	"goccl/transport"
)

const (
	// askAfter is how long a dial goes unanswered before the peer is asked to call back. That costs little if it was not needed.
	askAfter = 300 * time.Millisecond

	// relayAfter is how long the call back goes unanswered before the relay is used. It lets TCP try a second time.
	relayAfter = 1500 * time.Millisecond

	relayedStreams = 4
)

// Indirect is what one communicator can do for the links that use its secret.
type Indirect struct {
	// Ask has the peer of a link pass a request to its CallBack. It does not block, and may lose the request.
	Ask   func(link transport.Remote, request []byte)
	Relay relay.Server
}

// callRequest is what Indirect.Ask carries.
type callRequest struct {
	Role     role         // of the end that is asked
	Replaces uint64       // as in an assignment
	PairID   relay.PairID // if it is not zero, that end only goes to the relay, and accepts what it finds there
	Optional bool         // as in a search; such a set is never relayed
}

func (r callRequest) encode() []byte {
	text, _ := binary.Append(nil, binary.LittleEndian, r) // its size is fixed
	return text
}

// AllowIndirect applies to the links with a secret, until stop is called.
func (n *Network) AllowIndirect(secret handshake.Name, how Indirect) (stop func()) {
	n.indirect.Store(secret, how)
	return func() { n.indirect.Delete(secret) }
}

// keepAskingForCalls asks through each of the link's communicators in turn, since the peer may have left some.
func (l *link) keepAskingForCalls(ctx context.Context, s *search) {
	if !l.cannotDial.Load() {
		timer := time.NewTimer(askAfter)
		defer timer.Stop()
		select {
		case <-timer.C:
		case <-s.failed:
		case <-ctx.Done():
			return
		}
	}
	for turn, pause := 0, 50*time.Millisecond; ; turn, pause = turn+1, min(2*pause, time.Second) {
		if ways := l.indirectWays(); len(ways) > 0 && !s.answered.Load() {
			ways[turn%len(ways)].Ask(l, callRequest{Role: s.role.opposite(), Replaces: s.replaces}.encode())
		}
		if !sleep(ctx, pause) {
			return
		}
	}
}

// indirectWays lists those of the latest few communicators.
func (l *link) indirectWays() (ways []Indirect) {
	const most = 8
	for _, name := range slices.Backward(l.secretNames()) {
		if how, found := l.network.indirect.Load(name); found && len(ways) < most {
			ways = append(ways, how.(Indirect))
		}
	}
	return ways
}

// CallBack takes a request that has come from a link's peer, through the communicator with the given secret. It does not block.
func (n *Network) CallBack(to transport.Link, secret handshake.Secret, request []byte) {
	var r callRequest
	l, isOurs := to.(*link)
	how, allowed := n.indirect.Load(secret.Name())
	if _, err := binary.Decode(request, binary.LittleEndian, &r); err != nil || r.Role >= roles || !isOurs || !allowed {
		return
	}
	if !n.beginWork() {
		return
	}
	defer n.workers.Done()
	switch {
	case r.PairID != relay.PairID{}:
		n.spawn(func() { n.acceptAtRelay(how.(Indirect).Relay, r.PairID) })
	case r.Optional:
		n.spawn(func() { l.callBack(&search{role: r.Role, replaces: r.Replaces, optional: true}, secret, Indirect{}) })
	case r.Role == sends:
		l.replace(r.Replaces)
	case !l.callingBack[r.Role].Swap(true):
		n.spawn(func() {
			defer l.callingBack[r.Role].Store(false)
			l.callBack(&search{role: r.Role}, secret, how.(Indirect))
		})
	}
}

// callBack makes one attempt. If it fails, the peer asks again.
func (l *link) callBack(s *search, secret handshake.Secret, how Indirect) {
	ctx, cancel := context.WithCancel(l.network.ctx)
	defer cancel()
	hasRelay := how.Relay != relay.Server{}
	patience := relayAfter
	if l.cannotDial.Load() {
		patience = 0
	}
	if hasRelay {
		defer time.AfterFunc(patience, func() {
			if !s.answered.Load() {
				cancel()
			}
		}).Stop()
	}
	dialed, err := l.dial(ctx, s)
	if err != nil && hasRelay && !s.answered.Load() {
		dialed, err = l.dialAtRelay(s.role, secret, how)
	}
	if err == nil {
		_ = l.use(dialed, s.role)
	}
}

// pairIDOf gives each stream of a set its own.
func pairIDOf(first relay.PairID, stream int) relay.PairID {
	first[0] += byte(stream)
	return first
}

func (l *link) dialAtRelay(own role, secret handshake.Secret, how Indirect) (set, error) {
	n := l.network
	ctx, cancel := clock.WithTimeout(n.ctx, handshake.Timeout)
	defer cancel()
	var id relay.PairID
	_, _ = rand.Read(id[:]) // documented never to fail
	how.Ask(l, callRequest{PairID: id}.encode())
	dialed := make(set, relayedStreams)
	var meeting sync.WaitGroup
	for i := range dialed {
		meeting.Go(n.guard(func() {
			socket, err := how.Relay.Connect(ctx, pairIDOf(id, i), relay.Dialer)
			if err == nil {
				dialed[i], err = l.greet(ctx, socket, secret)
			}
			if err != nil {
				cancel()
			}
		}))
	}
	meeting.Wait()
	dialed = slices.DeleteFunc(dialed, func(c *connection) bool { return c == nil })
	if len(dialed) < relayedStreams {
		dialed.abort()
		return nil, errors.New("the peer was not met at the relay")
	}
	return dialed, dialed.assign(ctx, assignment{Role: own, Relayed: true})
}

func (n *Network) acceptAtRelay(server relay.Server, id relay.PairID) {
	ctx, cancel := clock.WithTimeout(n.ctx, handshake.Timeout)
	defer cancel()
	var meeting sync.WaitGroup
	for i := range relayedStreams {
		meeting.Go(n.guard(func() {
			if socket, err := server.Connect(ctx, pairIDOf(id, i), relay.Listener); err == nil {
				n.socket.Inject(socket)
			}
		}))
	}
	meeting.Wait()
}

// noteHowReached remembers whether it is worth waiting for a dial of this end's own.
func (l *link) noteHowReached(s set) {
	switch dialedHere := s[0].route.IsValid(); {
	case dialedHere:
		l.cannotDial.Store(false)
	case s[0].Relayed:
		l.cannotDial.Store(true)
	}
}
