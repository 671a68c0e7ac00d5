package network_test

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"goccl/core"
	"goccl/internal/netns"
)

func sentOn(t *testing.T, cable *netns.Cable) int64 {
	t.Helper()
	sent, _, err := cable.Bytes()
	must(t, err)
	return sent
}

// awaitTraffic returns once a cable has carried another megabyte.
func awaitTraffic(t *testing.T, cable *netns.Cable) {
	t.Helper()
	for before, deadline := sentOn(t, cable), time.Now().Add(hangTimeout); sentOn(t, cable) < before+1<<20; time.Sleep(10 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("%s carries nothing", cable.Interface)
		}
	}
}

func TestTheSettingLimitsWhichCablesAreUsed(t *testing.T) {
	t.Parallel()
	h := simulate(t, netns.Config{Hosts: 2, Cables: []float64{20e6, 20e6, 20e6}})
	job{script: script{Elements: 1 << 20, Rounds: 3}, hosts: h, env: []string{"NCCL_SOCKET_IFNAME=eth0,eth2"}}.run(t)
	for i, wanted := range []bool{true, false, true} {
		if sent := sentOn(t, h[0].Cables[i]); sent > 1<<20 != wanted {
			t.Errorf("cable %d sent %d bytes", i, sent)
		}
	}
}

// Either cable may be the control plane's too.
func TestAJobGoesOnWithoutACableAndTakesItBack(t *testing.T) {
	t.Parallel()
	for how, change := range map[string][2]func(*netns.Cable) error{
		"unplugged": {(*netns.Cable).Unplug, (*netns.Cable).Plug}, "silent": {(*netns.Cable).Cut, (*netns.Cable).Restore},
	} {
		for lost := range 2 {
			t.Run(fmt.Sprint(how, lost), func(t *testing.T) {
				t.Parallel()
				h := simulate(t, netns.Config{Hosts: 2, Cables: []float64{4e6, 2e6}})
				r := job{script: script{Elements: 200_000, Rounds: 1 << 30, Timed: true}, hosts: h, env: []string{"GOCCL_HEARTBEAT_TIMEOUT=5", uncompressed}}.ready(t).proceed()
				awaitTraffic(t, h[0].Cables[lost])
				must(t, change[0](h[1].Cables[lost]))
				for until := time.Now().Add(6 * time.Second); time.Now().Before(until); {
					r.all[0].expect(t, "took")
				}
				must(t, change[1](h[1].Cables[lost]))
				awaitTraffic(t, h[0].Cables[lost])
				r.all[0].expect(t, "took")
			})
		}
	}
}

// The sender still needs to hear that its message has arrived, or that its receiver has gone.
func TestARankThatLeavesAsACableIsLostSaysSoByAnother(t *testing.T) {
	t.Parallel()
	for lost := range 2 {
		t.Run(fmt.Sprint(lost), func(t *testing.T) {
			t.Parallel()
			h := simulate(t, netns.Config{Hosts: 2, Cables: []float64{4e6, 2e6}})
			r := job{script: script{Elements: 100, Rounds: 1, OneWay: core.Send}, hosts: h, env: []string{"GOCCL_HEARTBEAT_TIMEOUT=600"}}.ready(t).proceed()
			for _, p := range r.all {
				p.expect(t, "sent")
			}
			must(t, h[1].Cables[lost].Cut())
			for _, p := range slices.Backward(r.all) {
				ranks{all: []*process{p}}.proceed()
				p.expect(t, "done")
			}
		})
	}
}

// Rank 1 waits at the rendezvous when its cable is lost. Rank 2 comes only then.
func TestARankThatLosesACableWhileItJoinsTakesAnother(t *testing.T) {
	t.Parallel()
	for lost := range 2 {
		t.Run(fmt.Sprint(lost), func(t *testing.T) {
			t.Parallel()
			h := simulate(t, netns.Config{Hosts: 3, Cables: []float64{4e6, 2e6}})
			job{script: script{Elements: 100, Rounds: 1}, hosts: h, env: []string{"GOCCL_INIT_TIMEOUT=30"}, adjust: func(s *script, _ *[]string) {
				if s.Rank == 2 {
					time.Sleep(2 * time.Second)
					must(t, h[1].Cables[lost].Cut())
				}
			}}.ready(t).proceed().result(t)
		})
	}
}

func TestCablesShareTrafficByTheirSpeeds(t *testing.T) {
	t.Parallel()
	h := simulate(t, netns.Config{Hosts: 2, Cables: []float64{4e6, 1e6}})
	job{script: script{Elements: 1 << 20, Rounds: 3}, hosts: h}.run(t)
	if fast, slow := sentOn(t, h[0].Cables[0]), sentOn(t, h[0].Cables[1]); fast < 2*slow || fast > 8*slow {
		t.Errorf("a cable sent %d bytes, and one of a quarter of its speed %d", fast, slow)
	}
}
