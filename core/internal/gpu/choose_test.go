package gpu

import (
	"fmt"
	"testing"

	"goccl/core/internal/call"
	"goccl/core/internal/gpu/device"
)

func TestTheChoiceOfExecutors(t *testing.T) {
	const none, onOneGPU, schedules, messages = "", "*shared.Comm", "*sched.Comm", "*message.Comm"
	for _, c := range []struct {
		name                  string
		placement             device.Placement
		forced, apart         bool
		collectives, messages string
	}{
		{"one rank", device.Placement{Ranks: 1, Known: 1, GPUs: 1}, false, false, onOneGPU, onOneGPU},
		{"all share one of several GPUs", device.Placement{Ranks: 4, Known: 4, GPUs: 1}, false, false, onOneGPU, messages},
		{"there is no other GPU", device.Placement{Ranks: 4, Known: 1, GPUs: 1, OnlyOneGPU: true}, false, false, onOneGPU, onOneGPU},
		{"a GPU each", device.Placement{Ranks: 4, Known: 4, GPUs: 4}, false, false, schedules, messages},
		{"some share a GPU", device.Placement{Ranks: 4, Known: 3, GPUs: 2}, false, false, schedules, messages},
		{"all may yet share", device.Placement{Ranks: 4, Known: 2, GPUs: 1}, false, false, none, messages},
		{"kernels are forced", device.Placement{Ranks: 4, Known: 1, GPUs: 1, OnlyOneGPU: true}, true, false, schedules, messages},
		{"there is no control block", device.Placement{Ranks: 100}, false, true, schedules, messages},
	} {
		w := wiring{comm: new(device.Process).NewComm(device.Params{Size: 1})}
		w.sched.Forced = c.forced
		if !c.apart {
			w.controlBlock = []byte{}
		}
		e := newExecutors(&w)
		for kind, want := range map[call.Kind]string{call.AllReduce: c.collectives, call.Send: c.messages} {
			got := none
			if choice := e.decide(c.placement, kind); choice != undecided {
				got = fmt.Sprintf("%T", e.all[choice-1])
			}
			if got != want {
				t.Errorf("%s: the choice for %v is %q, want %q", c.name, kind, got, want)
			}
		}
	}
}
