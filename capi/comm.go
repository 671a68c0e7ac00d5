package main

// #include "bridge.h"
import "C"

import (
	"context"
	"sync"
	"sync/atomic"
	"unsafe"

	"github.com/pkg/errors"

	"goccl/core"
)

// comm is what a communicator's handle stands for. NCCL gives out the handle before the ranks have joined, and keeps it
// after the communicator is finalized, so it outlasts the core.Comm at both ends.
type comm struct {
	rank, size int
	live       atomic.Pointer[core.Comm] // nil before joining and after finishing

	joining    context.Context // ends when the communicator is aborted
	cancelJoin context.CancelFunc

	mu       sync.Mutex // held to change live, and guards what follows
	finished bool
	failure  error // what went wrong before or after it was live

	nccl ncclState
}

func newComm(rank, size C.int) *comm {
	c := &comm{rank: int(rank), size: int(size)}
	c.joining, c.cancelJoin = context.WithCancel(context.Background())
	return c
}

func (c *comm) join(id core.UniqueID, cfg core.Config) error {
	joined, err := core.Init(c.joining, id, c.rank, c.size, cfg)
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.joining.Err() != nil {
		if err == nil {
			joined.Abort()
			_ = joined.Destroy() // the abort is the error
		}
		err = refuse(core.ErrAborted, "rank %d was stopped while it waited for the other ranks to join", c.rank)
	}
	if c.failure = err; err == nil {
		c.live.Store(joined)
	}
	return err
}

// fail stands in for a join that will not happen.
func (c *comm) fail(err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.failure = err
}

// usable returns the core's communicator, or why there is none.
func (c *comm) usable() (*core.Comm, error) {
	if live := c.live.Load(); live != nil {
		return live, nil
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	switch {
	case c.failure != nil:
		return nil, c.failure
	case c.finished:
		return nil, badArgument("this communicator has been finalized")
	default:
		return nil, badArgument("this communicator's ranks have not joined yet; in a group they join at ncclGroupEnd")
	}
}

func (c *comm) err() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if live := c.live.Load(); live != nil && !c.finished {
		return live.Err()
	}
	return c.failure
}

func (c *comm) abort() {
	c.cancelJoin()
	c.mu.Lock() // a join that missed the cancellation has stored its communicator by now
	live := c.live.Load()
	c.mu.Unlock()
	if live != nil {
		live.Abort()
	}
}

// finish destroys the core's communicator, which abort can reach meanwhile. Only its first call does anything.
func (c *comm) finish() (first bool, err error) {
	c.cancelJoin()
	c.mu.Lock()
	live, first := c.live.Load(), !c.finished
	c.finished = true
	c.mu.Unlock()
	if !first || live == nil {
		return first, nil
	}
	err = live.Destroy()
	c.mu.Lock()
	defer c.mu.Unlock()
	c.live.Store(nil)
	// Asking any sooner would count as reporting the failure, and Destroy would not return it.
	if failure := live.Err(); !errors.Is(failure, core.ErrInvalidUsage) { // which only says that it is destroyed
		c.failure = failure
	}
	return true, err
}

// destroy frees the handle last, so that another thread can abort a destroy that waits.
func destroy(handle uint64) error {
	c, err := comms.get(handle)
	if err != nil {
		return err
	}
	_, err = c.finish()
	_, _ = comms.remove(handle) // a concurrent abort may have done so
	return err
}

func uniqueID(id *C.gocclUniqueId) *core.UniqueID { return (*core.UniqueID)(unsafe.Pointer(id)) }

//export goGetUniqueId
func goGetUniqueId(id *C.gocclUniqueId) (status C.Status) {
	defer guard(&status)
	reserveStack(false)
	if id == nil {
		return report(badArgument("the pointer for the unique id is NULL"))
	}
	made, err := core.NewUniqueID()
	*uniqueID(id) = made
	return report(err)
}

//export goCommInit
func goCommInit(out *C.gocclComm, id *C.gocclUniqueId, rank, size C.int, config *C.gocclConfig) (status C.Status) {
	defer guard(&status)
	reserveStack(false)
	if out == nil {
		return report(badArgument("the pointer for the communicator is NULL"))
	}
	*out = 0
	if id == nil {
		return report(badArgument("the unique id is NULL"))
	}
	if config == nil {
		config = &C.gocclConfig{structSize: C.sizeof_gocclConfig}
	}
	if err := checkStruct("gocclConfig", unsafe.Pointer(config), C.sizeof_gocclConfig); err != nil {
		return report(err)
	}
	timeout, err := duration(config.timeout)
	if err != nil {
		return report(err)
	}
	c, cfg := newComm(rank, size), core.Config{Name: C.GoString(config.name), Timeout: timeout}
	handle, err := comms.add(c)
	if err != nil {
		return report(err)
	}
	if err := await(spawn(func() error { return c.join(*uniqueID(id), cfg) }), config.interrupt, c.abort); err != nil {
		_ = destroy(handle) // it never joined
		return report(err)
	}
	*out = C.gocclComm(handle)
	return 0
}

//export goCommRank
func goCommRank(handle C.gocclComm, rank, size *C.int) (status C.Status) {
	defer guard(&status)
	reserveStack(false)
	c, err := comms.get(uint64(handle))
	if err != nil {
		return report(err)
	}
	if rank != nil {
		*rank = C.int(c.rank)
	}
	if size != nil {
		*size = C.int(c.size)
	}
	return 0
}

//export goCommError
func goCommError(handle C.gocclComm, valid *C.int) (status C.Status) {
	defer guard(&status)
	reserveStack(false)
	c, err := comms.get(uint64(handle))
	if err != nil {
		return report(err)
	}
	*valid = 1
	return report(c.err())
}

//export goCommAbort
func goCommAbort(handle C.gocclComm) (status C.Status) {
	defer guard(&status)
	reserveStack(false)
	c, err := comms.get(uint64(handle))
	if err == nil {
		c.abort()
	}
	return report(err)
}

//export goCommDestroy
func goCommDestroy(handle C.gocclComm) (status C.Status) {
	defer guard(&status)
	reserveStack(false)
	return report(destroy(uint64(handle)))
}
