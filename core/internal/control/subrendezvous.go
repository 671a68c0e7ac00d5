package control

// The ranks of a communicator, or some of them, can meet again over the links that they have. The first of them coordinates
// the rendezvous. It needs no other rank, and works after the communicator has failed.

import (
	"context"
	"encoding/binary"
	"slices"
	"time"

	"github.com/pkg/errors"
	"google.golang.org/protobuf/proto"

	"goccl/core/internal/control/wire"
	"goccl/core/internal/fault"
	"goccl/internal/handshake"
)

// outcomeKept is how long a coordinator remembers an outcome, for a rank whose link broke as it was told.
const outcomeKept = time.Minute

// rendezvous is the coordinator's record. The node's lock guards it.
type subRendezvous struct {
	roster
	asked   map[int][]uint64    // the serial numbers of each rank's unanswered questions
	claimOf map[int]*wire.Claim // by rank in the parent
	kept    bool
}

// SubRendezvous returns the next rendezvous of these ranks, who must all ask for it. Their order is the new communicator's.
func (g *Group) SubRendezvous(ranks []int) *Rendezvous {
	return &Rendezvous{Secret: g.nextSecret("subgroup", ranks), parent: g, ranks: slices.Clone(ranks)}
}

// nextSecret is the same on each of the ranks, if they have met equally often for the purpose.
func (g *Group) nextSecret(purpose string, ranks []int) (secret handshake.Secret) {
	var list []byte
	for _, rank := range ranks {
		list = binary.AppendUvarint(list, uint64(rank))
	}
	series := g.job.secret.Derive(purpose, list)
	g.node.locked(func() {
		if g.joined == nil {
			g.joined = map[handshake.Secret]uint64{}
		}
		g.joined[series]++
		secret = series.Derive("meeting", binary.AppendUvarint(nil, g.joined[series]))
	})
	return secret
}

// AllGather gives every rank a note from each, of at most MaxPeerInfo bytes. It treats ctx as Join does. If it fails because a rank has
// gone, it first waits up to handlerLimit, whatever becomes of ctx, for the Handler to hear what this rank knows. That may be the reason.
func (g *Group) AllGather(ctx context.Context, purpose string, note []byte, timeout time.Duration) ([][]byte, error) {
	ranks := make([]int, len(g.members))
	for rank := range ranks {
		ranks[rank] = rank
	}
	claim := &wire.Claim{
		Protocol: protocol, Rank: uint32(g.rank), Size: uint32(len(ranks)), TimeoutNs: int64(timeout),
		Member: &wire.Member{PeerInfo: note},
	}
	members, err := g.joinSubRendezvous(ctx, g.nextSecret(purpose, nil).Name(), ranks, claim, &timeout)
	if errors.Is(err, fault.RankLost) {
		g.node.awaitAtMost(&g.job.changed, handlerLimit, func() bool { return !g.calling })
	}
	var notes [][]byte
	for _, m := range members {
		notes = append(notes, m.GetPeerInfo())
	}
	return notes, err
}

