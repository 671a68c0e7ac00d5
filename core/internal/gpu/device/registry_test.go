package device

import "testing"

func TestAnAllocationIsRegisteredUntilItsLastRegistrationEnds(t *testing.T) {
	var r Registry
	r.count(7, 1)
	r.count(7, 1)
	r.count(7, -1)
	if !r.Has(7) || r.Has(8) {
		t.Errorf("the registry has %v", r.counts)
	}
	r.count(7, -1)
	if len(r.counts) != 0 {
		t.Errorf("%v is left", r.counts)
	}
}
