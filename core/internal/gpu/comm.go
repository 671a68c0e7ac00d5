// Package gpu runs calls on CUDA memory, for ranks that share one GPU.
package gpu

import (
	"context"
	"unsafe"

	"go.uber.org/zap"

	"goccl/core/internal/call"
	"goccl/core/internal/fault"
)

var errNoPath = fault.New(fault.InvalidUsage, "this build cannot use CUDA memory")

// Knows reports whether the CUDA driver is loaded in this process and knows addr.
func Knows(unsafe.Pointer) bool { return false }

// BoardSize is the size in bytes of the memory that a communicator's ranks share.
func BoardSize(int) int { return 4096 }

// Params is what a Comm needs from its communicator.
type Params struct {
	Rank, Size int
	Local      func(rank int) bool
	Board      []byte
	Unmap      func()
	Fail       func(error)
	Err        func() error
	Log        *zap.Logger
}

// Comm is one rank's calls on CUDA memory.
type Comm struct{ params Params }

// New makes no driver call.
func New(p Params) *Comm { return &Comm{params: p} }

// Request is one call of a group.
type Request struct {
	Comm *Comm
	Call *call.Call
}

// Ticket stands for an enqueued group.
type Ticket struct{}

// Enqueue starts a group.
func Enqueue(context.Context, []Request) (Ticket, error) { return Ticket{}, errNoPath }

// Run starts a group and joins each call to its stream.
func Run(context.Context, []Request) error { return errNoPath }

// Join makes a stream wait for the group.
func (Ticket) Join(uintptr) error { return nil }

// Done reports whether the group has finished.
func (Ticket) Done() bool { return true }

// Wait blocks until the group has finished.
func (Ticket) Wait(context.Context) error { return nil }

// Waiting appends the unfinished calls.
func (*Comm) Waiting(out []call.Waiting) []call.Waiting { return out }

// Busy reports whether calls may start without Enqueue.
func (*Comm) Busy() bool { return false }

// Last is the last call issued.
func (*Comm) Last() call.Record { return call.Record{} }

// Abort releases this rank's streams.
func (*Comm) Abort(func(rank int) bool) {}

// Close frees everything.
func (c *Comm) Close() { c.params.Unmap() }
