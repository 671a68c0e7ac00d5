package main

// #include "bridge.h"
import "C"

import (
	"context"
	"sync"
	"unsafe"

	"goccl/core"
	"goccl/internal/clock"
)

// goRun runs an array of calls, and serves gocclRun. A single call skips the cost of a group.
//
//export goRun
func goRun(calls *C.gocclCall, count C.size_t) (status C.Status) {
	defer guard(&status)
	reserveStack(false)
	if count != 1 || calls == nil {
		return report(runGroup(calls, count))
	}
	var call core.Call
	var memory detector
	c, err := translate(&call, calls, &memory)
	if err != nil {
		return report(err)
	}
	ctx := contextFor(&calls.interrupt)
	err = c.Do(ctx, &call)
	releaseContext(ctx)
	memory.release()
	return report(err)
}

// groupPool has empty groups that keep their storage, so that a steady call allocates nothing.
var groupPool = sync.Pool{New: func() any { return new(core.Group) }}

func releaseGroup(group *core.Group) {
	group.Reset()
	groupPool.Put(group)
}

func runGroup(calls *cCall, count C.size_t) error {
	group := groupPool.Get().(*core.Group)
	defer releaseGroup(group)
	interrupt, err := collect(group, calls, count)
	if err != nil {
		return err
	}
	ctx := contextFor(&interrupt)
	defer releaseContext(ctx)
	return group.Do(ctx)
}

// collect adds an array of calls to a group, and returns the first interrupt among them.
func collect(group *core.Group, calls *cCall, count C.size_t) (interrupt C.gocclInterrupt, err error) {
	if calls == nil && count > 0 {
		return interrupt, badArgument("the array of calls is NULL")
	}
	for i := range count {
		in := (*cCall)(unsafe.Add(unsafe.Pointer(calls), i*calls.structSize))
		var call core.Call
		var memory detector
		c, err := translate(&call, in, &memory)
		if err == nil {
			err = group.Add(c, &call)
		}
		memory.release()
		if err != nil {
			return interrupt, err
		}
		if interrupt.requested == nil {
			interrupt = in.interrupt
		}
	}
	return interrupt, nil
}

func start(calls *cCall, count C.size_t) (*core.Work, error) {
	var group core.Group
	if _, err := collect(&group, calls, count); err != nil {
		return nil, err
	}
	return group.Start()
}

//export goStartWork
func goStartWork(calls *C.gocclCall, count C.size_t, out *C.gocclWork) (status C.Status) {
	defer guard(&status)
	reserveStack(false)
	if out == nil {
		return report(badArgument("the pointer for the work is NULL"))
	}
	// Take the handle first. If that failed after the calls had started, they could not be taken back.
	w := new(work)
	handle, err := works.add(w)
	if err != nil {
		return report(err)
	}
	if w.Work, err = start(calls, count); err != nil {
		_, _ = works.remove(handle) // It cannot fail: nobody else has the handle.
		return report(err)
	}
	*out = C.gocclWork(handle)
	return 0
}

type work struct{ *core.Work }

//export goWorkWait
func goWorkWait(handle C.gocclWork, timeout C.double, done *C.int) (status C.Status) {
	defer guard(&status)
	reserveStack(false)
	w, err := works.get(uint64(handle))
	if err != nil {
		return report(err)
	}
	limit, err := duration(max(timeout, 0))
	if err != nil {
		return report(err)
	}
	if limit > 0 && !w.Done() {
		ctx, cancel := clock.WithTimeout(context.Background(), limit)
		_ = w.Wait(ctx) // If the work has failed, the Wait below returns its error again.
		cancel()
	}
	if timeout >= 0 && !w.Done() {
		return 0
	}
	*done = 1
	return report(w.Wait(context.Background()))
}

//export goWorkJoin
func goWorkJoin(handle C.gocclWork, stream C.uintptr_t) (status C.Status) {
	defer guard(&status)
	reserveStack(false)
	w, err := works.get(uint64(handle))
	if err != nil {
		return report(err)
	}
	return report(w.Join(uintptr(stream)))
}

//export goWorkSource
func goWorkSource(handle C.gocclWork, rank *C.int) (status C.Status) {
	defer guard(&status)
	reserveStack(false)
	w, err := works.get(uint64(handle))
	if err != nil {
		return report(err)
	}
	if rank == nil {
		return report(badArgument("the pointer for the rank is NULL"))
	}
	*rank = C.int(w.Source())
	return 0
}

//export goWorkFree
func goWorkFree(handle C.gocclWork) (status C.Status) {
	defer guard(&status)
	reserveStack(false)
	_, err := works.remove(uint64(handle))
	return report(err)
}
