package monitor

// This file follows a stalled call from rank to rank, across communicators, to a cycle or to a rank that waits for nobody. The result
// only goes into reports. cycle.go decides whether a cycle fails.

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"goccl/core/internal/call"
	"goccl/core/internal/fault"
	"goccl/core/internal/member"
)

// maxFollowed bounds the ranks that a search asks, beyond the stalled call's own.
const maxFollowed = 256

// node is a participant that something waits for.
type node struct {
	name     string
	activity *activity          // nil if it did not answer,
	absence  string             // and then why not
	calls    *member.CallStatus // from its answer or its final status; nil if there is neither
	visited  bool
}

// nodeOf reads a reply to activityQuestion. If that rank has timed out, it has explained the stall already, and its error becomes this
// rank's too.
func (m *Monitor) nodeOf(rank int, reply member.Reply) *node {
	v := m.View
	n := &node{name: v.Describe(rank), calls: member.DecodeCallStatus(reply.Answer.GetActivity().GetCalls())}
	if reply.Final != nil {
		n.calls = reply.Final.Calls
	}
	if n.calls != nil && n.calls.Failure != nil && n.calls.Failure.Code == fault.Timeout {
		v.Fail(n.calls.Failure)
	}
	switch {
	case reply.Answer.GetActivity() != nil:
		n.activity = decodeActivity(reply.Answer.GetActivity())
	case v.HasGone(rank):
		n.absence = "gone"
	case v.HostID(rank) == v.HostID(v.Rank):
		n.absence = "stopped: it does not answer"
	default:
		n.absence = "stopped or cut off: it does not answer"
	}
	return n
}

// matches reports whether two ranks' waits are parts of one operation.
func (w *wait) matches(other *wait) bool {
	if w.comm != other.comm || w.CUDA != other.CUDA || w.Seq != other.Seq || w.rendezvous != other.rendezvous {
		return false
	}
	names := func(a, b *wait) bool { return int(a.Root) == b.Rank || a.Root == call.AnyRank }
	return !call.PointToPoint(w.Kind) || call.Answers(w.Kind, other.Kind) && w.Tag == other.Tag && names(w, other) && names(other, w)
}

// partIn returns the node's part in a wait that needs it. If it has none, it returns the waits that keep it from coming.
func (n *node) partIn(needing *wait) (part *wait, blockers []*wait) {
	if n.activity == nil {
		return nil, nil
	}
	for _, w := range n.activity.waits {
		if w.matches(needing) {
			return w, nil
		}
		if w.blocks {
			blockers = append(blockers, w)
		}
	}
	return nil, blockers
}

// hasReached reports whether the node is in a wait too, or has already made that collective.
func (n *node) hasReached(needing *wait) bool {
	if n.calls == nil {
		return false
	}
	part, _ := n.partIn(needing)
	return part != nil || needing.Seq > 0 && n.calls.Of(needing.CUDA).Issued >= needing.Seq
}

// doing says what the node is doing instead of its part in a wait.
func (n *node) doing(needing *wait) string {
	switch part, blockers := n.partIn(needing); {
	case n.activity == nil:
		return n.absence
	case part != nil:
		return "waiting in it too"
	case blockers == nil && n.activity.recentFailure != "":
		return n.activity.recentFailure
	case blockers == nil:
		return "busy outside goccl"
	case blockers[0].comm == needing.comm:
		return "blocked in " + blockers[0].String()
	default:
		return fmt.Sprintf("blocked in %v of communicator %s", blockers[0], blockers[0].label)
	}
}

// step is one wait on a path through the graph.
type step struct {
	participant member.Participant
	*wait
}

// waitGraph is who waits for whom, as far as one search has asked.
type waitGraph struct {
	origin *Monitor
	known  map[member.Participant]*node // nil for one that cannot be asked
	asked  int

	chain, cause string // of the first node found that waits for nobody
}

// search returns lines for a report, and a key that is equal for all the stalls with the same cause.
func (g *waitGraph) search(ctx context.Context, own *wait) (text, cause string) {
	v := g.origin.View
	g.known[v.Participant] = &node{name: v.Describe(v.Rank), activity: g.origin.activity()}
	cycle := g.follow(ctx, own, []step{{v.Participant, own}})
	if cycle == nil {
		return g.chain, g.cause
	}
	// Ranks that enter the cycle at different calls may go round it through different ranks, but the calls are the same. So the
	// least of the calls' keys identifies it.
	var waits []*wait
	var keys []string
	for _, s := range cycle {
		key := fmt.Sprint(s.comm, s.Seq, s.rendezvous)
		if call.PointToPoint(s.Kind) {
			key += fmt.Sprint(" ", s.Rank)
		}
		waits, keys = append(waits, s.wait), append(keys, key)
	}
	return "\n  these calls wait for each other in a cycle:" + g.list(cycle) + "\n  " + adviceOn(waits), "cycle " + slices.Min(keys)
}

