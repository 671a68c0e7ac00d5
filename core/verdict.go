package core

// A checkpoint cannot be taken back, so all processes that communicators connect must prepare or none may. No communicator
// need span them. So they talk in rounds, each a meeting of every communicator, and elect a leader as in Peleg's algorithm.
// It learns how far away the farthest process is, and by then has heard of any objection.

import (
	"bytes"
	"context"
	"encoding/binary"
	"math/rand/v2"

	"goccl/core/internal/fault"
)

// election is what a process knows of it after a round.
type election struct {
	Leader uint64 // the greatest name that it has heard
	Depth  uint32 // the most rounds that this name has taken to reach a process
	Last   uint32 // the round after which all prepare, once the leader has decided
}

func (e *election) learn(other election, round uint32) {
	if other.Leader > e.Leader {
		e.Leader, e.Depth = other.Leader, round
	} else if other.Leader == e.Leader {
		e.Depth = max(e.Depth, other.Depth)
	}
	e.Last = max(e.Last, other.Last)
}

// decide is for the end of a round. News of a process one step farther would have taken 2 * (Depth + 1) rounds.
func (e *election) decide(name uint64, round uint32) {
	if e.Leader == name && e.Last == 0 && round >= 2*(e.Depth+1) {
		e.Last = round + e.Depth
	}
}

// reachVerdict returns this process's trouble or another's, or nil if none has any.
func reachVerdict(ctx context.Context, comms []*Comm, trouble error) error {
	name, objection := rand.Uint64(), "" //nolint:gosec // it is no secret
	own := election{Leader: name}
	for round := uint32(1); len(comms) > 0 && (own.Last == 0 || round <= own.Last); round++ {
		if trouble != nil && objection == "" {
			objection = fault.From(trouble).Message
		}
		note, _ := binary.Append(nil, binary.LittleEndian, own) // its size is fixed
		note = append(note, objection[:min(len(objection), maxObjection)]...)
		notes := make([][][]byte, len(comms)) // none where the meeting fails
		err := inOrder(comms, func(i int, c *Comm) (err error) {
			notes[i], err = c.confer(ctx, "pause", note)
			return err
		})
		if trouble == nil {
			trouble = err
		}
		var untold []*Comm
		for i, c := range comms {
			heard := ""
			for _, note := range notes[i] {
				var other election
				n, _ := binary.Decode(note, binary.LittleEndian, &other) // the ranks run one release
				own.learn(other, round)
				if heard == "" {
					heard = string(bytes.ToValidUTF8(note[n:], nil))
				}
			}
			if heard != "" && trouble == nil {
				objection, trouble = heard, c.cannotRest(heard)
			} else if heard == "" && len(notes[i]) > 0 {
				untold = append(untold, c)
			}
		}
		comms = untold
		own.decide(name, round)
	}
	return trouble
}
