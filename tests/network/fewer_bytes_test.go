package network_test

import (
	"regexp"
	"strings"
	"testing"

	"goccl/internal/netns"
)

func TestOnlyASlowLinkCompressesByItself(t *testing.T) {
	const elements, rounds = 1 << 18, 4
	for name, c := range map[string]struct {
		rate       float64
		mode       string
		compresses bool
	}{"slow": {2e6, "", true}, "slow and off": {12e6, "off", false}, "loopback": {0, "", false}, "loopback and on": {0, "on", true}} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			h := simulate(t, netns.Config{Hosts: 2, Rate: c.rate})
			if c.rate == 0 {
				h[1] = h[0]
			}
			env := []string{"GOCCL_COMPRESSION=" + c.mode, "NCCL_SHM_DISABLE=1"}
			r := job{script: script{Elements: elements, Rounds: rounds, Timed: true}, hosts: h, env: env}.ready(t)
			before := sentOn(t, h[0].Cable)
			r.proceed().finished(t)
			if sent := sentOn(t, h[0].Cable) - before; c.rate > 0 && (sent < 4*elements*rounds*2/3) != c.compresses {
				t.Errorf("the cable carried %d bytes of %d", sent, 4*elements*rounds)
			}
			text, _ := output(t, h[0], nil, command(t), "status")
			if regexp.MustCompile(`0 to 1 .* \d\.\d\dx`).MatchString(text) != c.compresses {
				t.Error(text)
			}
		})
	}
}

func TestAJobChoosesReducingServersByItselfAndOutlivesOne(t *testing.T) {
	t.Parallel()
	const hosts, elements = 4, 1 << 20
	h := simulate(t, netns.Config{Hosts: 2 * hosts, Rate: 6e6})
	var servers []*process
	var addresses []string
	for _, host := range h[hosts:] {
		server := launch(t, host, []string{token}, command(t), "serve", "--reduce", "--listen", "0.0.0.0:29550")
		server.expect(t, "listening on")
		servers, addresses = append(servers, server), append(addresses, host.IPv4.String())
	}
	env := []string{token, "GOCCL_COMPRESSION=off", "GOCCL_REDUCERS=" + strings.Join(addresses, ",")}
	r := job{script: script{Elements: elements, Rounds: 3, Timed: true}, hosts: h[:hosts], env: env}.ready(t)
	before := sentOn(t, h[0].Cable)
	r.proceed()
	awaitTraffic(t, h[hosts].Cable)
	must(t, servers[0].Process.Kill())
	r.finished(t)
	if sent := float64(sentOn(t, h[0].Cable)-before) / (3 * 4 * elements); sent > 1.4 { // Without servers, it would be over 1.5.
		t.Errorf("a host sent %.2f times the buffer", sent)
	}
	wantParts(t, r.all[0].log.String(), "going on without the reducing server "+addresses[0])
	if page := metricsOn(t, h[hosts+1], "127.0.0.1:29550"); !regexp.MustCompile(`goccl_reduced_bytes_total [1-9]`).MatchString(page) {
		t.Error(page)
	}
}

func TestRanksMayExitAtOnceWhenNoReducingServerIsLeft(t *testing.T) {
	t.Parallel()
	h := simulate(t, netns.Config{Hosts: 4, Sites: 2, SiteRate: 1e6})
	server := launch(t, h[0], []string{token}, command(t), "serve", "--reduce", "--listen", "0.0.0.0:29550")
	server.expect(t, "listening on")
	env := []string{token, "GOCCL_COMPRESSION=off", "GOCCL_REDUCERS=" + h[0].IPv4.String(), "NCCL_ALGO=allreduce:collnetdirect"}
	r := job{script: script{Elements: 1 << 16, Rounds: 1, Timed: true, Exits: true}, hosts: h, env: env}.ready(t)
	must(t, server.Process.Kill())
	r.proceed().finished(t)
	wantParts(t, r.all[0].log.String(), "the ranks do the sums themselves")
}
