package core

// A failed call on CUDA memory holds its stream, so that the work behind it cannot run on its output. This file has the ways in
// which a program ends that.

import "time"

// ReleaseStreams lets the streams of a failed communicator go on past its failed calls, whose outputs then hold anything.
// [Comm.Abort], [Comm.Revoke], [Comm.Shrink] and [Comm.Destroy] do this too. It does nothing unless the communicator has failed.
//
// A stream that is not released within GOCCL_HEARTBEAT_TIMEOUT faults the CUDA context. So does a graph that is launched after the
// release, since its calls can no longer run.
func (c *Comm) ReleaseStreams() {
	if c.members.Failure() != nil {
		c.members.Spread()
		c.gpu.ReleaseStreams()
	}
}

// SetHoldTimeout replaces GOCCL_HEARTBEAT_TIMEOUT as the time for which a failed call holds its stream. Call it before the
// communicator is used.
func (c *Comm) SetHoldTimeout(limit time.Duration) {
	c.spec.holdTimeout = limit
	c.gpu.SetHoldTimeout(limit)
}

// Stalled reports whether some call has been waiting for GOCCL_STALL_WARNING or longer.
func (c *Comm) Stalled() bool { return c.monitor.Stalled() }

// CUDACalls counts the calls on CUDA memory so far, for [Comm.TrapOnFailure].
func (c *Comm) CUDACalls() uint64 { return c.gpu.Calls() }

// TrapOnFailure has the first so many calls on CUDA memory fault the CUDA context as soon as they fail, instead of holding their
// streams. It is for a framework whose users cannot take back the work that they have enqueued behind those calls. Releasing
// the streams does not undo it.
//
// If the streams have been released already, it returns the communicator's failure.
func (c *Comm) TrapOnFailure(calls uint64) error {
	if !c.gpu.TrapFirst(calls) {
		return c.Err()
	}
	return nil
}

// CancelTraps undoes [Comm.TrapOnFailure], unless the communicator has failed. It comes before an abort that the user asks for.
func (c *Comm) CancelTraps() {
	if c.members.Failure() == nil {
		c.gpu.CancelTraps()
	}
}
