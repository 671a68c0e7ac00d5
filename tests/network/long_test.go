package network_test

import (
	"bytes"
	"sync"
	"testing"
	"time"

	"goccl/core"
	"goccl/internal/netns"
)

// Rank 1 makes no call until all ten of rank 0's are on the wire.
func TestCollectivesOnALongLinkDoNotWaitForEachOther(t *testing.T) {
	t.Parallel()
	const calls = 10
	h := simulate(t, netns.Config{Hosts: 2, Delay: 20 * time.Millisecond})
	lastIsSent := make(chan struct{})
	sent := sync.OnceFunc(func() { close(lastIsSent) })
	must(t, h[1].Watch(func(frame []byte) {
		if bytes.Contains(frame, []byte(numbered(calls-1))) {
			sent()
		}
	}))
	j := job{script: script{Elements: 1000, Rounds: 1, Overlapped: calls}, hosts: h, env: []string{"GOCCL_TLS=0"}}
	r := j.ready(t)
	ranks{all: r.all[:1]}.proceed()
	select {
	case <-lastIsSent:
	case <-time.After(hangTimeout):
		t.Fatal("the last call has not begun")
	}
	j.verify(t, r.proceed())
}

// Nothing reaches the sender after it has begun, so no grant does.
func TestAMessageWhoseReceiveIsPostedNeedsNoGrant(t *testing.T) {
	t.Parallel()
	h := simulate(t, netns.Config{Hosts: 2, Delay: 20 * time.Millisecond})
	r := job{script: script{Elements: 1 << 20, Rounds: 1, OneWay: core.Send}, hosts: h, env: []string{portRange}}.ready(t)
	const sendersDataPort = dataPort + 1 // It has made the unique id first.
	awaitData := watchFor(t, h[0], func(s netns.Segment) bool { return s.To == sendersDataPort })
	ranks{all: r.all[1:]}.proceed()
	awaitData()
	must(t, h[0].Block(sendersDataPort, sendersDataPort))
	must(t, h[1].BlockInbound())
	ranks{all: r.all[:1]}.proceed()
	r.all[1].expect(t, "sent")
}

// watchFor returns a function that waits until a wanted segment has reached a host.
func watchFor(t *testing.T, host *netns.Host, wanted func(netns.Segment) bool) (await func()) {
	arrived := make(chan struct{})
	note := sync.OnceFunc(func() { close(arrived) })
	_, err := host.FlipBit(func(s netns.Segment) bool {
		if wanted(s) {
			note()
		}
		return false
	})
	must(t, err)
	return func() {
		select {
		case <-arrived:
			time.Sleep(100 * time.Millisecond) // for the rest of its way
		case <-time.After(hangTimeout):
			t.Fatal("nothing has come")
		}
	}
}

func TestDataCrossesTheLinkBetweenTwoSitesOnce(t *testing.T) {
	t.Parallel()
	const elements = 1 << 20
	h := simulate(t, netns.Config{Hosts: 4, Sites: 2, SiteRate: 5e6, Delay: 40 * time.Millisecond})
	job{script: script{Elements: elements, Rounds: 1, Timed: true}, hosts: h, env: []string{uncompressed}}.ready(t).proceed().finished(t)
	var fromSite [2]float64
	for _, l := range linksOf(t, h[0]) {
		if l.From/2 != l.To/2 {
			fromSite[l.From/2] += float64(l.Bytes) / (4 * elements)
		}
	}
	if min(fromSite[0], fromSite[1]) < 1 || max(fromSite[0], fromSite[1]) > 1.02 {
		t.Errorf("the sites sent %v times the buffer", fromSite)
	}
}
