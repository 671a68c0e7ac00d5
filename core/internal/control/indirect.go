package control

// This file links nodes of which one or both cannot be dialed, as behind NAT or a firewall.
//
// A node whose dials go unanswered asks the other to call back, by a frame that neighbours in the overlay pass on. Both nodes then dial.
// If the job met at a server, a node that still gets no answer also waits at the server's relay, where the other will come if it gets
// none either.

import (
	"context"
	"math/bits"
	"slices"
	"time"

	"goccl/core/internal/control/wire"
	"goccl/internal/clock"
	"goccl/internal/handshake"
	"goccl/internal/relay"
)

const (
	// These count from the first dial that nothing has answered. The second lets TCP try once more.
	callBackAfter, relayAfter = 300 * time.Millisecond, 1200 * time.Millisecond

	// unreachableAfter is how long two ranks of a new communicator may find no way to each other.
	unreachableAfter = 15 * time.Second

	// refusalGrace is the least time for which a refusal is doubted, if it comes from a node that has never been dialed.
	refusalGrace = 400 * time.Millisecond
)

// IndirectAdvice follows an error that says that two ranks cannot reach each other.
const IndirectAdvice = "One of the two must be able to dial the other: open or forward a port, and see GOCCL_ADVERTISE. " +
	"Or let the job meet at a `goccl serve` that both can reach, which relays their traffic."

// reachability is what dialing a peer has shown. The node's lock guards it.
type reachability struct {
	dialed   bool // a dial of ours has reached it
	hidden   bool // it has reached us after we could not reach it, so a refusal at its address says nothing about it
	exitSeen bool // by an exit watch

	unansweredSince clock.Time // zero unless we dial it, and nothing has accepted a connection
	refusedSince    clock.Time // zero unless the latest dial was refused
}

// Relay is zero for a server that has no token, since that serves only its own host.
func (s Served) Relay() relay.Server {
	if s.address == "" || s.sameUser {
		return relay.Server{}
	}
	return relay.Server{Address: s.address, Key: s.key}
}

// noteCallFrom follows any connection that a peer has made.
func (p *peer) noteCallFrom() {
	p.hidden = p.hidden || !p.dialed && (p.lastErr != nil || !p.unansweredSince.IsZero() && clock.Since(p.unansweredSince) > callBackAfter)
}

// believesRefusal reports whether a refused dial shows that a peer has gone. A firewall refuses too, and so may the host that has the
// peer's private address on our side of a NAT. So a peer that has never been dialed first gets time to dial us.
func (n *node) believesRefusal(p *peer, g *Group, at endpoint) bool {
	if at.Network == n.self.Network || p.dialed {
		return true
	}
	if p.refusedSince.IsZero() {
		p.refusedSince = clock.Now()
	}
	grace := refusalGrace + min(4*time.Duration(n.slowestHandshake.Load()), handshake.Timeout)
	if g.relay != (relay.Server{}) {
		grace += relayAfter + time.Second
	}
	return !p.hidden && (p.exitSeen || clock.Since(p.refusedSince) > grace)
}

// reachIndirectly runs beside the dials to a peer on another network, until ctx ends.
func (n *node) reachIndirectly(ctx context.Context, p *peer) {
	const every = 50 * time.Millisecond
	var askedAt clock.Time
	atRelay := make(chan struct{}, 1)
	for sleep(ctx, every) {
		n.locked(func() {
			g, rank := n.whoNeeds(p)
			if g == nil || p.link != nil || p.unansweredSince.IsZero() {
				return
			}
			waited := clock.Since(p.unansweredSince)
			hopeless := p.hidden || !p.refusedSince.IsZero()
			if (hopeless || waited > callBackAfter) && (askedAt.IsZero() || clock.Since(askedAt) > min(waited/2, time.Second)) {
				askedAt = clock.Now()
				g.passCallBack(g.rank, &wire.CallBack{Caller: uint32(g.rank), Callee: uint32(rank)})
			}
			if (hopeless || waited > relayAfter) && g.relay != (relay.Server{}) && n.remote != nil && len(atRelay) == 0 {
				atRelay <- struct{}{}
				n.spawn(func() {
					n.connectAtRelay(ctx, p, g)
					<-atRelay
				})
			}
			if waited > unreachableAfter {
				g.failIfNeverReached(rank)
			}
		})
	}
}

// connectAtRelay makes a link with no exit watch, since the end of a relayed connection may be the relay's.
func (n *node) connectAtRelay(ctx context.Context, p *peer, g *Group) {
	ctx, cancel := clock.WithTimeout(ctx, handshake.Timeout)
	defer cancel()
	side, ids := relay.Listener, slices.Concat(p.id[:], n.self.node[:])
	if n.precedes(p) {
		side, ids = relay.Dialer, slices.Concat(n.self.node[:], p.id[:])
	}
	socket, err := g.relay.Connect(ctx, relay.PairID(g.relay.Key.Derive("control link", ids)), side)
	if err != nil {
		sleep(ctx, callBackAfter)
		return
	}
	n.locked(func() { p.hidden = !p.dialed })
	if side == relay.Listener {
		n.remote.Inject(socket)
		sleep(ctx, relayAfter) // Until the link is up, the peer would not be at the relay.
		return
	}
	credentials := n.credentials(g.job.secret)
	credentials.encrypt = n.TLS.ToAnotherMachine()
	if c, err := connect(ctx, socket, credentials); err == nil {
		_ = n.openLink(c, p) // The caller tries again.
	}
}

// passCallBack sends a request on to the linked neighbour that is nearest to its callee. It never goes straight back.
func (g *Group) passCallBack(from int, request *wire.CallBack) {
	size, best, least := len(g.members), -1, 0
	for rank := range g.overlay.edges {
		apart := (int(request.GetCallee()) - rank + size) % size
		apart = min(apart, size-apart)
		if p := g.node.peers[g.endpoint(rank).node]; p != nil && p.link != nil && rank != from && (best < 0 || apart < least) {
			best, least = rank, apart
		}
	}
	if best >= 0 && int(request.GetHops()) < 2*bits.Len(uint(size)) {
		next := &wire.CallBack{Caller: request.GetCaller(), Callee: request.GetCallee(), Hops: request.GetHops() + 1}
		g.post(best, &wire.Frame{Body: &wire.Frame_CallBack{CallBack: next}})
	}
}

// receiveCallBack makes the caller a contact for a while, so that it is dialed.
func (g *Group) receiveCallBack(from int, request *wire.CallBack) {
	switch caller, callee := int(request.GetCaller()), int(request.GetCallee()); {
	case caller >= len(g.members) || callee >= len(g.members):
	case callee != g.rank:
		g.passCallBack(from, request)
	case !g.callers[caller]:
		if g.callers == nil {
			g.callers = map[int]bool{}
		}
		g.callers[caller] = true
		callers := g.callers // The timer must not keep the whole group alive.
		g.node.after(idleLimit/2, func() { delete(callers, caller) })
		g.node.linkTo(g.endpoint(caller).node, 0)
	}
}

// failIfNeverReached ends the wait of a communicator that cannot form.
func (g *Group) failIfNeverReached(rank int) {
	if e := g.overlay.edges[rank]; e != nil && e.original && e.heard == 0 && g.overlay.needs(rank) {
		g.overlay.announce(&wire.Event{Kind: wire.Event_LOST, Rank: uint32(rank), Failure: g.neverStarted(rank)})
		g.progress()
	}
}
