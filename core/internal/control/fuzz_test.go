package control

import (
	"net/netip"
	"testing"

	"goccl/internal/handshake"
	"goccl/internal/netif"
)

// Whatever an id holds, reading it ends, and what it yields survives being written again.
func FuzzID(f *testing.F) {
	at := endpoint{node: nodeID{1}, Address: netif.MakeAddress(netif.NetworkID{2}, 80, netip.IPv6Loopback())}
	direct := makeID(plainVersion, handshake.Secret{3}, at)
	served, _ := ServedID("node0:29550", "job")
	f.Add(direct[:])
	f.Add(served[:])
	f.Fuzz(func(t *testing.T, data []byte) {
		var id ID
		copy(id[:], data)
		if id.Check() == nil && id != id.sealed() {
			t.Error("a damaged id passed")
		}
		if e := id.endpoint(); makeID(plainVersion, id.random(), e).endpoint() != e {
			t.Errorf("%+v changed", e)
		}
		if e, ok := parseEndpoint(data); ok && len(e.routes(netif.Address{})) > 16 {
			t.Errorf("%+v has too many routes", e)
		}
	})
}

func TestServedIDs(t *testing.T) {
	want, _ := ServedID("node0:7", "job")
	for _, text := range []string{" node0:7\n", "goccl://node0:7/", "tcp://node0:7"} {
		if got, err := ServedID(text, "job"); got != want || got.Check() != nil {
			t.Errorf("%q: %v", text, err)
		}
	}
	for _, text := range []string{"", "node0", ":7", "node0:0", "node0:70000", "::1:7", string(make([]byte, 200)) + ":7"} {
		if _, err := ServedID(text, ""); err == nil {
			t.Errorf("%q was taken", text)
		}
	}
}
