package main

// #include "bridge.h"
import "C"

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"unsafe"

	"github.com/pkg/errors"

	"goccl/core"
)

// comm is what a communicator's handle stands for. It exists before its core.Comm and after it, because NCCL gives out
// the handle before the ranks have joined, and keeps it valid after the communicator is finalized.
type comm struct {
	rank, size int
	live       atomic.Pointer[core.Comm] // nil before joining and after finishing

	joining    context.Context // ends when the communicator is aborted
	cancelJoin context.CancelFunc

	mu       sync.Mutex // held to change live, and guards what follows
	finished bool
	failure  error // the error to report while there is no live communicator

	windows       sync.Map      // the set of its windows' handles
	registrations sync.Map      // from a registration's handle to the function that deregisters it
	deviceComms   sync.Map      // from a GPU address, which identifies it, to a *core.DeviceComm
	changes       atomic.Uint64 // odd while live is being replaced

	nccl ncclState
}

// initFunc makes a core.Comm. A split returns nil, and no error, for a rank that it leaves out.
type initFunc func(context.Context, core.Config) (*core.Comm, error)

func newComm(rank, size int) *comm {
	c := &comm{rank: rank, size: size}
	c.joining, c.cancelJoin = context.WithCancel(context.Background())
	return c
}

func withID(id core.UniqueID, rank, size int) initFunc {
	return func(ctx context.Context, cfg core.Config) (*core.Comm, error) {
		return core.Init(ctx, id, rank, size, cfg)
	}
}

// join waits for the other ranks, and stores the new communicator or the error.
func (c *comm) join(create initFunc, cfg core.Config) error {
	var joined *core.Comm
	err := refuseIfPrepared()
	if err == nil {
		joined, err = create(c.joining, cfg)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.joining.Err() != nil {
		if joined != nil {
			joined.Abort()
			_ = joined.Destroy() // It would only report the abort.
		}
		err = newError(core.ErrAborted, "this rank was stopped while it waited for the other ranks to join")
	}
	c.failure = err
	if err == nil {
		c.live.Store(joined)
	}
	return err
}

// fail records an error for the handle to report, such as the reason why it never joined.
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
		return nil, badArgument("this communicator's ranks have not joined yet; in a group they join at ncclGroupEnd, " +
			"and without blocking, when ncclCommGetAsyncError says so")
	}
}

