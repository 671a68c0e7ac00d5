package fault

import (
	"fmt"
	"runtime/debug"
	"sync/atomic"
	"time"

	"github.com/pkg/errors"
)

// Code is a kind of failure. It is an error itself, for use with errors.Is. The values cross the control plane and
// equal gocclResult's, so they never change.
type Code uint8

// The kinds of failure.
const (
	CUDA            Code = 1 // the driver refused
	System          Code = 2 // the operating system refused
	Internal        Code = 3 // a bug in goccl
	InvalidArgument Code = 4 // nothing was done, and the communicator stays usable
	InvalidUsage    Code = 5 // right arguments at the wrong time or place
	RankLost        Code = 6 // a needed rank exited, left or stopped answering
	Timeout         Code = 8
	Mismatch        Code = 9 // ranks disagree
	Aborted         Code = 10
)

var names = map[Code]string{
	CUDA: "CUDA error", System: "system error", Internal: "internal error", InvalidArgument: "invalid argument",
	InvalidUsage: "invalid usage", RankLost: "a rank was lost", Timeout: "timed out", Mismatch: "ranks disagree",
	Aborted: "aborted",
}

func (c Code) Error() string {
	if name, ok := names[c]; ok {
		return name
	}
	return fmt.Sprintf("error %d", uint8(c))
}

// Error is a failure with a message for the user.
type Error struct {
	Code    Code
	Message string // without the "goccl: " prefix

	Exited     []int  // the process ids of the ranks whose exit the message reports
	FirstCause *Error // an earlier failure in another communicator, which the message quotes; or nil

	cause error
}

func (e *Error) Error() string { return "goccl: " + e.Message }

// Is matches the error's Code.
func (e *Error) Is(target error) bool { return target == e.Code }

func (e *Error) Unwrap() error { return e.cause }

// New returns an error of the given kind.
func New(code Code, format string, args ...any) *Error {
	return &Error{Code: code, Message: fmt.Sprintf(format, args...)}
}

// WithExitOf records that the message reports the exit of a process. It returns e.
func (e *Error) WithExitOf(pid int) *Error {
	e.Exited = append(e.Exited, pid)
	return e
}

// WithFirstCause quotes an earlier failure, whose message starts with its communicator's name. It returns e, unchanged if first is nil.
func (e *Error) WithFirstCause(first *Error) *Error {
	if first != nil {
		e.FirstCause = first
		e.Message += "\n  The first cause was in communicator " + first.Message
	}
	return e
}

// Wrap says what was being done when cause happened. A cause that is classified already keeps its Code and its fields.
func Wrap(code Code, cause error, format string, args ...any) *Error {
	wrapped := Error{Code: code, Message: cause.Error()}
	if inner := (*Error)(nil); errors.As(cause, &inner) {
		wrapped = *inner
	}
	wrapped.Message, wrapped.cause = fmt.Sprintf(format, args...)+": "+wrapped.Message, cause
	return &wrapped
}

// From classifies err. One that nobody classified is Internal.
func From(err error) *Error {
	if known := (*Error)(nil); errors.As(err, &known) {
		return known
	}
	return &Error{Code: Internal, Message: err.Error(), cause: err}
}

// ErrDestroyed is the failure of a communicator that its own rank has destroyed.
var ErrDestroyed = New(InvalidUsage, "the communicator has been destroyed")

// Panicked describes a recovered panic. Call it from the deferred function, so that the stack is the panic's.
func Panicked(value any) *Error {
	return New(Internal, "internal error, please report it: %v\n%s", value, debug.Stack())
}

// Go runs f on a new goroutine and hands a panic to report: an unrecovered one would kill the host process.
func Go(report func(error), f func()) {
	go func() {
		defer func() {
			if value := recover(); value != nil {
				report(Panicked(value))
			}
		}()
		f()
	}()
}

// Guard returns f with a panic turned into its error, for an errgroup.
func Guard(f func() error) func() error {
	return func() (err error) {
		defer func() {
			if value := recover(); value != nil {
				err = Panicked(value)
			}
		}()
		return f()
	}
}

// CauseDelay is how long a symptom waits for its cause to arrive over the control plane.
const CauseDelay = 500 * time.Millisecond

// Latch holds a communicator's first failure. The zero value has none.
type Latch struct{ first atomic.Pointer[Error] }

// Set records err unless another failure came first, and reports whether it did.
func (l *Latch) Set(err error) bool { return l.first.CompareAndSwap(nil, From(err)) }

// Err is the first failure, or nil.
func (l *Latch) Err() error {
	if first := l.first.Load(); first != nil {
		return first
	}
	return nil
}
