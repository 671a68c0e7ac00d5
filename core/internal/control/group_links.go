package control

// This file joins a Group's overlay to its node's links and its Handler. All of it runs under the node's lock, except
// callHandler.

import (
	"bytes"
	"cmp"
	"slices"
	"time"
	"unique"

	"go.uber.org/zap"

	"goccl/core/internal/control/wire"
	"goccl/core/internal/fault"
)

const (
	// finalStatusGrace is how long a final status may take by another path, when the rank that had it has died.
	finalStatusGrace = 30 * time.Millisecond
	// restPerEdge paces the passing on of final statuses. Ranks tend to leave together, and a message for each final status on
	// each edge would cost far more than a few messages that hold them all.
	restPerEdge = 250 * time.Microsecond
)

func newGroup(n *node, j *job, p Params, members []*wire.Member) (*Group, error) {
	if len(members) != p.Size || j.groups[p.Rank] != nil {
		return nil, fault.New(fault.Internal, "the rendezvous's table does not fit rank %d of %d", p.Rank, p.Size)
	}
	g := &Group{
		node: n, job: j, rank: p.Rank, members: make([]memberEntry, p.Size), timeout: p.Settings.HeartbeatTimeout, log: p.Log,
		owner: p.Handler, handler: p.Handler, questions: map[uint64]*question{}, verifying: map[int]bool{}, relay: p.Served.Relay(),
	}
	for rank, m := range members {
		at, ok := parseEndpoint(m.GetEndpoint())
		if !ok {
			return nil, fault.New(fault.Internal, "the rendezvous sent no address for rank %d", rank)
		}
		h := location{host: string(m.GetHost()), hostID: string(m.GetHostId()), pid: int(m.GetPid()), endpoint: at}
		g.members[rank] = memberEntry{unique.Make(h), m.GetPeerInfo()}
	}
	j.groups[p.Rank] = g
	g.overlay = newOverlay(p.Rank, p.Size, g)
	for rank := range g.overlay.edges {
		n.linkTo(g.endpoint(rank).node, headStart)
	}
	g.overlay.spread()
	n.watch(g.timeout)
	return g, nil
}

// contacts yields the ranks that we have an edge to or a question for, or that want to be dialed, some of them more than once.
func (g *Group) contacts(yield func(rank int) bool) {
	for rank := range g.overlay.edges {
		if !yield(rank) {
			return
		}
	}
	for _, q := range g.questions {
		if !q.done && !yield(q.rank) {
			return
		}
	}
	for rank := range g.callers {
		if !yield(rank) {
			return
		}
	}
}

func (g *Group) contactsAt(id nodeID) (ranks []int) {
	for rank := range g.contacts {
		if g.livesAt(rank, id) && !slices.Contains(ranks, rank) {
			ranks = append(ranks, rank)
		}
	}
	return ranks
}

// needs reports whether rank is worth dialing. An unresponsive neighbour is, so that its exit is still noticed.
func (g *Group) needs(rank int) bool {
	for _, q := range g.questions {
		if q.rank == rank && !q.done {
			return true
		}
	}
	return !g.closed && (g.overlay.edges[rank] != nil || g.callers[rank]) && g.overlay.marks[rank]&^lost == 0
}

// post drops f if there is no link yet: resend follows when there is.
func (g *Group) post(to int, f *wire.Frame) {
	id := g.endpoint(to).node
	if p := g.node.peers[id]; (p == nil || p.link == nil) && !g.needs(to) {
		return
	}
	if l := g.node.linkTo(id, 0); l != nil {
		f.From, f.To = uint32(g.rank), uint32(to)
		l.post(g.job, f)
	}
}

func (g *Group) ask(serial uint64, q *question) {
	text := &wire.Text{Serial: serial, Text: q.text, Rendezvous: q.rendezvous}
	g.post(q.rank, &wire.Frame{Body: &wire.Frame_Question{Question: text}})
}

