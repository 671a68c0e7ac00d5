package member

import (
	"google.golang.org/protobuf/proto"

	"goccl/core/internal/control"
	"goccl/core/internal/control/wire"
	"goccl/core/internal/fault"
)

// Handler is what the control plane calls with the other ranks' events and questions.
func (v *View) Handler() control.Handler { return handler{v} }

type handler struct{ view *View }

func (h handler) Failed(_ int, err *fault.Error) {
	if h.view.failure.latch.Set(err) {
		h.view.spread(false)
	}
}

func (h handler) Gone(rank int, finalStatus []byte) {
	var final *FinalStatus
	if message := new(wire.FinalStatus); proto.Unmarshal(finalStatus, message) == nil && message.GetCalls() != nil {
		final = &FinalStatus{Calls: DecodeCallStatus(message.GetCalls()), Votes: message.GetVotes()}
		final.Calls.Closing, final.Calls.Left = true, true
	}
	h.view.departures.add(rank, final)
	h.view.hooks.Departed()
}

func (h handler) Answer(from int, text []byte) []byte {
	q := new(wire.Question)
	if from < 0 || from >= h.view.Size || proto.Unmarshal(text, q) != nil {
		return nil
	}
	return wire.Marshal(h.view.answer(from, q))
}
