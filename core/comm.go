package core

import (
	"sync"
	"sync/atomic"

	"goccl/core/internal/collnet"
	"goccl/core/internal/control"
	"goccl/core/internal/exec"
	"goccl/core/internal/fault"
	"goccl/core/internal/gpu"
	"goccl/core/internal/host"
	"goccl/core/internal/member"
	"goccl/core/internal/mesh"
	"goccl/core/internal/monitor"
	"goccl/core/internal/recovery"
	"goccl/core/internal/trace"
	"goccl/core/internal/tunnel"
)

// Comm is one rank's end of a communicator. Its methods are safe for concurrent use, though collectives that are made concurrently have
// no order on which the ranks could agree.
//
// Its first failure is final: every unfinished and later call returns it, on every rank.
type Comm struct {
	spec    spec // what it was made from
	checker checker

	control *control.Group // where its ranks meet to make another communicator
	members *member.View
	mesh    *mesh.Mesh
	host    *host.Comm
	gpu     *gpu.Comm
	monitor *monitor.Monitor
	voter   *recovery.Voter
	pause   *recovery.Pause
	tracer  *trace.Recorder // nil if nobody reads events
	tunnel  *tunnel.Tunnel

	reducers atomic.Pointer[collnet.Servers] // nil if it has none

	// Do keeps these, so that it allocates nothing.
	spareTask  atomic.Pointer[host.Task]
	spareGroup atomic.Pointer[Group]

	releases sync.Once
}

// Rank is this rank's number, from 0.
func (c *Comm) Rank() int { return c.checker.rank }

// Size is the number of ranks.
func (c *Comm) Size() int { return c.checker.size }

// executor returns the one for a kind of memory.
func (c *Comm) executor(cuda bool) exec.Executor {
	if cuda {
		return c.gpu
	}
	return c.host
}

// Err is the failure that ended the communicator, or nil.
func (c *Comm) Err() error {
	if c.members.Failure() == nil {
		c.gpu.Check()
	}
	return c.members.Err()
}

// Abort fails every unfinished and later call, wakes their waiters, and releases their streams. Other ranks fail once they need this
// one. The communicator must still be destroyed.
func (c *Comm) Abort() {
	c.members.Abort(fault.New(fault.Aborted, "rank %d aborted the communicator", c.Rank()))
	c.ReleaseStreams()
}

// Revoke is Abort, but this rank stays a member: [Comm.FailedRanks], [Comm.Shrink] and the like still work, as they do after any
// failure that the rank did not ask for.
func (c *Comm) Revoke() {
	c.members.Revoke(fault.New(fault.InvalidUsage, "rank %d revoked the communicator", c.Rank()))
	c.ReleaseStreams()
}

// Destroy waits for unfinished calls, checks that the ranks agreed on the last ones, and frees the communicator whatever the result. It
// returns a failure only if no other method has. A receive into host memory that meets no message within a second is cancelled.
//
// Beyond that, it waits for another rank only if this one's last collective had a root, or if one of its messages has not been
// received: until that rank makes the matching call, or for 30 seconds at most. With reducing servers, it also waits until
// the other ranks have their last sums.
func (c *Comm) Destroy() (err error) {
	if !c.members.BeginClose() {
		return fault.ErrDestroyed
	}
	if !c.pause.Released() {
		c.monitor.Drain()
		c.leaveReducers()
	}
	if !c.members.Reported() {
		err = c.Err()
	}
	c.close()
	return err
}

// close frees the communicator without waiting for its calls.
func (c *Comm) close() {
	c.members.Leave()
	c.unregister()
	c.members.Close()
	c.ReleaseStreams()
	c.release()
}

// release gives up all but the rank's place in the control plane.
func (c *Comm) release() {
	c.releases.Do(func() {
		c.unregister()
		c.monitor.TraceLinks()
		c.monitor.Stop()
		c.executor(false).Close()
		c.executor(true).Close()
		c.closeReducers()
		c.tracer.Close()
		c.tunnel.Close()
		c.mesh.Close()
	})
}

func (c *Comm) unregister() {
	c.monitor.Unregister()
	c.voter.Unregister()
	c.members.Unregister()
}
