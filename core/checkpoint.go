package core

import (
	"context"
	"slices"

	"goccl/core/internal/control"
	"goccl/core/internal/recovery"
	"goccl/internal/clock"
)

// PrepareCheckpoint is [Comm.Suspend] for all of a process's communicators, which also give up every socket, so that the process can be
// saved and moved. Every rank must call it. After ErrInvalidUsage they all work as before.
//
// One that has failed, or that a rank has left, could not be restored. It is an error until it is destroyed.
func PrepareCheckpoint(ctx context.Context, comms ...*Comm) error {
	pauses := make([]*recovery.Pause, len(comms))
	for i, c := range comms {
		pauses[i] = c.pause
	}
	return recovery.Prepare(ctx, pauses)
}

// RestoreCheckpoint returns the communicators that go on from prepared ones, with their windows, and destroys those. One that is not
// prepared is returned as it is, and so is one that could not be restored: after an error, call it again with the result.
//
// Ranks meet where the file at NCCL_CHECKPOINT_KVS_PATH says, or else at the `goccl serve` where they first met.
func RestoreCheckpoint(ctx context.Context, comms ...*Comm) ([]*Comm, error) {
	results := slices.Clone(comms)
	all := make([]recovery.Restorable, len(comms))
	for i, c := range comms {
		all[i] = restorable{old: c, result: &results[i]}
	}
	return results, recovery.Restore(ctx, all)
}

// restorable is a Comm as a recovery.Restorable.
type restorable struct {
	old    *Comm
	result **Comm // old, until it has been replaced
}

func (r restorable) Pause() *recovery.Pause { return r.old.pause }

func (r restorable) Reconnection() control.Reconnection { return r.old.control.Reconnection() }

func (r restorable) Rejoin(ctx context.Context, how recovery.Rejoin) (*recovery.Pause, error) {
	s, err := r.old.successorSpec(how.Settings)
	if err != nil {
		return nil, err
	}
	s.lineage.Served, how.Settings.InitTimeout = how.Served, how.Within
	next, err := s.join(ctx, how.At, &how.Settings)
	if err != nil {
		return nil, err
	}
	// Wait for every rank. If this one went on while another had failed to connect, it could not try again with that one.
	if _, err := next.members.AllGather(clock.WithoutCancel(ctx), "restore", nil); err != nil {
		next.close()
		return nil, err
	}
	*r.result = next
	return next.pause, nil
}

func (r restorable) Finish() {
	if *r.result != r.old {
		_ = r.old.Destroy() // it has no calls
	}
}
