package main

// A failed CUDA call holds its stream, so that nothing reads its output. These exports let the program choose whether
// the stream is then released, or traps and so faults the CUDA context.

/*
#include <stdlib.h>
#include "bridge.h"
*/
import "C"

import (
	"cmp"
	"math"
	"slices"
	"strings"
	"unsafe"
)

//export goCommReleaseStreams
func goCommReleaseStreams(handle C.gocclComm) (status C.Status) {
	defer guard(&status)
	reserveStack(false)
	_, live, err := liveComm(handle)
	if err == nil {
		live.ReleaseStreams()
	}
	return report(err)
}

//export goCommSetHoldTimeout
func goCommSetHoldTimeout(handle C.gocclComm, seconds C.double) (status C.Status) {
	defer guard(&status)
	reserveStack(false)
	_, live, err := liveComm(handle)
	if err != nil {
		return report(err)
	}
	limit, err := duration(seconds)
	if err == nil {
		live.SetHoldTimeout(limit)
	}
	return report(err)
}

//export goCommCudaCalls
func goCommCudaCalls(handle C.gocclComm, calls *C.uint64_t) (status C.Status) {
	defer guard(&status)
	reserveStack(false)
	_, live, err := liveComm(handle)
	if err != nil {
		return report(err)
	}
	if calls == nil {
		return report(badArgument("the pointer for the count is NULL"))
	}
	*calls = C.uint64_t(live.CUDACalls())
	return 0
}

//export goCommTrapOnFailure
func goCommTrapOnFailure(handle C.gocclComm, calls C.uint64_t) (status C.Status) {
	defer guard(&status)
	reserveStack(false)
	_, live, err := liveComm(handle)
	if err == nil {
		err = live.TrapOnFailure(uint64(calls))
	}
	return report(err)
}

//export goCommCancelTraps
func goCommCancelTraps(handle C.gocclComm) (status C.Status) {
	defer guard(&status)
	reserveStack(false)
	_, live, err := liveComm(handle)
	if err == nil {
		live.CancelTraps()
	}
	return report(err)
}

//export goNcclAbort
func goNcclAbort(handle C.gocclComm) (status C.Status) {
	defer guard(&status)
	reserveStack(false)
	c, err := comms.get(uint64(handle))
	if err != nil {
		return report(err)
	}
	if live := c.live.Load(); live != nil && (live.Err() != nil || live.Stalled()) && torchWatchdogAborts() {
		_ = live.TrapOnFailure(math.MaxUint64) // It fails only if the program has revoked, and so has dealt with the failure.
	}
	c.abort()
	return 0
}

// torchWatchdogAborts reports whether an abort after a failure or a stall comes from torch's watchdog, which then ends
// the process. Such an abort must not release the streams: the program has not asked to go on, and its main thread may be
// about to save the failed call's output. With a blocking wait, torch starts no watchdog.
func torchWatchdogAborts() bool {
	setting := func(name string) string { return cmp.Or(getenv("TORCH_"+name), getenv(name)) }
	blocks := slices.Contains([]string{"1", "y", "yes", "t", "true"}, strings.ToLower(setting("NCCL_BLOCKING_WAIT")))
	return strings.TrimSpace(setting("NCCL_ASYNC_ERROR_HANDLING")) == "1" && !blocks
}

// getenv reads C's environment. Go's is a copy that misses the host's later changes.
func getenv(name string) string {
	text := C.CString(name)
	defer C.free(unsafe.Pointer(text))
	return C.GoString(C.getenv(text))
}
