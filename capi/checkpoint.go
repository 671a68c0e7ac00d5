package main

// #include <malloc.h>
// #include "bridge.h"
import "C"

import (
	"context"
	"runtime/debug"
	"sync"
	"sync/atomic"

	"goccl/core"
)

var checkpoint struct {
	sync.Mutex // held to prepare or restore
	prepared   atomic.Bool
}

// refuseIfPrepared guards what would open a socket.
func refuseIfPrepared() error {
	if checkpoint.prepared.Load() {
		return refuse(core.ErrInvalidUsage, "this process has been prepared for a checkpoint; restore it first")
	}
	return nil
}

// everyLive lists the communicators that have joined, and have not been finalized.
func everyLive() (owners []*comm, lives []*core.Comm, err error) {
	for c := range comms.all {
		c.mu.Lock()
		live, over := c.live.Load(), c.finished || c.failure != nil
		c.mu.Unlock()
		if live == nil && !over || c.nccl.unfinished.Load() > 0 {
			err = refuse(core.ErrInvalidUsage, "a communicator is still being made; wait for that before a checkpoint")
		} else if live != nil {
			owners, lives = append(owners, c), append(lives, live)
		}
	}
	return owners, lives, err
}

// succeed puts next behind the handle, unless that has been ended meanwhile.
func (c *comm) succeed(next *core.Comm) {
	c.mu.Lock()
	ended := c.finished || c.joining.Err() != nil
	if !c.finished {
		c.live.Store(next)
	}
	finished := c.finished
	c.mu.Unlock()
	if ended {
		next.Abort()
	}
	if finished {
		_ = next.Destroy() // the abort is its error
	}
}

func prepare(ctx context.Context) error {
	checkpoint.Lock()
	defer checkpoint.Unlock()
	if err := refuseIfPrepared(); err != nil {
		return err
	}
	checkpoint.prepared.Store(true)
	_, lives, err := everyLive()
	if err == nil {
		err = core.PrepareCheckpoint(ctx, lives...)
	}
	checkpoint.prepared.Store(err == nil)
	if err == nil { // or freed memory would be saved too
		debug.FreeOSMemory()
		C.malloc_trim(0)
	}
	return err
}

func restore(ctx context.Context) error {
	checkpoint.Lock()
	defer checkpoint.Unlock()
	if !checkpoint.prepared.Load() {
		return refuse(core.ErrInvalidUsage, "this process has not been prepared for a checkpoint")
	}
	owners, lives, _ := everyLive() // none can be in the making
	defer changing(owners...)()
	next, err := core.RestoreCheckpoint(ctx, lives...)
	for i, c := range owners {
		if next[i] != lives[i] {
			c.succeed(next[i])
		}
	}
	checkpoint.prepared.Store(err != nil)
	return err
}

// changing hides, from those who ask after a handle, that its old communicator ends just before the new one takes over.
func changing(owners ...*comm) (done func()) {
	for _, c := range owners {
		c.changes.Add(1)
	}
	return func() {
		for _, c := range owners {
			c.changes.Add(1)
		}
	}
}

func (c *comm) pause(ctx context.Context, resume bool) error {
	live, err := c.usable()
	if err != nil {
		return err
	} else if !resume {
		return live.Suspend(ctx)
	}
	defer changing(c)()
	next, err := live.Resume(ctx)
	if err == nil {
		c.succeed(next)
	}
	return err
}

//export goCheckpoint
func goCheckpoint(restores C.int, interrupt *C.gocclInterrupt) (status C.Status) {
	defer guard(&status)
	reserveStack(false)
	if restores != 0 {
		return report(interruptibly(interrupt, restore))
	}
	return report(interruptibly(interrupt, prepare))
}

//export goCommPause
func goCommPause(open *C.NcclGroup, handle C.gocclComm, resume C.int, interrupt *C.gocclInterrupt) (status C.Status) {
	defer guard(&status)
	reserveStack(false)
	given := *interrupt
	return report(inTurn(open, handle, func(c *comm) error {
		return interruptibly(&given, func(ctx context.Context) error { return c.pause(ctx, resume != 0) })
	}))
}

//export goCommMemory
func goCommMemory(handle C.gocclComm, bytes *C.uint64_t, suspended *C.int) (status C.Status) {
	defer guard(&status)
	reserveStack(false)
	_, live, err := liveComm(handle)
	if err == nil && bytes != nil {
		*bytes = C.uint64_t(live.GPUMemory())
	}
	if err == nil && suspended != nil {
		*suspended = map[bool]C.int{true: 1}[live.Suspended()]
	}
	return report(err)
}
