package gpu

import (
	"fmt"
	"testing"

	"goccl/core/internal/gpu/device"
)

func TestTheChoiceOfExecutor(t *testing.T) {
	const none, onOneGPU, onPeers, relayed = "", "*shared.Comm", "*sched.Comm", "*relay.Comm"
	for _, c := range []struct {
		name              string
		placement         device.Placement
		forced, impatient bool
		want              string
	}{
		{name: "one rank", placement: device.Placement{Ranks: 1, Known: 1, GPUs: 1}, want: onOneGPU},
		{name: "all share a GPU", placement: device.Placement{Ranks: 4, Known: 4, GPUs: 1}, want: onOneGPU},
		{name: "there is no other GPU", placement: device.Placement{Ranks: 4, Known: 1, GPUs: 1, OnlyOneGPU: true}, want: onOneGPU},
		{name: "a GPU each", placement: device.Placement{Ranks: 4, Known: 4, GPUs: 4}, want: onPeers},
		{name: "too many for kernels", placement: device.Placement{Ranks: 17, Known: 2, GPUs: 2}, want: relayed},
		{name: "some share a GPU", placement: device.Placement{Ranks: 4, Known: 3, GPUs: 2}, want: relayed},
		{name: "all may yet share", placement: device.Placement{Ranks: 4, Known: 2, GPUs: 1}, want: none},
		{name: "each may yet have one", placement: device.Placement{Ranks: 4, Known: 2, GPUs: 2}, want: none},
		{name: "a message has waited", placement: device.Placement{Ranks: 4, Known: 2, GPUs: 2}, impatient: true, want: relayed},
		{name: "kernels are forced", placement: device.Placement{Ranks: 4, Known: 4, GPUs: 1}, forced: true, want: onPeers},
		{name: "forced kernels need all", placement: device.Placement{Ranks: 4, Known: 1, GPUs: 1, OnlyOneGPU: true},
			forced: true, impatient: true, want: none},
	} {
		w := wiring{comm: new(device.Process).NewComm(device.Params{Size: 1})}
		w.sched.Forced = c.forced
		e, got := newExecutors(&w), none
		if choice := e.decide(c.placement, c.impatient); choice != undecided {
			got = fmt.Sprintf("%T", e.all[choice-1])
		}
		if got != c.want {
			t.Errorf("%s: the choice is %q, want %q", c.name, got, c.want)
		}
	}
}

// fitsAnywhere stands for an executor that works between hosts.
type fitsAnywhere struct{ device.Executor }

func (fitsAnywhere) Fit(device.Placement) device.Fit { return device.Fits }

func TestRanksWithNoControlBlockTakeTheFirstExecutorThatNeedsNone(t *testing.T) {
	for _, forced := range []bool{false, true} {
		w := wiring{comm: new(device.Process).NewComm(device.Params{Size: 4, Local: func(int) bool { return false }})}
		w.sched.Forced = forced
		e := newExecutors(&w)
		if got := fmt.Sprintf("%T", e.all[e.decideAlone()-1]); got != "*relay.Comm" {
			t.Errorf("the choice is %s", got)
		}
		e.all[1] = fitsAnywhere{}
		if choice := e.decideAlone(); choice != 2 {
			t.Errorf("with a better executor in the second place, the choice is %d", choice)
		}
	}
}
