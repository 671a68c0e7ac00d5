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
	"strings"

	"github.com/pkg/errors"
)

// reserveThreads asks the front that started this runtime to enlarge its reserve.
func reserveThreads(ranks int) error {
	status := C.reserveForRanks(C.int(ranks))
	switch status {
	case 0:
		return nil
	case C.OUT_OF_MEMORY:
		return errors.New("out of memory")
	default:
		defer C.freeFailure(status)
		return errors.New(strings.TrimPrefix(C.GoString(C.failureMessage(status)), "goccl: "))
	}
}
