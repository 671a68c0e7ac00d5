package recovery

// A checkpoint cannot be taken back, so all processes that communicators connect must prepare, or none may. No one communicator need
// span them all, and none of them knows how many they are. So they talk in rounds, each an all-gather in every communicator, and elect
// a leader as in Peleg's algorithm. The leader learns how far away the farthest process is, and by then has heard of any objection.

import (
	"context"

	"google.golang.org/protobuf/proto"

	"goccl/core/internal/control/wire"
	"goccl/core/internal/fault"
	"goccl/internal/random"
)

// election is what a process knows of it after a round.
type election struct {
	leader    uint64 // the greatest of the random names that it has heard
	depth     uint32 // the most rounds that this name has taken to reach a process
	lastRound uint32 // the one after which all prepare; zero until the leader has decided
}

func (e *election) learn(other election, round uint32) {
	if other.leader > e.leader {
		e.leader, e.depth = other.leader, round
	} else if other.leader == e.leader {
		e.depth = max(e.depth, other.depth)
	}
	e.lastRound = max(e.lastRound, other.lastRound)
}

// decide is for the end of a round. If there were a process one step farther than depth, the leader would have heard of it within
// 2 * (depth + 1) rounds. Its decision then takes depth more rounds to reach everyone.
func (e *election) decide(name uint64, round uint32) {
	if e.leader == name && e.lastRound == 0 && round >= 2*(e.depth+1) {
		e.lastRound = round + e.depth
	}
}

// learnAll takes in a communicator's notes, and returns the first objection among them.
func (e *election) learnAll(notes [][]byte, round uint32) (objection string) {
	for _, text := range notes {
		note := new(wire.ElectionNote)
		_ = proto.Unmarshal(text, note) // the ranks run one version
		e.learn(election{note.GetLeader(), note.GetDepth(), note.GetLastRound()}, round)
		if objection == "" {
			objection = decodeObjection(note.GetObjection())
		}
	}
	return objection
}

// decideTogether returns nil only if no connected process has an error. Otherwise it returns this one's, or else another's objection.
func decideTogether(ctx context.Context, pauses []*Pause, result error) error {
	name, objection := random.Uint64(), ""
	own := election{leader: name}
	for round := uint32(1); len(pauses) > 0 && (own.lastRound == 0 || round <= own.lastRound); round++ {
		if result != nil && objection == "" {
			objection = fault.From(result).Message
		}
		note := wire.Marshal(&wire.ElectionNote{Leader: own.leader, Depth: own.depth, LastRound: own.lastRound, Objection: encodeObjection(objection)})
		notes := make([][][]byte, len(pauses)) // none where the all-gather fails
		err := inOrder(pauses, func(i int, p *Pause) (err error) {
			notes[i], err = p.view.AllGather(ctx, pausePurpose, note)
			return err
		})
		if result == nil {
			result = err
		}
		var remaining []*Pause // a communicator drops out once it has failed, or has carried an objection
		for i, p := range pauses {
			heard := own.learnAll(notes[i], round)
			if heard != "" && result == nil {
				objection, result = heard, p.cannotPause(heard)
			}
			if heard == "" && len(notes[i]) > 0 {
				remaining = append(remaining, p)
			}
		}
		pauses = remaining
		own.decide(name, round)
	}
	return result
}
