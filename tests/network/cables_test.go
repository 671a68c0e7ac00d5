package network_test

import (
	"fmt"
	"net"
	"net/netip"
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

// awaitCalls returns once a Timed rank has finished a call later than so long from now.
func (p *process) awaitCalls(t *testing.T, length time.Duration) {
	t.Helper()
	for until := time.Now().Add(length); time.Now().Before(until); {
		p.expect(t, "took")
	}
}

// keepQueued has datagrams wait at a cable of the first host until the test ends. The socket's buffer holds 40 to 80 kB of them, which
// leaves room in the queue for other packets.
func keepQueued(t *testing.T, h []*netns.Host, cable int) {
	t.Helper()
	var from, to *net.UDPConn
	address := net.UDPAddrFromAddrPort(netip.AddrPortFrom(h[1].Cables[cable].IPv4, 9))
	must(t, h[1].Do(func() (err error) { to, err = net.ListenUDP("udp", address); return err }))
	t.Cleanup(func() { _ = to.Close() })
	must(t, h[0].Do(func() (err error) { from, err = net.DialUDP("udp", nil, address); return err }))
	t.Cleanup(func() { _ = from.Close() })
	must(t, from.SetWriteBuffer(64<<10))
	datagram := make([]byte, 1400)
	for range 200 { // An idle cable passes a burst at once.
		_, err := from.Write(datagram)
		must(t, err)
	}
	go func() {
		for err := error(nil); err == nil; {
			_, err = from.Write(datagram)
		}
	}()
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
				r.all[0].awaitCalls(t, 6*time.Second)
				must(t, change[1](h[1].Cables[lost]))
				awaitTraffic(t, h[0].Cables[lost])
				r.all[0].expect(t, "took")
			})
		}
	}
}

// A far or a slow cable is one that the job only falls back on. A long queue from the start makes a cable look far.
func TestACableIsTakenBackWhateverTheOtherIsLike(t *testing.T) {
	t.Parallel()
	for other, rate := range map[string]float64{"busy": 1e6, "far": 1e6, "slow": 0.4e6} {
		t.Run(other, func(t *testing.T) {
			t.Parallel()
			h := simulate(t, netns.Config{Hosts: 2, Cables: []float64{4e6, rate}})
			if other == "far" {
				keepQueued(t, h, 1)
			}
			r := job{script: script{Elements: 50_000, Rounds: 1 << 30, Timed: true}, hosts: h, env: []string{uncompressed}}.ready(t).proceed()
			awaitTraffic(t, h[0].Cables[0])
			if other == "busy" {
				keepQueued(t, h, 1)
			}
			must(t, h[1].Cables[0].Cut())
			r.all[0].awaitCalls(t, 2*time.Second)
			must(t, h[1].Cables[0].Restore())
			for _, host := range h {
				awaitTraffic(t, host.Cables[0])
			}
			r.all[0].expect(t, "took")
		})
	}
}

// Only the second rank names an interface. So it can fall back on the other cable, but never uses both.
func TestALinkReturnsToTheChosenCableAndStays(t *testing.T) {
	t.Parallel()
	h := simulate(t, netns.Config{Hosts: 2, Cables: []float64{2e6, 2e6}})
	j := job{script: script{Elements: 200_000, Rounds: 1 << 30, Timed: true}, hosts: h, env: []string{uncompressed}}
	j.adjust = func(s *script, env *[]string) {
		if s.Rank == 1 {
			*env = append(*env, "NCCL_SOCKET_IFNAME=eth0")
		}
	}
	must(t, h[1].Cables[1].Cut()) // On a busy machine, it might be the first to answer.
	r := j.ready(t).proceed()
	awaitTraffic(t, h[1].Cables[0])
	must(t, h[1].Cables[1].Restore())
	must(t, h[1].Cables[0].Cut())
	r.all[0].awaitCalls(t, 4*time.Second)
	must(t, h[1].Cables[0].Restore())
	for _, host := range h {
		awaitTraffic(t, host.Cables[0])
	}
	sentOnOther := func() int64 { return sentOn(t, h[0].Cables[1]) + sentOn(t, h[1].Cables[1]) }
	before := sentOnOther()
	r.all[0].awaitCalls(t, 8*time.Second)
	if sent := sentOnOther() - before; sent > 1<<20 {
		t.Errorf("the other cable has sent %d bytes more", sent)
	}
}

// The calls are so small that a slow cable would never be the first to deliver a frame.
func TestACableThatWasCongestedIsUsedAgain(t *testing.T) {
	t.Parallel()
	const rate = 4e6
	h := simulate(t, netns.Config{Hosts: 2, Cables: []float64{rate, rate}})
	must(t, h[1].Cables[1].LimitInward(rate/10))
	r := job{script: script{Elements: 40_000, Rounds: 1 << 30, Timed: true}, hosts: h, env: []string{uncompressed}}.ready(t).proceed()
	r.all[0].awaitCalls(t, 3*time.Second)
	must(t, h[1].Cables[1].LimitInward(rate))
	awaitTraffic(t, h[0].Cables[1])
	r.all[0].expect(t, "took")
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
