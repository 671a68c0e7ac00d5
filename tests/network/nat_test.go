package network_test

import (
	"bytes"
	"fmt"
	"net/netip"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"goccl/internal/netns"
)

const token = "GOCCL_TOKEN=x"

func behindNAT(hosts ...int) (all []netns.NAT) {
	for _, host := range hosts {
		all = append(all, netns.NAT{Host: host})
	}
	return all
}

// atServer starts a server on the last host, and returns a job for the others that meets there.
func atServer(t testing.TB, h []*netns.Host, s script) job {
	last := h[len(h)-1]
	serve(t, last, "0.0.0.0:7000", token)
	s.Server, s.Job = last.IPv4.String()+":7000", "x"
	return job{script: s, hosts: h[:len(h)-1], env: []string{token}}
}

func TestARankThatCanOnlyDialOutTakesPart(t *testing.T) {
	t.Run("behind NAT", func(t *testing.T) {
		t.Parallel()
		job{script: short, hosts: simulate(t, netns.Config{Hosts: 5, NAT: behindNAT(2)})}.run(t)
	})
	t.Run("behind a firewall", func(t *testing.T) {
		t.Parallel()
		h := simulate(t, netns.Config{Hosts: 3})
		must(t, h[1].BlockInbound())
		job{script: short, hosts: h}.run(t)
	})
	t.Run("as rank 0, with no relay", func(t *testing.T) {
		t.Parallel()
		h := simulate(t, netns.Config{Hosts: 4, NAT: behindNAT(0)})
		atServer(t, h, short).run(t)
		if sent := sentOn(t, h[3].Cable); sent > 100<<10 {
			t.Errorf("the server sent %d bytes", sent)
		}
	})
}

func TestAServerRelaysEncryptedTraffic(t *testing.T) {
	t.Parallel()
	h := simulate(t, netns.Config{Hosts: 4, NAT: behindNAT(0, 1)})
	var readable atomic.Bool
	must(t, h[3].Watch(func(frame []byte) { readable.CompareAndSwap(false, bytes.Contains(frame, []byte(marker))) }))
	atServer(t, h, script{Elements: 300_001, Rounds: 3, Marker: true}).run(t)
	if sent := sentOn(t, h[3].Cable); sent < 1<<20 || readable.Load() {
		t.Errorf("the server sent %d bytes; some were plain: %v", sent, readable.Load())
	}
}

func TestIndirectLinksResume(t *testing.T) {
	t.Parallel()
	h := simulate(t, netns.Config{Hosts: 4, Rate: 10e6, Relay: true, NAT: behindNAT(0, 1)})
	j := atServer(t, h, script{Elements: 100_000, Rounds: 20})
	r := j.ready(t)
	d := disturb(t, h, time.Second, anyConnection)
	j.verify(t, r.proceed())
	if d.resets.Load() == 0 {
		t.Error("nothing was reset")
	}
}

func TestRanksThatCannotReachEachOtherAreNamedAtTheStart(t *testing.T) {
	t.Parallel()
	for _, p := range (job{script: short, hosts: simulate(t, netns.Config{Hosts: 3, NAT: behindNAT(1, 2)})}).begin(t).all {
		wantParts(t, p.expect(t, "error"), "rank 1 (host host1", "rank 2 (host host2", "GOCCL_ADVERTISE", "goccl serve")
		if text, _ := p.finish(); text != "" {
			t.Error(text)
		}
	}
}

func TestOneForwardedPortIsEnough(t *testing.T) {
	t.Parallel()
	for name, inner := range map[string]uint16{"the same port": 29600, "another port": 20000} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			h := simulate(t, netns.Config{Hosts: 3, NAT: []netns.NAT{{Host: 0, PublicPort: 29600, Port: inner}, {Host: 1}}})
			j := job{script: short, hosts: h}
			j.adjust = func(s *script, env *[]string) {
				if s.Rank == 0 {
					*env = append(*env, fmt.Sprintf("GOCCL_ADVERTISE=%v:29600", h[0].Public))
				}
				if s.Rank == 0 && inner != 29600 {
					*env = append(*env, fmt.Sprint("GOCCL_PORT_RANGE=", inner))
				}
			}
			j.run(t)
		})
	}
}

func TestARankThatCannotBeDialedCountsAsSilentOnceItIsKilled(t *testing.T) {
	t.Parallel()
	h := simulate(t, netns.Config{Hosts: 3, NAT: behindNAT(1)})
	r := job{script: endless, hosts: h, env: []string{"GOCCL_HEARTBEAT_TIMEOUT=3"}}.ready(t).proceed()
	must(t, r.all[1].Process.Kill())
	for _, p := range slices.Delete(r.all, 1, 2) {
		wantParts(t, p.expect(t, "error"), "rank 1 (host host1")
	}
}

// Otherwise one would wait for the other's acknowledgement until the heartbeat timeout.
func TestRanksThatCannotBeDialedSeeEachOtherExit(t *testing.T) {
	t.Parallel()
	h := simulate(t, netns.Config{Hosts: 4, NAT: behindNAT(0, 1, 2)})
	j := atServer(t, h, script{Elements: 1000, Rounds: 3, Exits: true})
	j.env = append(j.env, "GOCCL_HEARTBEAT_TIMEOUT=600")
	j.run(t)
}

func TestAFirewallBetweenTwoHostsOfManyIsFoundAtTheStart(t *testing.T) {
	t.Parallel()
	h := simulate(t, netns.Config{Hosts: 8})
	for _, pair := range [][2]*netns.Host{{h[2], h[5]}, {h[5], h[2]}} {
		for _, address := range []netip.Addr{pair[1].IPv4, pair[1].IPv6} {
			_, err := pair[0].Output("ip", "route", "add", "blackhole", address.String())
			must(t, err)
		}
	}
	for _, p := range (job{script: short, hosts: h}).begin(t).all {
		wantParts(t, p.expect(t, "error"), "rank 2 (host host2", "rank 5 (host host5")
	}
}
