package member

import (
	"context"
	"fmt"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"goccl/core/internal/control"
	"goccl/core/internal/control/wire"
	"goccl/core/internal/fault"
)

// Control is the part of a control.Group that a View uses.
type Control interface {
	Member(rank int) control.Member
	Ask(ctx context.Context, rank int, question []byte) ([]byte, error)
	AllGather(ctx context.Context, purpose string, note []byte, timeout time.Duration) ([][]byte, error)

	Fail(*fault.Error)
	Exited(rank int)
	ShareRelatedFailure(control.RelatedFailure)
	Flush()
	Leave(finalStatus []byte)

	Unresponsive(rank int) bool
	SeenToExit(rank int) bool
	RelatedFailures() []control.RelatedFailure
}

// Hooks is how a View reaches the rest of its communicator. They may be called as soon as the rank has come to the rendezvous, and
// must not wait for another rank. One that is nil does nothing.
type Hooks struct {
	// Abort ends every call with the failure, which is set.
	Abort func()
	// Failed follows Abort if the communicator had connected, unless this rank aborted it with no call pending.
	Failed func()
	// Departed follows each departure.
	Departed func()

	// Idle reports whether no call is unfinished.
	Idle func() bool
	// Collectives counts those that have ended.
	Collectives func() uint64

	// Answer serves Ask. It returns nil for a question that it does not know.
	Answer func(from int, q *wire.Question) *wire.Answer
	// FinalStatus is what the rank tells the others as it leaves.
	FinalStatus func() *wire.FinalStatus
	// Watch is called as a Wait begins, and stop as it ends.
	Watch func(ctx context.Context, w *Wait) (stop func())
}

// Params is what a rank knows of itself before it meets the others. It is read only.
type Params struct {
	Rank, Size  int
	ID          string // the same on every rank
	Name        string // the user's, or empty
	Log         *zap.Logger
	InitTimeout time.Duration // limits an AllGather
	Lineage
}

// Peer is what a View keeps of another rank's peer info.
type Peer struct {
	Participant Participant
	JobRank     int32
}

// View is one rank's membership of a communicator. Its methods are safe for concurrent use.
type View struct {
	Params
	hooks Hooks

	attached  atomic.Pointer[attachment] // nil until the rendezvous is over
	connected atomic.Bool                // the whole communicator is set up

	failure    firstFailure
	departures departures
	waits      sync.Map // of *Wait
	waking     sync.Map // of the ranks that Wake is asking

	closing atomic.Bool
	left    atomic.Bool
	leaves  sync.Once
}

type attachment struct {
	Control
	peers []Peer
}

// New returns a View that can already take the control plane's events: see Handler.
func New(p Params, hooks Hooks) *View {
	v := &View{Params: p, hooks: hooks.withDefaults()}
	v.failure.life, v.failure.end = context.WithCancelCause(context.Background())
	return v
}

func (h Hooks) withDefaults() Hooks {
	for _, event := range []*func(){&h.Abort, &h.Failed, &h.Departed} {
		if *event == nil {
			*event = func() {}
		}
	}
	if h.Idle == nil {
		h.Idle = func() bool { return true }
	}
	if h.Collectives == nil {
		h.Collectives = func() uint64 { return 0 }
	}
	if h.Answer == nil {
		h.Answer = func(int, *wire.Question) *wire.Answer { return nil }
	}
	if h.FinalStatus == nil {
		h.FinalStatus = func() *wire.FinalStatus { return &wire.FinalStatus{Calls: new(wire.CallStatus)} }
	}
	if h.Watch == nil {
		h.Watch = func(context.Context, *Wait) func() { return func() {} }
	}
	return h
}

// Attach follows the rendezvous. job is the Job of rank 0's lineage, which all ranks adopt.
func (v *View) Attach(c Control, peers []Peer, job string) {
	v.Job = job
	v.attached.Store(&attachment{c, peers})
}

func (v *View) control() Control { return v.attached.Load().Control }

// views has the process's communicators that are connected and neither suspended nor closed.
var views Registry[*View]

// Register says that the whole communicator is set up, and lists it among the process's.
func (v *View) Register() {
	v.connected.Store(true)
	views.Add(v, v)
}

// Unregister takes the communicator off that list.
func (v *View) Unregister() { views.Remove(v) }

// Registered counts the process's communicators on that list.
func Registered() int { return views.Len() }

// Connected reports whether Register has been called.
func (v *View) Connected() bool { return v.connected.Load() }

// Member is a rank's host and process.
func (v *View) Member(rank int) control.Member { return v.control().Member(rank) }

// HostID is equal for the ranks of one host.
func (v *View) HostID(rank int) string { return v.Member(rank).HostID }

// Describe names a rank in a message. It adds the rank's number in the whole job, where that differs.
func (v *View) Describe(rank int) string {
	m := v.Member(rank)
	if peers := v.attached.Load().peers; rank >= 0 && rank < len(peers) && int(peers[rank].JobRank) != rank {
		m.Host += fmt.Sprint(", job rank ", peers[rank].JobRank)
	}
	return fmt.Sprintf("rank %d (host %s, pid %d)", rank, m.Host, m.PID)
}

// Label names the communicator in a message.
func (v *View) Label() string {
	if v.Name == "" {
		return v.ID
	}
	return strconv.Quote(v.Name)
}

// AllRanks returns a new list of them.
func (v *View) AllRanks() []int {
	ranks := make([]int, v.Size)
	for rank := range ranks {
		ranks[rank] = rank
	}
	return ranks
}

// Go runs f in the background. A panic in it is logged, and does not fail the communicator.
func (v *View) Go(f func()) { fault.Go(v.LogError, f) }

// LogError logs an error that has no caller to go to.
func (v *View) LogError(err error) { v.Log.Error(err.Error()) }

// BeginClose says that this rank will make no more calls. It returns false if it has said so already.
func (v *View) BeginClose() bool { return !v.closing.Swap(true) }

// Closing reports whether BeginClose has been called.
func (v *View) Closing() bool { return v.closing.Load() }

// Leave gives the other ranks this one's final status, and takes it out of the control plane. Later calls do nothing.
func (v *View) Leave() {
	v.leaves.Do(func() {
		if attached := v.attached.Load(); attached != nil {
			v.left.Store(true)
			attached.Leave(wire.Marshal(v.hooks.FinalStatus()))
		}
	})
}

// HasLeft reports whether this rank has left.
func (v *View) HasLeft() bool { return v.left.Load() }
