package host

// This file makes a task's trace events. None of it runs unless the task has a Span.

import (
	"goccl/core/internal/call"
	"goccl/core/internal/plan"
	"goccl/core/internal/trace"
	"goccl/transport"
)

// spans are a task's open events.
type spans struct {
	run   *trace.Span
	lanes [plan.Lanes]laneSpans
}

type laneSpans struct {
	channel  *trace.Span
	networks map[direction]*network
	steps    []*trace.Span // of the step that the lane is at
	stepping bool
}

type direction struct {
	peer  int
	sends bool
}

type network struct {
	*trace.Span
	steps int
}

func (l *laneSpans) beginStep(d direction, steps, most, bytes int) {
	if l.networks == nil {
		l.networks = map[direction]*network{}
	}
	n := l.networks[d]
	if n == nil {
		n = &network{Span: l.channel.Network(d.peer, d.sends, steps, most)}
		l.networks[d] = n
	}
	l.steps = append(l.steps, n.Step(n.steps, bytes))
	n.steps++
}

func (l *laneSpans) endStep() {
	for _, step := range l.steps {
		step.End()
	}
	l.steps, l.stepping = l.steps[:0], false
}

func (l *laneSpans) end() {
	l.endStep()
	for _, n := range l.networks {
		n.End()
	}
	l.channel.End()
	*l = laneSpans{}
}

func (t *Task) beginSpans(seq uint64, algorithm string, lanes int) {
	t.spans = &spans{run: t.Span.Run(seq, algorithm, lanes)}
	for i := range lanes {
		t.spans.lanes[i].channel = t.spans.run.Channel(i)
	}
}

func (t *Task) endSpans(err error) {
	if t.spans != nil {
		for i := range t.spans.lanes {
			t.spans.lanes[i].end()
		}
		t.spans.run.EndWith(err)
	}
	t.Span.EndWith(err)
	t.Span, t.spans = nil, nil
}

// performTraced is perform. A step's events begin at its first try, so they show what it waited for.
func (c *Comm) performTraced(l *lane, s *step) bool {
	open := &c.task.spans.lanes[l.index]
	if n := min(c.block(s.Like).Count-l.tile*c.tileLen, c.tileLen); !open.stepping && (n > 0 || l.tile == 0) {
		open.stepping = true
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
	if open.endStep(); l.step == len(c.program.steps)-1 && l.tile+len(c.lanes) >= c.tiles {
		open.end()
	}
	return true
}

func (c *Comm) beginStep(l *lane, peer remote, sends bool, n int, wide bool) {
	if peer.port.remote == nil {
		return
	}
	open, d, size, perTile := &c.task.spans.lanes[l.index], direction{peer.rank, sends}, c.size, 0
	if wide {
		size = c.wideSize
	}
	for i := 0; i < len(c.program.steps) && open.networks[d] == nil; i++ {
		for _, other := range map[bool][]remote{true: c.program.steps[i].sends, false: c.program.steps[i].receives}[sends] {
			if other.channel == peer.channel {
				perTile++
			}
		}
	}
	tiles := (c.tiles - l.index + len(c.lanes) - 1) / len(c.lanes)
	open.beginStep(d, perTile*tiles, c.tileLen*size, n*size)
}

// traceFrame ends a message's step, which began when its previous frame moved.
func (ch *channel) traceFrame(t *Task, bytes int) {
	if t.spans == nil || ch.port.remote == nil {
		return
	}
	open, left := &t.spans.lanes[0], t.bytes()-t.moved-bytes
	if len(open.steps) == 0 {
		open.beginStep(direction{ch.rank, t.Kind != call.Recv}, max((t.bytes()+bodyBytes-1)/bodyBytes, 1), transport.SlotSize, bytes)
	}
	if open.endStep(); left > 0 {
		open.beginStep(direction{ch.rank, t.Kind != call.Recv}, 0, 0, min(left, bodyBytes))
	}
}
