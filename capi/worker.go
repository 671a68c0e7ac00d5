package main

// #include <stdlib.h>
// #include "bridge.h"
import "C"

import (
	"context"
	"sync"
	"unsafe"

	"goccl/core"
)

// worker is what a worker's handle stands for.
type worker struct {
	*core.Worker

	mu     sync.Mutex // is held through Next and Close
	comm   *core.Comm // that of the last task, and its handle
	handle uint64
	list   unsafe.Pointer // the last task's owners or sources, in C's memory
}

//export goWorkerCreate
func goWorkerCreate(out *C.gocclWorker, config *C.gocclWorkerConfig) (status C.Status) {
	defer guard(&status)
	reserveStack(false)
	if out == nil || config == nil || config.structSize != C.sizeof_gocclWorkerConfig {
		return report(badArgument("a pointer is NULL, or the config's structSize is not sizeof(gocclWorkerConfig)"))
	}
	saveEvery, err := duration(config.saveEvery)
	cfg := core.WorkerConfig{
		URL: C.GoString(config.url), Shards: int(config.shards), Terms: C.GoString(config.terms), Step: int64(config.step), SaveEvery: saveEvery,
	}
	if err == nil && config.ranks != 0 {
		_, cfg.Ranks, err = liveComm(config.ranks)
	}
	w := new(worker)
	if err == nil {
		w.Worker, err = core.NewWorker(cfg)
	}
	if err != nil {
		return report(err)
	}
	handle, err := workers.add(w)
	*out = C.gocclWorker(handle)
	return report(err)
}

//export goWorkerNext
func goWorkerNext(handle C.gocclWorker, last *C.gocclOutcome, out *C.gocclTask, interrupt *C.gocclInterrupt) (status C.Status) {
	defer guard(&status)
	reserveStack(false)
	w, err := workers.get(uint64(handle))
	if err != nil {
		return report(err)
	}
	if last == nil || out == nil {
		return report(badArgument("the pointer for the outcome or for the task is NULL"))
	}
	busy, err := duration(last.busy)
	if err != nil {
		return report(err)
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	outcome := core.Outcome{
		Failed: last.failed != 0, Discarded: last.discarded != 0, Busy: busy, Fingerprint: uint64(last.fingerprint), Step: int64(last.step),
	}
	var task core.Task
	err = interruptibly(interrupt, func(ctx context.Context) (err error) {
		task, err = w.Next(ctx, outcome)
		return err
	})
	if err == nil {
		err = w.describe(task, out)
	}
	return report(err)
}

func (w *worker) describe(task core.Task, out *C.gocclTask) (err error) {
	if task.Comm != w.comm {
		w.dropComm()
	}
	if task.Comm != w.comm {
		c := newComm(task.Comm.Rank(), task.Comm.Size())
		c.live.Store(task.Comm)
		if w.handle, err = comms.add(c); err != nil {
			return err
		}
		w.comm = task.Comm
	}
	list := task.Owners
	if task.Action == core.Copy {
		list = task.Sources
	}
	C.free(w.list)
	w.list = C.malloc(C.size_t(len(list)) * C.sizeof_int)
	for i, worker := range list {
		unsafe.Slice((*C.int)(w.list), len(list))[i] = C.int(worker)
	}
	*out = C.gocclTask{
		action: C.gocclAction(task.Action), step: C.int64_t(task.Step), id: C.uint64_t(task.ID), comm: C.gocclComm(w.handle),
		workers: (*C.int)(w.list), count: C.int(len(list)), first: asInt(task.First), keep: asInt(task.Keep), save: asInt(task.Save),
	}
	return nil
}

func asInt(b bool) C.int {
	if b {
		return 1
	}
	return 0
}

// dropComm frees only the handle. The communicator is the core's.
func (w *worker) dropComm() {
	_, _ = comms.remove(w.handle) // there may be none
	w.comm, w.handle = nil, 0
}

//export goWorkerLeave
func goWorkerLeave(handle C.gocclWorker) (status C.Status) {
	defer guard(&status)
	reserveStack(false)
	w, err := workers.get(uint64(handle))
	if err == nil {
		w.AskToLeave()
	}
	return report(err)
}

//export goWorkerHoldsLease
func goWorkerHoldsLease(handle C.gocclWorker, id C.uint64_t, holds *C.int) (status C.Status) {
	defer guard(&status)
	reserveStack(false)
	w, err := workers.get(uint64(handle))
	if err != nil {
		return report(err)
	}
	if holds == nil {
		return report(badArgument("the pointer for the answer is NULL"))
	}
	*holds = asInt(w.HoldsLease(context.Background(), uint64(id)))
	return report(nil)
}

//export goWorkerDestroy
func goWorkerDestroy(handle C.gocclWorker) (status C.Status) {
	defer guard(&status)
	reserveStack(false)
	w, err := workers.remove(uint64(handle))
	if err != nil {
		return report(err)
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	w.Close()
	w.dropComm()
	C.free(w.list)
	w.list = nil
	return report(nil)
}
