package control

import (
	"container/list"
	"io"
	"net"
	"time"

	"github.com/pkg/errors"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"goccl/core/internal/control/wire"
	"goccl/core/internal/fault"
	"goccl/internal/clock"
)

// maxUnusedIDs bounds the ids that no rank has tried to join. One more makes the oldest invalid.
const maxUnusedIDs = 16384

// reconnectGrace is how long a rendezvous waits for a rank whose connection has broken. It is short, since the rank may have
// exited, and the others are promised to hear of an exit within a second.
const reconnectGrace = 500 * time.Millisecond

// canBreak reports whether a connection can end while both of its ends still want it.
func canBreak(conn net.Conn) bool { return conn.LocalAddr().Network() != "unix" }

// hostedRendezvous serves one id's roster. The node's lock guards it.
type hostedRendezvous struct {
	roster
	decided chan struct{} // closed once the roster has an outcome
	hosted  chan struct{} // closed once host is set
	host    *wire.Claim   // the first from this process
	unused  *list.Element // in node.unusedIDs until the first claim
	linger  time.Duration // how long a failure is kept for ranks that come late
	expiry  *time.Timer
	contact *ownContact // set if a contact announces it, and not an id

	callers map[*wire.Claim]*caller // the connections that brought the claims, until they hang up
}

// host opens a rendezvous for a job. linger is how long a failure is kept for ranks that come late.
func (n *node) host(j *job, linger time.Duration) {
	j.rendezvous = &hostedRendezvous{
		decided: make(chan struct{}), hosted: make(chan struct{}), unused: n.unusedIDs.PushBack(j), linger: linger,
		callers: map[*wire.Claim]*caller{},
	}
	if n.unusedIDs.Len() > maxUnusedIDs {
		if oldest, ok := n.unusedIDs.Front().Value.(*job); ok {
			n.forget(oldest)
		}
	}
}

// forget closes a job's rendezvous, if it has one.
func (n *node) forget(j *job) {
	r := j.rendezvous
	if r == nil {
		return
	}
	n.unusedIDs.Remove(r.unused)
	if r.expiry != nil {
		r.expiry.Stop()
	}
	if r.contact != nil {
		n.dropContact(r.contact)
	}
	n.dropReservation(j)
	j.rendezvous = nil
	j.changed.signal()
	n.release(j)
}

// decide changes r's roster and acts on the result.
func (n *node) decide(j *job, r *hostedRendezvous, change func()) {
	change()
	if r.outcome != nil && r.expiry == nil {
		close(r.decided)
		n.serving.count(r)
		r.expiry = n.after(r.linger, func() {
			if !r.succeeded() {
				n.forget(j)
			}
		})
	}
	if r.served() {
		n.forget(j)
	}
	j.changed.signal()
}

// Join serves one rank's wait.
func (s service) Join(stream wire.Control_JoinServer) (err error) {
	n := s.node
	defer n.recoverPanic(&err)
	request, err := stream.Recv()
	claim := request.GetClaim()
	if err != nil || claim.GetRank() >= claim.GetSize() || claim.GetSize() > MaxRanks ||
		proto.Size(claim) > MaxPeerInfo+maxMember {
		return status.Error(codes.InvalidArgument, "expected a claim to a rank")
	}
	var (
		j       *job
		r       *hostedRendezvous
		outcome *wire.Outcome
	)
	n.locked(func() {
		j = n.jobs[callerOf(stream.Context()).proved]
		if j == nil || j.rendezvous == nil {
			outcome = refusal(tooLate(j, claim))
			return
		}
		r = j.rendezvous
		n.unusedIDs.Remove(r.unused)
		r.callers[claim] = callerOf(stream.Context())
		earlier := r.claims[claim.GetRank()]
		n.decide(j, r, func() { outcome = r.admit(claim) })
		if old := r.callers[earlier]; old != nil && r.claims[claim.GetRank()] == claim { // If its cable is lost, it would never hang up.
			_ = old.socket.Close()
		}
		if at, _ := parseEndpoint(claim.GetMember().GetEndpoint()); at.node == n.self.node && r.host == nil {
			r.host = claim
			close(r.hosted)
		}
	})
	if r == nil {
		return stream.Send(outcome)
	}

	hungUp := make(chan struct{})
	n.spawn(func() {
		defer close(hungUp)
		n.followClaimant(stream, j, r, claim)
	})
	if outcome == nil {
		select {
		case <-r.hosted:
			_ = stream.Send(&wire.Outcome{Host: r.host}) // if it fails, so will the next
		case <-r.decided:
		case <-hungUp:
		}
		select {
		case <-r.decided:
		case <-hungUp: // and the rank has connected again, or that would have decided
			return nil
		}
		outcome = r.outcome
	}
	n.takeTurn(hungUp)
	err = stream.Send(outcome)
	<-hungUp
	return err
}

// takeTurn bounds the copies of tables that are in memory, each of which grows with its communicator. A turn ends when
// its rank has hung up, or seems to be stuck.
func (n *node) takeTurn(hungUp <-chan struct{}) {
	select {
	case n.turns <- struct{}{}:
		n.spawn(func() {
			select {
			case <-hungUp:
			case <-time.After(time.Second):
			}
			<-n.turns
		})
	case <-hungUp:
	}
}

// followClaimant follows a claimant until it hangs up.
func (n *node) followClaimant(stream wire.Control_JoinServer, j *job, r *hostedRendezvous, claim *wire.Claim) {
	for {
		request, err := stream.Recv()
		confirmed := errors.Is(err, io.EOF)
		if err != nil && !confirmed && canBreak(callerOf(stream.Context())) {
			n.locked(func() { r.disconnect(claim) })
			n.pause(reconnectGrace)
		}
		n.locked(func() {
			n.decide(j, r, func() {
				switch {
				case err != nil:
					delete(r.callers, claim)
					r.hangUp(claim)
				case request.GetExpired():
					r.expire(claim)
				case request.GetWithdrawn():
					r.withdraw(claimant(claim))
				}
			})
		})
		if err != nil {
			return
		}
	}
}

// pause returns once the process has run for d, or the node is stopping.
func (n *node) pause(d time.Duration) {
	timer := clock.NewTimer(d)
	defer timer.Stop()
	select {
	case <-timer.C:
	case <-n.ctx.Done():
	}
}

// tooLate explains a claim whose rendezvous is over. j may be nil.
func tooLate(j *job, claim *wire.Claim) *fault.Error {
	if claim.GetAttempt() > 0 {
		return fault.New(fault.RankLost, "%s lost its connection to the rendezvous, which has ended meanwhile", claimant(claim))
	}
	if j != nil {
		for _, g := range j.groups {
			if rank := int(claim.GetRank()); rank < len(g.members) {
				return claimedTwice(g.describe(rank), claim)
			}
		}
	}
	return idSpent()
}

func idSpent() *fault.Error {
	return fault.New(fault.InvalidUsage,
		"the unique id has been used already, or has expired; make a new one for each communicator")
}
