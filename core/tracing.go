package core

import "goccl/core/internal/trace"

// beginSpans gives each call its event, under one event of the group for each communicator.
func (g *Group) beginSpans() {
	groups := map[*Comm]*trace.Span{}
	for _, c := range g.calls {
		if groups[c.comm] == nil {
			groups[c.comm] = c.comm.tracer.Group()
		}
		c.Span = groups[c.comm].Call(&c.Call)
	}
	for _, span := range groups {
		span.End()
	}
}

// endSpans follows a launch, and ends the events that are still open: only those on CUDA memory, or all. An executor that has started a
// call holds its event open until that call ends.
func (g *Group) endSpans(err error, onlyCUDA bool) {
	for _, c := range g.calls {
		if c.Span != nil && !c.spanEnded && (c.CUDA || !onlyCUDA) {
			c.Span.EndWith(err)
			c.spanEnded = true
		}
	}
}
