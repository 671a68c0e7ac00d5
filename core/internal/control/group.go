// Package control forms communicators and tells their ranks of each other's failures and departures. It carries no
// tensor data. docs/internals/control-plane.md describes the protocol.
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
)

const (
	flushLimit = 200 * time.Millisecond
	leaveLimit = 500 * time.Millisecond
)

// Member is a rank as the others see it.
type Member struct {
	Host   string // for messages
	HostID string // NCCL_HOSTID, else what identifies the kernel
	PID    int
	Card   []byte // read only
}

// Handler hears of a communicator's other ranks. Calls come one at a time, causes before effects, and may begin before
// Join returns. Leave drops those that are queued, without waiting for one under way. They must not block, but may
// call Fail.
type Handler interface {
	// Failed reports the first failure, unless that was this rank's own Fail. origin is the rank that called Fail, or
	// the one that is unresponsive or out of reach.
	Failed(origin int, err *fault.Error)
	// Gone is called once for each rank: with what it gave Leave, or with nil if its process ended without leaving.
	// A rank that gives up late in Join fails the communicator, and leaves with an empty farewell.
	Gone(rank int, farewell []byte)
	// Answer serves Ask. It may get a question twice.
	Answer(from int, question []byte) []byte
}

// Group is one rank's membership of a communicator. It is safe for concurrent use.
type Group struct {
	node    *node
	job     *job
	rank    int
	seats   []seat
	timeout time.Duration // for heartbeats
	log     *zap.Logger
	owner   Handler

	// The node's lock guards these.
	overlay    *overlay
	handler    Handler // nil after Leave
	calls      []func(Handler)
	calling    bool // a goroutine is making those calls
	reported   bool // the first failure is known
	questions  map[uint64]*question
	lastSerial uint64
	meetings   map[handshake.Name]*meeting // that this rank chairs
	convened   map[handshake.Secret]uint64 // how many of each kind it has attended
	verifying  map[int]bool                // ranks whose absence is being checked
	fresh      bool                        // there are facts to spread
	urgent     bool                        // and not just the farewells of others
	resting    bool                        // after spreading some
	closed     bool
	troubles   []Trouble // only appended to
}

// seat is small because a process may hold thousands of tables that list the same few processes.
type seat struct {
	home unique.Handle[home]
	card []byte
}

type home struct {
	host, hostID string
	pid          int
	endpoint     endpoint
}

type question struct {
	rank    int
	text    []byte
	meeting []byte
	overdue bool // its chair has gone
	done    bool
	answer  []byte
	err     error
}

// Member describes a rank. It returns the zero Member for one that does not exist.
func (g *Group) Member(rank int) Member {
	if rank < 0 || rank >= len(g.seats) {
		return Member{}
	}
	h := g.seats[rank].home.Value()
	return Member{Host: h.host, HostID: h.hostID, PID: h.pid, Card: g.seats[rank].card}
}

// Fail tells every rank of err, unless an earlier failure is on its way to them. It does not block.
func (g *Group) Fail(err *fault.Error) {
	g.node.locked(func() {
		if g.handler != nil {
			g.reported = true
			g.overlay.announce(&wire.Fact{Kind: wire.Fact_FAILED, Rank: uint32(g.rank), Failure: encodeFailure(err)})
			g.progress()
		}
	})
}

// Trouble is a failure in another communicator, which may be why one of its ranks is about to go.
type Trouble struct {
	Message   string
	Concerned []byte // opaque, as is Calls
	Calls     uint64
	Learned   time.Time
}

// Mention tells every rank, unless another has mentioned the same.
func (g *Group) Mention(t Trouble) {
	g.announce(&wire.Fact{Kind: wire.Fact_TROUBLED, Rank: uint32(g.rank), Failure: &wire.Failure{Message: []byte(t.Message)},
		Concerned: t.Concerned, Calls: t.Calls})
}

// Troubles lists what has been mentioned, oldest first.
func (g *Group) Troubles() (all []Trouble) {
	g.node.locked(func() { all = g.troubles })
	return all
}

// Exited tells every rank that one's process is ending, though its sockets may still be open.
func (g *Group) Exited(rank int) { g.announce(&wire.Fact{Kind: wire.Fact_EXITED, Rank: uint32(rank)}) }

func (g *Group) announce(fact *wire.Fact) {
	g.node.locked(func() {
		if g.handler != nil {
			g.overlay.announce(fact)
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
	if rank < 0 || rank >= len(g.seats) {
		return nil, fault.New(fault.InvalidArgument, "rank %d is not between 0 and %d", rank, len(g.seats)-1)
	}
	q := &question{rank: rank, text: bytes.Clone(text)}
	defer g.pose(q)()
	if err := g.node.await(ctx, &g.job.changed, nil, func() bool { return q.done }); err != nil {
		return nil, interrupted(err, "waiting for an answer from "+g.describe(rank))
	}
	return q.answer, q.err
}

// pose sends q, and again after a link is lost, until it is withdrawn.
func (g *Group) pose(q *question) (withdraw func()) {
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
	g.node.briefly(&g.job.changed, flushLimit, func() bool { return g.closed || g.overlay.confirmed(version) })
}

// Leave gives every rank the farewell and frees the group. If a neighbour has not confirmed it within half a second,
// Leave returns, and the rest happens when that neighbour answers or is found unresponsive.
func (g *Group) Leave(farewell []byte) {
	n := g.node
	n.locked(func() {
		if g.handler != nil {
			g.handler, g.calls = nil, nil
			g.overlay.leave(bytes.Clone(farewell))
			g.progress()
		}
	})
	n.briefly(&g.job.changed, leaveLimit, func() bool { return g.closed })
	n.settle()
}

func (g *Group) endpoint(rank int) endpoint { return g.seats[rank].home.Value().endpoint }

func (g *Group) livesAt(rank int, id nodeID) bool {
	return rank < len(g.seats) && g.endpoint(rank).node == id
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
	if p := n.peers[at.node]; p != nil && p.trouble != nil {
		text += ": " + p.trouble.Error()
	}
	return text
}

// laggard names a rank that Join is still waiting for.
func (g *Group) laggard() (name, reachedBy string) {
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
