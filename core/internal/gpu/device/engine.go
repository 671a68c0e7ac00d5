package device

// This file has the questions that the deadlock rule (doc.go) asks about all of a process's calls on one GPU.

import "slices"

// Engine keeps a device's pending calls: those with steps that the deadlock rule does not yet allow to be enqueued. Package shared
// implements it. Its methods need the device's lock.
type Engine interface {
	// Advance takes every pending call as far as it can go, and reports whether any moved. Only a user's thread may add to the
	// graph that it is capturing, so user says whether this is one. It needs a Session.
	Advance(user bool) (moved bool)

	// Pending reports whether there are any pending calls.
	Pending() bool

	// OwesSteps reports whether a stream may need a step that has yet to be enqueued, of a captured call or else of an eager one.
	OwesSteps(captured bool) bool

	// WaitingJoins reports whether a stream waits for a call that has not been launched: one of c's, or another communicator's.
	// Waits in a graph hold up only what is captured, so captured says which kind is meant.
	WaitingJoins(c *Comm, captured bool) (here, elsewhere bool)

	// EndSession is called as each Session ends, so that a goroutine can take over what is still pending.
	EndSession()

	// Allocated is the bytes of GPU memory that it holds for all communicators.
	Allocated() int

	// FreeBuffers frees that memory, when no communicator is left. It needs the context.
	FreeBuffers()
}

// Owes reports whether this process has anything to enqueue that some stream may need, for captured calls or else for eager ones.
// While it has, no stream may begin to wait for a call that is not launched.
func (d *Device) Owes(captured bool) bool {
	return !captured && d.BackgroundCalls > 0 || d.Engine.OwesSteps(captured)
}

// HasPending reports whether the last Session left anything to be enqueued. It needs no lock.
func (d *Device) HasPending() bool { return d.hasPending.Load() }

// JoinsAhead reports whether work that is enqueued now may queue behind a wait for a call that some rank has not launched: one of
// c's, or any other. A kernel that waits for other ranks counts as such a wait.
func (d *Device) JoinsAhead(c *Comm, captured bool) (here, elsewhere bool) {
	here, elsewhere = d.Engine.WaitingJoins(c, captured)
	return here, !captured && (elsewhere || d.spinning())
}

// spinning reports whether some kernel of goccl's on this GPU may be waiting for another rank.
func (d *Device) spinning() bool {
	return slices.ContainsFunc(d.comms, (*Comm).KernelsMayRun)
}

// KernelsMayRun reports whether one of the communicator's kernels may be waiting for another rank, or has yet to run. It needs no lock.
func (c *Comm) KernelsMayRun() bool { return c.anyClient(Client.Spinning) }

// KnowsAllWaits reports whether goccl knows of everything that could keep this process's GPU work waiting. It cannot see replays of
// graphs or users' kernels, and a driver call that waits for one GPU may wait for the process's others too.
func (d *Device) KnowsAllWaits() bool {
	return len(d.Others()) == 0 &&
		!slices.ContainsFunc(d.comms, func(c *Comm) bool { return len(c.graphs) > 0 || c.anyClient(Client.ServesUserKernels) })
}

// MayWait reports whether any eager work that goccl has enqueued on this GPU may be waiting for another rank.
func (d *Device) MayWait() bool {
	return d.spinning() || slices.ContainsFunc(d.comms, (*Comm).mayHoldAStream)
}

func (c *Comm) mayHoldAStream() bool {
	c.Mu.Lock()
	defer c.Mu.Unlock()
	if c.Aborted() {
		return !c.AbortFinished() || !c.Holds.Released()
	}
	return c.anyClient(Client.MayHoldAStream)
}
