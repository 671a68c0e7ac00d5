package control

import (
	"bytes"
	"slices"

	"goccl/core/internal/control/wire"
)

// overlay is one rank's part in flooding events through a communicator. It has no socket, clock or lock.
//
// A rank starts with edges to the ranks 1, 2, 4, ... places away on either side of a ring, and always keeps one to the
// nearest remaining rank on each side, so any departures leave the rest connected. It sends its whole log of events
// down each edge, in order. Thus whoever learns an event has already learned all that its author knew.
//
// That order is what tells a rank that has exited from one that has left. A rank that leaves stays until its ring neighbours have its
// final status, and moves on to the next ranks of the ring if those are leaving too. So if a rank is found absent, and all
// ranks between it and this one are gone, then either its final status has arrived here or it never gave one.
type overlay struct {
	self, size int
	out        effects

	log           []*wire.Event
	marks         map[int]mark
	edges         map[int]*edge
	alive         map[int]bool  // absent ranks whose process still answered
	exitConfirmed map[int]bool  // ranks whose exit is certain
	related       []*wire.Event // in the log
	failed        bool          // the log has a failure; only the first matters
	allPresent    bool          // every rank was known to be here before any began, so an absent one has exited
	leftAt        uint32        // the log's version with our own final status; 0 until we leave
}

// effects is what an overlay needs done. No method may call back into it.
type effects interface {
	// send may lose an update, if resend or absent follows.
	send(to int, update *wire.LogUpdate)
	// learned is called once for each event, in the log's order.
	learned(event *wire.Event)
	// suspect asks for a call of confirmMissing after a short while, in which a final status could still arrive.
	suspect(rank int)
	// neverStarted describes a rank that was in the rendezvous but vanished before the communicator formed.
	neverStarted(rank int) *wire.Failure
	// leftUnheard describes a rank whose process lives, and which has left without its final status reaching us.
	leftUnheard(rank int) *wire.Failure
	// isLocal reports whether no network lies between us and rank, so that its exit is certain as soon as we find it.
	isLocal(rank int) bool
}

// MaxRelatedFailures is how many a communicator keeps. Later ones are dropped.
const MaxRelatedFailures = 64

type mark uint8

const (
	gone         mark = 1 << iota // it left or exited
	lost                          // it does not answer
	missing                       // we found it absent, and do not know why yet
	stillMissing                  // missing for a while
)

// edge holds versions of logs.
type edge struct {
	sent, acked uint32 // ours: what we sent, and what the neighbour has confirmed
	heard, told uint32 // theirs: what we have, and what we have confirmed
	original    bool
}

func newOverlay(self, size int, out effects) *overlay {
	o := &overlay{
		self: self, size: size, out: out,
		marks: map[int]mark{}, edges: map[int]*edge{}, alive: map[int]bool{}, exitConfirmed: map[int]bool{},
	}
	for step := 1; step <= size/2; step *= 2 {
		o.edges[(self+step)%size] = &edge{original: true}
		o.edges[(self+size-step)%size] = &edge{original: true}
	}
	return o
}

func (o *overlay) version() uint32 { return uint32(len(o.log)) + 1 }

// needs reports whether we depend on an edge to rank. Other edges are kept only while they cost nothing.
func (o *overlay) needs(rank int) bool { return o.edges[rank] != nil && o.marks[rank] == 0 }

// confirmed reports whether every neighbour that remains has the given version of our log.
func (o *overlay) confirmed(version uint32) bool {
	for rank, e := range o.edges {
		if e.acked < version && o.needs(rank) {
			return false
		}
	}
	return true
}

// handedOver reports whether we have left and may now disappear.
func (o *overlay) handedOver() bool { return o.leftAt != 0 && o.confirmed(o.leftAt) }

// canJudgeAbsence reports whether a rank that leaves would still send us its final status. It would not once we have left or been
// given up on, and then its absence does not show that it exited.
func (o *overlay) canJudgeAbsence() bool { return o.marks[o.self] == 0 }

// givenUp reports whether rank will not answer, and no report of its departure is to be expected. That includes an absent rank
// once the others have given up on us, since we can then no longer judge its absence.
func (o *overlay) givenUp(rank int) bool {
	m := o.marks[rank]
	return m&gone == 0 && (m&lost != 0 || m&missing != 0 && o.marks[o.self]&lost != 0)
}

// announce adds an event that starts here.
func (o *overlay) announce(event *wire.Event) {
	o.learn(event)
	o.repairRing()
}

func (o *overlay) leave(finalStatus []byte) {
	o.learn(&wire.Event{Kind: wire.Event_LEFT, Rank: uint32(o.self), FinalStatus: finalStatus})
	o.leftAt = o.version()
	o.repairRing()
}

