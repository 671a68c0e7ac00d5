package core

import (
	"time"

	"goccl/core/internal/call"
	"goccl/core/internal/config"
	"goccl/core/internal/fault"
	"goccl/core/internal/trace"
	"goccl/internal/clock"
)

const compareClocksEvery = 30 * time.Second

func (c *Comm) startTracing(settings *config.Settings, hosts int) {
	c.tracer = trace.Open(trace.Communicator{ID: c.id, Name: c.name, Rank: c.rank, Size: c.size, Hosts: hosts},
		settings.TraceDir, settings.Profiler, c.log)
	if !c.tracer.HasFile() || c.rank == 0 || !c.compareClocks() {
		return
	}
	fault.Go(c.logPanic, func() {
		for {
			select {
			case <-c.life.Done():
				return
			case <-time.After(compareClocksEvery):
				c.compareClocks()
			}
		}
	})
}

// compareClocks reads rank 0's clock a few times, and records the quickest reading. It is false if they share one.
func (c *Comm) compareClocks() bool {
	ctx, cancel := clock.WithTimeout(c.life, answerWithin)
	defer cancel()
	var best trace.Comparison
	for range 8 {
		before := trace.Now()
		r := c.ask(ctx, 0, question{Clock: true})
		half := (trace.Now() - before) / 2
		if r == nil || r.Left {
			break
		} else if r.Clock == trace.ClockID() {
			return false
		} else if best.With == "" || half < best.Error {
			best = trace.Comparison{With: r.Clock, At: before + half, Offset: r.Now - before - half, Error: half}
		}
	}
	if best.With != "" {
		c.tracer.Compared(best)
	}
	return true
}

// beginSpans gives the calls their events, under a group's for each communicator. Whatever runs a call holds its event open
// beyond enqueued.
func (g *Group) beginSpans() (enqueued func(error)) {
	groups := map[*Comm]*trace.Span{}
	var spans []*trace.Span
	begin := func(c *Comm, made *call.Call) *trace.Span {
		if groups[c] == nil {
			groups[c] = c.tracer.Group()
		}
		spans = append(spans, groups[c].Call(made))
		return spans[len(spans)-1]
	}
	for i, request := range g.gpuRequests {
		g.gpuRequests[i].Span = begin(g.gpuComms[i], request.Call)
	}
	for i, s := range g.sided {
		g.sided[i].span = begin(s.comm, s.call)
	}
	for i, task := range g.hostTasks {
		begin(g.hostComms[i], &task.Call)
	}
	for _, span := range groups {
		span.End()
	}
	return func(err error) {
		for i := 0; err == nil && i < len(g.hostTasks); i++ { // or they will not run
			g.hostTasks[i].Course = spans[len(spans)-len(g.hostTasks)+i].Course()
		}
		for _, span := range spans {
			span.EndWith(err)
		}
	}
}
