package monitor

import (
	"sync/atomic"
	"time"

	"goccl/core/internal/call"
	"goccl/core/internal/exec"
	"goccl/core/internal/member"
	"goccl/core/internal/status"
	"goccl/core/internal/trace"
)

// Links is what a Monitor needs to know of the links to other ranks.
type Links interface {
	// IsRemote reports whether a rank is reached over a network.
	IsRemote(rank int) bool
	// Err says why frames cannot pass between this rank and another, or is nil.
	Err(rank int) error
	// Inbound reports whether frames from a rank may be on their way over a network.
	Inbound(rank int) bool
	// Unconfirmed reports whether frames to a rank may yet need repeating. They do not once its Received has reached sent.
	Unconfirmed(rank int) (sent uint64, some bool)
	Received(rank int) uint64
	Confirm(rank int, received uint64)
	// Stats describes the links over a network.
	Stats() []call.Link
	// CheckLiveness reports to the View any rank on this host that has died.
	CheckLiveness()
}

// Limits are the times after which a Monitor acts.
type Limits struct {
	StallWarning time.Duration // until the first report of a stall; zero for none
	Heartbeat    time.Duration // GOCCL_HEARTBEAT_TIMEOUT, from which the limits on silence and on cycles follow
}

// Params is what a Monitor watches.
type Params struct {
	Limits
	View    *member.View
	Calls   exec.Inspectors
	Links   Links
	DumpDir string // empty for no dumps

	// CancelReceives ends the unmatched receives on host memory from the peers that it accepts, which may be call.AnyRank.
	CancelReceives func(from func(peer int) bool)

	// ReplaysQueued reports whether a CUDA graph has been launched whose calls have yet to end.
	ReplaysQueued func() bool
}

// Monitor watches one rank's calls in one communicator. Its methods are safe for concurrent use.
type Monitor struct {
	Params
	tracer   *trace.Recorder // nil if nobody reads events
	watchdog watchdog
	callers  callers

	elasticJob atomic.Pointer[func() *status.Elastic]
}

// monitors has those of the process's communicators that are registered.
var monitors member.Registry[*Monitor]

// New returns a Monitor that can already answer other ranks.
func New(p Params) *Monitor {
	m := &Monitor{Params: p}
	m.watchdog.kicks = make(chan struct{}, 1)
	return m
}

// Register makes a communicator that has connected visible to `goccl status`, and to the reports of the process's other communicators.
func (m *Monitor) Register() {
	monitors.Add(m.View, m)
	statusService.add(m.View)
}

// Unregister undoes Register, if that has been called.
func (m *Monitor) Unregister() {
	if monitors.Remove(m.View) {
		statusService.remove(m.View)
	}
}

// siblings lists the monitors of this participant's registered communicators, largest first.
func (m *Monitor) siblings() []*Monitor { return monitors.OfParticipant(m.View.Participant) }

// waiting lists the unfinished calls. As a side effect, the executors take in all that has arrived.
func (m *Monitor) waiting() []call.Waiting { return m.Calls.Waiting(nil) }

// filter returns a new slice of the items that keep accepts.
func filter[T any](items []T, keep func(T) bool) (kept []T) {
	for _, item := range items {
		if keep(item) {
			kept = append(kept, item)
		}
	}
	return kept
}
