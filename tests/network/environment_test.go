package network_test

import (
	"bytes"
	"encoding/hex"
	"flag"
	"math/bits"
	"os"
	"regexp"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"goccl/internal/netns"
)

var manyRanks = flag.Int("ranks", 17, "how many ranks TestManyRanksStart starts")

// No host's name resolves, in any of these.
func TestNetworks(t *testing.T) {
	for name, c := range map[string]struct {
		netns.Config
		env []string
	}{
		"only IPv4":                            {netns.Config{NoIPv6: true}, nil},
		"only IPv6":                            {netns.Config{NoIPv4: true}, nil},
		"a first interface that leads nowhere": {netns.Config{Dead: true}, nil},
		"the same ports and docker address on each": {netns.Config{Dead: true}, []string{"GOCCL_PORT_RANGE=50000-50009"}},
		"a chosen interface and family":             {netns.Config{Dead: true}, []string{"NCCL_SOCKET_IFNAME=^dead", "NCCL_SOCKET_FAMILY=AF_INET6"}},
		"four streams":                              {netns.Config{}, []string{"NCCL_SOCKET_NTHREADS=2", "NCCL_NSOCKS_PERTHREAD=2"}},
	} {
		t.Run(name, func(t *testing.T) {
			c.Hosts = 3
			h := simulate(t, c.Config)
			job{script: short, hosts: []*netns.Host{h[0], h[1], h[0], h[2], h[2]}, env: c.env}.run(t)
		})
	}
}

func TestSocketsKeepToTheSettings(t *testing.T) {
	h := simulate(t, netns.Config{Hosts: 2})
	job{script: short, hosts: h, env: []string{"GOCCL_PORT_RANGE=20000-20001", "NCCL_SOCKET_FAMILY=AF_INET6"}}.ready(t)
	table, err := h[1].Output("ss", "--tcp", "--numeric", "--no-header", "--all")
	must(t, err)
	connections := 0
	for line := range strings.Lines(table) {
		if !regexp.MustCompile(`:2000[01]\s`).MatchString(line) || strings.Contains(line, "10.200.") {
			t.Errorf("a socket is outside the settings: %s", line)
		}
		connections += strings.Count(line, "ESTAB")
	}
	if connections < 3 {
		t.Errorf("want control and both directions of data, in:\n%s", table)
	}
}

func TestTheSpeedOfALinkIsMeasuredWhateverItsInterfaceSays(t *testing.T) {
	h := simulate(t, netns.Config{Hosts: 2, Sites: 2, SiteRate: 5e6})
	r := job{script: script{Elements: 1000, Rounds: 1}, hosts: h, env: []string{"NCCL_DEBUG=INFO"}}.run(t)
	wantParts(t, r.all[0].log.String(), "rank 1 (host host1", "it is in another network namespace", "TCP", "GB/s=0.00")
}

var overFabric = []string{"NCCL_NET=Libfabric", "NCCL_IB_DISABLE=1", "FI_PROVIDER=tcp", "NCCL_DEBUG=INFO", "GOCCL_TLS=0"}

// runOverFabric runs a job, and returns rank 0's log. It skips the test if there is no libfabric.
func runOverFabric(t *testing.T, j job) (ranks, string) {
	r := j.run(t)
	log := r.all[0].log.String()
	if strings.Contains(log, "libfabric.so.1") {
		missingFabric(t, log)
	}
	return r, log
}

func TestLibfabricBetweenHosts(t *testing.T) {
	h := simulate(t, netns.Config{Hosts: 3, NoIPv6: true})
	_, log := runOverFabric(t, job{script: short, hosts: []*netns.Host{h[0], h[1], h[2], h[1]}, env: overFabric})
	wantParts(t, log, "on eth0")
	if strings.Contains(log, "using TCP") {
		t.Error(log)
	}

	r, log := runOverFabric(t, job{script: short, hosts: h, env: overFabric, adjust: func(s *script, _ *[]string) {
		s.NoLocking = s.Rank == 1
		if s.NoLocking && isRealRoot() {
			s.User = nobody // root may lock any amount
		}
	}})
	wantParts(t, r.all[1].log.String(), "using TCP", "(ulimit -l) is 64 KiB")
	wantParts(t, log, "using TCP, since rank 1", "(ulimit -l) is 64 KiB")
}

