package netns

import (
	"io"
	"net"
	"net/netip"
	"strings"
	"sync"
	"testing"
	"time"
)

func connected(t *testing.T, from, to *Host, address netip.Addr) [2]net.Conn {
	t.Helper()
	ends, err := connect(from, to, address)
	must(t, err)
	for _, conn := range ends {
		t.Cleanup(func() { conn.Close() })
		must(t, conn.SetDeadline(time.Now().Add(time.Minute)))
	}
	return ends
}

// transfer returns what the second end gets when the first sends data.
func transfer(t *testing.T, ends [2]net.Conn, data []byte) []byte {
	t.Helper()
	go func() { _, _ = ends[0].Write(data) }()
	got := make([]byte, len(data))
	if _, err := io.ReadFull(ends[1], got); err != nil {
		t.Error(err)
	}
	return got
}

// A limit on a rate holds on a machine of any speed.
func TestASiteSharesOneLink(t *testing.T) {
	hosts := network(t, Config{Hosts: 6, Sites: 3, SiteRate: 10e6, Delay: 2 * time.Millisecond})
	for name, pairs := range map[string][][2]int{"out of": {{0, 2}, {1, 4}}, "into": {{2, 0}, {4, 1}}} {
		var sending sync.WaitGroup
		start := time.Now()
		for _, pair := range pairs {
			ends := connected(t, hosts[pair[0]], hosts[pair[1]], hosts[pair[1]].IPv4)
			sending.Go(func() { transfer(t, ends, make([]byte, 1e6)) })
		}
		sending.Wait()
		if took := time.Since(start); took < 180*time.Millisecond {
			t.Errorf("2 MB went %s a site with 10 MB/s in %v", name, took)
		}
	}
}

func TestDelayIsOnlyBetweenSites(t *testing.T) {
	hosts := network(t, Config{Hosts: 4, Sites: 2, Delay: time.Hour})
	echo(t, hosts[0], serve(t, hosts[1], hosts[1].IPv4, 0), []byte("near"))
	echo(t, hosts[3], serve(t, hosts[2], hosts[2].IPv6, 0), []byte("near"))
	wantSilence(t, hosts[1], serve(t, hosts[2], hosts[2].IPv4, 0))
}

func TestCablesAreSeparate(t *testing.T) {
	hosts := network(t, Config{Hosts: 2, Cables: []float64{0, 10e6}, Delay: time.Millisecond})
	must(t, hosts[0].Cables[0].Cut())
	wantSilence(t, hosts[0], serve(t, hosts[1], hosts[1].Cables[0].IPv4, 0))
	slow := hosts[1].Cables[1]
	for _, address := range []netip.Addr{slow.IPv4, slow.IPv6} {
		if took := echo(t, hosts[0], serve(t, hosts[1], address, 0), make([]byte, 1e6)); took < 80*time.Millisecond {
			t.Errorf("1 MB crossed 10 MB/s in %v", took)
		}
	}
}

func TestBadConfigsAreRefused(t *testing.T) {
	for want, c := range map[string]Config{
		"1 to 64 hosts":            {},
		"a delay of -1ns":          {Hosts: 2, Delay: -1},
		"a loss of 1":              {Hosts: 2, Loss: 1},
		"negative rate":            {Hosts: 2, Cables: []float64{1, -1}},
		"up to 8 cables":           {Hosts: 2, Cables: make([]float64, 9)},
		"neither Rate nor Sites":   {Hosts: 2, Cables: []float64{1}, Rate: 1},
		"needs Sites":              {Hosts: 2, SiteRate: 1},
		"no host 2":                {Hosts: 2, NAT: []NAT{{Host: 2}}},
		"behind NAT twice":         {Hosts: 2, NAT: []NAT{{}, {}}},
		"NAT needs IPv4":           {Hosts: 2, NoIPv4: true, NAT: []NAT{{}}},
		"both PublicPort and Port": {Hosts: 2, NAT: []NAT{{Port: 1}}},
		"into 2 sites":             {Hosts: 3, Sites: 2},
	} {
		if _, err := New(c); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}
