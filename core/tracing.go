package core

import (
	"context"
	"time"

	"goccl/core/internal/config"
	"goccl/core/internal/fault"
	"goccl/core/internal/trace"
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
	ctx, cancel := context.WithTimeout(c.life, answerWithin)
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

// beginSpans gives the calls their events, under a group's for each communicator. The engine ends those on host memory,
// and enqueued the rest.
func (g *Group) beginSpans() (enqueued func(error)) {
	groups := map[*Comm]*trace.Span{}
	groupOf := func(c *Comm) *trace.Span {
		if groups[c] == nil {
			groups[c] = c.tracer.Group()
		}
		return groups[c]
	}
	var onGPU []*trace.Span
	for i, request := range g.gpuRequests {
		span := groupOf(g.gpuComms[i]).Call(request.Call)
		onGPU = append(onGPU, span.Run(0, "cuda", 0), span)
	}
	for _, s := range g.sided {
		onGPU = append(onGPU, groupOf(s.comm).Call(s.call))
	}
	for i, task := range g.hostTasks {
		task.Span = groupOf(g.hostComms[i]).Call(&task.Call)
	}
	for _, span := range groups {
		span.End()
	}
	return func(err error) {
		for _, span := range onGPU {
			span.EndWith(err)
		}
		for i := 0; err != nil && i < len(g.hostTasks); i++ { // they will not run
			g.hostTasks[i].Span.EndWith(err)
			g.hostTasks[i].Span = nil
		}
	}
}
