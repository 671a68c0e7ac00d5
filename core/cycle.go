package core

// This file fails calls that wait for each other in a cycle, which would otherwise wait for ever where there is no timeout.
//
// It uses edge chasing (Chandy, Misra and Haas), so no rank needs to reach any but the peers of its own calls:
//
//  1. A call that has waited for long tells the ranks that it needs.
//  2. A rank that has not made the matching call looks for stalled calls of its own that keep it from doing so (callers.go). Each
//     of those sends a probe to the ranks that it needs in turn, and they pass it on in the same way.
//  3. A probe that is held up by the very call that sent it has gone round a cycle. Every communicator on its way then fails.
//
// A receive is no part of such a cycle, since a thread may listen for as long as it likes. deadlock.go finds cycles too, for the
// stall report. That search is quick to suspect, and decides nothing.

import (
	"cmp"
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"time"

	"goccl/core/internal/call"
	"goccl/core/internal/fault"
	"goccl/core/internal/thread"
	"goccl/internal/clock"
)

const (
	// cycleHeartbeats is how many heartbeat timeouts a cycle must stand.
	cycleHeartbeats = 10

	// These bound the messages that a probe turns into at each rank.
	maxObstacles, maxProbedPeers = 8, 16
)

func (c *Comm) cycleLimit() time.Duration {
	const century = 100 * 365 * 24 * time.Hour // keeps the product in range
	return cycleHeartbeats * min(c.heartbeat, century/cycleHeartbeats)
}

// probe tells a rank that a call of the sender's needs it.
type probe struct {
	Needs call.Record

	// The rest is zero unless the sender passes it on for a search.
	Origin uint64      `json:",omitempty"` // identifies the call that started the search
	Serial uint64      `json:",omitempty"` // counts that call's searches
	Path   []cycleCall `json:",omitempty"` // from that call on; each waits for the rank of the next
}

// cycleCall is a stalled call on a probe's path.
type cycleCall struct {
	call.Record
	Comm string // its communicator's id
	Text string
}

// cycleVerdict asks a rank to fail the communicators on the path. The rank belongs to the last of them.
type cycleVerdict struct {
	Message string
	Path    []cycleCall
}

// searches is what a waiting call remembers of the probes that have reached it.
type searches struct {
	mu        sync.Mutex
	origin    uint64 // of its own searches; zero before the first
	startedAt clock.Time
	latest    map[uint64]uint64 // the highest serial from each origin
}

// start returns a new search's probe, unless the last began less than pause ago.
func (s *searches) start(pause time.Duration) (p probe, started bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if clock.Since(s.startedAt) < pause {
		return p, false
	}
	s.startedAt = clock.Now()
	if s.origin == 0 {
		s.origin = rand.Uint64() | 1
	}
	p = probe{Origin: s.origin, Serial: s.latest[s.origin] + 1}
	s.record(p)
	return p, true
}

// visit reports whether the probe is the first of its search to come here, and whether this call began that search.
func (s *searches) visit(p probe) (first, own bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	first = p.Serial > s.latest[p.Origin]
	if first {
		s.record(p)
	}
	return first, p.Origin == s.origin
}

func (s *searches) record(p probe) {
	if s.latest == nil {
		s.latest = map[uint64]uint64{}
	}
	s.latest[p.Origin] = p.Serial
}

// stalledCall is a call that has kept a thread or a stream waiting for half of the cycle limit or more.
type stalledCall struct {
	call.Waiting
	comm         *Comm
	state        *watched
	blockedSince clock.Time
}

// stalledCalls has those of the whole process, as each watchdog's last round saw them.
var stalledCalls struct {
	sync.Mutex
	of map[*Comm][]stalledCall
}

func (c *Comm) publishStalled(calls []stalledCall) {
	stalledCalls.Lock()
	defer stalledCalls.Unlock()
	if len(calls) == 0 {
		delete(stalledCalls.of, c)
		return
	}
	if stalledCalls.of == nil {
		stalledCalls.of = map[*Comm][]stalledCall{}
	}
	stalledCalls.of[c] = calls
}

// stalledInFamily returns the stalled calls of this rank's actor.
func (c *Comm) stalledInFamily() (calls []stalledCall) {
	stalledCalls.Lock()
	defer stalledCalls.Unlock()
	for other, stalled := range stalledCalls.of {
		if other.actor == c.actor {
			calls = append(calls, stalled...)
		}
	}
	return calls
}

