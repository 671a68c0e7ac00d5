package gpu

// This file tests the path between two GPUs outside any job, as two ranks of one process would.

import (
	"cmp"
	"context"
	"time"

	"github.com/pkg/errors"
	"go.uber.org/zap"
	"golang.org/x/sys/unix"

	"goccl/core/internal/config"
	"goccl/core/internal/cuda"
	"goccl/core/internal/fault"
	"goccl/core/internal/gpu/conn"
	"goccl/core/internal/gpu/device"
	"goccl/core/internal/gpu/kernels"
	"goccl/core/internal/gpu/message"
	"goccl/core/internal/gpu/poll"
	"goccl/core/internal/gpu/shared"
	"goccl/core/internal/plan"
	"goccl/internal/clock"
	"goccl/internal/fork"
)

// Trial is what two GPUs have found.
type Trial struct {
	Refusal    string // why they would use host memory; empty if they have peer access
	Unexpected bool   // their hardware should have allowed it
}

// Try loads goccl's kernels on two GPUs, which may be one, and runs a job's self-test between them.
func Try(ctx context.Context, driver cuda.Driver, ordinals [2]int, level config.Level, topologyFile string) (result Trial, err error) {
	ctx, cancel := clock.WithTimeout(ctx, 6*kernels.Longest) // The driver may have to compile the kernels.
	defer cancel()
	process := &device.Process{Load: func() (cuda.Driver, error) { return driver, nil }, NewEngine: shared.DefaultLimits().NewEngine}
	owner := new(trialOwner)
	var inboxes [2]conn.Inbox
	var comms [2]*device.Comm
	var sets [2]*conn.Set
	for rank, ordinal := range ordinals {
		comms[rank] = process.NewComm(device.Params{
			Rank: rank, Size: 2, Log: zap.NewNop(), Owner: owner, Watch: func() {}, Local: func(int) bool { return true }, Unmap: func() {},
		})
		sets[rank] = conn.New(comms[rank], conn.Params{
			Options: conn.Options{Level: level, TopologyFile: topologyFile}, Cluster: plan.OneHost(2), Inbox: &inboxes[rank],
			Departed: func(int) bool { return false }, WarnOnce: func(string, string) {},
			SendNote: func(to int, note []byte, file ...fork.File) error { return deliver(&inboxes[to], note, file...) },
		})
		if err == nil {
			err = comms[rank].BindClient(sets[rank], func(cuda.Driver) (int, error) { return ordinal, nil })
		}
		if err == nil {
			_, err = message.New(comms[rank], sets[rank]).Start()
		}
	}
	defer func() {
		for rank, c := range comms {
			c.Destroy()
			inboxes[rank].Close()
		}
		_ = poll.Until(ctx, time.Millisecond, func() bool { return comms[0].Freed() && comms[1].Freed() }) // The result stands.
	}()
	var pairs [2]*conn.Pair
	timeout := poll.Until(ctx, time.Millisecond, func() bool {
		for rank := 0; rank < len(sets) && err == nil; rank++ {
			err = comms[rank].Do(false, func(cuda.Context) error {
				pairs[rank] = sets[rank].Pair(1 - rank)
				return cmp.Or(sets[rank].Advance(), owner.Failure())
			})
		}
		return err != nil || pairs[0] != nil && pairs[1] != nil
	})
	if err = cmp.Or(err, errors.Wrap(timeout, "the self-test did not end")); err != nil {
		return result, err
	}
	return Trial{pairs[0].Refusal, pairs[0].Unexpected}, nil
}

// deliver gives a note to a rank of this process.
func deliver(to *conn.Inbox, note []byte, file ...fork.File) (err error) {
	var memory []byte
	if len(file) > 0 {
		var info unix.Stat_t
		if err = unix.Fstat(file[0].FD, &info); err == nil {
			memory, err = unix.Mmap(file[0].FD, 0, int(info.Size), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
		}
	}
	if err == nil {
		to.Deliver(note, memory)
	}
	return errors.Wrap(err, "mapping a connection's memory")
}

// trialOwner stands for a communicator.
type trialOwner struct{ failure fault.Latch }

func (o *trialOwner) Fail(err error)         { o.failure.Set(err) }
func (o *trialOwner) Interrupt(cause error)  { o.failure.Set(cause) }
func (o *trialOwner) Failure() error         { return o.failure.Err() }
func (o *trialOwner) Result(err error) error { return err }
