package gpu

// This file is the one place that chooses a communicator's executors: one for its collectives, and one for its messages. The choice
// depends on the ranks' GPUs, and never on timing. A rank's GPU is not known before its first call. For collectives, the first rank that
// can tell decides for all, by writing its choice in the control block.

import (
	"cmp"
	"context"
	"slices"

	"go.uber.org/zap"

	"goccl/core/internal/call"
	"goccl/core/internal/gpu/device"
	"goccl/core/internal/gpu/poll"
)

// undecided is a choice at first. Later that is a candidate's index plus one.
const undecided = 0

// chooseExecutors returns once each call of a group has its executor. It binds all communicators to their GPUs before any waits, and
// then has them take turns, since they may be each other's peers.
func chooseExecutors(ctx context.Context, calls []groupCall) error {
	needsChoice := func(c groupCall) bool { return c.executors.choiceFor(c.request.Kind).Load() == undecided }
	if !slices.ContainsFunc(calls, needsChoice) {
		return nil
	}
	for _, c := range calls {
		if _, err := c.executors.Bind(&c.request.Call); err != nil {
			return err
		}
		c.executors.connections.Answer()
	}
	defer func() {
		for _, c := range calls {
			c.executors.setFirstCall(nil)
		}
	}()
	for backoff := poll.New(ctx); ; {
		for _, c := range calls {
			if !needsChoice(c) {
				continue
			}
			if err := c.executors.choose(&c.request.Call); err != nil {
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

// choose sets the choice for a kind of call, unless it must wait for other ranks. Only a collective does.
func (e *executors) choose(first *call.Call) (err error) {
	placement := device.Placement{Ranks: e.Size}
	if e.HasControlBlock() {
		placement = e.Placement()
	}
	choice, isMessage := e.decide(placement, first.Kind), call.PointToPoint(first.Kind)
	if e.HasControlBlock() && !isMessage {
		e.Header.Choice.CompareAndSwap(undecided, choice)
		choice = e.Header.Choice.Load()
	}
	ready := false
	if choice != undecided {
		ready, err = e.all[choice-1].Start()
	}
	if !ready {
		e.setFirstCall(&call.Waiting{Record: call.Record{Signature: first.Signature, Rank: e.Rank, Seq: 1},
			ID: call.FirstCallIDs, Timeout: first.Timeout})
		return cmp.Or(err, e.Err())
	}
	e.Mu.Lock()
	defer e.Mu.Unlock()
	if !isMessage {
		e.firstCall = nil
	}
	chosenBefore := e.choices[0].Load() == choice || e.choices[1].Load() == choice // Another thread may have done it meanwhile.
	e.choiceFor(first.Kind).Store(choice)
	if !chosenBefore {
		how, details := e.all[choice-1].Describe()
		e.Log.Info("CUDA calls use "+how, append([]zap.Field{zap.Int("gpu", e.Device().Ordinal)}, details...)...)
	}
	return nil
}

// decide takes the first candidate that fits, unless an earlier one may yet.
func (e *executors) decide(p device.Placement, kind call.Kind) uint32 {
	for i, executor := range e.all {
		switch executor.Fit(p, kind) {
		case device.Fits:
			return uint32(i + 1)
		case device.MayFit:
			return undecided
		}
	}
	return undecided
}

func (e *executors) setFirstCall(w *call.Waiting) {
	e.Mu.Lock()
	defer e.Mu.Unlock()
	e.firstCall = w
}

// waitingToChoose describes the first collective, with the ranks that the choice still needs. It needs Mu.
func (e *executors) waitingToChoose() call.Waiting {
	w := *e.firstCall
	if e.HasControlBlock() {
		w.Peers = e.Unbound()
	}
	for executor := range e.Executors {
		if s, ok := executor.(starter); ok {
			w.Peers = s.Starting()
		}
	}
	return w
}