// mayBeInCycle reports whether a call can be a link in a cycle that fails. The main thread's receive of no elements can: under NCCL's
// interface that runs on the host, and blocks a thread that did not ask to wait.
func mayBeInCycle(w call.Waiting) bool {
	emptyReceive := w.Kind == Recv && w.Count == 0 && thread.Known && slices.Contains(w.Threads, thread.Main())
	return len(w.Peers) > 0 && (!call.PointToPoint(w.Kind) || w.Kind == Send || emptyReceive)
}

// remindPeers is step 1. It starts at half of the limit, so that the peers have watched their threads for a while by the end of it.
func (w *watchdog) remindPeers(r *round, waiting call.Waiting, state *watched, age time.Duration) {
	c := w.comm
	limit := c.cycleLimit()
	if age < max(limit/2, state.nextReminder) || !mayBeInCycle(waiting) {
		return
	}
	state.nextReminder = age + max(c.heartbeat, age/cycleHeartbeats)
	if age < limit {
		state.nextReminder = limit
	}
	if call.PointToPoint(waiting.Kind) {
		peer := int(waiting.Root)
		if !waiting.Blocks && !waiting.CUDA || r.reminded[peer] {
			return
		}
		r.reminded[peer] = true
	}
	c.sendProbe(probe{}, waiting)
}

// sendProbe sends p to the ranks that a call waits for. If they are many it picks some, and the next search picks others.
func (c *Comm) sendProbe(p probe, waiting call.Waiting) {
	p.Needs = waiting.Record
	for _, i := range rand.Perm(len(waiting.Peers))[:min(len(waiting.Peers), maxProbedPeers)] {
		fault.Go(c.logPanic, func() {
			c.askInTurn(func(ctx context.Context) { c.ask(ctx, waiting.Peers[i], question{Probe: &p}) })
		})
	}
}

// hearOfCycle takes a probe or a verdict. It does not block.
func (c *Comm) hearOfCycle(q question) {
	switch {
	case !c.connected.Load():
	case q.Probe != nil:
		fault.Go(c.logPanic, func() { c.receiveProbe(*q.Probe) })
	default:
		fault.Go(c.logPanic, func() { c.enforce(*q.Cycle) })
	}
}

// receiveProbe is step 2.
func (c *Comm) receiveProbe(p probe) {
	part, obstacles := c.whyAwaited(p.Needs)
	if part != nil && p.Origin != 0 { // without a search, that call reminds its peers by itself
		c.forwardProbe(p, *part)
	}
	for _, s := range obstacles {
		link := cycleCall{s.Record, s.comm.id, fmt.Sprintf("%s: %v of communicator %s", s.comm.describe(s.Rank), s.Record, s.comm.label())}
		if p.Origin == 0 {
			if own, started := s.state.searches.start(s.comm.heartbeat / 2); started {
				own.Path = []cycleCall{link}
				s.comm.sendProbe(own, s.Waiting)
			}
			continue
		}
		first, own := s.state.searches.visit(p)
		if own {
			s.comm.breakCycle(p.Path)
			return
		}
		if first {
			s.comm.sendProbe(probe{Origin: p.Origin, Serial: p.Serial, Path: append(slices.Clip(p.Path), link)}, s.Waiting)
		}
	}
}

// forwardProbe passes a probe through this rank's part in the call that it came by.
func (c *Comm) forwardProbe(p probe, part call.Waiting) {
	state := c.watchdog.stateOf(part)
	if state == nil || !mayBeInCycle(part) {
		return
	}
	if first, _ := state.searches.visit(p); first {
		c.sendProbe(p, part)
	}
}

// whyAwaited says why another rank's call has not had this rank's share. Either this rank has a collective under way that must end
// first, which may be its part in that very call, or its obstacles keep it from getting that far.
func (c *Comm) whyAwaited(needs call.Record) (part *call.Waiting, obstacles []stalledCall) {
	parts := c.partsIn(needs)
	running := filter(parts, func(w call.Waiting) bool { return !w.Queued && !w.Relayed })
	switch {
	case len(running) > 0 && needs.Seq > 0:
		return &running[0], nil
	case len(running) > 0:
		return nil, nil // the message is on its way
	case len(parts) > 0: // its stream has not reached it, and may be waiting for another call
		obstacles = filter(c.stalledInFamily(), func(s stalledCall) bool { return s.CUDA && !s.Queued })
	case needs.Seq > 0 && c.onHostPath(needs.CUDA) && c.issued(needs.CUDA) >= needs.Seq:
		return nil, nil // it has just finished here
	default: // it has not been made or, if it is in a graph, not been replayed
		obstacles = c.watchdog.callers.obstacles(roleOf(counterpart(needs.Kind), needs.CUDA), c.stalledInFamily(), c.cycleLimit()/4)
	}
	return nil, confirmed(obstacles)
}

