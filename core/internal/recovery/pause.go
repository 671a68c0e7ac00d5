package recovery

import (
	"context"
	"sync/atomic"

	"goccl/core/internal/call"
	"goccl/core/internal/exec"
	"goccl/core/internal/fault"
	"goccl/core/internal/host"
	"goccl/core/internal/member"
)

// Executors is what a Pause needs from the executors of its communicator, beyond inspecting their calls.
type Executors interface {
	// Err is the communicator's failure for the user, including one that only a GPU has seen so far.
	Err() error
	// Watch has the monitor look after the unfinished calls.
	Watch()
	// Unmatched returns a call on host memory, of any rank, that waits for a call which has not been made. It goes by what has arrived.
	Unmatched() *call.Record
	// GPUState is what a pause would lose.
	GPUState() GPUState

	// Release gives up the links and the GPU memory. It keeps the messages that have arrived, for the communicator that resumes.
	Release()
	// Freed reports whether the background has finished what Release began.
	Freed() bool
}

// GPUState is what ties a communicator to its GPU.
type GPUState struct {
	Graphs  bool  // a CUDA graph has one of its calls
	Windows int   // of CUDA memory, and device communicators
	Signals int64 // sent on streams, less those waited for
}

var errPrepared = fault.New(fault.InvalidUsage, "the communicator has been prepared for a checkpoint; restore it first")

// Pause is whether a communicator is suspended or prepared for a checkpoint. It can be both.
type Pause struct {
	view      *member.View
	calls     exec.Inspectors
	executors Executors

	refusal  atomic.Pointer[fault.Error] // the error of new calls, from the start of a pause
	released atomic.Bool

	changing            atomic.Bool // some thread is suspending, preparing, resuming or restoring it, and owns the next two
	suspended, prepared bool
}

// NewPause returns the Pause of a communicator that is running.
func NewPause(view *member.View, calls exec.Inspectors, executors Executors) *Pause {
	return &Pause{view: view, calls: calls, executors: executors}
}

// Admit returns why no call can be made now, if so. It is on the data path.
func (p *Pause) Admit() error {
	if p.view.Failure() != nil {
		return p.view.Err()
	}
	if why := p.refusal.Load(); why != nil {
		return why
	}
	return nil
}

// AdmitChild returns an error if the rank is out of the control plane for a checkpoint, so that it can make no other communicator.
func (p *Pause) AdmitChild() error {
	if p.refusal.Load() == errPrepared && p.Released() {
		return errPrepared
	}
	return nil
}

// Released reports whether the communicator has given up its links.
func (p *Pause) Released() bool { return p.released.Load() }

func (p *Pause) release() {
	if !p.released.Swap(true) {
		p.executors.Release()
	}
}

// lock keeps other threads from suspending, resuming, preparing or restoring the communicators. It does not wait for one that is.
func lock(pauses ...*Pause) (unlock func(), err error) {
	unlockAll := func(locked []*Pause) {
		for _, p := range locked {
			p.changing.Store(false)
		}
	}
	for i, p := range pauses {
		if p.changing.Swap(true) {
			unlockAll(pauses[:i])
			return nil, fault.New(fault.InvalidUsage, "communicator %s is being suspended, resumed, prepared or restored already", p.view.Label())
		}
	}
	return func() { unlockAll(pauses) }, nil
}

// Suspend brings the communicator to rest on every rank, and releases it. The rank stays in the control plane.
func (p *Pause) Suspend(ctx context.Context) error {
	unlock, err := lock(p)
	if err != nil {
		return err
	}
	defer unlock()
	if err := p.Admit(); err != nil {
		return err
	}
	p.refusal.Store(host.ErrSuspended)
	err = p.quiesce(ctx)
	if err == nil {
		err = p.barrier(ctx)
	}
	if err != nil {
		p.refusal.Store(nil)
		return err
	}
	p.suspended = true
	p.release()
	return nil
}

// Resume calls replace if the communicator is suspended, and not also prepared. That makes the one that goes on from it.
func (p *Pause) Resume(replace func() error) error {
	unlock, err := lock(p)
	if err != nil {
		return err
	}
	defer unlock()
	if p.view.Failure() != nil || p.prepared {
		return p.Admit()
	}
	if !p.suspended {
		return fault.New(fault.InvalidUsage, "the communicator is not suspended")
	}
	return replace()
}
