package fabric

import (
	"slices"
	"strings"
	"testing"

	"goccl/internal/handshake"
	"goccl/transport"
)

func TestUniverseFitsTheJobAndTheAdapter(t *testing.T) {
	const softRoCE, large = 1<<15 - 1, 1<<22 - 1
	for _, c := range []struct{ ranks, longestQueue, want int }{
		{2, large, smallestUniverse}, {4096, large, 4096}, {65536, large, 16383}, {2, softRoCE, 127}, {2, 100, 1},
	} {
		if got := universeFor(c.ranks, c.longestQueue); got != c.want {
			t.Errorf("%+v: got %d", c, got)
		}
	}
}

func TestLinksBeyondTheUniverseAreRefused(t *testing.T) {
	n := New(nil, Options{})
	n.mostPeers, n.address = peersIn(2), make([]byte, 40)
	connect := func(peer byte) (transport.Remote, error) {
		address := slices.Clone(n.address)
		address[providerIDSize] = peer
		return n.Connect(address, handshake.Name{})
	}
	var last transport.Remote
	for _, peer := range []byte{1, 2, 1, 3} {
		link, err := connect(peer)
		if err != nil {
			t.Fatal(err)
		}
		last = link
	}
	if _, err := connect(4); err == nil || !strings.Contains(err.Error(), "FI_UNIVERSE_SIZE") {
		t.Error("a fourth peer got ", err)
	}
	last.Close()
	if _, err := connect(4); err != nil {
		t.Error(err)
	}
}
