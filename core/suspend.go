package core

import (
	"context"

	"goccl/core/internal/call"
	"goccl/core/internal/recovery"
)

// Suspend waits for unfinished calls, and gives up the communicator's links and GPU memory until [Comm.Resume]. Every rank must call
// it. Small messages and signals that wait for their receivers are kept. If a call is unmatched, every rank gets ErrInvalidUsage.
func (c *Comm) Suspend(ctx context.Context) error { return c.pause.Suspend(ctx) }

// Resume returns the communicator that goes on from a suspended one, with its windows, and destroys that. Every rank must call it.
func (c *Comm) Resume(ctx context.Context) (next *Comm, err error) {
	err = c.pause.Resume(func() error {
		settings, err := c.childSettings(Config{InitTimeout: c.spec.config.InitTimeout})
		if err != nil {
			return err
		}
		s, err := c.successorSpec(settings)
		if err != nil {
			return err
		}
		err = c.members.AwaitAsCollective(ctx, "a resumption", func(ctx context.Context) (err error) {
			next, err = s.join(ctx, c.control.SubRendezvous(c.members.AllRanks()), &settings)
			return err
		})
		if err == nil {
			_ = c.Destroy() // it has no calls
		}
		return err
	})
	return next, err
}

// Suspended reports whether the communicator has given up its links.
func (c *Comm) Suspended() bool { return c.pause.Released() && c.members.Failure() == nil }

// GPUMemory is the bytes that goccl has allocated on this communicator's GPU. A process's communicators share them, and they are freed
// when all of those are suspended or destroyed.
func (c *Comm) GPUMemory() int { return c.gpu.Allocated() }

// pausable is a Comm as a recovery.Executors. The separate type keeps these methods out of the public API.
type pausable struct{ *Comm }

func (p pausable) Watch() { p.monitor.Arm() }

func (p pausable) Unmatched() *call.Record { return p.host.Unmatched() }

func (p pausable) GPUState() recovery.GPUState {
	s := recovery.GPUState{Graphs: p.gpu.Captured()}
	s.Windows, s.Signals = p.gpu.RMA().Outstanding()
	return s
}

func (p pausable) Release() {
	p.spec.unexpected = p.host.SaveUnexpected()
	p.release()
}

func (p pausable) Freed() bool { return p.gpu.Freed() }
