package gpu

import (
	"sync/atomic"
	"time"

	"goccl/core/internal/call"
	"goccl/core/internal/gpu/device"
	"goccl/core/internal/gpu/relay"
	"goccl/core/internal/gpu/rma"
	"goccl/core/internal/gpu/sched"
	"goccl/core/internal/gpu/shared"
)

// candidates are the executors among which a communicator chooses, in order of preference. To add one, add its line here.
//
// A group launches them in the opposite order, because the deadlock rule (device/doc.go) lets an executor wait on the GPU only when
// nothing is left to enqueue. So those that leave work to goroutines go first, and those whose kernels wait go last.
var candidates = [...]candidate{
	{sched.ControlBytes, func(w *wiring, own []byte) device.Executor { return sched.New(w.comm, own, w.sched) }},
	{noControlBytes, func(w *wiring, _ []byte) device.Executor { return shared.New(w.comm, w.controlBlock) }},
	{noControlBytes, func(w *wiring, _ []byte) device.Executor { return relay.New(w.comm, w.relay) }},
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
	relay        relay.Config

	firstMessageWait time.Duration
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
	all      [len(candidates)]device.Executor
	oneSided *rma.Comm

	firstMessageWait time.Duration
	byKind           atomic.Pointer[executorByKind] // nil until the ranks have chosen
	firstCall        *call.Waiting                  // while it waits for that choice; guarded by Mu
}

// executorByKind gives each kind of call the index of its executor.
type executorByKind [call.EndKind]int

func newExecutors(w *wiring) *executors {
	e := &executors{Comm: w.comm, firstMessageWait: w.firstMessageWait}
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
	switch {
	case e.Unmapped() || e.Aborted():
		return out
	case e.firstCall != nil:
		return append(out, e.waitingToChoose())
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
