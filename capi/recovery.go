package main

// #include "bridge.h"
import "C"

import (
	"context"
	"unsafe"

	"goccl/core"
)

//export goCommFailedRanks
func goCommFailedRanks(handle C.gocclComm, needsQuorum C.int, list, count *C.int, interrupt *C.gocclInterrupt) (status C.Status) {
	defer guard(&status)
	reserveStack(false)
	c, live, err := liveComm(handle)
	if err != nil {
		return report(err)
	}
	if list == nil || count == nil {
		return report(badArgument("the pointer for the ranks, or for their count, is NULL"))
	}
	ctx, cancel := context.WithCancel(c.joining)
	defer cancel()
	failedRanks := live.FailedRanks
	if needsQuorum == 0 {
		failedRanks = live.FailedRanksWithoutQuorum
	}
	var failed []int
	err = await(spawn(func() (err error) {
		failed, err = failedRanks(ctx)
		return err
	}), *interrupt, cancel)
	for i, rank := range failed {
		unsafe.Slice(list, len(failed))[i] = C.int(rank)
	}
	*count = C.int(len(failed))
	return report(err)
}

//export goCommShrink
func goCommShrink(out *C.gocclComm, handle C.gocclComm, list *C.int, count C.int, config *C.gocclConfig) (status C.Status) {
	defer guard(&status)
	reserveStack(false)
	_, parent, err := liveComm(handle)
	var excluded []int
	if err == nil && count != 0 {
		excluded, err = rankList(list, count, parent.Size())
	}
	if err != nil {
		return report(err)
	}
	return report(createWithUnknownRank(out, config, func(ctx context.Context, cfg core.Config) (*core.Comm, error) {
		return parent.Shrink(ctx, excluded, cfg)
	}))
}

// createWithUnknownRank is create for a communicator whose rank and size are known only once it has joined.
func createWithUnknownRank(out *C.gocclComm, config *C.gocclConfig, connect initFunc) error {
	c := newComm(0, 0)
	if err := create(out, c, connect, config); err != nil {
		return err
	}
	if live := c.live.Load(); live != nil {
		c.rank, c.size = live.Rank(), live.Size()
		return nil
	}
	// A split has left this rank out, so it gets no handle.
	handle := uint64(*out)
	*out = 0
	return destroy(handle)
}

//export goCommInitFromEnv
func goCommInitFromEnv(out *C.gocclComm, config *C.gocclConfig) (status C.Status) {
	defer guard(&status)
	reserveStack(false)
	return report(createWithUnknownRank(out, config, core.InitFromEnv))
}

//export goCommSplit
func goCommSplit(out *C.gocclComm, handle C.gocclComm, color, key C.int, config *C.gocclConfig) (status C.Status) {
	defer guard(&status)
	reserveStack(false)
	_, parent, err := liveComm(handle)
	if err != nil {
		return report(err)
	}
	return report(createWithUnknownRank(out, config, func(ctx context.Context, cfg core.Config) (*core.Comm, error) {
		return parent.Split(ctx, int(color), int(key), cfg)
	}))
}

//export goCommGrow
func goCommGrow(out *C.gocclComm, handle C.gocclComm, id *C.gocclUniqueId, size C.int, config *C.gocclConfig) (status C.Status) {
	defer guard(&status)
	reserveStack(false)
	_, parent, err := liveComm(handle)
	if err != nil {
		return report(err)
	}
	return report(createWithUnknownRank(out, config, func(ctx context.Context, cfg core.Config) (*core.Comm, error) {
		return parent.Grow(ctx, uniqueID(id), int(size), cfg)
	}))
}

//export goCommRevoke
func goCommRevoke(handle C.gocclComm) (status C.Status) {
	defer guard(&status)
	reserveStack(false)
	_, live, err := liveComm(handle)
	if err == nil {
		live.Revoke()
	}
	return report(err)
}
