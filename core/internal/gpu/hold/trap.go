package hold

// This file makes sure that a trap takes effect. When several processes fault their contexts on one GPU at once, the driver can lose one
// of the faults, and that process's stream then never ends. So they take turns. If a fault is still lost, its process exits.

import (
	"context"
	"net"
	"sync"
	"time"

	"goccl/core/internal/fault"
	"goccl/core/internal/gpu/poll"
	"goccl/internal/clock"
	"goccl/internal/fork"
)

// GPU is what a Controller needs of its device for that.
type GPU struct {
	Name string // the same in every process

	// Faulted reports whether the driver knows of a fault in the context. It may block.
	Faulted func() bool

	// Exit ends the process, if the driver knows of no fault when ExitAfter has passed since the trap.
	Exit      func()
	ExitAfter time.Duration
}

const (
	turnLimit   = 4 * time.Second // on the wait for a turn; after 5 s a kernel traps unasked
	longestTurn = 500 * time.Millisecond
)

// trap lets the kernels that wait for it fault the context, and returns once they have.
func (c *Controller) trap() {
	endTurn := sync.OnceFunc(takeTurn(c.gpu.Name))
	defer endTurn()
	defer time.AfterFunc(longestTurn, endTurn).Stop()
	if !c.allowTrap() {
		return
	}
	ctx, cancel := clock.WithTimeout(context.Background(), c.gpu.ExitAfter)
	defer cancel()
	faulted := make(chan struct{})
	fault.Go(c.logPanic, func() {
		if poll.Until(ctx, 10*time.Millisecond, c.gpu.Faulted) == nil {
			close(faulted)
		}
	})
	select {
	case <-faulted:
		c.log.Info("the driver has reported the fault")
	case <-ctx.Done():
		c.log.Error("ending the process, whose GPU work would otherwise wait for ever: the driver has not reported the fault in " +
			c.gpu.ExitAfter.String())
		c.gpu.Exit()
	}
}

// allowTrap reports whether the kernels' memory is still there.
func (c *Controller) allowTrap() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.pinned == nil {
		return false
	}
	for _, state := range c.pinned.both() {
		state.MayTrap.Store(1)
	}
	return true
}

// takeTurn waits for a lock that the GPU's processes share, or for turnLimit. The lock is a socket's name, so it leaves no file, and ends
// with its process.
func takeTurn(gpu string) (end func()) {
	ctx, cancel := clock.WithTimeout(context.Background(), turnLimit)
	defer cancel()
	var lock *net.UnixConn
	if poll.Until(ctx, 5*time.Millisecond, func() bool {
		var err error
		lock, err = net.ListenUnixgram("unixgram", &net.UnixAddr{Name: "@goccl-trap-" + gpu})
		return err == nil
	}) != nil {
		return func() {}
	}
	disown := fork.OwnSocket(lock)
	return func() {
		disown()
		_ = lock.Close()
	}
}
