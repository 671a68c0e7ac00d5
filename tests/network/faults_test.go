package network_test

import (
	"testing"
	"time"

	"goccl/core"
	"goccl/internal/netns"
)

var endless = script{Elements: 200_000, Rounds: -1}

func TestACutLinkIsNamed(t *testing.T) {
	h := simulate(t, netns.Config{Hosts: 3})
	r := job{script: endless, hosts: h, env: []string{"GOCCL_HEARTBEAT_TIMEOUT=2"}}.ready(t).proceed()
	must(t, h[2].Cut())
	cut := time.Now()
	for _, p := range r.all[:2] {
		wantParts(t, p.expect(t, "error"), "rank 2 (host host2", "10.200.0.3")
	}
	t.Logf("the others knew after %v", time.Since(cut))
	wantParts(t, r.all[2].expect(t, "error"), "rank 2 (host host2", "cannot reach")
}

func TestAKilledRankIsNamed(t *testing.T) {
	for victim := range 2 {
		r := job{script: endless, hosts: simulate(t, netns.Config{Hosts: 4})}.ready(t).proceed()
		time.Sleep(50 * time.Millisecond)
		must(t, r.all[victim].Process.Kill())
		for rank, p := range r.all {
			if rank != victim {
				wantParts(t, p.expect(t, "error"), []string{"rank 0 (host host0", "rank 1 (host host1"}[victim], "exited")
			}
		}
	}
}

// A process takes its first port for data, and its second for control.
func TestABlockedPortIsNamedWithTheAddressesTried(t *testing.T) {
	t.Parallel()
	for name, port := range map[string]int{"data": 20000, "control": 20001} {
		t.Run(name, func(t *testing.T) {
			h := simulate(t, netns.Config{Hosts: 3})
			must(t, h[1].Block(port, port))
			must(t, h[2].Block(port, port))
			env := []string{"GOCCL_HEARTBEAT_TIMEOUT=2", "GOCCL_PORT_RANGE=20000-20001"}
			for _, p := range (job{script: short, hosts: h, env: env}).begin(t).proceed().all[1:] {
				wantParts(t, p.expect(t, "error"), "cannot reach", "10.200.0.", "[fd00:200::")
			}
		})
	}
}

func TestARendezvousOutOfReachIsNamed(t *testing.T) {
	h := simulate(t, netns.Config{Hosts: 2, Dead: true})
	r := job{script: short, hosts: h, env: []string{"NCCL_SOCKET_IFNAME=dead", "GOCCL_INIT_TIMEOUT=2"}}.begin(t)
	wantParts(t, r.all[0].expect(t, "error"), "rank 1 did not join")
	wantParts(t, r.all[1].expect(t, "error"), "10.100.0.1:")
}

func TestLossAndDelayGiveRightResults(t *testing.T) {
	h := simulate(t, netns.Config{Hosts: 3})
	lost, err := h[1].Impair(0.02, 3*time.Millisecond)
	must(t, err)
	(job{script: script{Elements: 100_000, Rounds: 2}, hosts: h}).run(t)
	if lost.Load() == 0 {
		t.Error("nothing was lost")
	}
}

func TestAnOutageOfFiveSecondsGivesRightResults(t *testing.T) {
	t.Parallel()
	h := simulate(t, netns.Config{Hosts: 3, Rate: 20e6})
	j := job{script: script{Elements: 1 << 20, Rounds: 3}, hosts: h}
	r := j.ready(t).proceed()
	time.Sleep(300 * time.Millisecond) // the calls need more than a second on these links
	must(t, h[1].Cut())
	time.Sleep(5 * time.Second)
	must(t, h[1].Restore())
	j.verify(t, r)
}

// The root's last frames take seconds to cross, long after the others learn of its exit.
func TestARankMayExitWhileItsDataIsOnTheWay(t *testing.T) {
	t.Parallel()
	job{script: script{Elements: 150_000, Rounds: 1, Exits: true}, hosts: simulate(t, netns.Config{Hosts: 2, Rate: 400e3})}.run(t)
}

func TestASenderMayDestroyWhileItsMessageIsOnTheWay(t *testing.T) {
	t.Parallel()
	hosts := simulate(t, netns.Config{Hosts: 2, Rate: 400e3})
	job{script: script{Elements: 200_000, Rounds: 1, OneWay: core.Send}, hosts: hosts}.ready(t).proceed().proceed().result(t)
}

// Only the sender can see that nothing is acknowledged, and its call has long returned.
func TestAReceiverLearnsOfAConnectionThatDropsEverything(t *testing.T) {
	t.Parallel()
	for _, kind := range []core.Kind{core.Send, core.Broadcast} {
		t.Run(kind.String(), func(t *testing.T) {
			t.Parallel()
			h := simulate(t, netns.Config{Hosts: 2})
			env := []string{"GOCCL_HEARTBEAT_TIMEOUT=2", "GOCCL_PORT_RANGE=20000-20001"}
			r := job{script: script{Elements: 300, Rounds: 1, OneWay: kind}, hosts: h, env: env}.ready(t)
			must(t, h[1].Block(20000, 20000))
			must(t, h[0].BlockInbound()) // or rank 1 would dial instead
			r.proceed().all[0].expect(t, "sent")
			wantParts(t, r.all[1].expect(t, "error"), "rank 0 (host host0", "cannot reach rank 1")
		})
	}
}
