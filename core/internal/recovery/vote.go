package recovery

import "goccl/core/internal/control/wire"

// vote is a rank's place in an agreement, which has one round each time that the ranks call for it. It keeps the decision of the last
// round only. That is enough: each round needs every survivor's vote, so no rank can be two rounds ahead of a survivor.
type vote struct {
	rounds   uint64   // finished
	decision decision // of the last one

	// These are for the next round, once the rank has come to it.
	present     bool
	coordinator int  // the one that it follows
	objects     bool // it could not join the smaller communicator
}

// decision is the result of a round. Its lists are read only.
type decision struct {
	failed   []int
	objected bool   // some rank objects
	minority *sides // set if the survivors have no quorum
	excluded []int  // the ranks that a successful shrink left out
}

func (v vote) encode() *wire.Vote {
	d := &wire.Decision{Failed: wire.Int32s(v.decision.failed), Objected: v.decision.objected, Excluded: wire.Int32s(v.decision.excluded)}
	if s := v.decision.minority; s != nil {
		d.Minority = &wire.Sides{Reachable: wire.Int32s(s.reachable), Silent: wire.Int32s(s.silent), OfJob: s.ofJob}
	}
	return &wire.Vote{Rounds: v.rounds, Decision: d, Present: v.present, Coordinator: int32(v.coordinator), Objects: v.objects}
}

func decodeVote(v *wire.Vote) vote {
	encoded := v.GetDecision()
	d := decision{failed: wire.Ints(encoded.GetFailed()), objected: encoded.GetObjected(), excluded: wire.Ints(encoded.GetExcluded())}
	if s := encoded.GetMinority(); s != nil {
		d.minority = &sides{reachable: wire.Ints(s.GetReachable()), silent: wire.Ints(s.GetSilent()), ofJob: s.GetOfJob()}
	}
	return vote{rounds: v.GetRounds(), decision: d, present: v.GetPresent(), coordinator: int(v.GetCoordinator()), objects: v.GetObjects()}
}
