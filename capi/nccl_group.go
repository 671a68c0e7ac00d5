package main

// #include "bridge.h"
import "C"

import (
	"cmp"
	"context"

	"goccl/core"
)

// ncclGroup is what one thread has put off until its outermost ncclGroupEnd. Only that thread touches it.
type ncclGroup struct {
	joins []pendingJoin
	calls *core.Group
	ends  []func() error
}

type pendingJoin struct {
	comm *comm
	run  func() error
}

func groupOf(open *C.NcclGroup) (*ncclGroup, error) {
	if open.handle != 0 {
		return groups.get(uint64(open.handle))
	}
	group := &ncclGroup{calls: spareGroups.Get().(*core.Group)}
	handle, err := groups.add(group)
	open.handle = C.uint64_t(handle)
	return group, err
}

func (g *ncclGroup) run() error {
	joins := make([]func() error, len(g.joins))
	for i, join := range g.joins {
		joins[i] = join.run
	}
	return cmp.Or(together(joins), g.calls.Do(context.Background()), together(g.ends))
}

// drop runs nothing. The communicators that were to be made have handles already, so they fail.
func (g *ncclGroup) drop() {
	for _, join := range g.joins {
		join.comm.fail(refuse(core.ErrInvalidUsage, "this communicator was never made, as a call in its group failed"))
	}
}

// together runs the steps at once, since they may be ranks that wait for each other, and returns the first error.
func together(steps []func() error) (first error) {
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
	group, err := groups.remove(uint64(handle))
	if err != nil {
		return report(err)
	}
	defer recycle(group.calls)
	if run == 0 {
		group.drop()
		return 0
	}
	return report(group.run())
}

//export goNcclInit
func goNcclInit(open *C.NcclGroup, out *C.gocclComm, id *C.gocclUniqueId, rank, size C.int,
	name *C.char) (status C.Status) {
	defer guard(&status)
	reserveStack(false)
	if rank < 0 || rank >= size { // in a group, core would see it only at the end
		return report(badArgument("there is no rank %d in a communicator of %d ranks", rank, size))
	}
	c, ownID, cfg := newComm(rank, size), *uniqueID(id), core.Config{Name: C.GoString(name)}
	handle, err := comms.add(c)
	if err != nil {
		return report(err)
	}
	*out = C.gocclComm(handle) // at once, so that another thread can abort the wait
	if open.depth == 0 {
		err = c.join(ownID, cfg)
	} else if group, groupErr := groupOf(open); groupErr != nil {
		err = groupErr
	} else {
		group.joins = append(group.joins, pendingJoin{c, func() error { return c.join(ownID, cfg) }})
	}
	if err != nil {
		*out = 0
		_ = destroy(handle) // it never joined
	}
	return report(err)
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
