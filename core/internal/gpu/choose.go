package gpu

// This file is the one place that chooses a communicator's executor. The choice depends on the ranks' GPUs, and a rank's GPU is not
// known before its first call. The first rank that can tell decides for all, by writing its choice in the control block.

import (
	"cmp"
	"context"
	"slices"
	"time"

	"go.uber.org/zap"

	"goccl/core/internal/call"
	"goccl/core/internal/gpu/device"
	"goccl/core/internal/gpu/poll"
	"goccl/internal/clock"
)

// undecided is the control block's choice at first. Later that is a candidate's index plus one.
const undecided = 0

// chooseExecutors returns once each communicator of a group has its executors. It binds all of them to their GPUs before any waits, and
// then has them take turns, since they may be each other's peers.
func chooseExecutors(ctx context.Context, calls []groupCall) error {
	for _, c := range calls {
		if _, err := c.executors.Bind(&c.request.Call); err != nil {
			return err
		}
	}
	needsChoice := func(c groupCall) bool { return c.executors.byKind.Load() == nil }
	if !slices.ContainsFunc(calls, needsChoice) {
		return nil
	}
	defer func() {
		for _, c := range calls {
			c.executors.setFirstCall(nil)
		}
	}()
	for backoff, start := poll.New(ctx), clock.Now(); ; {
		for _, c := range calls {
			if !needsChoice(c) {
				continue
			}
			if err := c.executors.choose(&c.request.Call, clock.Since(start)); err != nil {
				return err
			}
		}
		if !slices.ContainsFunc(calls, needsChoice) {
			return nil
		}
		if err := backoff.Wait(); err != nil {
			return poll.Interrupted(err)
		}
	}
}

// choose sets byKind, unless it must wait for other ranks. A collective waits for as long as that takes. A send or a receive
// does not, since ranks that take no part in it may never make a call.
func (e *executors) choose(first *call.Call, waited time.Duration) (err error) {
	var choice uint32
	if e.HasControlBlock() {
		impatient := call.PointToPoint(first.Kind) && waited >= e.firstMessageWait
		e.Header.Choice.CompareAndSwap(undecided, e.decide(e.Placement(), impatient))
		choice = e.Header.Choice.Load()
	} else {
		choice = e.decideAlone()
	}
	var r *executorByKind
	if choice != undecided {
		r, err = e.start(int(choice - 1))
	}
	if r == nil {
		e.setFirstCall(&call.Waiting{Record: call.Record{Signature: first.Signature, Rank: e.Rank, Seq: 1},
			ID: call.FirstCallIDs, Timeout: first.Timeout})
		return cmp.Or(err, e.Err())
	}
	e.Mu.Lock()
	defer e.Mu.Unlock()
	e.firstCall = nil
	if e.byKind.Load() == nil { // Another thread may have chosen meanwhile.
		e.byKind.Store(r)
		how, details := e.all[r[call.AllReduce]].Describe()
		e.Log.Info("CUDA calls use "+how, append([]zap.Field{zap.Int("gpu", e.Device().Ordinal)}, details...)...)
	}
	return nil
}

// decide takes the first candidate that fits. It takes the last resort only if no other may yet fit, or if the call cannot wait.
func (e *executors) decide(p device.Placement, impatient bool) uint32 {
	worthWaiting := false
	for i, executor := range e.all {
		switch executor.Fit(p) {
		case device.Fits:
			return uint32(i + 1)
		case device.Demanded:
			return undecided
		case device.MayFit:
			worthWaiting = !impatient
		case device.LastResort:
			if !worthWaiting {
				return uint32(i + 1)
			}
		}
	}
	return undecided
}

// decideAlone is for ranks that have no control block, as when they are on several hosts. They never learn each other's GPUs, so each
// takes the first candidate that fits whatever those are.
func (e *executors) decideAlone() uint32 {
	return 1 + uint32(slices.IndexFunc(e.all[:], func(executor device.Executor) bool {
		fit := executor.Fit(device.Placement{Ranks: e.Size})
		return fit == device.Fits || fit == device.LastResort
	}))
}

// lastResort is the index of the executor that serves any ranks.
func (e *executors) lastResort() int {
	return slices.IndexFunc(e.all[:], func(executor device.Executor) bool {
		return executor.Fit(device.Placement{Ranks: e.Size}) == device.LastResort
	})
}

// start starts the chosen executor, and those that take the kinds of call that it does not. It returns nil until they are ready.
func (e *executors) start(chosen int) (*executorByKind, error) {
	var r executorByKind
	for kind := range call.EndKind {
		r[kind] = chosen + slices.IndexFunc(e.all[chosen:], func(executor device.Executor) bool { return executor.Takes(kind) })
	}
	for i, executor := range e.all {
		if !slices.Contains(r[:], i) {
			continue
		}
		readiness, err := executor.Start()
		switch {
		case err != nil || readiness == device.Starting:
			return nil, err
		case readiness == device.Refused:
			return e.start(e.lastResort())
		}
	}
	return &r, nil
}

func (e *executors) setFirstCall(w *call.Waiting) {
	e.Mu.Lock()
	defer e.Mu.Unlock()
	e.firstCall = w
}

// waitingToChoose describes the first call, with the ranks that the choice still needs. It needs Mu.
func (e *executors) waitingToChoose() call.Waiting {
	w := *e.firstCall
	w.Peers = e.Unbound()
	for executor := range e.Executors {
		if s, ok := executor.(starter); ok {
			w.Peers = s.Starting()
		}
	}
	return w
}
