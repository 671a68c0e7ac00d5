package core

import (
	"goccl/core/internal/trace"
)

// tracedProcess is a file of a trace, with all of its events.
type tracedProcess struct {
	*trace.Process
	Events []trace.Event
}

// readFirstTraced reads the process that has the lowest rank.
func readFirstTraced(directory string) (*tracedProcess, error) {
	recording, err := trace.Load(ctx, directory)
	if err != nil {
		return nil, err
	}
	defer recording.Close()
	p := &tracedProcess{Process: recording.Processes[0]}
	err = p.EachEvent(ctx, func(e *trace.Event) { p.Events = append(p.Events, *e) })
	return p, err
}
