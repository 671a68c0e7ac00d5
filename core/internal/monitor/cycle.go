package monitor

// This file fails calls that wait for each other in a cycle, which would otherwise wait for ever where there is no timeout.
//
// It uses edge chasing (Chandy, Misra and Haas), so no rank needs to reach any but the peers of its own calls:
//
//  1. A call that has waited for long sends a probe to the ranks that it needs.
//  2. A rank that has not made the matching call looks for its obstacles: stalled calls of its own that keep it from doing so
//     (obstacles.go). Each of those starts a search. It sends a probe to the ranks that it needs in turn, and they pass that on
//     through their own obstacles.
//  3. A probe that is held up by the very call that started its search has gone round a cycle. Every communicator on its path fails.
//
// A receive is no part of such a cycle, since a thread may listen for as long as it likes. wait_graph.go finds cycles too, for the
// stall report. That search is quick to suspect, and decides nothing.

import (
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"time"

	"goccl/core/internal/call"
	"goccl/core/internal/control/wire"
	"goccl/core/internal/fault"
	"goccl/core/internal/thread"
	"goccl/internal/clock"
	"goccl/internal/random"
)

const (
	// CycleHeartbeats is how many heartbeat timeouts a cycle must stand.
	CycleHeartbeats = 10

	maxProbedPeers = 16 // of one call, in one search
)

func (m *Monitor) cycleLimit() time.Duration {
	const century = 100 * 365 * 24 * time.Hour // keeps the product in range
	return CycleHeartbeats * min(m.Heartbeat, century/CycleHeartbeats)
}

// search is a probe's identity and the calls that it has passed through. It is zero in step 1.
type search struct {
	origin, serial uint64 // the call that started it, and how many it has started
	path           []*wire.CycleCall
}

// searches is what a waiting call remembers of the probes that have reached it.
type searches struct {
	mu        sync.Mutex
	origin    uint64 // of its own searches; zero before the first
	startedAt clock.Time
	latest    map[uint64]uint64 // the highest serial from each origin
}

// start returns a new search, unless the last one began less than pause ago.
func (s *searches) start(pause time.Duration) (own search, started bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if clock.Since(s.startedAt) < pause {
		return own, false
	}
	s.startedAt = clock.Now()
	if s.origin == 0 {
		s.origin = random.Uint64() | 1
	}
	own = search{origin: s.origin, serial: s.latest[s.origin] + 1}
	s.record(own)
	return own, true
}

// visit reports whether a search comes here for the first time, and whether this call started it.
func (s *searches) visit(by search) (first, own bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	first = by.serial > s.latest[by.origin]
	if first {
		s.record(by)
	}
	return first, by.origin == s.origin
}

func (s *searches) record(by search) {
	if s.latest == nil {
		s.latest = map[uint64]uint64{}
	}
	s.latest[by.origin] = by.serial
}

// mayBeInCycle reports whether a call can be part of a cycle that fails. Of receives, only the main thread's receive of no elements
// can. Under NCCL's interface that runs on the host, and so blocks a thread that did not ask to wait.
func mayBeInCycle(w call.Waiting) bool {
	emptyReceive := w.Kind == call.Recv && w.Count == 0 && thread.Known && slices.Contains(w.Threads, thread.Main())
	return len(w.Peers) > 0 && (!call.PointToPoint(w.Kind) || w.Kind == call.Send || emptyReceive)
}

// probeIfDue is step 1. It starts at half of the limit, so that the peers have watched their threads for a while by the end of it.
func (m *Monitor) probeIfDue(r *round, c *watchedCall) {
	limit := m.cycleLimit()
	if c.age < max(limit/2, c.nextProbe) || !mayBeInCycle(c.Waiting) {
		return
	}
	c.nextProbe = c.age + max(m.Heartbeat, c.age/CycleHeartbeats)
	if c.age < limit {
		c.nextProbe = limit
	}
	if call.PointToPoint(c.Kind) {
		peer := int(c.Root)
		if !c.Blocks && !c.CUDA || r.probed[peer] {
			return
		}
		r.probed[peer] = true
	}
	m.sendProbe(search{}, c.Waiting)
}

