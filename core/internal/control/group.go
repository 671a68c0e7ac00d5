package control

import (
	"bytes"
	"context"
	"time"
	"unique"

	"go.uber.org/zap"

	"goccl/core/internal/control/wire"
	"goccl/core/internal/fault"
	"goccl/internal/handshake"
	"goccl/internal/relay"
)

const (
	flushLimit = 200 * time.Millisecond
	leaveLimit = 500 * time.Millisecond

	// handlerLimit bounds a wait for the Handler's calls, in case one needs a lock that the waiter's caller holds.
	handlerLimit = 2 * time.Second

	// rerouteLimit is time enough for a link whose cable is lost to end, and to be dialed again by another.
	rerouteLimit = 2*unacknowledgedLimit + time.Second
)

// Member is a rank as the others see it.
type Member struct {
	Host     string // for messages
	HostID   string // NCCL_HOSTID, else what identifies the kernel
	PID      int
	PeerInfo []byte // read only
}

// Handler hears of a communicator's other ranks. Calls come one at a time, causes before effects, and may begin before
// Join returns. Leave drops those that are queued, without waiting for one under way. They must not block, but may
// call Fail.
type Handler interface {
	// Failed reports the first failure, unless that was this rank's own Fail. origin is the rank that called Fail, or
	// the one that is unresponsive or out of reach.
	Failed(origin int, err *fault.Error)
	// Gone is called once for each rank: with what it gave Leave, or with nil if its process ended without leaving.
	// A rank that gives up late in Join fails the communicator, and leaves with an empty final status.
	Gone(rank int, finalStatus []byte)
	// Answer serves Ask. It may get a question twice.
	Answer(from int, question []byte) []byte
}

// Group is one rank's membership of a communicator. It is safe for concurrent use.
type Group struct {
	node    *node
	job     *job
	rank    int
	members []memberEntry
	timeout time.Duration // for heartbeats
	log     *zap.Logger
	owner   Handler
	relay   relay.Server // zero if there is none

	// The node's lock guards these.
	overlay      *overlay
	handler      Handler // nil after Leave
	calls        []func(Handler)
	calling      bool // a goroutine is making those calls
	reported     bool // the first failure is known
	questions    map[uint64]*question
	lastSerial   uint64
	coordinating map[handshake.Name]*subRendezvous // that this rank coordinates
	joined       map[handshake.Secret]uint64       // how many of each kind it has joined
	verifying    map[int]bool                      // ranks whose absence is being checked
	callers      map[int]bool                      // ranks that have asked to be dialed
	fresh        bool                              // there are events to spread
	urgent       bool                              // and not just the final statuses of others
	resting      bool                              // after spreading some
	closed       bool
	related      []RelatedFailure // only appended to
}

// memberEntry is one rank in the table of members. It is small because a process may hold thousands of tables that list the same few processes.
type memberEntry struct {
	location unique.Handle[location]
	peerInfo []byte
}

type location struct {
	host, hostID string
	pid          int
	endpoint     endpoint
}

type question struct {
	rank       int
	text       []byte
	rendezvous []byte
	overdue    bool // its coordinator has gone
	done       bool
	answer     []byte
	err        error
}

// Member describes a rank. It returns the zero Member for one that does not exist.
func (g *Group) Member(rank int) Member {
	if rank < 0 || rank >= len(g.members) {
		return Member{}
	}
	h := g.members[rank].location.Value()
	return Member{Host: h.host, HostID: h.hostID, PID: h.pid, PeerInfo: g.members[rank].peerInfo}
}

// Fail tells every rank of err, unless an earlier failure is on its way to them. It does not block.
func (g *Group) Fail(err *fault.Error) {
	g.node.locked(func() {
		if g.handler != nil {
			g.reported = true
			g.overlay.announce(&wire.Event{Kind: wire.Event_FAILED, Rank: uint32(g.rank), Failure: wire.FailureOf(err)})
			g.progress()
		}
	})
}

// RelatedFailure is a failure in another communicator, which may be why a rank of this one is about to go.
type RelatedFailure struct {
	Err          *fault.Error
	Participants []uint64  // those in the communicator that failed
	Collectives  uint64    // how many the reporting rank had made in this one
	Learned      time.Time // set on arrival
}

// ShareRelatedFailure tells every rank, unless another has shared the same.
func (g *Group) ShareRelatedFailure(f RelatedFailure) {
	g.announce(&wire.Event{Kind: wire.Event_RELATED_FAILURE, Rank: uint32(g.rank), Failure: wire.FailureOf(f.Err),
		Participants: f.Participants, Collectives: f.Collectives})
}

// RelatedFailures lists those that have been shared, oldest first.
func (g *Group) RelatedFailures() (all []RelatedFailure) {
	g.node.locked(func() { all = g.related })
	return all
}

// Exited tells every rank that one's process is ending, though its sockets may still be open.
func (g *Group) Exited(rank int) {
	g.announce(&wire.Event{Kind: wire.Event_EXITED, Rank: uint32(rank)})
}