func (g *Group) receive(l *link, f *wire.Frame) {
	from := int(f.GetFrom())
	if !g.livesAt(from, l.peer.id) {
		return
	}
	switch body := f.GetBody().(type) {
	case *wire.Frame_Update:
		g.overlay.receive(from, body.Update)
	case *wire.Frame_Question:
		if len(body.Question.GetRendezvous()) > 0 {
			g.coordinate(from, body.Question)
			break
		}
		g.call(func(h Handler) {
			text := h.Answer(from, body.Question.GetText())
			answer := &wire.Text{Serial: body.Question.GetSerial(), Text: bytes.Clone(text)}
			g.node.locked(func() { g.post(from, &wire.Frame{Body: &wire.Frame_Answer{Answer: answer}}) })
		})
	case *wire.Frame_Answer:
		if q := g.questions[body.Answer.GetSerial()]; q != nil && q.rank == from && !q.done {
			q.done, q.answer = true, body.Answer.GetText()
		}
	case *wire.Frame_Absent:
		g.absentButAlive(from)
	case *wire.Frame_CallBack:
		g.receiveCallBack(from, body.CallBack)
	}
	g.progress()
}

// resend repeats what the last link to rank may have lost.
func (g *Group) resend(rank int) {
	g.overlay.resend(rank)
	for serial, q := range g.questions {
		if q.rank == rank && !q.done {
			g.ask(serial, q)
		}
	}
}

func (g *Group) disconnected(rank int) {
	if g.needs(rank) {
		g.node.linkTo(g.endpoint(rank).node, 0)
	} else {
		g.absent(rank)
	}
}

// absent follows the proof that a rank is no longer at its address.
func (g *Group) absent(rank int) {
	if g.closed {
		return
	}
	delete(g.callers, rank)
	g.overlay.absent(rank)
	g.node.sweepSoon()
	for _, q := range g.questions {
		if q.rank == rank {
			g.unanswerable(q)
		}
	}
	g.progress()
}

// absentButAlive is absent for a rank whose process has answered that the rank is no longer there.
func (g *Group) absentButAlive(rank int) {
	if g.overlay.marks[rank]&gone == 0 {
		g.overlay.alive[rank] = true
	}
	g.absent(rank)
}

func (g *Group) unanswerable(q *question) {
	if !q.done {
		q.done, q.err = true, fault.New(fault.RankLost, "%s is gone", g.describe(q.rank))
		g.job.changed.signal()
	}
}

// checkSilence gives up on the ranks of a peer that has been silent for the heartbeat timeout.
func (g *Group) checkSilence(p *peer) {
	if g.timeout <= 0 || p.silence+g.node.interval <= g.timeout {
		return
	}
	for _, rank := range g.contactsAt(p.id) {
		if g.closed {
			return
		}
		err := fault.New(fault.RankLost, "%s is unresponsive: no heartbeat for %s",
			g.describe(rank), seconds(g.timeout))
		err.Message += g.reachedBy(rank)
		g.overlay.announce(&wire.Event{Kind: wire.Event_LOST, Rank: uint32(rank), Failure: wire.FailureOf(err)})
		g.progress()
	}
}

// failEverywhere fails the communicator, here too, for a fault of the control plane's own.
func (g *Group) failEverywhere(err *fault.Error) {
	g.overlay.announce(&wire.Event{Kind: wire.Event_FAILED, Rank: uint32(g.rank), Failure: wire.FailureOf(err)})
	g.progress()
}

// progress follows every change: it sends updates, ends the questions that can get no answer, and frees a group that has left.
func (g *Group) progress() {
	g.job.changed.signal()
	if !g.closed && (g.urgent || !g.resting) {
		g.spread()
	}
	if g.closed || g.overlay.confirmed(g.overlay.version()) {
		delete(g.node.unflushed, g)
	} else {
		g.node.unflushed[g] = true
	}
	for _, q := range g.questions {
		switch m := g.overlay.marks[q.rank]; {
		case q.done:
		case g.handler == nil:
			q.done, q.err = true, fault.New(fault.InvalidUsage, "this rank has left the communicator")
		case m == lost:
			q.done, q.err = true, fault.New(fault.RankLost, "%s is unresponsive", g.describe(q.rank))
		case m != 0 && q.rendezvous == nil:
			g.unanswerable(q)
		case m != 0 && !q.overdue: // the departure of a coordinator that leaves at once can overtake its answer
			q.overdue = true
			g.node.afterTimeout(leaveLimit, func() { g.unanswerable(q) })
		}
	}
	if g.closed || !g.overlay.handedOver() {
		return
	}
	g.closed = true
	g.overlay.spread()
	for rank := range g.overlay.edges {
		g.post(rank, &wire.Frame{Body: &wire.Frame_Absent{Absent: true}})
	}
	delete(g.job.groups, g.rank)
	delete(g.node.unflushed, g)
	g.node.sweepSoon()
	g.node.release(g.job)
}

