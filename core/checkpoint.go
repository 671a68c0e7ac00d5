package core

import (
	"context"
	"maps"
	"slices"
	"sync"
	"time"

	"goccl/core/internal/control"
	"goccl/core/internal/fault"
	"goccl/internal/clock"
)

var errPrepared = fault.New(fault.InvalidUsage, "the communicator has been prepared for a checkpoint; restore it first")

// releaseWithin is how long sockets and GPU memory may take to be freed in the background.
const releaseWithin = 10 * time.Second

// PrepareCheckpoint is [Comm.Suspend] for all of a process's communicators, which also give up every socket, so that the
// process can be saved and moved. Every rank must call it. After ErrInvalidUsage they all work as before.
//
// One that has failed, or that a rank has left, could not be restored. It is an error until it is destroyed.
func PrepareCheckpoint(ctx context.Context, comms ...*Comm) error {
	done, err := change(comms...)
	if err != nil {
		return err
	}
	defer done()
	if slices.ContainsFunc(comms, func(c *Comm) bool { return c.prepared }) {
		return errPrepared
	}
	before := make([]*fault.Error, len(comms))
	for i, c := range comms {
		before[i] = c.refusal.Swap(errPrepared)
	}
	if err := restTogether(ctx, comms); err != nil {
		for i, c := range comms {
			c.refusal.Store(before[i])
		}
		return err
	}
	_ = inOrder(comms, func(_ int, c *Comm) error {
		c.prepared = true
		if !c.suspended {
			c.mail = c.host.Mail()
		}
		c.leave()
		c.shed()
		return nil
	})
	awaitRelease(comms)
	return nil
}

// restTogether brings every communicator to rest, unless one of them, or one that they lead to, cannot be.
func restTogether(ctx context.Context, comms []*Comm) error {
	rested := make([]bool, len(comms))
	trouble := inOrder(comms, func(i int, c *Comm) (err error) {
		switch {
		case c.failure.Err() != nil:
			c.announceRevocation()
			err = fault.Wrap(fault.System, c.Err(), "communicator %s has failed, and must be destroyed before a checkpoint", c.label())
		case c.suspended:
			err = c.poll(ctx, "")
		default:
			err = c.comeToRest(ctx)
		}
		rested[i] = err == nil
		return err
	})
	var resting []*Comm
	for i, c := range comms {
		if rested[i] {
			resting = append(resting, c)
		}
	}
	return reachVerdict(ctx, resting, trouble)
}

func awaitRelease(comms []*Comm) {
	if len(livingComms(func(*Comm) bool { return true })) > 0 {
		return
	}
	ctx, cancel := clock.WithTimeout(context.Background(), releaseWithin)
	defer cancel()
	for pace := newBackoff(); slices.ContainsFunc(comms, func(c *Comm) bool { return !c.gpu.Load().Freed() }) && pace.wait(ctx); {
	}
	if released := ctx.Err() == nil; (!control.Retire(releaseWithin) || !released) && len(comms) > 0 {
		comms[0].log.Warn("goccl still holds a socket or GPU memory, so a checkpoint may fail")
	}
}

// inOrder calls f for a few communicators at a time, and returns the earliest error. Every process takes them in one order, so
// the first that is unfinished has all of its ranks.
func inOrder(comms []*Comm, f func(i int, c *Comm) error) error {
	const atOnce = 32
	ends := map[string][]int{}
	for i, c := range comms {
		ends[c.id] = append(ends[c.id], i)
	}
	var (
		earliest fault.Latch
		all      sync.WaitGroup
		turns    = make(chan struct{}, atOnce)
	)
	for _, id := range slices.Sorted(maps.Keys(ends)) {
		turns <- struct{}{}
		all.Go(func() {
			results := make(chan error)
			for _, i := range ends[id] {
				fault.Go(func(err error) { results <- err }, func() { results <- f(i, comms[i]) })
			}
			for range ends[id] {
				if err := <-results; err != nil {
					earliest.Set(err)
				}
			}
			<-turns
		})
	}
	all.Wait()
	return earliest.Err()
}
