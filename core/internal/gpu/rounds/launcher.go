package rounds

import (
	"time"

	"goccl/core/internal/cuda"
	"goccl/core/internal/gpu/device"
	"goccl/core/internal/gpu/kernels"
)

// Waiting is what does a call's waiting.
type Waiting uint8

// The ways to wait.
const (
	InKernel Waiting = iota
	InStream
	OnHost
)

const (
	// Linger is how long a round waits before it pauses. That is well below what another process's turn on the GPU costs.
	Linger = 25 * time.Microsecond

	// Most bounds the rounds that a call enqueues.
	Most = 96

	// MostQueued bounds the Weight of an executor's unfinished calls. With more, a launch could block inside the driver.
	MostQueued = 512

	// Peers ring only for ranks that are known to pause, so a host that waits also tries again after this time.
	retryAfter = 500 * time.Microsecond
)

// Weight is how much of the driver's queue a call with so many rounds takes.
func Weight(rounds int) int { return 2 * rounds }

// Launcher enqueues the rounds of one call. The zero value has enqueued none.
type Launcher struct {
	begun      bool
	woken      bool
	launchedAt time.Time
}

// Begun reports whether a round has been enqueued.
func (l *Launcher) Begun() bool { return l.begun }

func (l *Launcher) round(wake Wake, linger time.Duration) kernels.Round {
	r := kernels.Round{Wake: wake.Addr, Linger: uint32(linger)}
	if l.begun {
		r.Resumes = 1
	}
	l.begun = true
	return r
}

// Enqueue enqueues the call's remaining rounds: one if count is 1, and otherwise so many between waits of the stream. It needs a
// Session.
func (l *Launcher) Enqueue(d *device.Device, stream cuda.Stream, wake Wake, count int, launch func(kernels.Round) error) error {
	if count == 1 {
		return launch(l.round(Wake{}, 0))
	}
	for range count - 1 {
		if err := launch(l.round(wake, Linger)); err != nil {
			return err
		}
		d.AddWait(wake.Addr, 1)
		d.AddWrite(wake.Addr, 0)
		if err := d.Flush(stream); err != nil {
			return err
		}
	}
	return launch(l.round(wake, 0))
}

// Pace is for a host that waits. It enqueues a round if one is due, and reports whether the call's work is done. Enqueue must then
// follow, with a count of 1. No other call may use the flag meanwhile. It needs a Session.
func (l *Launcher) Pace(wake Wake, launch func(kernels.Round) error) (done bool, err error) {
	switch outcome := wake.Outcome.Load(); {
	case !l.begun:
	case outcome != kernels.Paused:
		return outcome == kernels.Done, nil
	case wake.Go.Load() == 0 && time.Since(l.launchedAt) < retryAfter:
		return false, nil
	}
	wake.Outcome.Store(kernels.Running)
	l.woken = wake.Go.Swap(0) != 0
	l.launchedAt = time.Now()
	return false, launch(l.round(wake, Linger))
}

// Woken reports whether Pace has enqueued a round at a peer's request since this was last asked.
func (l *Launcher) Woken() (woken bool) {
	woken, l.woken = l.woken, false
	return woken
}

// Running reports whether a round that Pace has enqueued has yet to end. Until then, the call must go on being paced.
func (l *Launcher) Running(wake Wake) bool { return l.begun && wake.Outcome.Load() == kernels.Running }
