package main

// #include "bridge.h"
import "C"

import (
	"cmp"
	"context"

	"github.com/pkg/errors"

	"goccl/core"
)

// ncclGroup is what one thread has put off until its outermost ncclGroupEnd. Only that thread touches it.
type ncclGroup struct {
	handle          uint64
	requests        []*commRequest
	calls           core.Group
	collectiveSteps map[*comm][]func(*comm) error // from runOrDefer, in order for each communicator
	ends            []func() error                // finalize or destroy a communicator

	blocking, nonblocking bool               // which kinds of communicator the group has
	toSelf                map[*core.Comm]int // each rank's sends to itself, less its receives from itself
}

var errUnpairedSelfCall = newError(core.ErrInvalidUsage, "a rank's send to itself and its receive must be in one group")

// checkBlockingMode records whether c blocks, and refuses a group that mixes the two modes.
func (g *ncclGroup) checkBlockingMode(c *comm) error {
	g.blocking, g.nonblocking = g.blocking || !c.nccl.nonblocking, g.nonblocking || c.nccl.nonblocking
	if g.blocking && g.nonblocking {
		return badArgument("a group cannot have both blocking and nonblocking communicators")
	}
	return nil
}

func (g *ncclGroup) countSelf(c *core.Comm, kind core.Kind) {
	if g.toSelf == nil {
		g.toSelf = map[*core.Comm]int{}
	}
	if kind == core.Send {
		g.toSelf[c]++
	} else {
		g.toSelf[c]--
	}
}

// idleGroups has finished groups for reuse. They keep their storage and their handles, which no user sees.
var idleGroups = make(chan *ncclGroup, 64)

// groupOf returns the thread's open group, which it makes at the group's first call.
func groupOf(open *C.NcclGroup) (group *ncclGroup, err error) {
	if open.handle != 0 {
		return groups.get(uint64(open.handle))
	}
	select {
	case group = <-idleGroups:
	default:
		group = new(ncclGroup)
		group.handle, err = groups.add(group)
	}
	open.handle = C.uint64_t(group.handle)
	return group, err
}

func (g *ncclGroup) release() {
	g.calls.Reset()
	g.requests, g.collectiveSteps, g.ends, g.toSelf = nil, nil, nil, nil
	g.blocking, g.nonblocking = false, false
	select {
	case idleGroups <- g:
	default:
		_, _ = groups.remove(g.handle) // It cannot fail: nobody else has the handle.
	}
}

func (g *ncclGroup) run() error {
	for _, unmatched := range g.toSelf {
		if unmatched != 0 {
			g.drop()
			return errUnpairedSelfCall
		}
	}
	if g.requests == nil && g.collectiveSteps == nil && g.ends == nil {
		return g.calls.Do(context.Background())
	}
	initErr := startAll(g.requests)
	// Every part runs even if an earlier one has failed.
	callsErr := g.calls.Do(context.Background())
	stepsErr := g.runCollectiveSteps()
	endsErr := runConcurrently(g.ends)
	err := cmp.Or(callsErr, stepsErr, endsErr)
	if err != nil && (initErr == nil || errors.Is(initErr, errInProgress)) {
		return err
	}
	return initErr
}

// runOrDefer runs a step that waits for every rank, such as registering a window. In an open group it defers the step
// to the group's end.
func runOrDefer(open *C.NcclGroup, handle C.gocclComm, step func(*comm) error) error {
	c, _, err := liveComm(handle)
	if err != nil {
		return err
	}
	if open == nil || open.depth == 0 {
		return step(c)
	}
	group, err := groupOf(open)
	if err != nil {
		return err
	}
	if group.collectiveSteps == nil {
		group.collectiveSteps = map[*comm][]func(*comm) error{}
	}
	group.collectiveSteps[c] = append(group.collectiveSteps[c], step)
	return group.checkBlockingMode(c)
}

func (g *ncclGroup) runCollectiveSteps() error {
	var perComm []func() error
	for c, steps := range g.collectiveSteps {
		perComm = append(perComm, func() error {
			for _, step := range steps {
				if err := step(c); err != nil {
					return err
				}
			}
			return nil
		})
	}
	return runConcurrently(perComm)
}

// drop abandons the group without running it. Communicators that it would have made may have handles already, so those
// get an error to report.
func (g *ncclGroup) drop() {
	for _, r := range g.requests {
		r.child.fail(newError(core.ErrInvalidUsage, "this communicator was never made, as a call in its group failed"))
	}
}

// runConcurrently runs the steps at once, since they may be ranks that wait for each other. It waits for all of them,
// and returns the error of the first in the list that failed, whichever failed soonest.
func runConcurrently(steps []func() error) (first error) {
	results := make([]<-chan error, len(steps))
	for i, step := range steps {
		results[i] = spawn(step)
	}
	for _, result := range results {
		first = cmp.Or(first, <-result)
	}
	return first
}

//export goNcclGroupEnd
func goNcclGroupEnd(handle C.uint64_t, run C.int) (status C.Status) {
	defer guard(&status)
	reserveStack(false)
	group, err := groups.get(uint64(handle))
	if err != nil {
		return report(err)
	}
	defer group.release()
	if run == 0 {
		group.drop()
		return 0
	}
	return report(group.run())
}

//export goNcclEnd
func goNcclEnd(open *C.NcclGroup, handle C.gocclComm, free C.int) (status C.Status) {
	defer guard(&status)
	reserveStack(false)
	c, err := comms.get(uint64(handle))
	if err != nil {
		return report(err)
	}
	end := func() error {
		if free != 0 {
			return destroy(uint64(handle))
		}
		if c.nccl.revoked.Load() {
			return badArgument("a revoked communicator cannot be finalized; destroy it")
		}
		first, err := c.finish()
		if !first {
			return badArgument("this communicator has been finalized already")
		}
		return err
	}
	if open.depth == 0 {
		return report(end())
	}
	group, err := groupOf(open)
	if err == nil {
		group.ends = append(group.ends, end)
	}
	return report(err)
}