func (o *overlay) receive(from int, update *wire.LogUpdate) {
	e := o.edges[from]
	if e == nil {
		e = &edge{}
		o.edges[from] = e
	}
	e.heard, e.acked = max(e.heard, update.GetVersion()), max(e.acked, min(update.GetHeard(), o.version()))
	for _, event := range update.GetEvents() {
		o.learn(event)
	}
	o.repairRing()
}

// resend says that updates to or from rank may have been lost.
func (o *overlay) resend(rank int) {
	if e := o.edges[rank]; e != nil {
		e.sent = e.acked
		o.update(rank, e)
	}
}

// absent says that rank is certainly not where it was, and that we have read all that it sent.
func (o *overlay) absent(rank int) {
	e := o.edges[rank]
	delete(o.edges, rank)
	switch {
	case e == nil || o.marks[rank]&gone != 0:
	case !o.canJudgeAbsence():
		o.marks[rank] |= missing
	case e.heard != 0: // it knew of this edge, so it would have said final status on it
		o.learn(o.withoutFinalStatus(rank))
	case e.original && o.allPresent:
		o.learn(&wire.Event{Kind: wire.Event_EXITED, Rank: uint32(rank)})
	case e.original:
		o.learn(&wire.Event{Kind: wire.Event_LOST, Rank: uint32(rank), Failure: o.out.neverStarted(rank)})
	default:
		o.marks[rank] |= missing
		o.out.suspect(rank)
	}
	o.repairRing()
}

// withoutFinalStatus is the event about an absent rank whose final status will not come. If its process lives, the rank has not exited:
// most likely it could not reach us, gave up on us, and goes on in another communicator.
func (o *overlay) withoutFinalStatus(rank int) *wire.Event {
	if o.alive[rank] {
		return &wire.Event{Kind: wire.Event_LOST, Rank: uint32(rank), Failure: o.out.leftUnheard(rank)}
	}
	return &wire.Event{Kind: wire.Event_EXITED, Rank: uint32(rank)}
}

func (o *overlay) confirmMissing(rank int) {
	o.marks[rank] |= stillMissing
	o.repairRing()
}

// learn adds an event to the log, unless it is known already or no longer matters.
func (o *overlay) learn(event *wire.Event) {
	rank := int(event.GetRank())
	if rank >= o.size {
		return
	}
	switch kind := event.GetKind(); {
	case kind == wire.Event_FAILED && !o.failed:
		o.failed = true
	case kind == wire.Event_LOST && o.marks[rank]&(gone|lost) == 0:
		o.failed = true
		o.marks[rank] |= lost
	case (kind == wire.Event_LEFT || kind == wire.Event_EXITED) && o.marks[rank]&gone == 0:
		o.marks[rank] |= gone
	case kind == wire.Event_EXIT_CONFIRMED && !o.exitConfirmed[rank]:
		o.exitConfirmed[rank] = true
	case kind == wire.Event_RELATED_FAILURE && len(o.related) < MaxRelatedFailures && !slices.ContainsFunc(o.related, func(known *wire.Event) bool {
		return bytes.Equal(known.GetFailure().GetMessage(), event.GetFailure().GetMessage()) &&
			slices.Equal(known.GetParticipants(), event.GetParticipants())
	}):
		o.related = append(o.related, event)
	default:
		return
	}
	o.log = append(o.log, event)
	o.out.learned(event)
	if event.GetKind() == wire.Event_EXITED && rank != o.self && o.out.isLocal(rank) {
		o.learn(&wire.Event{Kind: wire.Event_EXIT_CONFIRMED, Rank: event.GetRank()})
	}
}

// repairRing keeps an edge to the nearest remaining rank on each side.
func (o *overlay) repairRing() {
	o.repairSide(1)
	o.repairSide(o.size - 1)
}

// repairSide walks round the ring in one direction to the first rank that remains. On the way it judges the absent ones that it can.
func (o *overlay) repairSide(step int) {
	adjacent := o.canJudgeAbsence() // and every rank passed so far is accounted for
	for rank := (o.self + step) % o.size; rank != o.self; rank = (rank + step) % o.size {
		switch m := o.marks[rank]; {
		case m == 0:
			if o.edges[rank] == nil {
				o.edges[rank] = &edge{}
			}
			return
		case m&(gone|lost) != 0:
		case m&stillMissing != 0 && adjacent:
			o.learn(o.withoutFinalStatus(rank))
		default:
			adjacent = false
		}
	}
}

// spread tells each neighbour what it lacks. It must follow every change, but need not at once.
func (o *overlay) spread() {
	for rank, e := range o.edges {
		if e.sent != o.version() || e.told != e.heard {
			o.update(rank, e)
		}
	}
}

func (o *overlay) update(rank int, e *edge) {
	events := slices.Clip(o.log[max(e.sent, 1)-1:])
	e.sent, e.told = o.version(), e.heard
	o.out.send(rank, &wire.LogUpdate{Events: events, Version: e.sent, Heard: e.told})
}
