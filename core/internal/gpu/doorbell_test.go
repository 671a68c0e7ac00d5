package gpu

import (
	"context"
	"testing"

	"goccl/core/internal/fault"
)

func (r *rank) asleep() bool { return r.Header.Doorbell.Armed() }

func TestAHostSleepsUntilItsPeerCalls(t *testing.T) {
	for _, ending := range []string{"call", "abort", "cancel"} {
		t.Run(ending, func(t *testing.T) {
			eitherMemory(t, func(t *testing.T, private bool) {
				w := newWorld(t, 2, true)
				ctx, cancel := context.WithCancel(t.Context())
				defer cancel()
				woken := make(chan struct{})
				w.each(w.connect(), func(r *rank) {
					v := r.vector(large, private, 1)
					if r.rank == 0 {
						op := r.start(v.sum())
						err := op.Wait(ctx)
						close(woken)
						if (err == nil) != (ending == "call") {
							t.Errorf("the wait gave %v", err)
						}
						_ = op.Wait(t.Context())
						return
					}
					w.eventually("rank 0 sleeps", r.asleep)
					switch ending {
					case "abort":
						r.fail(fault.New(fault.Aborted, "stop"))
						return
					case "cancel":
						cancel()
						<-woken
					}
					r.run(v.sum())
					r.expect(v, 2)
				})
			})
		})
	}
}

func TestASleeperWakesForAnotherCommunicatorsCall(t *testing.T) {
	w := newWorld(t, 2, true)
	first, second := w.connect(), w.connect()
	w.each(first, func(r *rank) {
		late, prompt := r.vector(large, true, 1), r.vector(large, true, 2)
		var op *ops
		if r.rank == 0 {
			op = r.start(late.sum())
			w.eventually("rank 0 sleeps", r.asleep)
		}
		w.must(second[r.rank].start(prompt.sum()).Wait(t.Context()))
		if r.rank == 1 {
			op = r.start(late.sum())
		}
		w.must(op.Wait(t.Context()))
		late.is(t, 2)
		prompt.is(t, 4)
	})
}