// err returns the communicator's asynchronous error, as gocclCommError and ncclCommGetAsyncError report it.
func (c *comm) err() error {
	if c.nccl.unfinished.Load() > 0 {
		return errInProgress
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if live := c.live.Load(); live != nil && !c.finished && c.failure == nil {
		err := live.Err()
		replaced := c.changes.Load()%2 == 1 && errors.Is(err, core.ErrInvalidUsage)
		if !replaced && !c.nccl.revoked.Load() { // NCCL does not count revoking as an error.
			return err
		}
	}
	return c.failure
}

func (c *comm) abort() {
	c.cancelJoin()
	c.mu.Lock() // A join that missed the cancellation has stored its communicator by now.
	live := c.live.Load()
	c.mu.Unlock()
	if live != nil {
		live.Abort()
	}
}

// finish destroys the core's communicator. Another thread can still abort it while Destroy waits. Only the first call
// does anything, and first says whether this was it.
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
	// Destroy does not return a failure that Err has reported, so Err must come second. ErrInvalidUsage only says that
	// the communicator is destroyed.
	if failure := live.Err(); !errors.Is(failure, core.ErrInvalidUsage) {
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
	for window := range c.windows.Range {
		_, _ = removeWindow(window.(uint64)) // a concurrent deregistration may have done so
	}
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
	if err := refuseIfPrepared(); err != nil {
		return report(err)
	}
	made, err := core.NewUniqueID()
	*uniqueID(id) = made
	return report(err)
}

//export goGetUniqueIdAt
func goGetUniqueIdAt(id *C.gocclUniqueId, address, job *C.char) (status C.Status) {
	defer guard(&status)
	reserveStack(false)
	if id == nil {
		return report(badArgument("the pointer for the unique id is NULL"))
	}
	if err := refuseIfPrepared(); err != nil {
		return report(err)
	}
	made, err := core.UniqueIDAt(C.GoString(address), C.GoString(job))
	*uniqueID(id) = made
	return report(err)
}

//export goCommInit
func goCommInit(out *C.gocclComm, id *C.gocclUniqueId, rank, size C.int, config *C.gocclConfig) (status C.Status) {
	defer guard(&status)
	reserveStack(false)
	if out != nil {
		*out = 0
	}
	if id == nil {
		return report(badArgument("the unique id is NULL"))
	}
	return report(create(out, newComm(int(rank), int(size)), withID(*uniqueID(id), int(rank), int(size)), config))
}

//export goInitLimit
func goInitLimit(initTimeout C.double, seconds *C.double) (status C.Status) {
	defer guard(&status)
	reserveStack(false)
	if seconds == nil {
		return report(badArgument("the pointer for the limit is NULL"))
	}
	limit, err := duration(initTimeout)
	if err == nil {
		limit, err = core.Config{InitTimeout: limit}.InitLimit()
	}
	*seconds = C.double(limit.Seconds())
	return report(err)
}

//export goCommSubgroup
func goCommSubgroup(out *C.gocclComm, handle C.gocclComm, list *C.int, count C.int, config *C.gocclConfig) (status C.Status) {
	defer guard(&status)
	reserveStack(false)
	_, parent, err := liveComm(handle)
	if err != nil {
		return report(err)
	}
	ranks, err := rankList(list, count, parent.Size())
	if err != nil {
		return report(err)
	}
	subgroup := func(ctx context.Context, cfg core.Config) (*core.Comm, error) {
		return parent.Subgroup(ctx, ranks, cfg)
	}
	return report(create(out, newComm(slices.Index(ranks, parent.Rank()), len(ranks)), subgroup, config))
}

func liveComm(handle C.gocclComm) (*comm, *core.Comm, error) {
	c, err := comms.get(uint64(handle))
	if err != nil {
		return nil, nil, err
	}
	live, err := c.usable()
	return c, live, err
}

func rankList(list *C.int, count C.int, most int) (ranks []int, err error) {
	if list == nil || count < 1 || int(count) > most {
		return nil, badArgument("the list of ranks is NULL, or its length, %d, is not from 1 to %d", count, most)
	}
	for _, rank := range unsafe.Slice(list, count) {
		ranks = append(ranks, int(rank))
	}
	return ranks, nil
}

// create joins a communicator, and writes its handle to out. Every way to make one through goccl.h ends here.
func create(out *C.gocclComm, c *comm, connect initFunc, config *C.gocclConfig) error {
	if out == nil {
		return badArgument("the pointer for the communicator is NULL")
	}
	if config == nil {
		config = &C.gocclConfig{structSize: C.sizeof_gocclConfig}
	}
	if err := checkStruct("gocclConfig", unsafe.Pointer(config), C.sizeof_gocclConfig); err != nil {
		return err
	}
	timeout, err := duration(config.timeout)
	if err != nil {
		return err
	}
	initTimeout, err := duration(config.initTimeout)
	if err != nil {
		return err
	}
	handle, err := comms.add(c)
	if err != nil {
		return err
	}
	cfg := core.Config{Name: C.GoString(config.name), Timeout: timeout, InitTimeout: initTimeout,
		MinChannels: int(config.minChannels), MaxChannels: int(config.maxChannels)}
	joined := spawn(func() error { return c.join(connect, cfg) })
	if err := await(joined, config.interrupt, c.abort); err != nil {
		_ = destroy(handle) // It never joined, so it has no other error to report.
		return err
	}
	*out = C.gocclComm(handle)
	return nil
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

//export goCommFinalize
func goCommFinalize(handle C.gocclComm, interrupt *C.gocclInterrupt) (status C.Status) {
	defer guard(&status)
	reserveStack(false)
	c, err := comms.get(uint64(handle))
	if err != nil {
		return report(err)
	}
	return report(await(spawn(func() error {
		_, err := c.finish()
		return err
	}), *interrupt, c.abort))
}

//export goCommDestroy
func goCommDestroy(handle C.gocclComm) (status C.Status) {
	defer guard(&status)
	reserveStack(false)
	return report(destroy(uint64(handle)))
}
