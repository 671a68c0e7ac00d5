package control

import (
	"bytes"
	"context"
	"time"

	"github.com/pkg/errors"

	"goccl/internal/clock"
	"goccl/internal/handshake"
)

const (
	// beatsPerTimeout unanswered heartbeats make a peer unresponsive: within the timeout, and an eighth sooner at most.
	beatsPerTimeout = 8
	// idleLimit is how long a link that no communicator uses is kept; half of it at least. That half outlasts the 3 s
	// between a waiting rank's questions, which would otherwise each pay for a new connection.
	idleLimit = 8 * time.Second
	// headStart is how long the node with the higher id lets the other dial first, when both want a link.
	headStart = 10 * time.Millisecond
)

// peer is another node, for as long as we have a link to it or want one. The node's lock guards it.
type peer struct {
	id      nodeID
	link    *link
	dialing bool
	lastErr error         // why the last dial failed
	busy    bool          // it has sent a frame since the last sweep
	silence time.Duration // counted in heartbeats, so time during which we were suspended is not held against it

	exitWatches map[bool]*exitWatch // by whether we dialed
	reachability
}

func (n *node) peer(id nodeID) *peer {
	if n.peers[id] == nil {
		n.peers[id] = &peer{id: id, exitWatches: map[bool]*exitWatch{}}
	}
	return n.peers[id]
}

func (n *node) precedes(p *peer) bool { return bytes.Compare(n.self.node[:], p.id[:]) < 0 }

// linkTo returns the link to a node. If there is none yet it returns nil, and starts to dial after the delay.
func (n *node) linkTo(id nodeID, delay time.Duration) *link {
	p := n.peer(id)
	switch {
	case p.link != nil || p.dialing || n.stopping():
	case id == n.self.node:
		n.loopBack(p)
	default:
		if n.precedes(p) {
			delay = 0
		}
		p.dialing = true
		n.spawn(func() { n.connect(p, delay) })
	}
	return p.link
}

// connect dials p until there is a link or nobody needs one.
func (n *node) connect(p *peer, delay time.Duration) {
	const doubtEvery = 20 * time.Millisecond
	ctx, cancel := context.WithCancel(n.ctx)
	defer cancel()
	for first := true; sleep(ctx, delay); first = false {
		var (
			g  *Group
			at endpoint
		)
		n.locked(func() { g, at = n.nextDial(p) })
		if g == nil {
			return
		}
		if first && at.Network != n.self.Network {
			n.spawn(func() { n.reachIndirectly(ctx, p) })
		}
		err := n.dialPeer(ctx, p, g.job, at)
		delay = min(2*delay+time.Millisecond, time.Second)
		n.locked(func() {
			stopped := errors.Is(err, errNoListener)
			switch {
			case err == nil:
				delay = 0
			case ctx.Err() != nil || p.link != nil: // the link may still bring a final status, so wait for its end
			case !stopped && !errors.Is(err, handshake.ErrRefused):
			case n.believesRefusal(p, g, at):
				delay, p.lastErr = 0, err
				n.markAbsent(p, g.job, stopped)
			case p.hidden:
				p.noteUnanswered(err)
			default:
				delay = min(delay, doubtEvery)
				p.noteUnanswered(err)
			}
		})
	}
}

// nextDial returns a group that needs a link to p, and where to dial. If there is none, it ends the dialing.
func (n *node) nextDial(p *peer) (*Group, endpoint) {
	g, rank := n.whoNeeds(p)
	if g == nil || p.link != nil {
		p.stopDialing()
		n.sweepSoon()
		return nil, endpoint{}
	}
	p.noteUnanswered(p.lastErr)
	return g, g.endpoint(rank)
}

func (p *peer) stopDialing() {
	p.dialing, p.unansweredSince, p.refusedSince = false, clock.Time{}, clock.Time{}
}

func (p *peer) noteUnanswered(err error) {
	p.lastErr = err
	if p.unansweredSince.IsZero() {
		p.unansweredSince = clock.Now()
	}
}

// markAbsent follows the proof that a node has stopped, or else that it has forgotten a job.
func (n *node) markAbsent(p *peer, j *job, stopped bool) {
	for g := range n.groups {
		for _, rank := range g.contactsAt(p.id) {
			if stopped {
				g.absent(rank)
			} else if g.job == j {
				g.absentButAlive(rank)
			}
		}
	}
}

