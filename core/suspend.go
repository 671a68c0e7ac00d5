package core

// This file brings a communicator to rest on every rank, so that it can give up its links with nothing lost.

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"math"
	"slices"
	"sync"
	"sync/atomic"

	"goccl/core/internal/call"
	"goccl/core/internal/exec"
	"goccl/core/internal/fault"
	"goccl/core/internal/host"
)

// pause is a communicator's state while it is suspended, or prepared for a checkpoint.
type pause struct {
	refusal atomic.Pointer[fault.Error] // for calls
	dormant atomic.Bool                 // it has given up its links
	sheds   sync.Once

	// These belong to whoever suspends, prepares, resumes or restores.
	changing  atomic.Bool
	suspended bool
	prepared  bool
	mail      host.Mail
}

// admits returns why no call can be made, if so.
func (c *Comm) admits() error {
	if c.failure.Err() != nil {
		return c.Err()
	} else if why := c.refusal.Load(); why != nil {
		return why
	}
	return nil
}

// change keeps other threads from suspending, resuming, preparing or restoring the communicators until done is called.
func change(comms ...*Comm) (done func(), err error) {
	release := func(comms []*Comm) {
		for _, c := range comms {
			c.changing.Store(false)
		}
	}
	for i, c := range comms {
		if c.changing.Swap(true) {
			release(comms[:i])
			return nil, fault.New(fault.InvalidUsage, "communicator %s is being suspended, resumed, prepared or restored already", c.label())
		}
	}
	return func() { release(comms) }, nil
}

// Suspend waits for unfinished calls, and gives up the communicator's links and GPU memory until [Comm.Resume]. Every rank
// must call it. Small messages and signals that wait for their receivers are kept. If a call is unmatched, every rank gets
// ErrInvalidUsage.
func (c *Comm) Suspend(ctx context.Context) error {
	done, err := change(c)
	if err != nil {
		return err
	}
	defer done()
	if err := c.admits(); err != nil {
		return err
	}
	c.refusal.Store(host.ErrSuspended)
	if err = c.comeToRest(ctx); err == nil {
		err = c.poll(ctx, "")
	}
	if err != nil {
		c.refusal.Store(nil)
		return err
	}
	c.suspended, c.mail = true, c.host.Mail()
	c.shed()
	return nil
}

// Resume returns the communicator that goes on from a suspended one, with its windows, and destroys that. Every rank must
// call it.
func (c *Comm) Resume(ctx context.Context) (*Comm, error) {
	done, err := change(c)
	if err != nil {
		return nil, err
	}
	defer done()
	if c.failure.Err() != nil || c.prepared {
		return nil, c.admits()
	} else if !c.suspended {
		return nil, fault.New(fault.InvalidUsage, "the communicator is not suspended")
	}
	settings, err := c.childSettings(Config{InitTimeout: c.initTimeout})
	if err != nil {
		return nil, err
	}
	next, err := c.successor(settings)
	if err != nil {
		return nil, err
	}
	_, err = attend(ctx, c, "a resumption", func(ctx context.Context) (any, error) {
		return nil, next.join(ctx, c.group.Load().Submeeting(c.everyone()), &settings)
	})
	if err != nil {
		return nil, err
	}
	_ = c.Destroy() // it has no calls
	return next, nil
}

// Suspended reports whether the communicator has given up its links.
func (c *Comm) Suspended() bool { return c.dormant.Load() && c.failure.Err() == nil }

// GPUMemory is the bytes that goccl has allocated on this communicator's GPU. A process's communicators share them, and
// they are freed when all of those are suspended or destroyed.
func (c *Comm) GPUMemory() int { return c.gpu.Load().Allocated() + c.oneSided.Load().Allocated() }

// tally is what a rank has done, as it comes to rest.
type tally struct {
	Host, CUDA uint64 // collectives
	Unreceived int64  // its sends of CUDA memory, less its receives
	Last       []call.Record
	Checkpoint bool // it prepares for one, and does not just suspend
	Graphs     bool
	Windows    int   // of CUDA memory
	Signals    int64 // on CUDA streams: those sent, less those waited for
}

