package shared

// What package onesided needs in order to share a rank's GPU with this one.

import (
	"context"
	"time"

	"goccl/core/internal/cuda"
)

// Tenant has work and memory of its own on the GPU. The janitor calls it, in the context.
type Tenant interface {
	// Busy reports whether a kernel that goccl did not launch may be waiting for one that this process has yet to launch.
	Busy() bool
	HasGarbage() bool
	// Collect is called while the GPU is calm; the last time with all set, after the communicator's Close.
	Collect(gpu cuda.Context, all bool)
}

// Local reports whether a rank is in this process.
func (c *Comm) Local(rank int) bool { return c.params.Local(rank) }

// Lease is a tenant's way to the GPU.
type Lease struct {
	comm   *Comm
	device *device
}

// Lease binds the communicator to the GPU that locate names, unless it has one.
func (c *Comm) Lease(t Tenant, locate func(cuda.Driver) (int, error)) (*Lease, error) {
	if err := c.enter(); err != nil {
		return nil, err
	}
	defer c.leave()
	d, err := c.bindTo(locate)
	if err != nil {
		return nil, err
	}
	var s session
	defer s.leave()
	if err := s.enter(d); err != nil {
		return nil, err
	}
	if err := c.attachHolds(d); err != nil {
		return nil, err
	}
	c.tenant = t
	return &Lease{c, d}, nil
}

// Do calls f in the context. Meanwhile nothing is freed, and no other goroutine enqueues for goccl.
func (l *Lease) Do(background bool, f func(cuda.Context) error) error {
	if err := l.comm.enter(); err != nil {
		return err
	}
	defer l.comm.leave()
	s := session{background: background}
	defer s.leave()
	if err := s.enter(l.device); err != nil {
		return err
	}
	return f(l.device.Context)
}

// Mark, inside Do, keeps the GPU from counting as calm until a stream has done its present work.
func (l *Lease) Mark(s cuda.Stream) { l.device.mark(l.comm, s) }

// Inspect checks that a buffer is CUDA memory that this GPU can use.
func (l *Lease) Inspect(what string, addr cuda.Ptr, bytes int) (cuda.Memory, error) {
	return l.device.inspect(what, addr, bytes, false)
}

// Owes reports whether the process has work to enqueue, which a stream's wait could hold up.
func (l *Lease) Owes() bool { return l.device.hasPending.Load() }

// Foreign reports whether a stream is on another GPU.
func (l *Lease) Foreign(s cuda.Stream) bool { return l.device.foreign(s) }

// Poll asks done until it is true or ctx ends, at first often and in the end at the longest interval.
func Poll(ctx context.Context, longest time.Duration, done func() bool) error {
	for p := (pause{ctx: ctx, longest: longest}); !done(); {
		if err := p.wait(); err != nil {
			return interrupted(err)
		}
	}
	return nil
}