// Every endpoint opens, but a firewall lets only goccl's own ports of two hosts be reached.
func TestLibfabricThatCarriesNothingGivesWayToTCP(t *testing.T) {
	t.Parallel()
	h := simulate(t, netns.Config{Hosts: 3, NoIPv6: true})
	must(t, h[1].Block(10000, 10099))
	must(t, h[2].Block(10000, 10099))
	env := append([]string{"FI_TCP_PORT_LOW_RANGE=10000", "FI_TCP_PORT_HIGH_RANGE=10099", "GOCCL_HEARTBEAT_TIMEOUT=4"}, overFabric...)
	r, _ := runOverFabric(t, job{script: short, hosts: h, env: env})
	for _, p := range r.all {
		wantParts(t, p.log.String(), "using TCP, since rank", "round trip to rank", "no answer")
	}
}

const nobody = 65534

func isRealRoot() bool {
	mapping, _ := os.ReadFile("/proc/self/uid_map")
	return os.Geteuid() == 0 && bytes.Contains(mapping, []byte("4294967295"))
}

func TestRanksOfDifferentUsers(t *testing.T) {
	if !isRealRoot() {
		t.Skip("only root can start another user's process")
	}
	r := job{script: script{Size: 3, Elements: 100_000, Rounds: 2}, env: []string{"NCCL_DEBUG=INFO"},
		adjust: func(s *script, _ *[]string) { s.User = s.Rank / 2 * nobody }}.run(t)
	wantParts(t, r.all[0].log.String(), "rank 2", "it runs as another user")
}

func TestWhatCanBeReadOnTheWire(t *testing.T) {
	for name, c := range map[string]struct {
		env      []string
		readable bool
	}{
		"by default": {nil, false}, "with GOCCL_TLS=1": {[]string{"GOCCL_TLS=1"}, false}, "with GOCCL_TLS=0": {[]string{"GOCCL_TLS=0"}, true},
		"when libfabric has only TCP": {[]string{"NCCL_NET=IB", "NCCL_IB_DISABLE=1"}, false},
	} {
		t.Run(name, func(t *testing.T) {
			h := simulate(t, netns.Config{Hosts: 2})
			var frames lockedBuffer
			var seen atomic.Int64
			must(t, h[1].Watch(func(frame []byte) {
				_, _ = frames.Write(frame)
				seen.Add(int64(len(frame)))
			}))
			r := job{script: script{Elements: 1000, Rounds: 3, Marker: true}, hosts: h, env: append(c.env, uncompressed)}.run(t)
			for deadline := time.Now().Add(hangTimeout); seen.Load() < 9*4000 && time.Now().Before(deadline); {
				time.Sleep(time.Millisecond)
			}
			id, _ := hex.DecodeString(r.id)
			for what, part := range map[string]struct {
				text string
				want bool
			}{"the data": {marker, c.readable}, "control messages": {"host1", c.readable}, "the secret": {string(id[6:22]), false}} {
				if got := strings.Contains(frames.String(), part.text); got != part.want {
					t.Errorf("%s on the wire: %t", what, got)
				}
			}
		})
	}
}

// Each rank is a host of its own, on loopback.
func TestManyRanksStart(t *testing.T) {
	start := time.Now()
	r := job{script: script{Size: *manyRanks, Elements: 1 << 18, Rounds: 1}, env: []string{"NCCL_SHM_DISABLE=1"}}.ready(t)
	started, most := time.Since(start), 0
	for _, p := range r.proceed().all {
		count, _ := strconv.Atoi(p.expect(t, "sockets"))
		most = max(most, count)
	}
	r.result(t)
	t.Logf("%d ranks started and met at a barrier in %v; the busiest has %d sockets", *manyRanks, started.Round(time.Millisecond), most)
	// Two for each of 8 log n partners, one for each of 2 log n control neighbours, and three listeners.
	if limit := 18*bits.Len(uint(*manyRanks-1)) + 3; most > limit {
		t.Errorf("the limit is %d", limit)
	}
}