// comeToRest returns when this rank's calls have finished, and all that was sent to it has arrived.
func (c *Comm) comeToRest(ctx context.Context) error {
	if err := c.compareTallies(ctx); err != nil {
		return err
	}
	if err := c.flushMessages(ctx); err != nil {
		return err
	}
	if err := c.poll(ctx, ""); err != nil {
		return err
	}
	objection := ""
	if made := c.host.Unmatched(); made != nil {
		objection = fmt.Sprintf("nothing matches rank %d's %v", made.Rank, made)
	}
	if err := c.poll(ctx, objection); err != nil {
		return err
	}
	return c.until(ctx, func() bool {
		c.watchdog.arm()
		return len(c.waiting(nil)) == 0
	})
}

func (c *Comm) compareTallies(ctx context.Context) error {
	status, g := c.host.Status(c.rank, math.MaxUint64), c.gpu.Load()
	history := g.History()
	own := tally{Host: status.Issued, CUDA: history.Calls - history.Sends - history.Receives,
		Unreceived: int64(history.Sends - history.Receives), Last: status.Recent[max(len(status.Recent)-1, 0):], Graphs: g.Captured()}
	own.Checkpoint = c.refusal.Load() == errPrepared
	own.Windows, own.Signals = c.oneSided.Load().Rest()
	note, _ := json.Marshal(own)
	notes, err := c.confer(ctx, "pause", note)
	if err != nil {
		return err
	}
	var first tally
	var unreceived, signals int64
	for rank, note := range notes {
		var t tally
		_ = json.Unmarshal(note, &t)
		if rank == 0 { // the ranks run one release
			first = t
		}
		if err := c.host.Compare(&exec.Status{Recent: t.Last}); err != nil {
			c.fail(err)
			return c.Err()
		} else if t.Checkpoint != first.Checkpoint {
			return c.cannotRest(fmt.Sprintf("of ranks 0 and %d, one suspends it and the other prepares for a checkpoint", rank))
		} else if t.Graphs {
			return c.cannotRest(fmt.Sprintf("rank %d has a CUDA graph that uses it", rank))
		} else if t.Windows > 0 {
			return c.cannotRest(fmt.Sprintf("rank %d has a window of CUDA memory or a device communicator, whose addresses could not be kept; free those first", rank))
		} else if t.Host != first.Host || t.CUDA != first.CUDA {
			return c.cannotRest(fmt.Sprintf("rank 0 has made %d collective calls and rank %d has made %d", first.Host+first.CUDA, rank, t.Host+t.CUDA))
		}
		unreceived, signals = unreceived+t.Unreceived, signals+t.Signals
	}
	if signals != 0 {
		return c.cannotRest("a signal or a wait on a CUDA stream is unmatched")
	}
	if unreceived != 0 {
		return c.cannotRest("a send or a receive of CUDA memory is unmatched")
	}
	return nil
}

// flushMessages waits until this rank's messages, offers and puts are with their receivers. Asking makes those look.
func (c *Comm) flushMessages(ctx context.Context) error {
	for _, rank := range c.host.Correspondents() {
		if err := c.until(ctx, func() bool {
			own, r := c.host.Status(rank, 0), c.ask(ctx, rank, question{})
			return r == nil || r.Left || own.Queued == 0 && r.Arrived >= own.Sent // the next meeting tells of a lost rank
		}); err != nil {
			return err
		}
	}
	return nil
}

const maxObjection = 512 // bytes

// poll meets every rank, and returns the first objection.
func (c *Comm) poll(ctx context.Context, objection string) error {
	notes, err := c.confer(ctx, "pause", []byte(objection[:min(len(objection), maxObjection)]))
	if i := slices.IndexFunc(notes, func(note []byte) bool { return len(note) > 0 }); i >= 0 {
		return c.cannotRest(string(bytes.ToValidUTF8(notes[i], nil)))
	}
	return err
}

func (c *Comm) cannotRest(why string) error {
	return fault.New(fault.InvalidUsage, "communicator %s cannot pause: %s", c.label(), why)
}

func (c *Comm) until(ctx context.Context, done func() bool) error {
	for pace := newBackoff(); !done(); {
		if !pace.wait(ctx) {
			c.interrupt(ctx.Err())
		}
		if c.failure.Err() != nil {
			return c.Err()
		}
	}
	return c.Err()
}
