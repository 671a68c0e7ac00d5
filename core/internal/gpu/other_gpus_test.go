package gpu

import (
	"testing"

	"goccl/core/internal/gpu/device"
)

// A process of the double has one GPU, so this test introduces two processes' GPUs to each other.
func TestNothingIsFreedWhileAnotherGPUOfTheProcessWaits(t *testing.T) {
	w := newWorld(t, 3, false)
	brief, lasting := w.connect(0), w.connect(1, 2)
	w.each(w.ranks, func(r *rank) {
		r.run(r.vector(10, false, 1).sum())
		r.Finish(r.stream)
	})
	brief[0].Device().SetOthers([]*device.Device{lasting[0].Device()})

	lasting[0].run(lasting[0].vector(10, false, 1).sum())
	brief[0].Destroy()
	if brief[0].Freed() {
		t.Error("memory was freed while a stream of the other GPU waited for a rank")
	}
	lasting[1].run(lasting[1].vector(10, false, 1).sum())
	w.eventually("it is freed", brief[0].Freed)
}
