package device

import "testing"

func TestEachGPUsStampsAreAlignedByTheSoonestObservation(t *testing.T) {
	var all tracker
	skews := []int64{7e9, -3e8}
	for i, delay := range []int64{5000, 4000, 20, 30, 5000, 4000} {
		ran, rank := 1e9+int64(i)*10_000, i%2
		c := all.clockOf(rank)
		c.saw(ran+skews[rank], ran-9000, ran+delay)
		if late := c.onHost(ran+skews[rank]) - ran; late < 0 || late > delay || i >= 2 && late > 40 {
			t.Errorf("stamp %d is placed %d ns late", i, late)
		}
	}
}
