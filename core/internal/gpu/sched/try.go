package sched

import (
	"cmp"
	"time"

	"github.com/pkg/errors"
	"go.uber.org/zap"
	"golang.org/x/sys/unix"

	"goccl/core/internal/config"
	"goccl/core/internal/cuda"
	"goccl/core/internal/gpu/kernels"
	"goccl/core/internal/gpu/poll"
	"goccl/internal/clock"
)

// Candidate is a GPU that is tried outside any job.
type Candidate struct {
	cuda.Context
	module cuda.Module
	kernel cuda.Function
}

// NewCandidate loads the kernel.
func NewCandidate(driver cuda.Driver, ordinal int) (*Candidate, error) {
	context, err := driver.Open(ordinal)
	if err != nil {
		return nil, err
	}
	g := &Candidate{Context: context}
	if err := g.within(func() (err error) {
		var functions []cuda.Function
		if g.module, functions, err = g.Load(kernels.PeerImage, []string{kernels.PeerName}); err == nil {
			g.kernel = functions[0]
		}
		return err
	}); err != nil {
		context.Close()
		return nil, err
	}
	return g, nil
}

// Close lets go of the GPU.
func (g *Candidate) Close() {
	_ = g.within(func() error { return g.Unload(g.module) }) // an error means that the context is lost
	g.Context.Close()
}

func (g *Candidate) within(work func() error) error {
	if err := g.Enter(false); err != nil {
		return err
	}
	defer g.Leave()
	return work()
}

// Try starts a job of two ranks, self-test included. The two GPUs may be one. Where the driver or the level denies them
// peer access, they are not usable, and that is no error.
func Try(a, b *Candidate, level config.Level, topologyFile string, selfTestLimit time.Duration) (usable bool, err error) {
	memory, err := unix.Mmap(-1, 0, ControlBytes(2), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED|unix.MAP_ANONYMOUS)
	if err != nil {
		return false, errors.Wrap(err, "mapping the ranks' table")
	}
	gpus, ranks := [2]*Candidate{a, b}, [2]*endpoint{}
	for rank, g := range gpus {
		ranks[rank] = newEndpoint(endpointParams{
			Config: Config{Options{Level: level}, topologyFile, selfTestLimit},
			Rank:   rank, GPUs: [][16]byte{a.Properties().UUID, b.Properties().UUID}, Local: 0b11,
			Table: memory, GPU: g.Context, Log: zap.NewNop(),
			Kernel: func() (cuda.Function, error) { return g.kernel, nil },
		})
	}
	// inTurns repeats a step until it is over on both ranks.
	inTurns := func(step func(*endpoint) (over bool)) (err error) {
		var over [2]bool
		poll.Every(100*time.Microsecond, func() bool {
			for rank, g := range gpus {
				err = cmp.Or(err, g.within(func() error {
					over[rank] = over[rank] || step(ranks[rank])
					return nil
				}))
			}
			return err != nil || over == [2]bool{true, true}
		})
		return err
	}
	err = inTurns(func(c *endpoint) (over bool) {
		over, usable = c.Start()
		return over
	})
	// A failed test's kernels have been told to stop, and may touch either arena until they have.
	deadline := clock.Now().Add(kernels.Longest)
	err = cmp.Or(err, inTurns(func(c *endpoint) bool {
		if c.busySide {
			_, _ = c.sideFinished() // after an error nothing runs
		}
		return !c.busySide || clock.Now().After(deadline)
	}))
	if err == nil && !ranks[0].busySide && !ranks[1].busySide {
		err = cmp.Or(inTurns(func(c *endpoint) bool { c.Close(); return true }), unix.Munmap(memory))
	}
	return usable, cmp.Or(ranks[0].fault, ranks[1].fault, err)
}
