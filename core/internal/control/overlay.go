package control

import (
	"bytes"
	"slices"

	"goccl/core/internal/control/wire"
)

// overlay is one rank's part in flooding facts through a communicator. It has no socket, clock or lock.
//
// A rank starts with edges to the ranks 1, 2, 4, ... places away on either side of a ring, and always keeps one to the
// nearest remaining rank on each side, so any departures leave the rest connected. It sends its whole log of facts
// down each edge, in order. Thus whoever learns a fact has already learned all that its author knew.
//
// That order is what tells an exit from a departure. A rank that leaves stays until its ring neighbours have its
// farewell, and takes the next along if they are leaving too. So if I find a rank absent, and know that all between
// us are gone, then either I have its farewell or it never gave one.
type overlay struct {
	self, size int
	out        effects

	log       []*wire.Fact
	marks     map[int]mark
	edges     map[int]*edge
	alive     map[int]bool // absent ranks whose process still answered
	witnessed map[int]bool // ranks whose exit is certain
	troubles  []*wire.Fact // in the log
	failed    bool         // the log has a failure; only the first matters
	seated    bool         // every rank was known to be here before any began, so an absent one has exited
	goodbye   uint32       // the log's version with our own farewell; 0 until we leave
}

// effects is what an overlay needs done. No method may call back into it.
type effects interface {
	// send may lose news, if resend or absent follows.
	send(to int, news *wire.News)
	// learned is called once for each fact, in the log's order.
	learned(fact *wire.Fact)
	// suspect asks for a call of convict after a short while, in which a farewell could still arrive.
	suspect(rank int)
	// neverStarted describes a rank that was in the rendezvous but vanished before the communicator formed.
	neverStarted(rank int) *wire.Failure
	// leftUnheard describes a rank whose process lives, and which has left without its farewell reaching us.
	leftUnheard(rank int) *wire.Failure
	// isLocal reports whether no network lies between us and rank, which makes us a witness of its exit.
	isLocal(rank int) bool
}

// MaxTroubles is how many a communicator keeps. Later ones are dropped.
const MaxTroubles = 64

type mark uint8

const (
	gone      mark = 1 << iota // it left or exited
	lost                       // it does not answer
	missing                    // we found it absent, and do not know why yet
	convicted                  // missing for a while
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
		marks: map[int]mark{}, edges: map[int]*edge{}, alive: map[int]bool{}, witnessed: map[int]bool{},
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
func (o *overlay) handedOver() bool { return o.goodbye != 0 && o.confirmed(o.goodbye) }

// judges reports whether ranks that leave owe us their farewell. If not, their absence proves nothing.
func (o *overlay) judges() bool { return o.marks[o.self] == 0 }

// givenUp reports whether rank will not answer, and no news of its departure is to be expected. That includes an absent rank
// once the others have given up on us, since we can then no longer judge its absence.
func (o *overlay) givenUp(rank int) bool {
	m := o.marks[rank]
	return m&gone == 0 && (m&lost != 0 || m&missing != 0 && o.marks[o.self]&lost != 0)
}

// announce adds a fact that starts here.
func (o *overlay) announce(fact *wire.Fact) {
	o.learn(fact)
	o.mend()
}

func (o *overlay) leave(farewell []byte) {
	o.learn(&wire.Fact{Kind: wire.Fact_LEFT, Rank: uint32(o.self), Farewell: farewell})
	o.goodbye = o.version()
	o.mend()
}

func (o *overlay) receive(from int, news *wire.News) {
	e := o.edges[from]
	if e == nil {
		e = &edge{}
		o.edges[from] = e
	}
	e.heard, e.acked = max(e.heard, news.GetVersion()), max(e.acked, min(news.GetHeard(), o.version()))
	for _, fact := range news.GetFacts() {
		o.learn(fact)
	}
	o.mend()
}

// resend says that news to or from rank may have been lost.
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
	case !o.judges():
		o.marks[rank] |= missing
	case e.heard != 0: // it knew of this edge, so it would have said farewell on it
		o.learn(o.noFarewell(rank))
	case e.original && o.seated:
		o.learn(&wire.Fact{Kind: wire.Fact_EXITED, Rank: uint32(rank)})
	case e.original:
		o.learn(&wire.Fact{Kind: wire.Fact_LOST, Rank: uint32(rank), Failure: o.out.neverStarted(rank)})
	default:
		o.marks[rank] |= missing
		o.out.suspect(rank)
	}
	o.mend()
}

// noFarewell is the fact about an absent rank whose farewell will not come. If its process lives, the rank has not exited:
// most likely it could not reach us, gave up on us, and goes on in another communicator.
func (o *overlay) noFarewell(rank int) *wire.Fact {
	if o.alive[rank] {
		return &wire.Fact{Kind: wire.Fact_LOST, Rank: uint32(rank), Failure: o.out.leftUnheard(rank)}
	}
	return &wire.Fact{Kind: wire.Fact_EXITED, Rank: uint32(rank)}
}

func (o *overlay) convict(rank int) {
	o.marks[rank] |= convicted
	o.mend()
}

func (o *overlay) learn(fact *wire.Fact) {
	rank := int(fact.GetRank())
	if rank >= o.size {
		return
	}
	switch kind := fact.GetKind(); {
	case kind == wire.Fact_FAILED && !o.failed:
		o.failed = true
	case kind == wire.Fact_LOST && o.marks[rank]&(gone|lost) == 0:
		o.failed = true
		o.marks[rank] |= lost
	case (kind == wire.Fact_LEFT || kind == wire.Fact_EXITED) && o.marks[rank]&gone == 0:
		o.marks[rank] |= gone
	case kind == wire.Fact_WITNESSED && !o.witnessed[rank]:
		o.witnessed[rank] = true
	case kind == wire.Fact_TROUBLED && len(o.troubles) < MaxTroubles && !slices.ContainsFunc(o.troubles, func(known *wire.Fact) bool {
		return bytes.Equal(known.GetFailure().GetMessage(), fact.GetFailure().GetMessage()) && bytes.Equal(known.GetConcerned(), fact.GetConcerned())
	}):
		o.troubles = append(o.troubles, fact)
	default:
		return
	}
	o.log = append(o.log, fact)
	o.out.learned(fact)
	if fact.GetKind() == wire.Fact_EXITED && rank != o.self && o.out.isLocal(rank) {
		o.learn(&wire.Fact{Kind: wire.Fact_WITNESSED, Rank: fact.GetRank()})
	}
}

// mend keeps an edge to the nearest remaining rank on each side.
func (o *overlay) mend() {
	o.mendSide(1)
	o.mendSide(o.size - 1)
}

func (o *overlay) mendSide(step int) {
	adjacent := o.judges() // and every rank passed so far is accounted for
	for rank := (o.self + step) % o.size; rank != o.self; rank = (rank + step) % o.size {
		switch m := o.marks[rank]; {
		case m == 0:
			if o.edges[rank] == nil {
				o.edges[rank] = &edge{}
			}
			return
		case m&(gone|lost) != 0:
		case m&convicted != 0 && adjacent:
			o.learn(o.noFarewell(rank))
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
	facts := slices.Clip(o.log[max(e.sent, 1)-1:])
	e.sent, e.told = o.version(), e.heard
	o.out.send(rank, &wire.News{Facts: facts, Version: e.sent, Heard: e.told})
}
