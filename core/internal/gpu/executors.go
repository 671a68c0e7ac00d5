package gpu

import (
	"sync/atomic"

	"goccl/core/internal/call"
	"goccl/core/internal/exec"
	"goccl/core/internal/gpu/conn"
	"goccl/core/internal/gpu/device"
	"goccl/core/internal/gpu/message"
	"goccl/core/internal/gpu/quantized"
	"goccl/core/internal/gpu/rma"
	"goccl/core/internal/gpu/sched"
	"goccl/core/internal/gpu/shared"
)

// candidates are the executors among which a communicator chooses, in order of preference. To add one, add its line here.
//
// A group launches them in this order too, because the deadlock rule (device/doc.go) lets an executor wait on the GPU only when
// nothing is left to enqueue. So those that can leave their waits for later go first.
var candidates = [...]candidate{
	{noControlBytes, func(w *wiring, _ []byte) device.Executor { return shared.New(w.comm, w.sharedGPUBlock()) }},
	{noControlBytes, func(w *wiring, _ []byte) device.Executor { return message.New(w.comm, w.sched.Connections) }},
	{sched.ControlBytes, func(w *wiring, own []byte) device.Executor { return sched.New(w.comm, own, w.sched) }},
}

// candidate is a kind of executor.
type candidate struct {
	// controlBytes is the size of its own section of the control block, a multiple of 64 KiB. The block starts with a part that every
	// communicator needs, which package shared lays out.
	controlBytes func(ranks int) int

	// new gets that section, or nil if the ranks have no control block. It must make no driver call.
	new func(w *wiring, own []byte) device.Executor
}

func noControlBytes(int) int { return 0 }

// wiring is all that the candidates are made from.
type wiring struct {
	comm         *device.Comm
	controlBlock []byte // or nil
	sched        sched.Config
}

// sharedGPUBlock is nil if the user wants a kernel for each rank, even on one GPU.
func (w *wiring) sharedGPUBlock() []byte {
	if w.sched.Forced {
		return nil
	}
	return w.controlBlock
}

// ControlBlockSize is the bytes that a communicator asks of Mesh.ShareMemory.
func ControlBlockSize(ranks int) int {
	bytes := shared.ControlBytes(ranks)
	for _, kind := range candidates {
		bytes += kind.controlBytes(ranks)
	}
	return bytes
}

// executors is one rank's executors in one communicator.
type executors struct {
	*device.Comm
	all         [len(candidates)]device.Executor
	connections *conn.Set
	oneSided    *rma.Comm
	workspace   quantized.Workspace

	choices   [2]atomic.Uint32 // for collectives and for messages; see undecided
	firstCall *call.Waiting    // while the first collective waits for its choice; guarded by Mu
}

func (e *executors) choiceFor(kind call.Kind) *atomic.Uint32 {
	if call.PointToPoint(kind) {
		return &e.choices[1]
	}
	return &e.choices[0]
}

func newExecutors(w *wiring) *executors {
	e := &executors{Comm: w.comm, connections: w.sched.Connections}
	offset := shared.ControlBytes(e.Size)
	for i, kind := range candidates {
		var own []byte
		if e.HasControlBlock() {
			own = w.controlBlock[offset:][:kind.controlBytes(e.Size)]
		}
		e.all[i] = kind.new(w, own)
		offset += len(own)
	}
	return e
}

// waiting appends the unfinished calls, except for one-sided ones. It makes no driver call.
func (e *executors) waiting(out []call.Waiting) []call.Waiting {
	e.Mu.Lock()
	defer e.Mu.Unlock()
	if e.Unmapped() || e.Aborted() {
		return out
	}
	if e.firstCall != nil {
		out = append(out, e.waitingToChoose())
	}
	for executor := range e.Executors {
		out = executor.Waiting(out)
	}
	return out
}

// These are what an executor may implement beside device.Executor.
type (
	// starter lists the ranks for which its Start still waits. Mu is held.
	starter interface{ Starting() []int }

	// checker fails the communicator if one of its kernels has seen a failure before the host has heard of it.
	checker interface{ Check() }

	// reporter runs calls over connections, so that a rank sees only what is sent to it. It adds them to a status for a peer, with the
	// collectives up to number seq.
	reporter interface {
		Report(s *exec.Status, peer int, seq uint64)
	}

	// comparer returns the first disagreement between another rank's status and its calls.
	comparer interface{ Compare(*exec.Status) error }

	// timer knows better than the journal how early this rank came to its collectives.
	timer interface{ AddLeads(*call.History) }

	// sender lists the ranks that it has given a message.
	sender interface{ Correspondents() []int }

	// matcher returns a message from a rank, with the tag, for which this rank has made no receive.
	matcher interface {
		Unreceived(rank int, tag int32) (sent call.Record, found bool)
	}
)

func (e *executors) check() {
	for _, executor := range e.all {
		if c, ok := executor.(checker); ok {
			c.Check()
		}
	}
}

func (e *executors) unreceived(rank int, tag int32) (sent call.Record, found bool) {
	for _, executor := range e.all {
		if m, ok := executor.(matcher); ok && !found {
			sent, found = m.Unreceived(rank, tag)
		}
	}
	return sent, found
}

func (e *executors) usesConnections() bool {
	for executor := range e.Executors {
		if _, ok := executor.(reporter); ok {
			return true
		}
	}
	return false
}

func (e *executors) status(peer int, seq uint64) (s exec.Status) {
	s.Last, s.Issued = e.Last()
	s.Idle = e.usesConnections()
	for executor := range e.Executors {
		if r, ok := executor.(reporter); ok {
			r.Report(&s, peer, seq)
		}
	}
	return s
}

func (e *executors) history() call.History {
	h := e.History()
	for executor := range e.Executors {
		if t, ok := executor.(timer); ok {
			t.AddLeads(&h)
		}
	}
	return h
}

func (e *executors) compare(theirs *exec.Status) (err error) {
	for executor := range e.Executors {
		if c, ok := executor.(comparer); ok && err == nil {
			err = c.Compare(theirs)
		}
	}
	return err
}

func (e *executors) correspondents() (ranks []int) {
	for executor := range e.Executors {
		if s, ok := executor.(sender); ok {
			ranks = append(ranks, s.Correspondents()...)
		}
	}
	return ranks
}
