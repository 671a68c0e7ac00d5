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
func (c *Comm) performTraced(l *lane, s *step) bool {
	progress := c.task.Progress
	open := progress.Lane(l.index)
	if n := min(c.block(s.Like).Count-l.tile*c.tileLen, c.tileLen); !open.Stepping() && (n > 0 || l.tile == 0) {
		for _, from := range s.receives {
			c.beginStep(l, from, false, n, from.partial)
		}
		for _, to := range s.sends {
			c.beginStep(l, to, true, n, s.Action == plan.Accumulate)
		}
	}
	if !c.perform(l, s) {
		return false
	}
	open.EndStep()
	if l.step == len(c.program.steps)-1 && l.tile+len(c.lanes) >= c.tiles {
		progress.LeaveLane(l.index)
	}
	return true
}

// beginStep begins the event of one frame of n elements. Only frames on a network have events.
func (c *Comm) beginStep(l *lane, peer peerOperand, sends bool, n int, wide bool) {
	if peer.port.remote == nil {
		return
	}
	progress, size := c.task.Progress, c.size
	if wide {
		size = c.wideSize
	}
	progress.Lane(l.index).BeginStep(trace.Direction{Peer: peer.rank, Sends: sends}, n*size, func() (steps, most int) {
		for i := range c.program.steps {
			operands := c.program.steps[i].receives
			if sends {
				operands = c.program.steps[i].sends
			}
			for _, other := range operands {
				if other.channel == peer.channel {
					steps++
				}
			}
		}
		tiles := (c.tiles - l.index + len(c.lanes) - 1) / len(c.lanes)
		return steps * tiles, c.tileLen * size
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
