package main

// #include "bridge.h"
import "C"

import (
	"context"
	"unsafe"

	"goccl/core"
)

//export goCommFailedRanks
func goCommFailedRanks(handle C.gocclComm, list, count *C.int, interrupt *C.gocclInterrupt) (status C.Status) {
	defer guard(&status)
	reserveStack(false)
	c, live, err := liveComm(handle)
	if err != nil {
		return report(err)
	} else if list == nil || count == nil {
		return report(badArgument("the pointer for the ranks, or for their count, is NULL"))
	}
	ctx, cancel := context.WithCancel(c.joining)
	defer cancel()
	var failed []int
	err = await(spawn(func() (err error) {
		failed, err = live.FailedRanks(ctx)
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
	child := newComm(0, 0)
	return report(create(out, child, func(ctx context.Context, cfg core.Config) (*core.Comm, error) {
		made, err := parent.Shrink(ctx, excluded, cfg)
		if err == nil {
			child.rank, child.size = made.Rank(), made.Size()
		}
		return made, err
	}, config))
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