// follow searches depth first from w, which is some rank's part in the last wait of the path. It returns a cycle if it finds one.
func (g *waitGraph) follow(ctx context.Context, w *wait, path []step) (cycle []step) {
	for _, p := range w.participants {
		who := g.find(ctx, p)
		if who == nil {
			continue
		}
		part, blockers := who.partIn(w)
		for _, blocker := range blockers {
			if i := indexOn(path, step{p, blocker}); i >= 0 {
				return append([]step{{p, blocker}}, path[i+1:]...)
			}
		}
		if who.visited {
			continue
		}
		who.visited = true
		if part != nil {
			cycle = g.follow(ctx, part, path)
		} else if blockers == nil && g.cause == "" {
			g.blame(p, who, w, path)
		}
		for i := 0; cycle == nil && i < len(blockers); i++ {
			cycle = g.follow(ctx, blockers[i], append(slices.Clip(path), step{p, blockers[i]}))
		}
		if cycle != nil {
			return cycle
		}
	}
	return nil
}

// indexOn finds the place on a path of the same message, or of another part of the same operation. It is -1 if there is none.
func indexOn(path []step, next step) int {
	return slices.IndexFunc(path, func(s step) bool {
		sameMessage := call.PointToPoint(s.Kind) && s.participant == next.participant && s.Record == next.Record && s.comm == next.comm
		return sameMessage || s.matches(next.wait)
	})
}

// blame records a node that waits for nobody as the cause of the stall.
func (g *waitGraph) blame(p member.Participant, who *node, needing *wait, path []step) {
	g.cause = fmt.Sprint("participant ", p)
	if who.activity != nil { // if it stalls the job again after more calls, that deserves another report
		g.cause += fmt.Sprint(" after ", who.activity.calls)
	}
	if len(path) > 1 {
		g.chain = "\n  the wait leads through:" + g.list(path[1:]) + "\n  to " + g.name(p) + ": " + who.doing(needing)
	}
}

// find asks a participant through any communicator that this one shares with it. It returns nil if there is none.
func (g *waitGraph) find(ctx context.Context, p member.Participant) *node {
	if _, tried := g.known[p]; tried || g.asked == maxFollowed || ctx.Err() != nil {
		return g.known[p]
	}
	g.asked++
	g.known[p] = nil
	if m, rank := g.locate(p); m != nil {
		g.known[p] = m.nodeOf(rank, m.View.AskBriefly(ctx, rank, activityQuestion))
	}
	return g.known[p]
}

// locate finds a participant in the largest communicator that this one shares with it.
func (g *waitGraph) locate(p member.Participant) (m *Monitor, rank int) {
	for _, m := range append(g.origin.siblings(), g.origin) {
		if rank := m.View.RankOf(p); rank >= 0 {
			return m, rank
		}
	}
	return nil, 0
}

func (g *waitGraph) name(p member.Participant) string {
	if m, rank := g.locate(p); m != nil {
		return m.View.Describe(rank)
	}
	return g.known[p].name
}

// list shows a path. If that leaves the stalled call's communicator, it numbers the ranks as the largest one does.
func (g *waitGraph) list(path []step) string {
	var text strings.Builder
	mixed := slices.ContainsFunc(path, func(s step) bool { return s.comm != g.origin.View.ID })
	for _, s := range path {
		if mixed {
			fmt.Fprintf(&text, "\n    %s: %v of communicator %s", g.name(s.participant), s.wait, s.label)
		} else {
			fmt.Fprintf(&text, "\n    rank %d: %v", s.Rank, s.wait)
		}
	}
	return text.String()
}

// adviceOn says how to mend a cycle.
func adviceOn(cycle []*wait) string {
	onOtherMemory := func(a *wait) bool {
		return slices.ContainsFunc(cycle, func(b *wait) bool {
			return a.comm == b.comm && a.Kind == b.Kind && a.CUDA != b.CUDA && a.Seq > 0 && b.Seq > 0
		})
	}
	switch {
	case slices.ContainsFunc(cycle, func(w *wait) bool { return w.Kind == call.WaitSignal }):
		return "Send a signal before any call that waits for its receiver."
	case slices.ContainsFunc(cycle, func(w *wait) bool { return w.Count == 0 && w.Kind != call.Barrier && w.rendezvous == "" }):
		return "Every rank must make a call of no elements too, with the same count and in the same order."
	case slices.ContainsFunc(cycle, onOtherMemory):
		return "The ranks disagree on the kind of memory. Pass host memory on every rank, or CUDA memory on every rank."
	case slices.ContainsFunc(cycle, func(w *wait) bool { return !call.PointToPoint(w.Kind) }):
		return "Make these calls in the same order on every rank, or start them all before waiting for any."
	default:
		return "Start the receives before waiting for the sends, or make both in one group."
	}
}
