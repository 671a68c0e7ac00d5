package core

import "goccl/core/internal/call"

// View is host memory whose elements do not lie in one run. A call lists it in Views, and names its Packed memory in a
// buffer. The call copies the elements in when its turn comes, and out before it is complete.
type View = call.View

// checkViews returns a copy of a call's views, for a call that is otherwise valid.
func (in *Call) checkViews(views []View, cuda bool) ([]View, error) {
	if cuda {
		return nil, in.invalid("views need a call on host memory")
	}
	copies := make([]View, len(views))
	for i := range views {
		if err := views[i].Check(); err != nil {
			return nil, in.invalid("view %d: %v", i, err)
		}
		copies[i] = views[i].Clone()
	}
	return copies, nil
}
