package recovery

import (
	"context"
	"time"

	"goccl/core/internal/control"
	"goccl/core/internal/fault"
	"goccl/core/internal/member"
)

// ShareID gives every rank the id of a larger communicator. All of them call it, and at least one must bring the id. If several do, the
// lowest rank's counts.
func ShareID(ctx context.Context, view *member.View, id *control.ID, timeout time.Duration) (control.ID, error) {
	var note []byte
	if id != nil {
		note = id[:]
	}
	notes, err := view.AllGatherForChild(ctx, "grow", note, timeout)
	if err != nil {
		return control.ID{}, err
	}
	for _, note := range notes {
		if len(note) == len(control.ID{}) {
			return control.ID(note), nil
		}
	}
	return control.ID{}, fault.New(fault.InvalidArgument, "no rank gave the id of the larger communicator")
}
