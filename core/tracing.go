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

// endSpans follows the launch. An executor that has started a call holds its event open until that call ends.
func (g *Group) endSpans(err error) {
	for _, c := range g.calls {
		c.Span.EndWith(err)
	}
}
