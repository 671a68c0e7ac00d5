package core

import (
	"context"
	"fmt"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"goccl/core/internal/control"
	"goccl/core/internal/fault"
	"goccl/core/internal/gpu/rma"
	"goccl/core/internal/gpu/shared"
	"goccl/core/internal/host"
	"goccl/core/internal/trace"
	"goccl/internal/handshake"
	"goccl/transport"
)

// Comm is one rank's end of a communicator. Its methods are safe for concurrent use, though collectives that are made
// concurrently have no order on which the ranks could agree.
//
// Its first failure is final: every unfinished and later call returns it, on every rank.
type Comm struct {
	rank, size int
	id, name   string
	lineage
	dumpDir      string
	tracer       *trace.Recorder // nil if nobody reads events
	timeout      time.Duration
	stallWarning time.Duration
	heartbeat    time.Duration
	initTimeout  time.Duration
	holdTimeout  time.Duration
	log          *zap.Logger

	minChannels, maxChannels int

	secretName handshake.Name
	endpoint   *endpoint
	dismiss    func()           // stops the networks from admitting the secret
	links      []transport.Link // by rank
	linksMu    sync.RWMutex     // closing them excludes an answer that is under way
	unlinked   bool
	nearby     []int   // the other ranks that share memory with this one
	actors     []actor // by rank
	host       *host.Comm
	relay      *host.Comm                // runs the parts of CUDA calls that go through host memory
	relays     atomic.Bool               // there may be some
	spare      atomic.Pointer[host.Task] // Do's, kept so that it allocates nothing
	sidedLast  atomic.Bool               // the latest call on CUDA memory was one-sided
	windows    *windows
	registry   *shared.Registry
	knocks     sync.Map // the ranks that are being asked to take in this one's puts

	// These are set during Init, when news of other ranks can already arrive.
	group    atomic.Pointer[control.Group]
	gpu      atomic.Pointer[shared.Comm]
	oneSided atomic.Pointer[rma.Comm] // set before gpu

	failure   fault.Latch
	idleAbort atomic.Pointer[fault.Error] // an abort with no call pending is not spread: a peer may still be finishing the last one
	failedAt  atomic.Pointer[time.Time]
	spreads   sync.Once
	reported  atomic.Bool // the user has been given the failure
	life      context.Context
	end       context.CancelCauseFunc // ends life, with the failure

	departures departures
	watchdog   watchdog
	closing    atomic.Bool
	pause
	left      atomic.Bool
	leaves    sync.Once
	meetings  sync.Map // of *meeting
	ballots   ballots
	connected atomic.Bool // all of the above is set
}

// Rank is this rank's number, from 0.
func (c *Comm) Rank() int { return c.rank }

// Size is the number of ranks.
func (c *Comm) Size() int { return c.size }

// Err is the failure that ended the communicator, or nil.
func (c *Comm) Err() error {
	if g := c.gpu.Load(); g != nil && c.failure.Err() == nil {
		g.Check()
		c.oneSided.Load().Check()
	}
	return c.result(c.failure.Err())
}

// Abort fails every unfinished and later call, and wakes their waiters and releases their streams. Other ranks fail once they need
// this one. The communicator must still be destroyed.
func (c *Comm) Abort() {
	c.abort(fault.New(fault.Aborted, "rank %d aborted the communicator", c.rank))
	c.ReleaseStreams()
}

// Revoke is Abort, but this rank stays a member: [Comm.FailedRanks], [Comm.Shrink] and the like still work, as they do
// after any failure that the rank did not ask for.
func (c *Comm) Revoke() {
	c.stop(fault.New(fault.InvalidUsage, "rank %d revoked the communicator", c.rank))
	c.ReleaseStreams()
}

func (c *Comm) abort(cause *fault.Error) {
	c.stop(cause)
	c.leave()
}

// stop fails the communicator at this rank's own wish.
func (c *Comm) stop(cause *fault.Error) {
	cause.Message += c.firstCauseOf(c.rank)
	if len(c.waiting(nil)) == 0 {
		c.idleAbort.CompareAndSwap(nil, cause)
	}
	c.failure.Set(cause)
	_ = c.Err()
}

// fail ends the communicator on every rank, unless it has ended already.
func (c *Comm) fail(err error) {
	if c.failure.Set(err) {
		c.spread(true)
	}
}

// spread logs the failure, which must be set, and wakes every waiter. If it is ours, and not news from another rank, it
// tells the others too. All this happens once, and before any caller returns.
func (c *Comm) spread(ours bool) {
	c.spreads.Do(func() {
		err := fault.From(c.failure.Err())
		c.failedAt.Store(new(time.Now()))
		if group := c.group.Load(); group != nil && ours && err != c.idleAbort.Load() {
			group.Fail(err)
		}
		if !ours || err.Code != fault.Aborted && err != c.idleAbort.Load() {
			c.log.Error(err.Message)
		}
		c.release()
		if c.connected.Load() {
			c.warnFamily(err)
			if c.dumpDir != "" && err != c.idleAbort.Load() {
				c.leaveEvidence()
			}
		}
	})
}

// release wakes everything that waits. The streams of failed calls stay held.
func (c *Comm) release() {
	c.end(c.failure.Err())
	c.host.Abort()
	c.relay.Abort()
	if g := c.gpu.Load(); g != nil {
		c.oneSided.Load().Abort()
		g.Abort(c.departures.exited)
	}
}

// result prepares a call's error for the user, who may exit at once: by then the other ranks must know the cause, or
// they would blame the exit.
func (c *Comm) result(err error) error {
	if err == nil {
		return nil
	}
	first := c.failure.Err()
	if first == nil {
		return err
	}
	if !c.reported.Load() {
		c.spread(true)
		c.flushFamily()
		c.reported.Store(true)
	}
	return first
}

func (c *Comm) logPanic(err error) { c.log.Error(err.Error()) }

// describe adds the rank's number in the whole job, where that differs.
func (c *Comm) describe(rank int) string {
	member := c.group.Load().Member(rank)
	if theirs, ok := decodeCard(member.Card); ok && int(theirs.JobRank) != rank {
		member.Host += fmt.Sprint(", job rank ", theirs.JobRank)
	}
	return fmt.Sprintf("rank %d (host %s, pid %d)", rank, member.Host, member.PID)
}

// label names the communicator in a message.
func (c *Comm) label() string {
	if c.name == "" {
		return c.id
	}
	return strconv.Quote(c.name)
}

func (c *Comm) everyone() []int {
	ranks := make([]int, c.size)
	for rank := range ranks {
		ranks[rank] = rank
	}
	return ranks
}
