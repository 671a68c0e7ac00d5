package recovery

import (
	"context"
	"maps"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"goccl/core/internal/backoff"
	"goccl/core/internal/control"
	"goccl/core/internal/fault"
	"goccl/core/internal/member"
	"goccl/internal/clock"
)

// freeWithin is how long sockets and GPU memory may take to be freed in the background.
const freeWithin = 10 * time.Second

// Prepare brings all of a process's communicators to rest, releases them, and takes them out of the control plane. After an
// InvalidUsage error they all work as before.
func Prepare(ctx context.Context, pauses []*Pause) error {
	unlock, err := lock(pauses...)
	if err != nil {
		return err
	}
	defer unlock()
	if slices.ContainsFunc(pauses, func(p *Pause) bool { return p.prepared }) {
		return errPrepared
	}
	before := make([]*fault.Error, len(pauses))
	for i, p := range pauses {
		before[i] = p.refusal.Swap(errPrepared)
	}
	if err := quiesceAll(ctx, pauses); err != nil {
		for i, p := range pauses {
			p.refusal.Store(before[i])
		}
		return err
	}
	_ = inOrder(pauses, func(_ int, p *Pause) error { // only a panic could make it fail
		p.prepared = true
		p.view.Leave()
		p.release()
		return nil
	})
	awaitFreed(pauses)
	return nil
}

// quiesceAll brings every communicator to rest. It fails if one cannot be, here or in any process that they connect this one with.
func quiesceAll(ctx context.Context, pauses []*Pause) error {
	atRest := make([]bool, len(pauses))
	ownErr := inOrder(pauses, func(i int, p *Pause) (err error) {
		switch {
		case p.view.Failure() != nil:
			p.view.AnnounceRevocation()
			err = fault.Wrap(fault.System, p.view.Err(), "communicator %s has failed, and must be destroyed before a checkpoint", p.view.Label())
		case p.suspended:
			err = p.barrier(ctx)
		default:
			err = p.quiesce(ctx)
		}
		atRest[i] = err == nil
		return err
	})
	var resting []*Pause
	for i, p := range pauses {
		if atRest[i] {
			resting = append(resting, p)
		}
	}
	return decideTogether(ctx, resting, ownErr)
}

// awaitFreed waits until the process holds no socket and no GPU memory. It cannot if some communicator was left out of the checkpoint.
func awaitFreed(pauses []*Pause) {
	if member.Registered() > 0 {
		return
	}
	ctx, cancel := clock.WithTimeout(context.Background(), freeWithin)
	defer cancel()
	var pace backoff.Backoff
	gpuFreed := true
	for gpuFreed && slices.ContainsFunc(pauses, func(p *Pause) bool { return !p.executors.Freed() }) {
		gpuFreed = pace.Wait(ctx)
	}
	socketsClosed := control.CloseIdle(freeWithin)
	if (!socketsClosed || !gpuFreed) && len(pauses) > 0 {
		pauses[0].view.Log.Warn("goccl still holds a socket or GPU memory, so a checkpoint may fail")
	}
}

// inOrder calls f for a few communicators at a time, and returns the earliest error. Every process takes them in the order of their
// ids. So all ranks of the first unfinished communicator are working on it, and the limit cannot cause a deadlock.
func inOrder(pauses []*Pause, f func(i int, p *Pause) error) error {
	byID := map[string][]int{} // a process can have several ranks of one communicator, which must run together
	for i, p := range pauses {
		byID[p.view.ID] = append(byID[p.view.ID], i)
	}
	var comms errgroup.Group
	comms.SetLimit(32)
	for _, id := range slices.Sorted(maps.Keys(byID)) {
		comms.Go(func() error {
			var ranks errgroup.Group
			for _, i := range byID[id] {
				ranks.Go(fault.Guard(func() error { return f(i, pauses[i]) }))
			}
			return ranks.Wait()
		})
	}
	return comms.Wait()
}
