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
	handle uint64
	births []*birth
	calls  core.Group
	chores map[*comm][]func(*comm) error // that need every rank, in order
	ends   []func() error

	blocking, nonblocking bool               // it has such a communicator
	toSelf                map[*core.Comm]int // sends less receives
}

var errLoneSelf = refuse(core.ErrInvalidUsage, "a rank's send to itself and its receive must be in one group")

func (g *ncclGroup) admit(c *comm) error {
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

// idleGroups keep their handles, which no user sees, and their storage.
var idleGroups = make(chan *ncclGroup, 64)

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
	g.births, g.chores, g.ends, g.toSelf, g.blocking, g.nonblocking = nil, nil, nil, nil, false, false
	select {
	case idleGroups <- g:
	default:
		_, _ = groups.remove(g.handle) // nobody else has it
	}
}

func (g *ncclGroup) run() error {
	for _, unmatched := range g.toSelf {
		if unmatched != 0 {
			g.drop()
			return errLoneSelf
		}
	}
	if g.births == nil && g.chores == nil && g.ends == nil {
		return g.calls.Do(context.Background())
	}
	born := startAll(g.births)
	if err := cmp.Or(g.calls.Do(context.Background()), g.doChores(), together(g.ends)); err != nil && (born == nil || errors.Is(born, errInProgress)) {
		return err
	}
	return born
}

// inTurn does something that needs every rank: now, or at the end of the open group.
func inTurn(open *C.NcclGroup, handle C.gocclComm, chore func(*comm) error) error {
	c, _, err := liveComm(handle)
	if err != nil {
		return err
	} else if open == nil || open.depth == 0 {
		return chore(c)
	}
	group, err := groupOf(open)
	if err != nil {
		return err
	} else if group.chores == nil {
		group.chores = map[*comm][]func(*comm) error{}
	}
	group.chores[c] = append(group.chores[c], chore)
	return group.admit(c)
}

func (g *ncclGroup) doChores() error {
	var steps []func() error
	for c, chores := range g.chores {
		steps = append(steps, func() (err error) {
			for i := 0; i < len(chores) && err == nil; i++ {
				err = chores[i](c)
			}
			return err
		})
	}
	return together(steps)
}

// drop runs nothing. Some communicators that were to be made have handles already, so they fail.
func (g *ncclGroup) drop() {
	for _, b := range g.births {
		b.child.fail(refuse(core.ErrInvalidUsage, "this communicator was never made, as a call in its group failed"))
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
