package main

/*
#include <stdlib.h>
#include <string.h>

#include "bridge.h"

static Status newFailure(gocclResult code, _GoString_ message) {
	size_t size = _GoStringLen(message);
	Failure* failure = calloc(1, sizeof(Failure) + size + 1);
	if (!failure) return OUT_OF_MEMORY;
	failure->code = code;
	memcpy(failure->message, _GoStringPtr(message), size);
	return (Status)failure;
}
*/
import "C"

import (
	"fmt"
	"runtime/debug"

	"github.com/pkg/errors"

	"goccl/core"
)

var results = map[error]C.gocclResult{
	core.ErrCUDA: C.gocclCudaError, core.ErrSystem: C.gocclSystemError, core.ErrInternal: C.gocclInternalError,
	core.ErrInvalidArgument: C.gocclInvalidArgument, core.ErrInvalidUsage: C.gocclInvalidUsage,
	core.ErrRankLost: C.gocclRankLost, core.ErrTimeout: C.gocclTimeout, core.ErrMismatch: C.gocclMismatch,
	core.ErrAborted: C.gocclAborted, errKindInProgress: C.gocclInProgress,
}

// errInProgress is no failure: the call goes on in the background.
var (
	errKindInProgress = errors.New("in progress")
	errInProgress     = newError(errKindInProgress, "in progress")
)

// report turns err into a Status, which the front frees.
func report(err error) C.Status {
	if err == nil {
		return 0
	}
	return C.newFailure(resultOf(err), err.Error())
}

// resultOf returns the result code of the outermost error in the chain that has a kind.
func resultOf(err error) C.gocclResult {
	for ; err != nil; err = errors.Unwrap(err) {
		if classified, ok := err.(interface{ Is(error) bool }); ok {
			for kind, result := range results {
				if classified.Is(kind) {
					return result
				}
			}
		}
	}
	return C.gocclInternalError
}

// kindError is an error that arose in this package.
type kindError struct {
	kind    error // one of core's
	message string
}

func (r *kindError) Error() string        { return "goccl: " + r.message }
func (r *kindError) Is(target error) bool { return target == r.kind }

func newError(kind error, format string, args ...any) error {
	return &kindError{kind, fmt.Sprintf(format, args...)}
}

func badArgument(format string, args ...any) error {
	return newError(core.ErrInvalidArgument, format, args...)
}

func panicked(value any) error {
	return newError(core.ErrInternal, "internal error, please report it: %v\n%s", value, debug.Stack())
}

// guard, deferred, turns a panic into an export's result.
func guard(status *C.Status) {
	if value := recover(); value != nil {
		*status = report(panicked(value))
	}
}

// spawn runs f on a new goroutine, and delivers its result or its panic.
func spawn(f func() error) <-chan error {
	result := make(chan error, 1)
	go func() {
		defer func() {
			if value := recover(); value != nil {
				result <- panicked(value)
			}
		}()
		result <- f()
	}()
	return result
}
