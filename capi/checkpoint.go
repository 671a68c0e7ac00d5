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

// refuseIfPrepared fails between a checkpoint's prepare and its restore. Call it before anything that opens a socket.
func refuseIfPrepared() error {
	if checkpoint.prepared.Load() {
		return newError(core.ErrInvalidUsage, "this process has been prepared for a checkpoint; restore it first")
	}
	return nil
}

// liveComms lists the communicators that have joined, and have not been finalized.
func liveComms() (owners []*comm, cores []*core.Comm, err error) {
	for c := range comms.all {
		c.mu.Lock()
		live, over := c.live.Load(), c.finished || c.failure != nil
		c.mu.Unlock()
		if live == nil && !over || c.nccl.unfinished.Load() > 0 {
			err = newError(core.ErrInvalidUsage, "a communicator is still being made; wait for that before a checkpoint")
		} else if live != nil {
			owners = append(owners, c)
			cores = append(cores, live)
		}
	}
	return owners, cores, err
}

// replaceLive makes the handle stand for next. If the handle has been aborted or finalized meanwhile, next is too.
func (c *comm) replaceLive(next *core.Comm) {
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
		_ = next.Destroy() // It would only report the abort.
	}
}

func prepare(ctx context.Context) error {
	checkpoint.Lock()
	defer checkpoint.Unlock()
	if err := refuseIfPrepared(); err != nil {
		return err
	}
	checkpoint.prepared.Store(true)
	_, cores, err := liveComms()
	if err == nil {
		err = core.PrepareCheckpoint(ctx, cores...)
	}
	checkpoint.prepared.Store(err == nil)
	if err == nil { // Return freed memory to the system, or the checkpoint would save it too.
		debug.FreeOSMemory()
		C.malloc_trim(0)
	}
	return err
}

func restore(ctx context.Context) error {
	checkpoint.Lock()
	defer checkpoint.Unlock()
	if !checkpoint.prepared.Load() {
		return newError(core.ErrInvalidUsage, "this process has not been prepared for a checkpoint")
	}
	owners, cores, _ := liveComms() // It cannot fail: no communicator can be made since prepare.
	endReplacing := beginReplacing(owners...)
	defer endReplacing()
	next, err := core.RestoreCheckpoint(ctx, cores...)
	for i, c := range owners {
		if next[i] != cores[i] {
			c.replaceLive(next[i])
		}
	}
	checkpoint.prepared.Store(err != nil)
	return err
}

// beginReplacing marks handles whose core.Comm is about to be replaced. The old one is destroyed just before the new
// one takes over, and comm.err must not report that as a failure.
func beginReplacing(owners ...*comm) (done func()) {
	for _, c := range owners {
		c.changes.Add(1)
	}
	return func() {
		for _, c := range owners {
			c.changes.Add(1)
		}
	}
}

func (c *comm) suspendOrResume(ctx context.Context, resume bool) error {
	live, err := c.usable()
	if err != nil {
		return err
	}
	if !resume {
		return live.Suspend(ctx)
	}
	endReplacing := beginReplacing(c)
	defer endReplacing()
	next, err := live.Resume(ctx)
	if err == nil {
		c.replaceLive(next)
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

//export goCommSuspendOrResume
func goCommSuspendOrResume(open *C.NcclGroup, handle C.gocclComm, resume C.int, interrupt *C.gocclInterrupt) (status C.Status) {
	defer guard(&status)
	reserveStack(false)
	given := *interrupt
	return report(runOrDefer(open, handle, func(c *comm) error {
		return interruptibly(&given, func(ctx context.Context) error { return c.suspendOrResume(ctx, resume != 0) })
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
		*suspended = 0
		if live.Suspended() {
			*suspended = 1
		}
	}
	return report(err)
}
