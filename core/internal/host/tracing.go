package host

// This file makes a task's trace events. None of it runs unless the task has a Progress.

import (
	"goccl/core/internal/call"
	"goccl/core/internal/plan"
	"goccl/core/internal/trace"
	"goccl/transport"
)

// performTraced calls perform, and records the step's events. They begin at the first attempt, so they show what the step
// waited for.
func (r *runner) performTraced(l *lane, s *step) bool {
	progress := r.task.Progress
	open := progress.Lane(l.index)
	if n := min(r.block(s.Like).Count-l.tile*r.tileLen, r.tileLen); !open.Stepping() && (n > 0 || l.tile == 0) {
		for _, from := range s.receives {
			r.beginStep(l, from, false, n, from.partial)
		}
		for _, to := range s.sends {
			r.beginStep(l, to, true, n, s.Action == plan.Accumulate)
		}
	}
	if !r.perform(l, s) {
		return false
	}
	open.EndStep()
	if l.step == len(r.program.steps)-1 && l.tile+r.program.lanes >= r.tiles {
		progress.LeaveLane(l.index)
	}
	return true
}

// beginStep begins the event of one frame of n elements. Only frames on a network have events.
func (r *runner) beginStep(l *lane, peer peerOperand, sends bool, n int, wide bool) {
	if peer.port.remote == nil {
		return
	}
	r.task.Progress.Lane(l.index).BeginStep(trace.Direction{Peer: peer.rank, Sends: sends}, r.frameBytes(n, wide), func() (steps, most int) {
		for i := range r.program.steps {
			operands := r.program.steps[i].receives
			if sends {
				operands = r.program.steps[i].sends
			}
			for _, other := range operands {
				if other.channel == peer.channel {
					steps++
				}
			}
		}
		tiles := (r.tiles - l.index + r.program.lanes - 1) / r.program.lanes
		return steps * tiles, r.frameBytes(r.tileLen, wide)
	})
}

// traceFrame ends the event of a message's frame, and begins that of the next.
func (ch *channel) traceFrame(t *Task, bytes int) {
	if t.Progress == nil || ch.port.remote == nil {
		return
	}
	open, left := t.Progress.Lane(0), t.bytes()-t.moved-bytes
	begin := func(bytes int) {
		open.BeginStep(trace.Direction{Peer: ch.rank, Sends: t.Kind != call.Recv}, bytes, func() (steps, most int) {
			return max((t.bytes()+bodyBytes-1)/bodyBytes, 1), transport.SlotSize
		})
	}
	if !open.Stepping() {
		begin(bytes)
	}
	open.EndStep()
	if left > 0 {
		begin(min(left, bodyBytes))
	}
}