// dialPeer opens a link. Over a network it opens an exit watch first, so that no direct link is without one.
func (n *node) dialPeer(ctx context.Context, p *peer, j *job, at endpoint) error {
	d := dialing{j.secret, func() { n.locked(func() { p.unansweredSince = clock.Time{} }) }}
	reach := func() (*client, error) {
		c, err := n.reach(ctx, at.routes(n.self.Address), d, func(err error) (needed bool) {
			n.locked(func() {
				p.noteUnanswered(err)
				needed = p.link == nil && n.jobs[j.name] == j
			})
			return needed
		})
		if err == nil {
			n.locked(func() { p.dialed, p.hidden = true, false })
		}
		return c, err
	}
	if at.Network != n.self.Network {
		c, err := reach()
		if err != nil {
			return err
		}
		if at.IsForwarded(addressOf(c.socket.RemoteAddr())) { // The end of such a connection may be that of a forwarder, such as ssh.
			return n.openLink(c, p)
		}
		if err := n.openExitWatch(c, p); err != nil {
			return err
		}
	}
	c, err := reach()
	if err != nil {
		return err
	}
	return n.openLink(c, p)
}

// whoNeeds returns a group that needs a link to p, and its rank there; or nil.
func (n *node) whoNeeds(p *peer) (*Group, int) {
	for g := range n.groups {
		for _, rank := range g.contactsAt(p.id) {
			if g.needs(rank) {
				return g, rank
			}
		}
	}
	return nil, 0
}

// linkUp adopts l. When two nodes dial each other at once, both keep the link that the lower id dialed.
func (n *node) linkUp(p *peer, l *link) {
	l.peer = p
	if old := p.link; old != nil {
		if old.dialed != l.dialed && old.dialed == n.precedes(p) {
			l.close()
			old.pending().Ping = true // The peer may have dialed because it has lost the old link. If so, this ends it here too.
			return
		}
		old.close()
	}
	if !l.dialed {
		p.noteCallFrom()
	}
	p.link, p.silence, p.busy, p.lastErr, p.refusedSince = l, 0, true, nil, clock.Time{}
	n.sweepSoon()
	for g := range n.groups {
		for _, rank := range g.contactsAt(p.id) {
			g.resend(rank)
		}
	}
}

func (n *node) linkDown(l *link) {
	l.close()
	if p := l.peer; p.link == l {
		p.link = nil
		for g := range n.groups {
			for _, rank := range g.contactsAt(p.id) {
				g.disconnected(rank)
			}
		}
		n.sweepSoon()
	}
}

// verifyAbsence checks a report of absence that came without proof, by asking rank's own address for g's secret.
func (n *node) verifyAbsence(g *Group, rank int) {
	if !g.needs(rank) {
		if g.overlay.marks[rank]&gone != 0 {
			g.absent(rank)
		}
		return
	}
	if p := n.peers[g.endpoint(rank).node]; p != nil && p.hidden { // There is no address at which to ask.
		g.absentButAlive(rank)
		return
	}
	if g.verifying[rank] {
		return
	}
	g.verifying[rank] = true
	n.spawn(func() {
		c, err := n.reach(n.ctx, g.endpoint(rank).routes(n.self.Address), dialing{secret: g.job.secret}, func(error) (needed bool) {
			n.locked(func() { needed = g.needs(rank) })
			return needed
		})
		if err == nil {
			c.close()
		}
		n.locked(func() {
			delete(g.verifying, rank)
			if errors.Is(err, errNoListener) {
				g.absent(rank)
			} else if errors.Is(err, handshake.ErrRefused) {
				g.absentButAlive(rank)
			}
		})
	})
}

// watch makes heartbeats frequent enough for a communicator's heartbeat timeout.
func (n *node) watch(timeout time.Duration) {
	interval := max(timeout/beatsPerTimeout, time.Millisecond)
	if timeout <= 0 || n.heartbeat != nil && n.interval <= interval {
		return
	}
	n.interval = interval
	if n.heartbeat == nil {
		n.heartbeat = n.after(interval, n.beat)
	} else {
		n.heartbeat.Reset(interval)
	}
}

// beat pings every peer. Each node asks for its own answers, so their timeouts need not agree.
func (n *node) beat() {
	n.heartbeat.Reset(n.interval)
	for _, p := range n.peers {
		if p.id == n.self.node {
			continue
		}
		if p.link != nil || p.dialing {
			p.silence += n.interval
		}
		if p.silence >= (beatsPerTimeout-1)*n.interval {
			for g := range n.groups {
				g.checkSilence(p)
			}
		}
		if p.link != nil {
			p.link.pending().Ping = true
		}
	}
}

func (n *node) sweepSoon() {
	if n.sweeper == nil && !n.stopping() {
		n.sweeper = n.after(idleLimit/2, n.sweep)
	}
}

// sweep forgets the peers that no communicator uses. One that still wants us will dial again.
func (n *node) sweep() {
	n.sweeper = nil
	used := map[nodeID]bool{}
	for g := range n.groups {
		for rank := range g.contacts {
			used[g.endpoint(rank).node] = true
		}
	}
	for id, p := range n.peers {
		switch {
		case used[id] || p.dialing:
		case p.busy:
			p.busy = false
			n.sweepSoon()
		default:
			if p.link != nil {
				p.link.close()
				p.link = nil
			}
			p.resetExitWatches()
			delete(n.peers, id)
		}
	}
}
