package network_test

import (
	"encoding/json"
	"fmt"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"testing"
	"time"

	"goccl/internal/netns"
)

// finished waits for the end of a Timed script's calls. The ranks then stay until they proceed.
func (r ranks) finished(t *testing.T) ranks {
	t.Helper()
	for _, p := range r.all {
		p.expect(t, "finished")
	}
	return r
}

type link struct {
	From, To, Reconnections int
	Bytes                   int
	Relayed                 bool
	Speed                   float64 `json:"bytes_per_second"`
}

// linksOf asks goccl status on a host.
func linksOf(t *testing.T, host *netns.Host) (all []link) {
	t.Helper()
	var answer struct {
		Communicators []struct{ Ranks []struct{ Links []link } }
	}
	text, _ := output(t, host, nil, command(t), "status", "--json")
	must(t, json.Unmarshal([]byte(text), &answer))
	for rank, r := range answer.Communicators[0].Ranks {
		for _, l := range r.Links {
			l.From = rank
			all = append(all, l)
		}
	}
	return all
}

func throttle(t *testing.T, host *netns.Host, rate string) {
	_, err := host.Output("tc", "qdisc", "replace", "dev", netns.Interface, "root", "tbf", "rate", rate, "burst", "32k", "latency", "50ms")
	must(t, err)
}

func TestAThrottledHostIsNamedAndNoRankIsBlamed(t *testing.T) {
	t.Parallel()
	h, directory := simulate(t, netns.Config{Hosts: 4, Rate: 25e6}), filepath.Join(t.TempDir(), "events")
	throttle(t, h[2], "16mbit")
	r := job{script: script{Elements: 1 << 18, Rounds: 6, Timed: true}, hosts: h, env: []string{"GOCCL_TRACE=" + directory, uncompressed}}.ready(t)
	r.proceed().finished(t)
	text, _ := output(t, h[0], nil, command(t), "status")
	named := regexp.MustCompile(`slow link: (the links of rank 2|2 to \d),`)
	if !named.MatchString(text) || strings.Contains(text, "straggler") {
		t.Error(text)
	}
	for _, p := range r.proceed().all {
		p.finish()
	}
	text, _ = output(t, nil, nil, command(t), "trace", directory, "-o", directory+"/all.json")
	if !named.MatchString(text) {
		t.Error(text)
	}
}

func TestTinyCallsGiveALongLinkNoSpeed(t *testing.T) {
	t.Parallel()
	h := simulate(t, netns.Config{Hosts: 2, Rate: 4e6, Delay: 40 * time.Millisecond})
	job{script: script{Elements: 100, Rounds: 100, Timed: true}, hosts: h}.ready(t).proceed().finished(t)
	links := linksOf(t, h[0])
	if len(links) != 2 || links[0].Speed != 0 || links[1].Speed != 0 {
		t.Errorf("%+v", links)
	}
}

func TestOnlyTheLateRankIsAStraggler(t *testing.T) {
	t.Parallel()
	h := simulate(t, netns.Config{Hosts: 4})
	job{script: script{Elements: 1000, Rounds: 10, Timed: true, Late: 300 * time.Millisecond}, hosts: h}.ready(t).proceed().finished(t)
	text, _ := output(t, h[0], nil, command(t), "status")
	if found := regexp.MustCompile(`straggler: rank \d+`).FindAllString(text, -1); fmt.Sprint(found) != "[straggler: rank 3]" {
		t.Error(text)
	}
}

func TestAServerShowsTheLinksOfItsJobs(t *testing.T) {
	t.Parallel()
	h := simulate(t, netns.Config{Hosts: 3, NAT: behindNAT(0, 1)})
	j := atServer(t, h, script{Elements: 1 << 18, Rounds: 3, Timed: true})
	j.Job = "the \"big\" run"
	r := j.ready(t)
	_, err := h[1].Reset(nil)
	must(t, err)
	r.proceed().finished(t)
	text, _ := output(t, h[0], nil, command(t), "status")
	wantParts(t, text, strconv.Quote(j.Job), "relayed")
	for _, l := range linksOf(t, h[0]) {
		if !l.Relayed || l.Reconnections == 0 {
			t.Errorf("%+v", l)
		}
	}
	page := metricsOn(t, h[2], "127.0.0.1:7000")
	for _, pattern := range []string{`relayed\{.*from="0",to="1"\} 1\n`, `reconnections_total\{.*from="1",to="0"\} [1-9]`, `round_trip_seconds\{`} {
		if !regexp.MustCompile("goccl_link_" + pattern).MatchString(page) {
			t.Errorf("no %s in:\n%s", pattern, page)
		}
	}
	if strings.Contains(page, "big") {
		t.Error("the open page has the job's name")
	}
}

func TestDoctorFindsASlowLinkAmongLongOnes(t *testing.T) {
	t.Parallel()
	h := simulate(t, netns.Config{Hosts: 3, Rate: 12e6, Delay: 40 * time.Millisecond})
	throttle(t, h[2], "10mbit")
	report, _ := doctors(t, h, func(int) string { return "NCCL_DEBUG=WARN" })
	wantParts(t, report, "ok links host0 (rank 0) and host1", "PROBLEM links host0 (rank 0) and host2", "PROBLEM links host1 (rank 1) and host2")
}
