package monitor

// Traces from several hosts can be laid side by side only if their clocks have been compared. Each rank compares its own with rank 0's.

import (
	"slices"
	"time"

	"goccl/core/internal/control/wire"
	"goccl/core/internal/member"
	"goccl/core/internal/trace"
	"goccl/internal/clock"
)

const traceEvery = 30 * time.Second

// Trace gives the Monitor the communicator's recorder, which may be nil. It must come before the View is registered. If events go to a
// file, it compares clocks now. From time to time it does that again, and records the links.
func (m *Monitor) Trace(tracer *trace.Recorder) {
	m.tracer = tracer
	if !tracer.HasFile() {
		return
	}
	compares := m.View.Rank != 0 && m.compareClocks()
	if !compares && !slices.ContainsFunc(m.View.AllRanks(), m.Links.IsRemote) {
		return
	}
	m.View.Go(func() {
		for {
			select {
			case <-m.View.Life().Done():
				return
			case <-time.After(traceEvery):
				m.TraceLinks()
				if compares {
					m.compareClocks()
				}
			}
		}
	})
}

// TraceLinks records the state of the links, if events go to a file.
func (m *Monitor) TraceLinks() {
	if m.tracer.HasFile() && !m.View.IsPart {
		m.tracer.Links(m.Links.Stats())
	}
}

func readClock() *wire.ClockReading {
	return &wire.ClockReading{Clock: []byte(trace.ClockID()), NowNs: trace.Now()}
}

// compareClocks reads rank 0's clock a few times, and records the reading with the shortest round trip. It is false if the two ranks
// share a clock.
func (m *Monitor) compareClocks() bool {
	ctx, cancel := clock.WithTimeout(m.View.Life(), member.AnswerWithin)
	defer cancel()
	q := &wire.Question{Kind: &wire.Question_Clock{Clock: new(wire.Empty)}}
	var best trace.Comparison
	for range 8 {
		before := trace.Now()
		reading := m.View.Ask(ctx, 0, q).Answer.GetClock()
		half := (trace.Now() - before) / 2
		if reading == nil {
			break
		}
		theirs := string(reading.GetClock())
		if theirs == trace.ClockID() {
			return false
		}
		if best.With == "" || half < best.Error {
			best = trace.Comparison{With: theirs, At: before + half, Offset: reading.GetNowNs() - before - half, Error: half}
		}
	}
	if best.With != "" {
		m.tracer.Compared(best)
	}
	return true
}
