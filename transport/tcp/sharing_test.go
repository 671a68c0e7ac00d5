package tcp

import (
	"math"
	"testing"
	"time"

	"goccl/transport"
)

// steady returns a meter that has seen a speed for three seconds.
func steady(speed float64) (m meter) {
	for range 3 * time.Second / lookEvery {
		m.add(uint64(speed*lookEvery.Seconds()), lookEvery)
	}
	return m
}

func TestAMeterLearnsAnySteadySpeed(t *testing.T) {
	for _, speed := range []float64{1e3, 50e3, 1e6, 10e9} {
		if got := steady(speed).value; math.Abs(got/speed-1) > 0.01 {
			t.Errorf("got %v bytes a second, want %v", got, speed)
		}
	}
}

func TestOneInstantProbeDoublesASpeed(t *testing.T) {
	for _, speed := range []float64{1e3, 1e6, 100e6} {
		m := steady(speed)
		m.discountPast()
		m.add(transport.SlotSize, time.Microsecond)
		if ratio := m.value / speed; math.Abs(ratio-2) > 0.02 {
			t.Errorf("%v bytes a second became %v times as many", speed, ratio)
		}
	}
}