func (g *Group) announce(event *wire.Event) {
	g.node.locked(func() {
		if g.handler != nil {
			g.overlay.announce(event)
			g.progress()
		}
	})
}

// Unresponsive reports whether a rank has been given up on, though it may be alive.
func (g *Group) Unresponsive(rank int) (is bool) {
	g.node.locked(func() { is = g.overlay.givenUp(rank) })
	return is
}

// Ask returns what rank's Handler answers. It fails with RankLost if that rank is gone or unresponsive, and treats ctx
// as Join does.
func (g *Group) Ask(ctx context.Context, rank int, text []byte) ([]byte, error) {
	if rank < 0 || rank >= len(g.members) {
		return nil, fault.New(fault.InvalidArgument, "rank %d is not between 0 and %d", rank, len(g.members)-1)
	}
	q := &question{rank: rank, text: bytes.Clone(text)}
	defer g.sendQuestion(q)()
	if err := g.node.await(ctx, &g.job.changed, nil, func() bool { return q.done }); err != nil {
		return nil, interrupted(err, "waiting for an answer from "+g.describe(rank))
	}
	return q.answer, q.err
}

// sendQuestion sends q, and sends it again after a link is lost, until it is withdrawn.
func (g *Group) sendQuestion(q *question) (withdraw func()) {
	n := g.node
	var serial uint64
	n.locked(func() {
		g.lastSerial++
		serial = g.lastSerial
		g.questions[serial] = q
		g.progress()
		if !q.done {
			g.ask(serial, q)
		}
	})
	return func() {
		n.locked(func() {
			delete(g.questions, serial)
			if g.overlay.edges[q.rank] == nil {
				n.sweepSoon()
			}
		})
	}
}

// Unflushed lists this process's groups for which Flush would wait, with the Handlers that they joined with. Its time does
// not depend on how many others there are.
func Unflushed() map[*Group]Handler {
	all := map[*Group]Handler{}
	for _, n := range thisProcess.allNodes() {
		n.locked(func() {
			for g := range n.unflushed {
				all[g] = g.owner
			}
		})
	}
	return all
}

// Flush waits, for 200 ms at most, until this rank's neighbours have all that it knows. A rank that fails and then
// exits is thus remembered for its failure.
func (g *Group) Flush() {
	var version uint32
	g.node.locked(func() { version = g.overlay.version() })
	g.node.awaitAtMost(&g.job.changed, flushLimit, func() bool { return g.closed || g.overlay.confirmed(version) })
}

// Leave gives every rank the final status and frees the group. If a neighbour has not confirmed it within half a second,
// Leave returns, and the rest happens when that neighbour answers or is found unresponsive. It waits longer for one that
// another cable may reach: that neighbour could not tell this process's exit from the silence of the lost cable.
func (g *Group) Leave(finalStatus []byte) {
	n := g.node
	n.locked(func() {
		if g.handler != nil {
			g.handler, g.calls = nil, nil
			g.overlay.leave(bytes.Clone(finalStatus))
			g.progress()
		}
	})
	n.awaitAtMost(&g.job.changed, leaveLimit, func() bool { return g.closed })
	n.awaitAtMost(&g.job.changed, rerouteLimit, func() bool { return g.closed || !g.mayReroute() })
	n.awaitStopped()
}

// mayReroute reports whether a healthy communicator's final status is overdue at a neighbour to which there are several routes.
func (g *Group) mayReroute() bool {
	for rank, e := range g.overlay.edges {
		if !g.reported && g.overlay.needs(rank) && e.acked < g.overlay.leftAt && len(g.endpoint(rank).routes(g.node.self.Address)) > 1 {
			return true
		}
	}
	return false
}

func (g *Group) endpoint(rank int) endpoint { return g.members[rank].location.Value().endpoint }

func (g *Group) livesAt(rank int, id nodeID) bool {
	return rank < len(g.members) && g.endpoint(rank).node == id
}

func (g *Group) describe(rank int) string {
	m := g.Member(rank)
	return describe(rank, m.Host, m.PID)
}

// reachedBy ends a sentence about a silent rank on another host with how this rank tries to reach it.
func (g *Group) reachedBy(rank int) string {
	at, n := g.endpoint(rank), g.node
	if at.Network == n.self.Network {
		return ""
	}
	text := "; " + g.describe(g.rank) + " cannot reach it at " + describeRoutes(at.routes(n.self.Address))
	if p := n.peers[at.node]; p != nil && p.lastErr != nil {
		text += ": " + p.lastErr.Error()
	}
	return text
}

// unstartedRank names a rank that Join is still waiting for.
func (g *Group) unstartedRank() (name, reachedBy string) {
	name = "a rank"
	g.node.locked(func() {
		for rank, e := range g.overlay.edges {
			if e.acked == 0 && g.overlay.needs(rank) {
				name, reachedBy = g.describe(rank), g.reachedBy(rank)
			}
		}
	})
	return name, reachedBy
}
