package main

// #include "bridge.h"
import "C"

import (
	"context"
	"slices"
	"sync/atomic"
	"unsafe"

	"goccl/core"
)

// commRequest is a request to make an NCCL communicator: an init, a split, a shrink or a grow.
type commRequest struct {
	child  *comm
	parent *comm         // nil for an init
	id     core.UniqueID // of an init
	create initFunc
	out    *C.gocclComm

	// publishFirst gives the child its handle before it joins. Another thread can then abort it, or poll its progress.
	publishFirst bool
}

func newCommRequest(in *C.NcclCommRequest, parent *comm, rank, size int) (*commRequest, error) {
	r := &commRequest{child: newComm(rank, size), parent: parent, out: in.out}
	state := &r.child.nccl
	state.device = int(in.device)
	if parent != nil {
		state.device, state.ncclConfig = parent.nccl.device, parent.nccl.ncclConfig
	}
	if parent != nil && in.config == nil {
		return r, nil
	}
	var err error
	state.ncclConfig, err = readConfig(in.config)
	return r, err
}

// reporter returns the communicator that decides whether the request blocks, and whose ncclCommGetAsyncError gives the
// result.
func (r *commRequest) reporter() *comm {
	if r.publishFirst {
		return r.child
	}
	return r.parent
}

// publish gives the child a handle, and writes that to the caller's pointer.
func (r *commRequest) publish() error {
	handle, err := comms.add(r.child)
	atomic.StoreUint64((*uint64)(unsafe.Pointer(r.out)), handle) // the caller may be polling it
	return err
}

// begin makes the communicator now, or at the end of the open group.
func (r *commRequest) begin(open *C.NcclGroup) error {
	if r.publishFirst {
		if err := r.publish(); err != nil {
			return err
		}
	}
	err := r.startOrDefer(open)
	if r.publishFirst && err != nil && err != errInProgress { //nolint:errorlint // it is never wrapped
		handle := atomic.SwapUint64((*uint64)(unsafe.Pointer(r.out)), 0)
		_ = destroy(handle) // It never joined, so it has no other error to report.
	}
	return err
}

func (r *commRequest) startOrDefer(open *C.NcclGroup) error {
	if open.depth == 0 {
		return startAll([]*commRequest{r})
	}
	group, err := groupOf(open)
	if err != nil {
		return err
	}
	if err := group.checkBlockingMode(r.reporter()); err != nil {
		return err
	}
	group.requests = append(group.requests, r)
	return nil
}

// startAll runs the requests concurrently, since they may be ranks that wait for each other. Requests with the same
// parent run one after another, so that all of the parent's ranks see them in the same order.
func startAll(requests []*commRequest) error {
	shareSystemErrors(requests)
	steps := make([]func() error, len(requests))
	for i, r := range requests {
		done := make(chan struct{})
		var previous *chan struct{}
		if r.parent != nil {
			previous = r.parent.nccl.lastChild.Swap(&done)
		}
		steps[i] = func() error {
			defer close(done)
			if previous != nil {
				<-*previous
			}
			return r.run()
		}
	}
	if len(requests) == 0 || !requests[0].reporter().nccl.nonblocking {
		return runConcurrently(steps)
	}
	for i, r := range requests {
		reporter := r.reporter()
		reporter.nccl.unfinished.Add(1)
		spawn(func() error {
			defer reporter.nccl.unfinished.Add(-1)
			if err := steps[i](); err != nil {
				reporter.fail(err)
			}
			return nil
		})
	}
	return errInProgress
}

func (r *commRequest) run() error {
	if r.parent != nil { // Aborting or destroying the parent ends the child's wait.
		stop := context.AfterFunc(r.parent.joining, r.child.cancelJoin)
		defer stop()
	}
	options := &r.child.nccl
	err := r.child.join(r.create, core.Config{Name: options.name, MinChannels: options.minCTAs, MaxChannels: options.maxCTAs})
	if live := r.child.live.Load(); live != nil && !r.publishFirst {
		r.child.rank, r.child.size = live.Rank(), live.Size()
		return r.publish()
	}
	return err
}

