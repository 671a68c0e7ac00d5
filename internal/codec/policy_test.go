package codec

import "testing"

func TestThePolicyFollowsTheLinkAndTheData(t *testing.T) {
	gradients, random := sample("bfloat16", 1, 64<<10), sample("random", 1, 64<<10)
	compresses := func(p *Policy, data []byte) bool { return p.Compress(data, func([]byte) {}) }
	for _, c := range []struct {
		mode  Mode
		speed float64
		data  []byte
		want  bool
	}{
		{Auto, 0, gradients, false}, {Auto, 125e6, gradients, true}, {Auto, 3e9, gradients, false}, {Auto, 1e6, random, false},
		{On, 0, gradients, true}, {On, 1e6, random, false}, {On, 1e6, gradients[:100], false}, {Off, 1e6, gradients, false},
	} {
		p := &Policy{Mode: c.mode}
		p.SetLinkSpeed(c.speed)
		if got := compresses(p, c.data); got != c.want || p.Saved() > 0 != c.want {
			t.Errorf("mode %d at %g bytes a second: %v, and %d bytes saved", c.mode, c.speed, got, p.Saved())
		}
	}

	p := new(Policy)
	p.SetLinkSpeed(1e6)
	for range 1000 {
		compresses(p, random)
	}
	skipped := 0
	for ; skipped <= mostSkipped && !compresses(p, gradients); skipped++ {
	}
	if skipped == 0 || skipped > mostSkipped || !compresses(p, gradients) {
		t.Errorf("%d frames were skipped after random ones", skipped)
	}
}
