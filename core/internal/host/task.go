package host

import (
	"sync/atomic"
	"time"

	"goccl/core/internal/call"
	"goccl/core/internal/trace"
)

// Task is one call on its way through the engine. Its owner fills in Call, and may reuse it once it is Done.
type Task struct {
	call.Call

	// Progress is nil unless the call is traced. The engine ends its events and clears it when the task is done.
	Progress *trace.Progress

	comm      *Comm
	done      uint32 // atomic while the task is started
	submitted bool
	err       error
	id        uint64 // counts the Comm's tasks

	// These are readings of uptime, or zero. A small call that never waits does not read the clock.
	since  time.Duration // when a collective began to wait
	leftAt time.Duration // when a thread last gave up waiting

	waiters   int      // threads that are waiting for it now
	threads   [2]int32 // the last two threads that have waited for longer than a spin, or zero
	followers []*follower

	// Of a send or a receive.
	source int    // the rank whose message a receive has matched
	offer  uint32 // the low bits of the send's id, by which both ends name a message that is not eager
	moved  int    // bytes so far; for a WaitSignal, signals so far
	frame  uint64 // the port's number for the task's last frame; in shared memory, the channel's for its last reference
	next   *Task  // for a matchQueue
}

type taskQueue = matchQueue[Task, *Task]

// Key is what a matchQueue finds the task by. A send waits for a grant, which names its offer. Any other task waits for a tag.
func (t *Task) Key() uint32 {
	if t.Kind == call.Send {
		return t.offer
	}
	return uint32(t.Tag)
}

// Next is for matchQueue.
func (t *Task) Next() **Task { return &t.next }

// Bind readies t to run on c.
func (t *Task) Bind(c *Comm) { t.comm, t.done, t.submitted = c, 0, false }

// Done reports whether the started task has finished. goccl no longer touches its buffers.
func (t *Task) Done() bool { return atomic.LoadUint32(&t.done) != 0 }

// Err is the result of a task that is Done.
func (t *Task) Err() error { return t.err }

// Source is the rank whose message a finished receive has matched.
func (t *Task) Source() int { return t.source }

func (t *Task) bytes() int { return int(t.Count) * t.Type.Size() }

func (t *Task) small() bool { return t.Count != call.Uneven && t.bytes() <= eagerLimit }