//export goNcclInit
func goNcclInit(in *C.NcclCommRequest, id *C.gocclUniqueId, rank, size C.int) (status C.Status) {
	defer guard(&status)
	reserveStack(false)
	if rank < 0 || rank >= size { // in a group, core would see it only at the end
		return report(badArgument("there is no rank %d in a communicator of %d ranks", rank, size))
	}
	r, err := newCommRequest(in, nil, int(rank), int(size))
	if err != nil {
		return report(err)
	}
	r.id = *uniqueID(id)
	r.publishFirst, r.create = true, withID(r.id, int(rank), int(size))
	return report(r.begin(in.group))
}

// derive makes a child of in's parent. plan checks the arguments, and sets the request's create function.
func derive(in *C.NcclCommRequest, plan func(r *commRequest, parent *core.Comm) error) error {
	parent, live, err := liveComm(in.parent)
	if err != nil {
		return err
	}
	r, err := newCommRequest(in, parent, 0, 0)
	if err != nil {
		return err
	}
	if err := plan(r, live); err != nil {
		return err
	}
	return r.begin(in.group)
}

//export goNcclSplit
func goNcclSplit(in *C.NcclCommRequest, color, key C.int) (status C.Status) {
	defer guard(&status)
	reserveStack(false)
	return report(derive(in, func(r *commRequest, parent *core.Comm) error {
		r.create = func(ctx context.Context, cfg core.Config) (*core.Comm, error) {
			if color < core.NoColor { // NCCL takes it as any other color
				return parent.Split(ctx, int(uint32(color)), int(key), cfg)
			}
			return parent.Split(ctx, int(color), int(key), cfg)
		}
		return nil
	}))
}

//export goNcclShrink
func goNcclShrink(in *C.NcclCommRequest, list *C.int, count, revoke C.int) (status C.Status) {
	defer guard(&status)
	reserveStack(false)
	return report(derive(in, func(r *commRequest, parent *core.Comm) error {
		excluded, err := rankList(list, count, parent.Size())
		if err != nil {
			return err
		}
		slices.Sort(excluded)
		if excluded[0] < 0 || excluded[len(excluded)-1] >= parent.Size() ||
			slices.Contains(excluded, parent.Rank()) {
			return badArgument("the ranks to exclude must be from 0 to %d, and not the caller's, %d", parent.Size()-1, parent.Rank())
		}
		if revoke != 0 {
			r.parent.nccl.revoked.Store(true)
			parent.Revoke()
		}
		r.create = func(ctx context.Context, cfg core.Config) (*core.Comm, error) {
			return parent.Shrink(ctx, excluded, cfg)
		}
		return nil
	}))
}

//export goNcclGrow
func goNcclGrow(in *C.NcclCommRequest, given *C.gocclUniqueId, size C.int) (status C.Status) {
	defer guard(&status)
	reserveStack(false)
	return report(derive(in, func(r *commRequest, parent *core.Comm) error {
		var id *core.UniqueID
		if given != nil {
			id = new(*uniqueID(given))
		}
		r.publishFirst, r.child.rank, r.child.size = true, parent.Rank(), int(size)
		r.create = func(ctx context.Context, cfg core.Config) (*core.Comm, error) {
			return parent.Grow(ctx, id, int(size), cfg)
		}
		return nil
	}))
}

//export goNcclRevoke
func goNcclRevoke(handle C.gocclComm) (status C.Status) {
	defer guard(&status)
	reserveStack(false)
	c, live, err := liveComm(handle)
	if err != nil {
		return report(err)
	}
	if c.nccl.revoked.Swap(true) {
		return report(badArgument("this communicator has been revoked already"))
	}
	live.Revoke()
	return 0
}

//export goNcclDevice
func goNcclDevice(handle C.gocclComm, device *C.int) (status C.Status) {
	defer guard(&status)
	reserveStack(false)
	c, err := comms.get(uint64(handle))
	if err == nil {
		*device = C.int(c.nccl.device)
	}
	return report(err)
}
