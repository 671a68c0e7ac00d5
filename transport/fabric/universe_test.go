package fabric

import "testing"

func TestUniverseFitsTheJobAndTheAdapter(t *testing.T) {
	const softRoCE, large = 1<<15 - 1, 1<<22 - 1
	for _, c := range []struct{ ranks, longestQueue, want int }{
		{2, large, 16}, {4096, large, 4096}, {65536, large, 16367}, {64, softRoCE, 64}, {1024, softRoCE, 111}, {2, 100, 1},
	} {
		if got := universeFor(c.ranks, c.longestQueue); got != c.want {
			t.Errorf("%+v: got %d", c, got)
		}
	}
}
