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

// birth is an NCCL communicator that is about to be made.
type birth struct {
	child  *comm
	parent *comm         // nil for an init
	id     core.UniqueID // of an init
	create maker
	out    *C.gocclComm
	early  bool // the child has its handle before it joins, so that another thread can abort it, and shows the progress
}

func newBirth(in *C.NcclBirth, parent *comm, rank, size int) (*birth, error) {
	b := &birth{child: newComm(rank, size), parent: parent, out: in.out}
	state := &b.child.nccl
	state.device = int(in.device)
	if parent != nil {
		state.device, state.ncclConfig = parent.nccl.device, parent.nccl.ncclConfig
	}
	if parent != nil && in.config == nil {
		return b, nil
	}
	var err error
	state.ncclConfig, err = readConfig(in.config)
	return b, err
}

// watched is the communicator whose mode the call has, and whose ncclCommGetAsyncError tells of its end.
func (b *birth) watched() *comm {
	if b.early {
		return b.child
	}
	return b.parent
}

func (b *birth) publish() error {
	handle, err := comms.add(b.child)
	atomic.StoreUint64((*uint64)(unsafe.Pointer(b.out)), handle) // the caller may be polling it
	return err
}

// begin makes the communicator now, or at the end of the open group.
func (b *birth) begin(open *C.NcclGroup) (err error) {
	if b.early {
		if err = b.publish(); err != nil {
			return err
		}
	}
	var group *ncclGroup
	if open.depth == 0 {
		err = startAll([]*birth{b})
	} else if group, err = groupOf(open); err == nil {
		if err = group.admit(b.watched()); err == nil {
			group.births = append(group.births, b)
		}
	}
	if b.early && err != nil && err != errInProgress { //nolint:errorlint // it is never wrapped
		_ = destroy(atomic.SwapUint64((*uint64)(unsafe.Pointer(b.out)), 0)) // it never joined
	}
	return err
}

// startAll runs births together, since they may be ranks that wait for each other. One parent's take turns, so that all
// of its ranks see them in one order.
func startAll(births []*birth) error {
	failTogether(births)
	steps := make([]func() error, len(births))
	for i, b := range births {
		turn, before := make(chan struct{}), (*chan struct{})(nil)
		if b.parent != nil {
			before = b.parent.nccl.lastChild.Swap(&turn)
		}
		steps[i] = func() error {
			defer close(turn)
			if before != nil {
				<-*before
			}
			return b.run()
		}
	}
	if len(births) == 0 || !births[0].watched().nccl.nonblocking {
		return together(steps)
	}
	for i, b := range births {
		watched := b.watched()
		watched.nccl.unfinished.Add(1)
		spawn(func() error {
			defer watched.nccl.unfinished.Add(-1)
			if err := steps[i](); err != nil {
				watched.fail(err)
			}
			return nil
		})
	}
	return errInProgress
}

func (b *birth) run() error {
	if b.parent != nil { // ending the parent ends the wait
		defer context.AfterFunc(b.parent.joining, b.child.cancelJoin)()
	}
	options := &b.child.nccl
	err := b.child.join(b.create, core.Config{Name: options.name, MinChannels: options.minCTAs, MaxChannels: options.maxCTAs})
	if live := b.child.live.Load(); live != nil && !b.early {
		b.child.rank, b.child.size = live.Rank(), live.Size()
		return b.publish()
	}
	return err
}

//export goNcclInit
func goNcclInit(in *C.NcclBirth, id *C.gocclUniqueId, rank, size C.int) (status C.Status) {
	defer guard(&status)
	reserveStack(false)
	if rank < 0 || rank >= size { // in a group, core would see it only at the end
		return report(badArgument("there is no rank %d in a communicator of %d ranks", rank, size))
	}
	b, err := newBirth(in, nil, int(rank), int(size))
	if err != nil {
		return report(err)
	}
	b.id = *uniqueID(id)
	b.early, b.create = true, withID(b.id, int(rank), int(size))
	return report(b.begin(in.group))
}

// derive makes a child of in's parent. plan checks the arguments, and says how.
func derive(in *C.NcclBirth, plan func(b *birth, parent *core.Comm) error) error {
	parent, live, err := liveComm(in.parent)
	if err != nil {
		return err
	}
	b, err := newBirth(in, parent, 0, 0)
	if err != nil {
		return err
	}
	if err := plan(b, live); err != nil {
		return err
	}
	return b.begin(in.group)
}

//export goNcclSplit
func goNcclSplit(in *C.NcclBirth, color, key C.int) (status C.Status) {
	defer guard(&status)
	reserveStack(false)
	return report(derive(in, func(b *birth, parent *core.Comm) error {
		b.create = func(ctx context.Context, cfg core.Config) (*core.Comm, error) {
			if color < core.NoColor { // NCCL takes it as any other color
				return parent.Split(ctx, int(uint32(color)), int(key), cfg)
			}
			return parent.Split(ctx, int(color), int(key), cfg)
		}
		return nil
	}))
}

//export goNcclShrink
func goNcclShrink(in *C.NcclBirth, list *C.int, count, revoke C.int) (status C.Status) {
	defer guard(&status)
	reserveStack(false)
	return report(derive(in, func(b *birth, parent *core.Comm) error {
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
			b.parent.nccl.revoked.Store(true)
			parent.Revoke()
		}
		b.create = func(ctx context.Context, cfg core.Config) (*core.Comm, error) {
			return parent.Shrink(ctx, excluded, cfg)
		}
		return nil
	}))
}

//export goNcclGrow
func goNcclGrow(in *C.NcclBirth, given *C.gocclUniqueId, size C.int) (status C.Status) {
	defer guard(&status)
	reserveStack(false)
	return report(derive(in, func(b *birth, parent *core.Comm) error {
		var id *core.UniqueID
		if given != nil {
			id = new(*uniqueID(given))
		}
		b.early, b.child.rank, b.child.size = true, parent.Rank(), int(size)
		b.create = func(ctx context.Context, cfg core.Config) (*core.Comm, error) {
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