// sendProbe goes to the ranks that a call waits for. If they are many it picks some, and the next search picks others.
func (m *Monitor) sendProbe(s search, w call.Waiting) {
	probe := &wire.Probe{Needs: wire.RecordOf(w.Record), Origin: s.origin, Serial: s.serial, Path: s.path}
	q := &wire.Question{Kind: &wire.Question_Probe{Probe: probe}}
	for _, i := range rand.Perm(len(w.Peers))[:min(len(w.Peers), maxProbedPeers)] {
		m.View.Go(func() {
			m.askInTurn(func(ctx context.Context) { m.View.Ask(ctx, w.Peers[i], q) })
		})
	}
}

// receiveProbe is step 2.
func (m *Monitor) receiveProbe(probe *wire.Probe) {
	s := search{probe.GetOrigin(), probe.GetSerial(), probe.GetPath()}
	part, obstacles := m.whyAwaited(probe.GetNeeds().Decode())
	if part != nil && s.origin != 0 { // outside a search, that call probes its peers by itself
		m.forwardProbe(s, *part)
	}
	for _, o := range obstacles {
		if s.origin == 0 {
			o.startSearch()
			continue
		}
		first, own := o.state.searches.visit(s)
		if own {
			o.monitor.breakCycle(s.path)
			return
		}
		if first {
			o.monitor.sendProbe(search{s.origin, s.serial, append(slices.Clip(s.path), o.onPath())}, o.Waiting)
		}
	}
}

func (c stalledCall) startSearch() {
	if s, started := c.state.searches.start(c.monitor.Heartbeat / 2); started {
		s.path = []*wire.CycleCall{c.onPath()}
		c.monitor.sendProbe(s, c.Waiting)
	}
}

func (c stalledCall) onPath() *wire.CycleCall {
	v := c.monitor.View
	return &wire.CycleCall{
		Call: wire.RecordOf(c.Record), Communicator: v.ID,
		Text: fmt.Appendf(nil, "%s: %v of communicator %s", v.Describe(c.Rank), c.Record, v.Label()),
	}
}

// forwardProbe passes a search through this rank's part in the call that it came by.
func (m *Monitor) forwardProbe(s search, part call.Waiting) {
	state := m.stateOf(part)
	if state == nil || !mayBeInCycle(part) {
		return
	}
	if first, _ := state.searches.visit(s); first {
		m.sendProbe(s, part)
	}
}

// breakCycle is step 3. The path starts at a call of this rank's, in this communicator.
func (m *Monitor) breakCycle(path []*wire.CycleCall) {
	message := fmt.Sprintf("these calls have waited for each other in a cycle for %v, which is ten times GOCCL_HEARTBEAT_TIMEOUT:", m.cycleLimit())
	var waits []*wait
	for _, c := range path {
		message += "\n  " + string(c.GetText())
		waits = append(waits, &wait{Record: c.GetCall().Decode(), comm: c.GetCommunicator()})
	}
	message += "\nThis communicator has failed. " + adviceOn(waits)
	m.failAlong(&wire.CycleDecision{Message: []byte(message), Path: path})
	m.View.Fail(fault.New(fault.Mismatch, "%s", message))
}

// failAlong fails the communicator of the last call on a cycle's path. First it passes the rest of the path to that call's rank, since
// the failure may end this process. Each rank on the path shares a communicator with the one before it.
func (m *Monitor) failAlong(d *wire.CycleDecision) {
	path := d.GetPath()
	if len(path) == 0 {
		return
	}
	last, rest := path[len(path)-1], path[:len(path)-1]
	for _, sibling := range m.siblings() {
		v, rank := sibling.View, int(last.GetCall().GetRank())
		if v.ID != last.GetCommunicator() {
			continue
		}
		if len(rest) > 0 && rank >= 0 && rank < v.Size {
			onward := &wire.CycleDecision{Message: d.GetMessage(), Path: rest}
			v.AskBriefly(context.Background(), rank, &wire.Question{Kind: &wire.Question_Cycle{Cycle: onward}})
		}
		v.Fail(fault.New(fault.Mismatch, "%s", d.GetMessage()))
	}
}