// joinSubRendezvous makes a claim at a rendezvous, and returns its table.
func (g *Group) joinSubRendezvous(
	ctx context.Context, name handshake.Name, ranks []int, claim *wire.Claim, budget *time.Duration,
) ([]*wire.Member, error) {
	request := func(r *wire.JoinRequest) *question {
		text, _ := proto.Marshal(r) // it has no field that could be refused
		return &question{rank: ranks[0], text: text, rendezvous: name[:]}
	}
	q := request(&wire.JoinRequest{Step: &wire.JoinRequest_Claim{Claim: claim}})
	defer g.sendQuestion(q)()
	absent, events := -1, -1
	// A rank that leaves at once may be heard of before the table that it has had. So only the coordinator judges the rest.
	decided := func() bool {
		if g.rank == ranks[0] && events != len(g.overlay.log) {
			events = len(g.overlay.log)
			absent = slices.IndexFunc(ranks, func(rank int) bool { return g.overlay.marks[rank] != 0 })
			if absent >= 0 {
				g.failSubRendezvous(name, fault.New(fault.RankLost, "%s is gone, and cannot join", g.describe(ranks[absent])))
			}
		}
		return q.done
	}
	err := g.node.await(ctx, &g.job.changed, budget, decided)
	if err != nil {
		last := &wire.JoinRequest{Step: &wire.JoinRequest_Withdrawn{Withdrawn: true}}
		if errors.Is(err, errExpired) {
			last.Step = &wire.JoinRequest_Expired{Expired: true}
		}
		defer g.sendQuestion(request(last))()
		g.node.awaitAtMost(&g.job.changed, flushLimit, decided)
	}
	var answer []byte
	var failure error
	g.node.locked(func() { answer, failure = q.answer, q.err })
	outcome := new(wire.Outcome)
	var cause *fault.Error
	switch {
	case err != nil && errors.As(context.Cause(ctx), &cause) && cause.Code == fault.RankLost:
		return nil, cause // Other ranks may hear of this before they hear of the loss itself.
	case err != nil && !errors.Is(err, errExpired):
		return nil, interrupted(err, "waiting for the other ranks to join")
	case failure != nil:
		return nil, fault.Wrap(fault.RankLost, failure, "the ranks cannot meet")
	case proto.Unmarshal(answer, outcome) != nil || len(answer) == 0:
		return nil, fault.New(fault.Timeout, "%s did not answer within %s",
			g.describe(ranks[0]), seconds(time.Duration(claim.GetTimeoutNs())))
	case outcome.GetFailure() != nil:
		return nil, sameCall.explain(outcome)
	}
	return outcome.GetMembers(), nil
}

func (g *Group) subRendezvous(name handshake.Name) *subRendezvous {
	if g.coordinating == nil {
		g.coordinating = map[handshake.Name]*subRendezvous{}
	}
	if g.coordinating[name] == nil {
		g.coordinating[name] = &subRendezvous{asked: map[int][]uint64{}, claimOf: map[int]*wire.Claim{}}
	}
	return g.coordinating[name]
}

// coordinate takes a rank's request, which may come twice.
func (g *Group) coordinate(from int, text *wire.Text) {
	request := new(wire.JoinRequest)
	if len(text.GetRendezvous()) != len(handshake.Name{}) || proto.Unmarshal(text.GetText(), request) != nil {
		return
	}
	name := handshake.Name(text.GetRendezvous())
	m, claim := g.subRendezvous(name), request.GetClaim()
	switch {
	case claim == nil:
		if own := m.claimOf[from]; own != nil && request.GetExpired() {
			m.expire(own)
		} else if own != nil {
			who := g.Member(from) // An all-gather's claim names no process.
			m.withdraw(describe(int(own.GetRank()), who.Host, who.PID))
		}
	case claim.GetRank() >= claim.GetSize() || int(claim.GetSize()) > len(g.members):
		return
	default:
		m.asked[from] = append(m.asked[from], text.GetSerial())
		if m.claimOf[from] == nil {
			m.claimOf[from] = claim
			m.admit(claim)
		}
	}
	g.announceOutcome(name, m)
}

func (g *Group) failSubRendezvous(name handshake.Name, why *fault.Error) {
	m := g.subRendezvous(name)
	m.fail(why)
	g.announceOutcome(name, m)
}

func (g *Group) announceOutcome(name handshake.Name, m *subRendezvous) {
	if m.outcome == nil {
		return
	}
	text, _ := proto.Marshal(m.outcome)
	for rank, serials := range m.asked {
		for _, serial := range serials {
			g.post(rank, &wire.Frame{Body: &wire.Frame_Answer{Answer: &wire.Text{Serial: serial, Text: text}}})
		}
	}
	clear(m.asked)
	if !m.kept {
		m.kept = true
		coordinating := g.coordinating // the timer must not keep the whole group alive
		g.node.after(outcomeKept, func() { delete(coordinating, name) })
	}
}