// spread sends updates, and then pauses for a moment if it had new events, so that later ones go together.
func (g *Group) spread() {
	g.overlay.spread()
	if g.fresh && !g.resting {
		g.resting = true
		g.node.after(time.Duration(len(g.overlay.edges))*restPerEdge, func() {
			g.resting = false
			g.progress()
		})
	}
	g.fresh, g.urgent = false, false
}

func (g *Group) send(to int, update *wire.LogUpdate) {
	g.post(to, &wire.Frame{Body: &wire.Frame_Update{Update: update}})
}

// learned passes a new event on to the Handler.
func (g *Group) learned(event *wire.Event) {
	rank := int(event.GetRank())
	g.fresh, g.urgent = true, g.urgent || rank == g.rank || event.GetKind() != wire.Event_LEFT
	switch kind := event.GetKind(); {
	case kind == wire.Event_EXIT_CONFIRMED:
	case kind == wire.Event_FAILED || kind == wire.Event_LOST:
		if kind == wire.Event_LOST {
			g.giveUpOn(rank, 0)
		}
		if !g.reported {
			g.reported = true
			g.call(func(h Handler) { h.Failed(rank, failureIn(event)) })
		}
	case kind == wire.Event_RELATED_FAILURE:
		g.related = append(g.related, RelatedFailure{failureIn(event), event.GetParticipants(), event.GetCollectives(), time.Now()})
	case rank == g.rank:
	case kind == wire.Event_LEFT:
		g.call(func(h Handler) { h.Gone(rank, append([]byte{}, event.GetFinalStatus()...)) })
	default:
		g.giveUpOn(rank, ExitConfirmedWithin)
		g.call(func(h Handler) {
			g.log.Debug("a rank exited without leaving", zap.Int("peer", rank))
			h.Gone(rank, nil)
		})
	}
}

// failureIn never returns nil, whatever another rank has sent.
func failureIn(event *wire.Event) *fault.Error {
	return cmp.Or(event.GetFailure(), new(wire.Failure)).Decode()
}

func (g *Group) suspect(rank int) {
	g.node.afterTimeout(finalStatusGrace, func() {
		if !g.closed {
			g.overlay.confirmMissing(rank)
			g.progress()
		}
	})
}

func (g *Group) neverStarted(rank int) *wire.Failure {
	err := fault.New(fault.RankLost, "%s exited, gave up or could not be reached as the communicator formed", g.describe(rank))
	if p := g.node.peers[g.endpoint(rank).node]; !g.isLocal(rank) && p != nil && !p.dialed {
		err.Message += g.reachedBy(rank) + ".\n" + IndirectAdvice
	}
	return wire.FailureOf(err.WithExitOf(g.Member(rank).PID))
}

func (g *Group) leftUnheard(rank int) *wire.Failure {
	return wire.FailureOf(fault.New(fault.RankLost,
		"%s has left the communicator while it was out of reach; its process is still running", g.describe(rank)))
}

// call queues a call of the Handler, which is made without the lock so that it can use the Group.
func (g *Group) call(f func(Handler)) {
	if g.handler == nil {
		return
	}
	g.calls = append(g.calls, f)
	if !g.calling {
		g.calling = true
		fault.Go(g.handlerPanicked, g.callHandler)
	}
}

func (g *Group) callHandler() {
	for {
		var (
			next func(Handler)
			h    Handler
		)
		g.node.locked(func() {
			g.calling = len(g.calls) > 0
			if g.calling {
				next, h, g.calls = g.calls[0], g.handler, g.calls[1:]
			} else {
				g.calls = nil
				g.job.changed.signal()
			}
		})
		if next == nil {
			return
		}
		next(h)
	}
}

func (g *Group) handlerPanicked(err error) {
	g.node.locked(func() {
		if !g.closed {
			g.failEverywhere(fault.From(err))
		}
	})
	fault.Go(g.handlerPanicked, g.callHandler)
}