// counterpart is the kind of call that another rank makes to match one of the given kind.
func counterpart(kind Kind) Kind {
	switch kind {
	case Send:
		return Recv
	case Recv:
		return Send
	default:
		return kind
	}
}

// issued counts the collectives on a kind of memory, as the Seq of waiting calls does.
func (c *Comm) issued(cuda bool) uint64 {
	if c.onHostPath(cuda) {
		return c.path(cuda).Status(c.rank, 0).Issued
	}
	_, issued := c.gpu.Load().Last()
	return issued
}

// partsIn returns this rank's unfinished calls that match another rank's. If the matching collective has been made but waits its
// turn, the earlier ones stand for it.
func (c *Comm) partsIn(needs call.Record) []call.Waiting {
	made := needs.Seq > 0 && c.issued(needs.CUDA) >= needs.Seq
	return filter(c.waiting(nil), func(w call.Waiting) bool {
		switch {
		case w.CUDA != needs.CUDA:
			return false
		case needs.Seq == 0:
			return w.Kind == counterpart(needs.Kind) && w.Tag == needs.Tag && (int(w.Root) == needs.Rank || w.Root == AnyRank)
		case w.Relayed: // the host path numbers the parts of such calls, and has the call's own number as their tag
			return w.Seq > 0 && int32(w.Seq) == needs.Tag
		default:
			return w.Seq == needs.Seq || made && w.Seq > 0 && w.Seq < needs.Seq
		}
	})
}

// confirmed returns the oldest few calls that can be in a cycle, have blocked for the whole limit, and still wait now.
func confirmed(calls []stalledCall) (still []stalledCall) {
	now := clock.Now()
	calls = filter(calls, func(s stalledCall) bool {
		return mayBeInCycle(s.Waiting) && now.Sub(s.blockedSince) >= s.comm.cycleLimit()
	})
	slices.SortFunc(calls, func(a, b stalledCall) int {
		reached := trueFirst(!a.Queued, !b.Queued) // a stream waits for the call that it has reached
		return cmp.Or(reached, cmp.Compare(a.blockedSince.Sub(b.blockedSince), 0),
			cmp.Compare(a.comm.id, b.comm.id), cmp.Compare(a.ID, b.ID))
	})
	for _, s := range calls[:min(len(calls), maxObstacles)] {
		current := s.comm.waiting(nil)
		i := slices.IndexFunc(current, func(w call.Waiting) bool { return keyOf(w) == keyOf(s.Waiting) })
		if i >= 0 {
			s.Waiting = current[i]
			still = append(still, s)
		}
	}
	return still
}

// breakCycle is step 3. The path starts at a call of this rank's on c.
func (c *Comm) breakCycle(path []cycleCall) {
	message := fmt.Sprintf("these calls have waited for each other in a cycle for %v, which is ten times GOCCL_HEARTBEAT_TIMEOUT:", c.cycleLimit())
	var calls []*wait
	for _, link := range path {
		message += "\n  " + link.Text
		calls = append(calls, &wait{Record: link.Record, Comm: link.Comm})
	}
	verdict := cycleVerdict{Message: message + "\nThis communicator has failed. " + adviceOn(calls), Path: path}
	c.enforce(verdict)
	c.fail(fault.New(fault.Mismatch, "%s", verdict.Message))
}

// enforce takes the verdict back along its path, on which each rank shares a communicator with the one before. It passes the verdict
// on first, since the failure may end this process.
func (c *Comm) enforce(v cycleVerdict) {
	if len(v.Path) == 0 {
		return
	}
	last := v.Path[len(v.Path)-1]
	for _, shared := range livingComms(func(other *Comm) bool { return other.actor == c.actor && other.id == last.Comm }) {
		if len(v.Path) > 1 && last.Rank >= 0 && last.Rank < shared.size {
			rest := cycleVerdict{v.Message, v.Path[:len(v.Path)-1]}
			shared.askAll(context.Background(), []int{last.Rank}, question{Cycle: &rest})
		}
		shared.fail(fault.New(fault.Mismatch, "%s", v.Message))
	}
}
