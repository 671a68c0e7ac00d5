package control

// A refused connection does not prove that a process on another host has exited. A firewall refuses connections too, and so
// does the host of a process that gave up on us and went on without us. The proof is the end of an exit watch: an authenticated
// TCP connection, beside the link, that carries nothing.
//
// When a process ends, its kernel closes the exit watch in order, with a FIN, which a device that rejects traffic does not send.
// A living process only ever resets an exit watch, and does so when it gives up on the peer. The link itself cannot serve, because
// the kernel resets a socket that has unread data.

import (
	"context"
	"io"
	"net"
	"time"

	"github.com/pkg/errors"

	"goccl/core/internal/control/wire"
)

// ExitConfirmedWithin is how long the proof of an exit may lag behind the report of it.
const ExitConfirmedWithin = 2 * time.Second

// exitWatch is one end of such a connection. The node's lock guards its place in a peer.
type exitWatch struct{ reset context.CancelFunc }

// resetOnClose makes Close reset the connection, unless the process ends first.
func (c *caller) resetOnClose() { c.resets.Store(true) }

func (c *caller) Close() error {
	c.resetIfAsked()
	if c.resets.Load() {
		_ = c.owner.Close() // before TLS can announce an orderly end
	}
	return c.Conn.Close()
}

// resetIfAsked must come before any other way to close the socket.
func (c *caller) resetIfAsked() {
	if tcp, ok := c.socket.(*net.TCPConn); ok && c.resets.Load() {
		_ = tcp.SetLinger(0) // it fails only if the socket is closed already
	}
}

// noteReadError keeps whether the first error of a read was an orderly end.
func (c *caller) noteReadError(err error) {
	c.firstError.Do(func() { c.endedInOrder.Store(errors.Is(err, io.EOF)) })
}

// openExitWatch makes an exit watch of c, which it closes when the exit watch ends or cannot be made.
func (n *node) openExitWatch(c *client, p *peer) error {
	c.end.resetOnClose()
	ctx, cancel := context.WithCancel(n.ctx)
	n.spawn(func() {
		<-ctx.Done()
		c.close()
	})
	// The stream outlives ctx, because cancelling it would send a message that a dying peer might leave unread.
	s, err := wire.NewControlClient(c).Link(context.WithoutCancel(ctx))
	if err != nil {
		cancel()
		return errors.Wrap(err, "opening an exit watch")
	}
	hello := n.hello()
	hello.ExitWatch = true
	theirs, err := n.exchangeHellos(s, hello)
	if err == nil && nodeID(theirs.GetNode()) != p.id {
		err = errNoListener // another process of the job has its port now
	}
	if err != nil {
		cancel()
		return err
	}
	n.spawn(func() { n.keepExitWatch(p.id, true, c.end, s, cancel) })
	return nil
}

// keepExitWatch returns when the exit watch has ended, which reset brings about.
func (n *node) keepExitWatch(id nodeID, dialed bool, end *caller, s stream, reset context.CancelFunc) {
	defer reset()
	own := &exitWatch{reset}
	var p *peer
	n.locked(func() {
		p = n.peer(id)
		if old := p.exitWatches[dialed]; old != nil {
			old.reset()
		}
		p.exitWatches[dialed], p.busy, p.silence = own, true, 0
		if !dialed {
			p.noteCallFrom()
		}
		n.sweepSoon()
	})
	_, _ = s.Recv() // nothing is ever sent, so this waits for the end
	n.locked(func() {
		if p.exitWatches[dialed] != own {
			return
		}
		delete(p.exitWatches, dialed)
		if end.endedInOrder.Load() {
			p.exitSeen = true
			n.confirmProcessExit(id)
		}
	})
}

// confirmProcessExit tells every communicator that has ranks in a process that its end was seen.
func (n *node) confirmProcessExit(id nodeID) {
	for g := range n.groups {
		for rank := range g.members {
			if g.livesAt(rank, id) {
				g.confirmExit(rank)
			}
		}
	}
}

func (p *peer) resetExitWatches() {
	for _, s := range p.exitWatches {
		s.reset()
	}
	clear(p.exitWatches)
}

// confirmExit tells the other ranks that rank's exit is certain.
func (g *Group) confirmExit(rank int) {
	if !g.closed && g.handler != nil {
		g.overlay.announce(&wire.Event{Kind: wire.Event_EXIT_CONFIRMED, Rank: uint32(rank)})
		g.progress()
	}
}

// giveUpOn resets the exit watches to a rank that we may go on without. If it is alive behind a split, it must not take our
// later exit for a sign that we did not go on.
func (g *Group) giveUpOn(rank int, delay time.Duration) {
	if p := g.node.peers[g.endpoint(rank).node]; p != nil && len(p.exitWatches) > 0 {
		g.node.afterTimeout(delay, p.resetExitWatches)
	}
}

// isLocal reports whether a rank is reached without a network, so that no split can come between it and this one.
func (g *Group) isLocal(rank int) bool { return g.endpoint(rank).Network == g.node.self.Network }

// SeenToExit reports whether a rank's process is known to have ended, by evidence that a broken network cannot produce.
func (g *Group) SeenToExit(rank int) (seen bool) {
	g.node.locked(func() { seen = g.overlay.exitConfirmed[rank] })
	return seen
}
