package exec

import (
	"context"

	"goccl/core/internal/call"
	"goccl/core/internal/trace"
)

// Request is a checked call on its way to an executor. Its owner leaves it alone until its Op is done or finished.
type Request struct {
	call.Call
	Span     *trace.Span // the call's event, or nil. An executor that needs it after Launch must hold it.
	Blocking bool        // the caller will call Finish straight after Launch. It is the same for all of a group.

	// Prepared is nil, unless one executor hands the call on to another. It is then what the first has learned about the call.
	Prepared any
}

// Executor runs one rank's calls in one communicator. Its methods are safe for concurrent use.
type Executor interface {
	// Post adds a call to a group, and starts nothing. It returns the Op that stands for the group, this call included.
	//
	// For the first call, group is nil. After that it is what the last Post returned. A group can span communicators, so that
	// Op may come from another Executor of the same type.
	Post(r *Request, group Op) (Op, error)

	// Waiting appends the unfinished calls, for the monitor.
	Waiting(out []call.Waiting) []call.Waiting

	// Abort ends every unfinished and later call with the communicator's failure, which must be set. It does not block.
	Abort()

	// Close frees the executor. It follows Abort, or the end of every call.
	Close()
}

// Op is the calls that a group has posted to executors of one type. Once it is launched, Join, Done and Wait are safe for
// concurrent use. It may be dropped at any time: launched calls go on.
type Op interface {
	// Launch starts the calls. After an InvalidArgument or InvalidUsage error none has started. Any other error has failed
	// their communicators.
	Launch(ctx context.Context) error

	// Finish completes a blocking group. A call on host memory has then ended, and later work on the stream of a call on CUDA
	// memory follows that call. If ctx ends first, the communicators are aborted. The executor may reuse the Op afterwards.
	Finish(ctx context.Context) error

	// Join makes later work on a CUDA stream follow the calls. It does nothing for calls on host memory.
	Join(stream uintptr) error

	// Done reports whether every call has ended, well or not.
	Done() bool

	// Wait blocks until the Op is done, and returns the first error. If ctx ends first it returns ctx's error, and the calls go on.
	Wait(ctx context.Context) error
}

// Receiver is an Op whose receives may take a message from any rank.
type Receiver interface {
	// Source is the sender that the first receive met, or call.AnyRank until that receive is done.
	Source() int
}

// Owner is a communicator as its executors see it.
type Owner interface {
	// Fail ends the communicator on every rank, unless it has failed already. It calls Abort on the executors.
	Fail(err error)

	// Interrupt aborts the communicator because the context of a blocking call ended with cause.
	Interrupt(cause error)

	// Failure is the communicator's first failure, or nil.
	Failure() error

	// Result turns a call's error into the one to give the user. It may block briefly.
	Result(err error) error
}
