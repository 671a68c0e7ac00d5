package main

/*
#include <stdlib.h>

#include "threads.h"

Status reserveForRanks(int ranks);

static const char* failureMessage(Status status) { return ((Failure*)status)->message; }
static void freeFailure(Status status) { free((void*)status); }
*/
import "C"

import (
	"runtime"
	"strings"

	"github.com/pkg/errors"
)

// procsFor is GOMAXPROCS for a process with so many ranks. Each process has its own runtime, so a thread for each core would be far
// too many. But even on one core, heartbeats must be able to run beside callers that spin. A further rank has a caller, a proxy and
// a writer.
func procsFor(ranks int) int {
	const forOneRank, forEachFurtherRank = 4, 3
	return max(min(forOneRank+forEachFurtherRank*(ranks-1), runtime.NumCPU()), forOneRank)
}

// reserveThreads asks the front that started this runtime to enlarge its reserve.
func reserveThreads(ranks int) error {
	status := C.reserveForRanks(C.int(ranks))
	switch status {
	case 0:
		runtime.GOMAXPROCS(max(procsFor(ranks), runtime.GOMAXPROCS(0)))
		return nil
	case C.OUT_OF_MEMORY:
		return errors.New("out of memory")
	default:
		defer C.freeFailure(status)
		return errors.New(strings.TrimPrefix(C.GoString(C.failureMessage(status)), "goccl: "))
	}
}
